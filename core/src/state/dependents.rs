//! The verdict on each condition that a live job waits for, kept up to date as others start and end. So
//! a change costs the conditions that name what changed, and only a job whose whole verdict changes is
//! filed again.

use std::collections::BTreeSet;

use imbl::{OrdMap, OrdSet};
use muster_proto::v1::Condition;
use muster_slurm::cost::{Work, charge};
use muster_slurm::limits::PAIRED_JOBS;
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{JobId, Time};

use super::awaited::{Awaited, AwaitedId, pairs_tasks};
use super::{Fate, Job, State, Tally};
use crate::schedule::dependency::{Verdict, judge};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Dependents {
    /// The jobs that have each dependency: one, or the pending parts of an array.
    holders: OrdSet<(AwaitedId, JobId)>,
    /// Those on counterparts differ from task to task. They stay open here, and are in no count.
    verdicts: OrdMap<Key, Verdict>,
    counts: OrdMap<AwaitedId, Counts>,
    /// How many of a dependency's conditions are met from each time on.
    met: OrdMap<(AwaitedId, Time), u32>,
    /// What each awaited job or array had come to when its conditions were last judged.
    fates: OrdMap<JobId, Fate>,
}

/// One condition of one dependency.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    job: JobId,
    subject: Subject,
    of: AwaitedId,
    kind: i32,
    delay_minutes: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Whole,
    Task(u32),
    Counterparts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Counts {
    any: bool,
    open: u32,
    failed: u32,
}

impl Key {
    fn all(awaited: &Awaited) -> impl Iterator<Item = Self> {
        awaited.conditions.iter().filter(|condition| condition.job != 0).map(|condition| {
            let is_paired = !awaited.paired.is_empty() && pairs_tasks(condition);
            let subject = match condition.task {
                Some(task) => Subject::Task(task),
                None if is_paired => Subject::Counterparts,
                None => Subject::Whole,
            };
            let Condition { job, kind, delay_minutes, .. } = *condition;
            Self { job: JobId(job), subject, of: awaited.id, kind, delay_minutes }
        })
    }

    fn judge(self, state: &State) -> Verdict {
        let Self { job, kind, delay_minutes, .. } = self;
        let task = match self.subject {
            Subject::Whole => None,
            Subject::Task(task) => Some(task),
            Subject::Counterparts => return Verdict::Open,
        };
        judge(&Condition { job: job.0, task, kind, delay_minutes }, state.fate(job, task))
    }
}

impl Dependents {
    pub fn is_awaited(&self, job: JobId) -> bool {
        self.fates.contains_key(&job)
    }

    /// How many conditions name a job or an array.
    pub fn conditions_on(&self, job: JobId) -> usize {
        self.keys(job, Subject::Whole, Subject::Counterparts).count()
    }

    /// The jobs whose tasks wait for this one's.
    pub fn paired_with(&self, job: JobId) -> impl Iterator<Item = JobId> {
        let keys = self.keys(job, Subject::Counterparts, Subject::Counterparts);
        keys.flat_map(|key| self.holders(key.of)).inspect(|_| charge(Work::Glance, 1))
    }

    /// Whether as many arrays wait for this job by `aftercorr` as may.
    pub fn is_fully_paired(&self, job: JobId) -> bool {
        self.paired_with(job).count() >= PAIRED_JOBS
    }

    /// On the conditions that are the same for every task, other than `singleton`.
    pub(crate) fn verdict(&self, id: AwaitedId) -> Verdict {
        let Counts { any, open, failed } = self.counts.get(&id).copied().unwrap_or_default();
        let met = self.met.range((id, Time(i64::MIN))..=(id, Time(i64::MAX)));
        let mut times = met.map(|((_, time), _)| *time);
        match any {
            true if let Some(first) = times.next() => Verdict::Met(first),
            false if failed > 0 => Verdict::Failed,
            _ if open > 0 => Verdict::Open,
            true => Verdict::Failed,
            false => Verdict::Met(times.next_back().unwrap_or_default()),
        }
    }

    fn keys(&self, job: JobId, first: Subject, last: Subject) -> impl Iterator<Item = Key> {
        let from =
            Key { job, subject: first, of: AwaitedId::FIRST, kind: i32::MIN, delay_minutes: 0 };
        let keys = self.verdicts.range(from..).map(|(key, _)| *key);
        keys.take_while(move |key| key.job == job && key.subject <= last)
    }

    fn holders(&self, id: AwaitedId) -> impl Iterator<Item = JobId> {
        self.holders.range((id, JobId(0))..=(id, JobId(u64::MAX))).map(|(_, job)| *job)
    }

    /// `None` removes the condition.
    fn set(&mut self, key: Key, verdict: Option<Verdict>) {
        charge(Work::Entry, 1);
        let old = match verdict {
            Some(verdict) => self.verdicts.insert(key, verdict),
            None => self.verdicts.remove(&key),
        };
        if key.subject != Subject::Counterparts {
            old.into_iter().for_each(|old| self.count(key.of, old, -1));
            verdict.into_iter().for_each(|new| self.count(key.of, new, 1));
        }
    }

    fn count(&mut self, id: AwaitedId, verdict: Verdict, more: i32) {
        let count = match verdict {
            Verdict::Met(time) => self.met.entry((id, time)).or_default(),
            Verdict::Open => &mut self.counts[&id].open,
            Verdict::Failed => &mut self.counts[&id].failed,
        };
        *count = count.saturating_add_signed(more);
        if let (Verdict::Met(time), 0) = (verdict, *count) {
            self.met.remove(&(id, time));
        }
    }
}

impl State {
    pub(super) fn add_dependent(&mut self, job: &Job) {
        let Some(awaited) = &job.dependency else { return };
        let dependents = &mut self.index.dependents;
        dependents.holders.insert((awaited.id, job.id()));
        if dependents.counts.contains_key(&awaited.id) {
            return;
        }
        dependents.counts.insert(awaited.id, Counts { any: awaited.any, ..Counts::default() });
        for key in Key::all(awaited) {
            let (verdict, fate) = (key.judge(self), self.fate(key.job, None));
            self.index.dependents.set(key, Some(verdict));
            self.index.dependents.fates.entry(key.job).or_insert(fate);
        }
    }

    /// Its conditions stay until [`forget_dependency`](Self::forget_dependency).
    pub(super) fn remove_dependent(&mut self, job: &Job) {
        if let Some(awaited) = &job.dependency {
            self.index.dependents.holders.remove(&(awaited.id, job.id()));
        }
    }

    /// If no job has it any more. The tallies that only it needed go too.
    pub(super) fn forget_dependency(&mut self, awaited: &Awaited) {
        let dependents = &mut self.index.dependents;
        if dependents.holders(awaited.id).next().is_some() {
            return;
        }
        for key in Key::all(awaited) {
            dependents.set(key, None);
            if dependents.keys(key.job, Subject::Whole, Subject::Counterparts).next().is_none() {
                dependents.fates.remove(&key.job);
            }
        }
        dependents.counts.remove(&awaited.id);
        awaited.jobs().for_each(|job| self.drop_tally(job));
    }

    /// If it is over, and nobody waits for it.
    pub(super) fn drop_tally(&mut self, id: JobId) {
        if self.tally(id).is_some_and(Tally::is_over) && !self.dependents().is_awaited(id) {
            self.facts.tallies.remove(&id);
        }
    }

    /// Judges again what depends on a job that has just started, ended or been revived.
    pub(super) fn rejudge(&mut self, job: &Job) {
        let (family, dependents) = (job.family(), self.dependents());
        let Some(&before) = dependents.fates.get(&family) else { return };
        let (fate, tasks) = (self.fate(family, None), job.part.as_ref().map(|part| &part.tasks));

        let mut keys = Vec::new();
        if fate != before {
            keys.extend(dependents.keys(family, Subject::Whole, Subject::Whole));
        }
        if let Some((first, last)) = tasks.and_then(|tasks| tasks.first().zip(tasks.last())) {
            keys.extend(dependents.keys(family, Subject::Task(first), Subject::Task(last)));
        }
        let mut swayed = BTreeSet::new();
        if job.running().is_none() {
            swayed.extend(self.swayed_counterparts(family, tasks.filter(|_| fate == before)));
        }
        self.index.dependents.fates.insert(family, fate);
        for key in keys {
            let (verdict, before) = (key.judge(self), self.dependents().verdict(key.of));
            let dependents = &mut self.index.dependents;
            dependents.set(key, Some(verdict));
            if dependents.verdict(key.of) != before {
                swayed.extend(dependents.holders(key.of));
            }
        }
        self.index.rejudgements += u64::from(!swayed.is_empty());
        self.refile(swayed);
    }

    /// Those that have one of these tasks, or with `None` all. The time from which a job is in line
    /// moves with any counterpart's end.
    fn swayed_counterparts(
        &self,
        array: JobId,
        tasks: Option<&TaskSet>,
    ) -> impl Iterator<Item = JobId> {
        self.dependents().paired_with(array).filter(move |id| {
            let both = tasks.zip(self.job(*id).and_then(|job| job.part.as_ref()));
            both.is_none_or(|(tasks, part)| part.tasks.common(tasks).next().is_some())
                || self.index.is_queued(*id)
        })
    }
}
