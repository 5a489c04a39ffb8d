//! What readers are shown. Reasons and priorities are worked out here, when read, and never stored.

mod directory;
mod excerpt;
mod explain;
mod given_lists;
mod reason;
mod redact;
mod sight;
mod smaller;
mod trial;
mod window;

pub use excerpt::Search;
use imbl::OrdMap;
use muster_proto::v1::{
    Counted, Forecast, Hold, JobState, JobView, NodeView, PartitionConfig, PriorityView, StepView,
    Vitals,
};
use muster_slurm::units::{JobId, StepId, Time};
pub use reason::Findings;
use reason::Reasons;
pub use redact::{as_its_owner_named_it, redact_order};
pub use sight::Sight;
pub use trial::trial;
pub use window::Window;

use crate::policy::billing::Bill;
use crate::policy::priority;
use crate::schedule::reserved::is_maintenance;
use crate::schedule::{Demand, Forecasts, Plan, Wait, dependency, wait};
use crate::state::{Job, NodeIndex, State};

/// What the leader knows that is not in the log.
#[derive(Clone, Default)]
pub struct Outlook {
    pub presence: Presence,
    pub forecasts: Forecasts,
}

impl Outlook {
    /// For a moment of the past. Heartbeats are not logged, so a node responds from when it first spoke,
    /// except while it is down for its silence.
    pub fn assumed(state: &State) -> Self {
        let heard = |name: &String| {
            let has_spoken = state.node(name).is_some_and(|node| node.incarnation.is_some());
            let responding = has_spoken && !state.outage(name).is_some_and(|it| it.silent);
            (name.clone(), Heard { attending: responding, responding, vitals: None })
        };
        let presence = state.config().nodes.iter().map(|node| heard(&node.name)).collect();
        Self { presence, ..Self::default() }
    }

    pub fn responds(&self, node: &str) -> bool {
        self.presence.get(node).is_some_and(|heard| heard.responding)
    }

    /// With a fresh plan, which ends with `last` however far back in line it is.
    pub fn replanned(&self, state: &State, now: Time, last: Option<JobId>) -> Self {
        let mut state = state.clone();
        state.advance(now);
        let forecasts = Plan::new(&state, |node| self.responds(node), last).forecasts;
        Self { presence: self.presence.clone(), forecasts }
    }
}

/// What the leader has heard from each node.
pub type Presence = OrdMap<String, Heard>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Heard {
    pub attending: bool,
    pub responding: bool,
    pub vitals: Option<Vitals>,
}

/// Which of a job's steps are shown.
#[derive(Clone, Copy)]
pub enum Steps {
    None,
    One(StepId),
    Running,
    All,
}

impl Steps {
    /// By id, beginning with `first`.
    pub fn of(self, job: &Job, first: StepId) -> impl Iterator<Item = StepView> {
        let next = move |from: StepId| {
            let run = job.run()?;
            let running = || run.steps.range(from..).next().map(|(id, _)| *id);
            let past = || run.past_steps.range(from..).next().map(|(id, _)| *id);
            match self {
                Self::None => None,
                Self::One(id) => Some(id).filter(|id| *id >= from),
                Self::Running => running(),
                Self::All => running().into_iter().chain(past()).min(),
            }
        };
        let ids = std::iter::successors(next(first), move |id| next(StepId(id.0.checked_add(1)?)));
        ids.filter_map(|id| {
            let running = job.run()?.steps.get(&id).map(|step| step.view(id));
            running.or_else(|| Some((**job.run()?.past_steps.get(&id)?).clone()))
        })
    }
}

/// Shows jobs and nodes of one state.
pub struct Viewer<'a> {
    state: &'a State,
    outlook: &'a Outlook,
    now: Time,
    reasons: Reasons<'a>,
}

impl<'a> Viewer<'a> {
    /// `now` may be later than the state's last batch.
    pub fn new(state: &'a State, outlook: &'a Outlook, now: Time) -> Self {
        Self { state, outlook, now, reasons: Reasons::new(state, &outlook.presence, now) }
    }

    /// For a list that is shown a page at a time, each by a viewer of the same state, outlook and time.
    pub fn swap_findings(&mut self, findings: &mut Findings) {
        std::mem::swap(&mut self.reasons.findings, findings);
    }

    pub fn job(&mut self, job: &Job, steps: Steps) -> JobView {
        let (run, end) = (job.run(), job.end());
        let waiting = job.is_pending().then(|| wait(self.state, job));
        let eligible = match waiting {
            Some(Ok(ready)) => Some(ready.since),
            Some(Err(Wait::Dependency(until))) => until,
            Some(Err(_)) => job.eligible,
            None => job.past_eligibility(),
        };
        let suspension = run.map(|run| run.suspension).unwrap_or_default();
        let (state, preemption) = (self.state, run.and_then(|run| run.preemption));
        let first = job.partitions().first().and_then(|name| state.layout().find_partition(name));
        let demand = Demand::anywhere(&job.spec, &PartitionConfig::default(), state);
        // A job's age counts until it starts.
        let since =
            self.now - run.map_or(self.now, |run| run.started).since(eligible.unwrap_or(self.now));
        let score = first
            .map(|it| self.reasons.findings.priorities.score(state, &job.spec, &demand, it, since));
        let recorded_priority = job.recorded_priority();
        let settled = recorded_priority.map(|recorded| job.spec.priority.unwrap_or(recorded));
        let priority = settled.or(score.map(priority::shown));
        let (spec, dependency) = match self.reasons.findings.lists.shorten(job) {
            Some(short) => (short, String::new()),
            None => ((*job.spec).clone(), dependency::describe(state, job)),
        };
        JobView {
            id: job.id().0,
            attempt: job.attempt.number,
            owner: Some(job.owner.clone()),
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
            stop: end.map_or(run.and_then(|run| run.progress.stop.clone()), |end| end.stop.clone()),
            outcome: end.and_then(|end| end.outcome.clone()),
            requeued: end.is_some_and(|end| end.requeued),
            steps: steps.of(job, StepId(0)).collect(),
            revision: job.revision,
            derived_exit_code: run.map_or(0, |run| run.derived_exit().0),
            derived_signal: run.map_or(0, |run| run.derived_exit().1),
            tasks: job.part.as_deref().map(Into::into),
            throttle: self.state.array(job.family()).map_or(0, |array| array.throttle),
            dependency,
            forecast: waiting.and_then(|waiting| self.forecast(job, waiting.err())),
            suspended_ms: suspension.total(end.map_or(self.now, |end| end.at)).as_millis() as u64,
            suspend_ms: suspension.changed.map(|time| time.0),
            backfilled: run.is_some_and(|run| run.was_backfilled),
            requested_billing_millionths: Bill::least(state, &job.spec, &demand, first)
                .billing_millionths,
            preempt_ms: preemption.map(|preemption| preemption.at.0),
            preempted_by: preemption.map_or(0, |preemption| preemption.by.0),
            priorities: Vec::new(),
            imported: job.is_imported(),
            why: String::new(),
            is_continuation: false,
        }
    }

    /// For a job that waits only for its turn, what makes up its priority in each of its partitions.
    pub fn priorities(&self, job: &Job) -> Vec<PriorityView> {
        let state = self.state;
        let Some(ready) = job.is_pending().then(|| wait(state, job).ok()).flatten() else {
            return Vec::new();
        };
        let partitions =
            job.partitions().iter().filter_map(|name| state.layout().find_partition(name));
        let views = partitions.map(|partition| {
            let demand = Demand::new(&job.spec, &partition.config, state);
            self.reasons.findings.priorities.view(state, &job.spec, &demand, partition, ready.since)
        });
        views.collect()
    }

    fn forecast(&self, job: &Job, wait: Option<Wait>) -> Option<Forecast> {
        let at = |time: Time| Forecast { start_ms: time.0, ..Forecast::default() };
        let forecast = match wait {
            None => self.outlook.forecasts.get(&job.id()).cloned(),
            Some(wait) => wait.until().map(at),
        };
        forecast
            .map(|forecast| Forecast { start_ms: forecast.start_ms.max(self.now.0), ..forecast })
    }

    pub fn licenses_used(&self) -> Vec<Counted> {
        let (all, used) = (self.state.config().licenses.iter(), self.state.licenses_in_use());
        all.enumerate()
            .map(|(index, it)| Counted { count: used.count(index), ..it.clone() })
            .collect()
    }

    pub fn node(&self, index: NodeIndex) -> NodeView {
        let config = self.state.layout().node(index);
        let (known, usage) = (self.state.node(&config.name), self.state.usage(index));
        let heard = self.outlook.presence.get(&config.name).copied().unwrap_or_default();
        let reservations = self.state.reservations_on(index).iter();
        let mut begun = reservations.filter(|it| it.start_ms <= self.now.0).peekable();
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
        }
    }
}
