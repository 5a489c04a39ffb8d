//! Gathers the affected jobs, and folds them into the bounded lists of a rehearsal's answer.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use muster_proto::v1::affected_jobs::Effect;
use muster_proto::v1::{AffectedJob, AffectedJobs};
use muster_slurm::syntax::array;
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::JobId;

use super::job_set::NamedJob;
use crate::facts::Job;
use crate::state::State;

/// Each detail has its own limit, so that a common reason does not hide a rare one.
const ROWS_PER_DETAIL: usize = 50;
const ROWS_PER_EFFECT: usize = 1000;
/// The longest name, and the longest list of tasks, that is given whole.
const TEXT_BYTES: usize = 64;
/// A pending reason may end in a host list.
const DETAIL_BYTES: usize = 256;

/// A job's place in its queue, without the commands and with them.
#[derive(Clone, Copy, Default)]
pub(super) struct PlaceChange {
    pub before: u64,
    pub after: u64,
}

pub(super) struct RehearsalReport<'a> {
    snapshot: &'a State,
    lists: BTreeMap<Effect, EffectList>,
}

#[derive(Default)]
struct EffectList {
    count: u64,
    hidden: u64,
    by_detail: BTreeMap<String, BTreeMap<JobId, (NamedJob, PlaceChange)>>,
}

impl<'a> RehearsalReport<'a> {
    pub fn new(snapshot: &'a State) -> Self {
        Self { snapshot, lists: BTreeMap::new() }
    }

    /// Counts a job without listing it.
    pub fn count(&mut self, effect: Effect, job: &NamedJob) {
        let list = self.lists.entry(effect).or_default();
        list.count += u64::from(job.count());
        list.hidden += if job.is_hidden { job.count().into() } else { 0 };
    }

    pub fn add(&mut self, effect: Effect, detail: &str, job: NamedJob) {
        self.add_move(effect, detail, job, PlaceChange::default());
    }

    /// An array has the places of its first part to be added.
    pub fn add_move(&mut self, effect: Effect, detail: &str, job: NamedJob, places: PlaceChange) {
        self.count(effect, &job);
        if !job.is_hidden {
            let rows = self.lists.entry(effect).or_default().by_detail.entry(detail.into());
            let row = rows.or_default().entry(job.id);
            row.and_modify(|(known, _)| known.add(&job)).or_insert((job, places));
        }
    }

    pub fn finish(self) -> Vec<AffectedJobs> {
        let snapshot = self.snapshot;
        let affected = |(effect, list): (Effect, EffectList)| {
            let rows = list.by_detail.into_iter().flat_map(|(detail, rows)| {
                let mut rows = Vec::from_iter(rows.into_values());
                rows.sort_by_key(|(_, places)| Reverse(places.before.abs_diff(places.after)));
                let first = rows.into_iter().take(ROWS_PER_DETAIL);
                first.filter_map(move |(job, places)| row(snapshot, &job, &detail, places))
            });
            let jobs = rows.take(ROWS_PER_EFFECT).collect();
            AffectedJobs { effect: effect.into(), count: list.count, hidden: list.hidden, jobs }
        };
        self.lists.into_iter().map(affected).collect()
    }
}

fn row(snapshot: &State, named: &NamedJob, detail: &str, at: PlaceChange) -> Option<AffectedJob> {
    let job = find(snapshot, named)?;
    let id = match (&named.tasks, job.spec.component) {
        (Some(tasks), _) => format!("{}_{}", named.id, indexes(tasks)),
        (None, Some(component)) => format!("{}+{}", component.first, component.offset),
        (None, None) => named.id.to_string(),
    };
    let name = job.labels.name();
    Some(AffectedJob {
        id,
        count: named.count(),
        user: job.owner.name.clone(),
        name: name[..name.floor_char_boundary(TEXT_BYTES)].into(),
        detail: detail[..detail.floor_char_boundary(DETAIL_BYTES)].into(),
        place_before: at.before,
        place_after: at.after,
    })
}

/// The job itself, or the part of its array that has the first of the tasks.
fn find<'a>(snapshot: &'a State, named: &NamedJob) -> Option<&'a Job> {
    let Some(first) = named.tasks.as_ref().and_then(TaskSet::first) else {
        return snapshot.job(named.id).map(|job| &**job);
    };
    let parts = snapshot.array_parts().parts(named.id).filter_map(|id| snapshot.job(id));
    parts.map(|job| &**job).find(|job| job.part.as_ref().is_some_and(|it| it.tasks.contains(first)))
}

fn indexes(tasks: &TaskSet) -> String {
    let all = array::format(tasks);
    match all.get(..TEXT_BYTES).and_then(|start| start.rsplit_once(',')) {
        Some((start, _)) if all.len() > TEXT_BYTES => format!("[{start},...]"),
        _ if tasks.len() == 1 => all,
        _ => format!("[{all}]"),
    }
}
