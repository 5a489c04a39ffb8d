//! Applies one change to each job that a command picks, a page at a time. An array is split if only
//! some of its tasks are picked.

use std::collections::BTreeMap;
use std::ops::Bound;

use muster_proto::v1::event::Kind;
use muster_proto::v1::{JobFilter, JobRefusal, JobsChanged, Refusal, TasksSplit, User, reply};
use muster_slurm::cost::{CostGauge, SLICE, Work, charge};
use muster_slurm::limits::JOBS_PER_COMMAND;
use muster_slurm::refusal::Code;
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::JobId;
use prost::Message;

use super::Decision;
use super::filter::JobMatcher;
use super::history::EndedJobs;
use crate::facts::Job;
use crate::policy::access::{Permission, permit};
use crate::policy::privacy::PrivacyFilter;
use crate::state::State;

/// A page ends once its events and refusals are this large, or once it has cost a [`SLICE`].
const PAGE_BYTES: usize = 1 << 20;
/// A refusal with more ranges of tasks than this reports them as one range.
pub(super) const RANGES_REFUSED: usize = 4096;

/// The events of a command for one job. They are empty if the job needs no change.
pub(super) type Change = Result<Vec<Kind>, Code>;

/// The caller of a command, with the state and the history that the decision may read.
#[derive(Clone, Copy)]
pub(super) struct CommandContext<'a> {
    pub state: &'a State,
    pub past: &'a EndedJobs,
    pub user: &'a User,
}

enum SelectedJob<'a> {
    Job(&'a Job),
    /// A job or a task that the filter names and that does not exist.
    Absent(JobRefusal),
}

impl<'a> CommandContext<'a> {
    pub fn may(self, act: Permission) -> bool {
        permit(self.state, self.user, act, None).is_ok()
    }

    /// Calls `change` for each picked job with an id above `after`, until the page is full.
    /// Refusals are reported only if the filter names jobs by id.
    pub fn change_jobs(
        self,
        filter: Option<JobFilter>,
        after: u64,
        mut change: impl FnMut(&Job) -> Change,
    ) -> Result<Decision, Refusal> {
        self.change_picked_jobs(filter, after, |_, job| change(job))
    }

    /// As [`Self::change_jobs`]. `change` is also given the id that the job has before any split.
    pub fn change_picked_jobs(
        self,
        filter: Option<JobFilter>,
        after: u64,
        mut change: impl FnMut(JobId, &Job) -> Change,
    ) -> Result<Decision, Refusal> {
        let setup = CostGauge::start();
        let state = self.state;
        let filter = JobMatcher::new(filter)?;
        let targets = self.targets(&filter, JobId(after));
        // A long filter is parsed again for each page, so it gets longer pages.
        let budget = setup.read().max(SLICE);
        let page = CostGauge::start();

        let mut events = Vec::new();
        let through = self.past.through;
        let mut changed =
            JobsChanged { resume_after: through.map(|id| id.0), ..JobsChanged::default() };
        let mut next_id = state.next_job_id();
        let mut bytes = 0;
        for (id, target) in targets.take_while(|(id, _)| through.is_none_or(|last| *id <= last)) {
            let outcome = match target {
                SelectedJob::Absent(refusal) => Err(refusal),
                SelectedJob::Job(job) if !filter.matches(job) => Ok(Vec::new()),
                SelectedJob::Job(job) if self.past.filtered.lacks(job) => {
                    changed.resume_after = Some(id.0 - 1);
                    break;
                }
                SelectedJob::Job(job) => {
                    let mut change = |subject: &Job| {
                        self.past.filtered.admit(id)?;
                        change(id, subject)
                    };
                    let outcome = self.change_job(job, &filter, &mut next_id, &mut change);
                    self.past.filtered.report(job, &filter, outcome, &mut changed)
                }
            };
            match outcome {
                Ok(caused) => {
                    changed.count += u32::from(!caused.is_empty());
                    bytes += caused.iter().map(Kind::encoded_len).sum::<usize>();
                    events.extend(caused);
                }
                Err(refusal) if filter.is_named() => {
                    bytes += refusal.encoded_len();
                    changed.refusals.push(refusal);
                }
                Err(_) => {}
            }
            let count = events.len() + changed.refusals.len();
            if count >= JOBS_PER_COMMAND || bytes >= PAGE_BYTES || page.read() >= budget {
                changed.resume_after = Some(id.0);
                break;
            }
        }
        Ok(Decision { events, result: reply::Result::JobsChanged(changed) })
    }

    /// If only some tasks of a pending job are picked, `change` sees the job that they become when
    /// split off.
    fn change_job(
        self,
        job: &Job,
        filter: &JobMatcher,
        next_id: &mut JobId,
        change: &mut impl FnMut(&Job) -> Change,
    ) -> Result<Vec<Kind>, JobRefusal> {
        let _outer = crate::index::focus::on(job.submitted_id());
        charge(Work::Entry, 1);
        let some = filter.some_tasks(job).filter(|_| job.is_pending());
        let split_off = some.as_ref().map(|tasks| job.split_off(*next_id, tasks.clone()));
        let subject = split_off.as_ref().unwrap_or(job);
        let permitted = permit(self.state, self.user, Permission::ChangeJob, Some(job));
        let changed = permitted.map_err(|refusal| refusal.code()).and_then(|()| change(subject));
        let tasks = subject.part.as_ref().map(|part| &part.tasks);
        let mut events = changed.map_err(|code| refusal(job.submitted_id(), tasks, code))?;
        // A throttle applies to the whole array, so it needs no split.
        if let Some(tasks) =
            some.filter(|_| events.iter().any(|event| !matches!(event, Kind::ArrayThrottled(_))))
        {
            let mut paired = job.dependency.iter().flat_map(|awaited| &awaited.paired);
            if paired.any(|other| self.state.is_fully_paired(*other)) {
                return Err(refusal(job.submitted_id(), Some(&tasks), Code::TooLarge));
            }
            let split = TasksSplit { from: job.id().0, job: next_id.0, tasks: tasks.ranges() };
            events.insert(0, Kind::TasksSplit(split));
            next_id.0 += 1;
        }
        self.charge_for_applying(job, &events);
        Ok(events)
    }

    /// Charges the page now for the later cost of applying its events.
    fn charge_for_applying(self, job: &Job, events: &[Kind]) {
        charge(Work::Job, 2 * events.len());
        if events.iter().any(|event| matches!(event, Kind::JobEnded(_) | Kind::JobRevived(_))) {
            let is_alone = self.state.array_parts().parts(job.submitted_id()).nth(1).is_none();
            let own = job.dependency.as_ref().map_or(0, |awaited| awaited.conditions.len());
            let others = || self.state.conditions_on(job.submitted_id());
            charge(Work::Entry, if is_alone { own + others() } else { 0 });
        }
    }

    /// The jobs that the filter may pick, in ascending order of id.
    fn targets<'f>(
        self,
        filter: &'f JobMatcher,
        after: JobId,
    ) -> Box<dyn Iterator<Item = (JobId, SelectedJob<'f>)> + 'f>
    where
        'a: 'f,
    {
        let Self { state, past, user } = self;
        if !filter.is_named() {
            return Box::new(
                filter.candidates(state, after).map(|job| (job.id(), SelectedJob::Job(job))),
            );
        }
        let mut ended_parts = BTreeMap::<_, Vec<_>>::new();
        past.jobs
            .values()
            .for_each(|job| ended_parts.entry(job.submitted_id()).or_default().push(job.id()));
        charge(Work::Name, past.jobs.len());
        let find = move |id: JobId| state.job(id).or(past.jobs.get(&id)).map(|job| &**job);
        let privacy = PrivacyFilter::new(state, state, user);
        let ended = past.jobs.range((Bound::Excluded(after), Bound::Unbounded)).map(|(id, _)| *id);
        Box::new(filter.named_ids(state, after, ended).filter_map(move |id| {
            let is_picked = |job: &Job| {
                charge(Work::Name, 1);
                privacy.sees_job(job)
                    && (filter.names_whole(job) || filter.named_tasks(job).next().is_some())
            };
            if let Some(job) = find(id).filter(|job| is_picked(job)) {
                return Some((id, SelectedJob::Job(job)));
            }
            let tasks = filter.tasks.get(&id);
            (tasks.is_some() || filter.ids.contains(&id)).then_some(())?;
            let members = || {
                let ended = ended_parts.get(&id).into_iter().flatten().copied();
                state.array_parts().parts(id).chain(ended).chain([id]).filter_map(find)
            };
            // The refusal only repeats what was named, and so reveals nothing about a hidden array
            // or its tasks.
            let code = match members().any(is_picked) {
                true => return None,
                false if members().any(|job| !privacy.sees_job(job)) => Code::AccessDenied,
                false => why_absent(state, id, tasks),
            };
            charge(Work::Name, 1);
            Some((id, SelectedJob::Absent(refusal(id, tasks, code))))
        }))
    }
}

/// The refusal for a job, or for tasks of an array, that is not live.
pub(super) fn why_absent(state: &State, id: JobId, tasks: Option<&TaskSet>) -> Code {
    let existed = match state.array(id).zip(tasks) {
        Some((array, tasks)) => array.tasks.common(tasks).next().is_some(),
        None => state.has_issued(id) && state.job(id).is_none(),
    };
    if existed { Code::AlreadyEnded } else { Code::InvalidJobId }
}

fn refusal(job: JobId, tasks: Option<&TaskSet>, code: Code) -> JobRefusal {
    let mut tasks = tasks.map(TaskSet::ranges).unwrap_or_default();
    muster_slurm::refusal::span(&mut tasks, RANGES_REFUSED);
    JobRefusal { job: job.0, code: code.into(), tasks, ..JobRefusal::default() }
}
