//! Builds the views of jobs and nodes that commands print.

use std::cell::OnceCell;
use std::collections::BTreeSet;

use muster_proto::v1::{
    Counted, ExpediteView, Forecast, Hold, JobRemarks, JobSpec, JobState, JobView, NodeView,
    PartitionConfig, PriorityView,
};
use muster_slurm::brief::brief;
use muster_slurm::syntax::hostlist;
use muster_slurm::units::{StepId, Time};

use super::reason::{PendingReasons, ViewCache};
use super::soft_state::SoftState;
use super::steps::StepSelection;
use crate::facts::Job;
use crate::index::{Ineligibility, JobDemand, NodePosition, is_maintenance, priority_flags};
use crate::policy::billing::JobBill;
use crate::policy::{accrual, priority};
use crate::state::State;

/// Builds views of the jobs and nodes of one state. Use one builder for a whole list, since it
/// caches what jobs have in common.
pub struct ViewBuilder<'a> {
    pub(super) state: &'a State,
    pub(super) soft_state: &'a SoftState,
    pub(super) now: Time,
    pub(super) reasons: PendingReasons<'a>,
    /// Whether a job's view has only the [`brief`] specification, and no dependency.
    pub is_brief: bool,
    planned_nodes: OnceCell<BTreeSet<NodePosition>>,
}

impl<'a> ViewBuilder<'a> {
    /// `now` may be later than the state's last batch.
    pub fn new(state: &'a State, soft_state: &'a SoftState, now: Time) -> Self {
        Self {
            state,
            soft_state,
            now,
            reasons: PendingReasons::new(state, &soft_state.presence, now),
            is_brief: false,
            planned_nodes: OnceCell::new(),
        }
    }

    /// Carries the cache from one page of a list to the next. Each page's builder must have the
    /// same state, soft state and time.
    pub fn swap_cache(&mut self, cache: &mut ViewCache) {
        std::mem::swap(&mut self.reasons.cache, cache);
    }

    pub fn job(&mut self, job: &Job, steps: StepSelection) -> JobView {
        let run = job.run();
        let end = job.end();
        let waiting = job.is_pending().then(|| self.state.eligibility(job));
        let eligible = match waiting {
            Some(Ok(ready)) => Some(ready.since),
            Some(Err(Ineligibility::Dependency(until))) => until,
            Some(Err(_)) => job.eligible,
            None => job.past_eligibility(),
        };
        let suspension = run.map(|run| run.suspension).unwrap_or_default();
        let state = self.state;
        let preemption = run.and_then(|run| run.preemption);
        let first = job.partitions().first().and_then(|name| state.layout().find_partition(name));
        let demand = JobDemand::anywhere(&job.spec, &PartitionConfig::default(), state);
        // A job's age counts until it starts.
        let accrues = match waiting {
            Some(_) => eligible.and_then(|eligible| accrual::since(state, job, eligible)),
            None => eligible,
        };
        let accrues = accrual::always_since(state, job).or(accrues);
        let since =
            self.now - run.map_or(self.now, |run| run.started).since(accrues.unwrap_or(self.now));
        let score = first.map(|partition| {
            self.reasons.cache.priorities.score(state, &job.spec, &demand, partition, since)
        });
        let recorded_priority = job.recorded_priority();
        let settled = recorded_priority.map(|recorded| job.spec.priority.unwrap_or(recorded));
        let recalculated = job.running().and_then(|_| self.priorities(job).pop());
        let expedited = state.expedited().get(job.id()).filter(|_| job.is_pending());
        let priority =
            recalculated.map(|it| it.priority).or(settled).or(score.map(priority::shown));
        let priority = expedited.map(|_| u32::MAX).or(priority);
        let short = match self.is_brief {
            true => Some(JobSpec { name: job.labels.name().into(), ..brief(&job.spec) }),
            false => self.reasons.cache.lists.shorten(job).map(|it| job.labels.added_to(it)),
        };
        let (spec, dependency) = match short {
            Some(short) => (short, String::new()),
            None => (job.whole_spec(), state.dependency_text(job)),
        };
        JobView {
            id: job.id().0,
            attempt: job.attempt.number,
            owner: Some((*job.owner).clone()),
            spec: Some(spec),
            state: job.state().into(),
            reason: self.reasons.of(job),
            priority: priority.filter(|_| job.hold == Hold::None).unwrap_or(0),
            recorded_priority,
            submit_ms: job.submitted.0,
            eligible_ms: eligible.map(|time| time.0),
            start_ms: run.map(|run| run.started.0),
            end_ms: end.map(|end| end.at.0),
            requested: Some(demand.totals()),
            allocation: run.map(|run| (*run.allocation).clone()),
            losses: run.iter().flat_map(|run| &run.losses).map(|loss| (**loss).clone()).collect(),
            is_later_record: false,
            expedited: expedited.map(|it| ExpediteView {
                kept_nodes: hostlist::fold(it.kept_nodes.iter()),
                kept_until_ms: it.kept_until.0,
            }),
            stop: end.map_or(run.and_then(|run| run.progress.stop.clone()), |end| end.stop.clone()),
            outcome: end.and_then(|end| end.outcome.clone()),
            requeued: end.is_some_and(|end| end.requeued),
            steps: steps.of(job, StepId(0)).collect(),
            revision: job.revision,
            derived_exit_code: run.map_or(0, |run| run.derived_exit().0),
            derived_signal: run.map_or(0, |run| run.derived_exit().1),
            tasks: job.part.as_deref().map(Into::into),
            throttle: self.state.array(job.submitted_id()).map_or(0, |array| array.throttle),
            dependency,
            forecast: waiting.and_then(|waiting| self.forecast(job, waiting.err())),
            suspended_ms: suspension.total(end.map_or(self.now, |end| end.at)).as_millis() as u64,
            suspend_ms: suspension.changed.map(|time| time.0),
            backfilled: run.is_some_and(|run| run.was_backfilled),
            requested_billing_millionths: JobBill::least(state, &job.spec, &demand, first)
                .billing_millionths,
            preempt_ms: preemption.map(|preemption| preemption.at.0),
            preempted_by: preemption.map_or(0, |preemption| preemption.by.0),
            priorities: Vec::new(),
            imported: job.is_imported(),
            credited: false,
            why: String::new(),
            never_starts: String::new(),
            is_continuation: false,
            fewest_nodes: first
                .filter(|_| job.is_pending())
                .map_or(0, |it| demand.fewest_nodes(it)),
            accrue_ms: accrues.filter(|since| *since <= self.now).map(|since| since.0),
            messages: job
                .running()
                .iter()
                .flat_map(|run| run.progress.messages.values().cloned())
                .collect(),
            system_comment: String::new(),
            stop_ms: job.running().and_then(|run| run.stopping_since).map(|time| time.0),
            cron_schedule: state.cron_entry(job).map(|it| it.schedule.clone()).unwrap_or_default(),
        }
    }

    /// The factors of a job's priority in each of its partitions. Empty unless the job is eligible, or
    /// `ACCRUE_ALWAYS` or `CALCULATE_RUNNING` keeps its priority up to date.
    pub fn priorities(&self, job: &Job) -> Vec<PriorityView> {
        let state = self.state;
        let always = accrual::always_since(state, job);
        let since = if job.is_pending() {
            let ready = state.eligibility(job).ok();
            let accrues = |since| self.reasons.cache.priorities.accruing_since(state, job, since);
            ready.map(|it| accrues(it.since)).or(always.filter(|_| job.hold == Hold::None))
        } else {
            let is_kept_up =
                job.running().is_some() && priority_flags(state.config()).calculate_running;
            always.or(job.eligible).filter(|_| is_kept_up)
        };
        let Some(since) = since else { return Vec::new() };
        let partitions =
            job.partitions().iter().filter_map(|name| state.layout().find_partition(name));
        let views = partitions.map(|partition| {
            let demand = JobDemand::new(&job.spec, &partition.config, state);
            self.reasons.cache.priorities.view(state, &job.spec, &demand, partition, since)
        });
        views.collect()
    }

    fn forecast(&self, job: &Job, wait: Option<Ineligibility>) -> Option<Forecast> {
        let at = |time: Time| Forecast { start_ms: time.0, ..Forecast::default() };
        let forecast = match wait {
            None => self.soft_state.forecasts.get(&job.id()).cloned(),
            Some(wait) => wait.until().map(at),
        };
        forecast
            .map(|forecast| Forecast { start_ms: forecast.start_ms.max(self.now.0), ..forecast })
    }

    pub fn licenses_used(&self) -> Vec<Counted> {
        let all = self.state.config().licenses.iter();
        let used = self.state.licenses_in_use();
        all.enumerate()
            .map(|(index, license)| Counted { count: used.count(index), ..license.clone() })
            .collect()
    }

    pub fn node(&self, index: NodePosition) -> NodeView {
        let config = self.state.layout().node(index);
        let known = self.state.node(&config.name);
        let usage = self.state.usage(index);
        let heard = self.soft_state.presence.get(&*config.name).copied().unwrap_or_default();
        let reservations = self.state.reservations_on(index).iter();
        let mut begun = reservations.filter(|it| it.start_ms <= self.now.0).peekable();
        let reservation = begun.peek().map(|it| it.name.clone()).unwrap_or_default();
        let resources =
            (config.gpus.len()..).zip(&config.resources).filter_map(|(kind, resource)| {
                Some(Counted { count: usage.load().count(kind), ..resource.has.clone()? })
            });
        NodeView {
            name: config.name.clone(),
            outage: self.state.outage(&config.name).cloned(),
            registered: known.is_some_and(|node| node.incarnation.is_some()),
            software: known.and_then(|node| node.software.clone()),
            responding: heard.responding,
            completing: self
                .state
                .jobs_on(&config.name)
                .any(|job| job.state() == JobState::Completing),
            allocated_cpus: usage.load().cpus,
            allocated_memory_mib: usage.load().memory.0,
            allocated_gpus: usage.gpus().iter().copied().collect(),
            boot_ms: known.and_then(|node| node.booted).map(|time| time.0),
            vitals: heard.vitals,
            attending: heard.attending,
            address: self.state.address_of(&config.name).unwrap_or_default(),
            host: known.map(|node| node.host.clone()).unwrap_or_default(),
            allocated_resources: resources.collect(),
            reserved: begun.peek().is_some(),
            in_maintenance: begun.any(|reservation| is_maintenance(reservation)),
            hardware: known.and_then(|node| node.hardware.clone()),
            comment: known.map(|node| node.comment.clone()).unwrap_or_default(),
            extra: known.map(|node| node.extra.clone()).unwrap_or_default(),
            instance_id: known.map(|node| node.instance_id.clone()).unwrap_or_default(),
            instance_type: known.map(|node| node.instance_type.clone()).unwrap_or_default(),
            power: known.map(|node| node.power.clone()).filter(|power| *power != <_>::default()),
            planned: self
                .planned_nodes
                .get_or_init(|| self.soft_state.planned_nodes(self.state))
                .contains(&index),
            kept_until_ms: self.state.expedited().kept_until(&config.name).map(|until| until.0),
            last_busy_ms: match usage.jobs().next() {
                Some(_) => self.now.0,
                None => self.state.last_busy(index).0,
            },
            reservation,
        }
    }
}

/// Shows an ended job as `sacctmgr modify job` has changed it.
pub fn add_remarks(view: &mut JobView, remarks: JobRemarks) {
    let JobSpec { comment, extra, admin_comment, wckey, .. } = view.spec.get_or_insert_default();
    let texts = [
        (comment, remarks.comment),
        (extra, remarks.extra),
        (admin_comment, remarks.admin_comment),
        (wckey, remarks.wckey),
        (&mut view.system_comment, remarks.system_comment),
    ];
    for (shown, remark) in texts {
        remark.into_iter().for_each(|remark| *shown = remark);
    }
    if let Some(code) = remarks.derived_exit_code {
        (view.derived_exit_code, view.derived_signal) = (code, 0);
    }
}
