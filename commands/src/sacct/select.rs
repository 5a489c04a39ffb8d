//! Which jobs `sacct` shows: the query that it sends, and the few filters that it applies itself.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use jiff::ZonedDateTime;
use muster_client::console::Exit;
use muster_proto::v1::{HistoryQuery, JobFilter, JobState, JobView};
use muster_slurm::shrink;
use muster_slurm::syntax::moment::Direction;
use muster_slurm::syntax::{constraint, hostlist, moment};
use muster_slurm::units::Time;

use crate::accounting::row::state_of;
use crate::queries::names_cluster;
use crate::views::job::DisplayedJob;
use crate::views::states::{JobStateName, LIVE};
use crate::views::step::SlurmStepId;
use crate::views::target::JobSelector;
use crate::views::{no_job, target};

#[derive(Default)]
pub struct SacctSelection {
    pub filter: JobFilter,
    pub all_users: bool,
    pub every_attempt: bool,
    pub no_steps: bool,
    pub states: Vec<&'static JobStateName>,
    /// The start and end times as they were typed.
    pub since: Option<String>,
    pub until: Option<String>,
    pub clusters: Vec<String>,
    pub cpus: Option<RangeInclusive<u64>>,
    pub nodes: Option<RangeInclusive<u64>>,
    pub least_minutes: Option<u32>,
    pub most_minutes: Option<u32>,
    pub associations: Vec<u32>,
    /// Each of these features must appear in a job's constraint.
    pub features: Vec<String>,
    pub flags: Vec<String>,
    pub reasons: Vec<String>,
    /// The selectors of `--jobs`, keyed by the id of the job or array.
    jobs: BTreeMap<u64, Vec<JobSelector>>,
}

/// The period that is asked about. An open end means the cluster's current time, which this host's
/// clock may lag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SacctTimeWindow {
    pub since_ms: Option<i64>,
    pub until_ms: Option<i64>,
}

impl SacctSelection {
    pub fn add_job(&mut self, text: &str) -> Option<()> {
        let target = JobSelector::parse(text)?;
        self.jobs.entry(target.job).or_default().push(target);
        Some(())
    }

    pub fn names_jobs(&self) -> bool {
        !self.jobs.is_empty()
    }

    /// Works out the period as the section "Default time window" of Slurm's manual describes.
    pub fn window(&self, now: &ZonedDateTime) -> Result<SacctTimeWindow, Exit> {
        let parse = |text: &str| {
            let time = moment::parse(text, now, Direction::Past).map_err(|expected| {
                let line = format!("Invalid time specification (pos=0): {text}");
                Exit::silent(1).and_bare(line).and_advice(expected)
            });
            time.map(|time| time.0)
        };
        let since = self.since.as_deref().map(parse).transpose()?;
        let until = self.until.as_deref().map(parse).transpose()?;
        let now_ms = now.timestamp().as_millisecond();
        let (since_ms, until) = match (self.names_jobs(), self.states.is_empty()) {
            (true, true) => (since, until),
            (true, false) => (since, until.or(since)),
            (false, true) => (
                since.or(now.start_of_day().ok().map(|day| day.timestamp().as_millisecond())),
                until,
            ),
            (false, false) => (since.or(Some(now_ms)), until.or(since)),
        };
        if let (Some(start), end) = (since_ms, until.unwrap_or(now_ms))
            && start > end
        {
            let [start, end] = [start, end].map(|time| moment::format(Time(time), now.time_zone()));
            return Err(Exit::error(format!(
                "Start time ({start}) requested is after end time ({end})."
            )));
        }
        // An end time includes the whole of its second.
        Ok(SacctTimeWindow { since_ms, until_ms: until.map(|until| until.saturating_add(999)) })
    }

    pub fn query(&self, window: SacctTimeWindow, uid: u32) -> HistoryQuery {
        let mut filter = self.filter.clone();
        if self.names_jobs() {
            filter = target::narrow(filter, self.jobs.values().flatten());
        }
        filter.states =
            self.states.iter().flat_map(|name| job_states(name)).map(i32::from).collect();
        if self.all_users {
            filter.uids.clear();
        } else if filter.uids.is_empty() && filter.gids.is_empty() && !self.names_jobs() && uid != 0
        {
            filter.uids.push(uid);
        }
        let impossible = !self.states.is_empty() && filter.states.is_empty();
        HistoryQuery {
            filter: Some(if impossible { no_job() } else { filter }),
            since_ms: window.since_ms,
            until_ms: window.until_ms,
            every_attempt: self.every_attempt,
            steps: !self.no_steps,
            excerpt: None,
            without_curves: true,
        }
    }

    /// The records of a job that has outlived nodes, oldest first, as far as they are within the
    /// window and on the nodes that were asked for. Any other job is its own record.
    pub fn records(&self, job: JobView, window: SacctTimeWindow) -> Vec<JobView> {
        if job.losses.is_empty() {
            return vec![job];
        }
        let nodes = BTreeSet::from_iter(hostlist::expand(&self.filter.nodes).unwrap_or_default());
        let is_wanted = |record: &Cow<JobView>| {
            let mut shares = record.allocation.iter().flat_map(|allocation| &allocation.shares);
            window.until_ms.is_none_or(|until_ms| record.submit_ms <= until_ms)
                && record.end_ms.is_none_or(|end_ms| window.since_ms <= Some(end_ms))
                && (nodes.is_empty() || shares.any(|share| nodes.contains(&share.node)))
        };
        let mut records =
            Vec::from_iter(shrink::records(&job).filter(is_wanted).map(Cow::into_owned));
        records.reverse();
        records
    }

    /// Whether the row of this step is asked for. `None` stands for the job's own row.
    pub fn wants(&self, job: &DisplayedJob, step: Option<SlurmStepId>) -> bool {
        let covers = |target: &JobSelector| {
            (target.step.is_none() || target.step == step) && target.names(job.view)
        };
        !self.names_jobs() || self.targets(job).any(covers)
    }

    pub fn shown<'a>(&self, job: DisplayedJob<'a>) -> DisplayedJob<'a> {
        if self.targets(&job).any(|target| target.tasks.is_some()) {
            job.with_task_listed()
        } else {
            job
        }
    }

    /// The selectors that have the id of the job, of its array or of its first component.
    fn targets(&self, job: &DisplayedJob) -> impl Iterator<Item = &JobSelector> {
        let first = job.spec.component.map(|component| component.first);
        let ids = [Some(job.view.id), job.array(), first];
        ids.into_iter().filter_map(|id| self.jobs.get(&id?)).flatten()
    }

    pub fn keeps(&self, job: &DisplayedJob) -> bool {
        let within = |range: &Option<RangeInclusive<u64>>, count: fn(&DisplayedJob) -> u64| {
            range.as_ref().is_none_or(|range| range.contains(&count(job)))
        };
        let limits = self.least_minutes.map(|least| least..=self.most_minutes.unwrap_or(least));
        within(&self.cpus, |job| job.allocated().cpus)
            && within(&self.nodes, |job| job.allocated().nodes)
            && limits.is_none_or(|limits| limits.contains(&job.spec.time_limit_minutes()))
            && (self.clusters.is_empty()
                || self.clusters.iter().any(|c| names_cluster(c, job.cluster)))
            && self
                .features
                .iter()
                .all(|name| constraint::features(&job.resources.constraint).any(|it| it == name))
            && (self.associations.is_empty() || self.associations.contains(&job.spec.association))
            && self
                .flags
                .iter()
                .all(|flag| job.start_flags().any(|it| it.eq_ignore_ascii_case(flag)))
            && (self.reasons.is_empty()
                || self
                    .reasons
                    .iter()
                    .any(|reason| reason.eq_ignore_ascii_case(job.blocking_reason())))
            && self.keeps_state(job)
    }

    /// Filters by state again, since the cluster's filter does not tell a requeued attempt from a
    /// final attempt in the same state.
    fn keeps_state(&self, job: &DisplayedJob) -> bool {
        let passes = |name: &&JobStateName| {
            name.state.is_some_and(|state| LIVE.contains(&state)) || *name == state_of(job)
        };
        self.states.is_empty() || self.states.iter().any(passes)
    }
}

fn job_states(name: &JobStateName) -> Vec<JobState> {
    match name.state {
        Some(JobState::Requeued) => vec![JobState::Requeued, JobState::Failed, JobState::Cancelled],
        Some(JobState::Pending) => vec![JobState::Pending, JobState::SpecialExit],
        state => state.into_iter().collect(),
    }
}
