//! Puts one change to each job that a command picks, a page at a time, splitting arrays where it must.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::event::Kind;
use muster_proto::v1::{JobFilter, JobRefusal, JobsChanged, Refusal, TasksSplit, User, reply};

use super::{Decision, Past};
use crate::access::{Act, permit};
use crate::filter::Filter;
use crate::limits::JOBS_PER_COMMAND;
use crate::refusal::Code;
use crate::state::{Job, State};
use crate::tasks::TaskSet;
use crate::units::JobId;
use crate::view::Sight;

/// A page ends once its events are this large.
const PAGE_BYTES: usize = 1 << 20;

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
        let (state, filter) = (self.state, Filter::new(filter)?);
        let matching = (!filter.is_named()).then(|| filter.candidates(state, JobId(after)));
        let matching = matching.into_iter().flatten().map(|job| (job.id(), Target::Job(job)));
        let named = self.named(&filter).into_iter().filter(|(id, _)| id.0 > after);

        let (mut events, mut changed) = (Vec::new(), JobsChanged::default());
        let (mut next_id, mut bytes) = (state.next_job_id(), 0);
        for (id, target) in named.chain(matching) {
            match target {
                Target::Absent(refusal) => changed.refusals.push(refusal),
                Target::Job(job) if !filter.matches(job) => {}
                Target::Job(job) => {
                    match self.change_job(job, &filter, &mut next_id, &mut change) {
                        Ok(caused) => {
                            changed.count += u32::from(!caused.is_empty());
                            bytes += caused.iter().map(Kind::encoded_len).sum::<usize>();
                            events.extend(caused);
                        }
                        Err(refusal) => {
                            changed.refusals.extend(filter.is_named().then_some(refusal))
                        }
                    }
                }
            }
            if events.len() + changed.refusals.len() >= JOBS_PER_COMMAND || bytes >= PAGE_BYTES {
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
            let split = TasksSplit { from: job.id().0, job: next_id.0, tasks: tasks.ranges() };
            events.insert(0, Kind::TasksSplit(split));
            next_id.0 += 1;
        }
        Ok(events)
    }

    fn named(self, filter: &Filter) -> BTreeMap<JobId, Target<'a>> {
        let state = self.state;
        if !filter.is_named() {
            return BTreeMap::new();
        }
        let ended = self.past.jobs.values().filter(|job| state.job(job.id()).is_none());
        let (mut targets, mut found) = (BTreeMap::new(), BTreeSet::new());
        let sight = Sight::new(state, state, self.user);
        // Their refusals repeat what was named, and so tell nothing of an array or its tasks.
        let mut hidden = BTreeSet::new();
        for job in filter.candidates(state, JobId(0)).chain(ended) {
            let names = [job.id(), job.family()];
            if !sight.sees_job(job) {
                hidden.extend(names);
            } else if names.iter().any(|id| filter.ids.contains(id))
                || filter.named_tasks(job).next().is_some()
            {
                found.extend(names);
                targets.insert(job.id(), Target::Job(job));
            }
        }
        let some = filter.tasks.iter().map(|(array, tasks)| (*array, Some(tasks)));
        for (id, tasks) in filter.ids.iter().map(|id| (*id, None)).chain(some) {
            if !found.contains(&id) {
                let code = match hidden.contains(&id) {
                    true => Code::AccessDenied,
                    false => why_absent(state, id, tasks),
                };
                targets.insert(id, Target::Absent(refusal(id, tasks, code)));
            }
        }
        targets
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
    JobRefusal {
        job: job.0,
        code: code.into(),
        tasks: tasks.map(TaskSet::ranges).unwrap_or_default(),
    }
}
