//! Puts one change to each job that a command picks, a page at a time, splitting arrays where it must.

use std::collections::BTreeMap;
use std::ops::Bound;

use muster_proto::v1::event::Kind;
use muster_proto::v1::{JobFilter, JobRefusal, JobsChanged, Refusal, TasksSplit, User, reply};
use muster_slurm::cost::{Gauge, SLICE, Work, charge};
use muster_slurm::limits::JOBS_PER_COMMAND;
use muster_slurm::refusal::Code;
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::JobId;
use prost::Message;

use super::{Decision, Past};
use crate::access::{Act, permit};
use crate::filter::Filter;
use crate::state::{Job, State};
use crate::view::Sight;

/// A page ends once its events and refusals are this large, or once it has cost a [`SLICE`].
const PAGE_BYTES: usize = 1 << 20;
/// More ranges of tasks in a refusal are given as one.
const RANGES_REFUSED: usize = 4096;

/// What a command does to one job; nothing if the job is already as it should be.
pub(super) type Change = Result<Vec<Kind>, Code>;

/// Who asks, and what is known.
#[derive(Clone, Copy)]
pub(super) struct Asking<'a> {
    pub state: &'a State,
    pub past: &'a Past,
    pub user: &'a User,
}

enum Target<'a> {
    Job(&'a Job),
    /// Something that was named and is not there.
    Absent(JobRefusal),
}

impl<'a> Asking<'a> {
    pub fn may(self, act: Act) -> bool {
        permit(self.state, self.user, act, None).is_ok()
    }

    /// Only a job that the filter names by id is refused aloud.
    pub fn change_jobs(
        self,
        filter: Option<JobFilter>,
        after: u64,
        mut change: impl FnMut(&Job) -> Change,
    ) -> Result<Decision, Refusal> {
        let setup = Gauge::start();
        let (state, filter) = (self.state, Filter::new(filter)?);
        let targets = self.targets(&filter, JobId(after));
        // A long filter is read again for each page, so its pages are longer.
        let (budget, page) = (setup.read().max(SLICE), Gauge::start());

        let (mut events, mut changed) = (Vec::new(), JobsChanged::default());
        let (mut next_id, mut bytes) = (state.next_job_id(), 0);
        for (id, target) in targets {
            let outcome = match target {
                Target::Absent(refusal) => Err(refusal),
                Target::Job(job) if !filter.matches(job) => Ok(Vec::new()),
                Target::Job(job) => self.change_job(job, &filter, &mut next_id, &mut change),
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

    /// Some of a pending job's tasks are changed as the job that they would be if split from it.
    fn change_job(
        self,
        job: &Job,
        filter: &Filter,
        next_id: &mut JobId,
        change: &mut impl FnMut(&Job) -> Change,
    ) -> Result<Vec<Kind>, JobRefusal> {
        let _outer = crate::focus::on(job.family());
        charge(Work::Entry, 1);
        let some = filter.some_tasks(job).filter(|_| job.is_pending());
        let offshoot = some.as_ref().map(|tasks| job.offshoot(*next_id, tasks.clone()));
        let subject = offshoot.as_ref().unwrap_or(job);
        let permitted = permit(self.state, self.user, Act::ChangeJob, Some(job));
        let changed = permitted.map_err(|refusal| refusal.code()).and_then(|()| change(subject));
        let tasks = subject.part.as_ref().map(|part| &part.tasks);
        let mut events = changed.map_err(|code| refusal(job.family(), tasks, code))?;
        // A throttle is the whole array's.
        if let Some(tasks) =
            some.filter(|_| events.iter().any(|it| !matches!(it, Kind::ArrayThrottled(_))))
        {
            let mut paired = job.dependency.iter().flat_map(|awaited| &awaited.paired);
            if paired.any(|other| self.state.dependents().is_fully_paired(*other)) {
                return Err(refusal(job.family(), Some(&tasks), Code::TooLarge));
            }
            let split = TasksSplit { from: job.id().0, job: next_id.0, tasks: tasks.ranges() };
            events.insert(0, Kind::TasksSplit(split));
            next_id.0 += 1;
        }
        self.charge_for_applying(job, &events);
        Ok(events)
    }

    /// Counts ahead what the page's events will cost.
    fn charge_for_applying(self, job: &Job, events: &[Kind]) {
        charge(Work::Job, 2 * events.len());
        if events.iter().any(|event| matches!(event, Kind::JobEnded(_) | Kind::JobRevived(_))) {
            let is_alone = self.state.kin().parts(job.family()).nth(1).is_none();
            let own = job.dependency.as_ref().map_or(0, |awaited| awaited.conditions.len());
            let others = || self.state.dependents().conditions_on(job.family());
            charge(Work::Entry, if is_alone { own + others() } else { 0 });
        }
    }

    /// By id.
    fn targets<'f>(
        self,
        filter: &'f Filter,
        after: JobId,
    ) -> Box<dyn Iterator<Item = (JobId, Target<'f>)> + 'f>
    where
        'a: 'f,
    {
        let Self { state, past, user } = self;
        if !filter.is_named() {
            return Box::new(
                filter.candidates(state, after).map(|job| (job.id(), Target::Job(job))),
            );
        }
        let mut ended_parts = BTreeMap::<_, Vec<_>>::new();
        past.jobs
            .values()
            .for_each(|job| ended_parts.entry(job.family()).or_default().push(job.id()));
        charge(Work::Name, past.jobs.len());
        let find = move |id: JobId| state.job(id).or(past.jobs.get(&id)).map(|job| &**job);
        let sight = Sight::new(state, state, user);
        let ended = past.jobs.range((Bound::Excluded(after), Bound::Unbounded)).map(|(id, _)| *id);
        Box::new(filter.named_ids(state, after, ended).filter_map(move |id| {
            let is_picked = |job: &Job| {
                charge(Work::Name, 1);
                let is_whole = [job.id(), job.family()].iter().any(|id| filter.ids.contains(id));
                sight.sees_job(job) && (is_whole || filter.named_tasks(job).next().is_some())
            };
            if let Some(job) = find(id).filter(|job| is_picked(job)) {
                return Some((id, Target::Job(job)));
            }
            let tasks = filter.tasks.get(&id);
            (tasks.is_some() || filter.ids.contains(&id)).then_some(())?;
            let members = || {
                let ended = ended_parts.get(&id).into_iter().flatten().copied();
                state.kin().parts(id).chain(ended).chain([id]).filter_map(find)
            };
            // The refusal repeats what was named, and so tells nothing of a hidden array or its tasks.
            let code = match members().any(is_picked) {
                true => return None,
                false if members().any(|job| !sight.sees_job(job)) => Code::AccessDenied,
                false => why_absent(state, id, tasks),
            };
            charge(Work::Name, 1);
            Some((id, Target::Absent(refusal(id, tasks, code))))
        }))
    }
}

/// The refusal for a job, or tasks of an array, of which nothing is live.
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
    JobRefusal { job: job.0, code: code.into(), tasks }
}
