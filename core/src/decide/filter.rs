//! Picks jobs by a `JobFilter`, for commands and queries alike.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::ops::Bound;
use std::sync::Arc;

use muster_proto::v1::{Component, JobFilter, JobState, Refusal, Share, Tasks};
use muster_slurm::cost::{Work, charge};
use muster_slurm::limits::{ARRAY_SIZE, FILTER_ENTRIES};
use muster_slurm::refusal::{Code, refuse, refuse_with};
use muster_slurm::shrink::lost_shares;
use muster_slurm::syntax::hostlist;
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{JobId, Uid};

use crate::facts::Job;
use crate::state::State;

/// A checked `JobFilter`, in a form that is quick to test against each job.
pub struct JobMatcher {
    /// Ids of jobs, of components and of whole arrays.
    pub ids: BTreeSet<JobId>,
    /// The named tasks of each array.
    pub tasks: BTreeMap<JobId, TaskSet>,
    pub states: BTreeSet<JobState>,
    /// Those of `ids` that were named only as components, each with the id of its first component.
    components: BTreeMap<JobId, JobId>,
    uids: BTreeSet<Uid>,
    gids: BTreeSet<u32>,
    names: BTreeSet<String>,
    partitions: BTreeSet<String>,
    accounts: BTreeSet<String>,
    qos: BTreeSet<String>,
    nodes: BTreeSet<String>,
    wckeys: BTreeSet<String>,
    reservations: BTreeSet<String>,
    licenses: BTreeSet<String>,
}

impl JobMatcher {
    pub fn new(filter: Option<JobFilter>) -> Result<Self, Refusal> {
        let filter = filter.unwrap_or_default();
        let nodes = hostlist::expand(&filter.nodes)
            .map_err(|error| refuse_with(Code::InvalidNodeName, error.to_string()))?;
        let mut ids = set(filter.ids, JobId)?;
        let with_first =
            |it: Component| (JobId(it.first.saturating_add(it.offset.into())), JobId(it.first));
        let mut components = BTreeMap::from_iter(set(filter.components, with_first)?);
        components.retain(|id, _| ids.insert(*id));
        Ok(Self {
            ids,
            components,
            // A state that this build does not know stays in the set, and matches nothing.
            states: set(filter.states, |state| state.try_into().unwrap_or_default())?,
            tasks: tasks(&filter.tasks)?,
            uids: set(filter.uids, Uid)?,
            gids: set(filter.gids, u32::from)?,
            names: set(filter.names, String::from)?,
            partitions: set(filter.partitions, String::from)?,
            accounts: set(filter.accounts, |account| account.to_ascii_lowercase())?,
            qos: set(filter.qos, |qos| qos.to_ascii_lowercase())?,
            nodes: set(nodes, String::from)?,
            wckeys: set(filter.wckeys, String::from)?,
            reservations: set(filter.reservations, String::from)?,
            licenses: set(filter.licenses, String::from)?,
        })
    }

    /// Whether the filter names jobs or tasks by id.
    pub fn is_named(&self) -> bool {
        !self.ids.is_empty() || !self.tasks.is_empty()
    }

    pub fn matches(&self, job: &Job) -> bool {
        let shares = job.run().into_iter().flat_map(|run| &run.allocation.shares);
        allows(&self.states, [&job.state()]) && self.matches_on(job, shares)
    }

    /// Whether the job matches in any state, and with the nodes that it has lost.
    pub fn has_matched(&self, job: &Job) -> bool {
        let shares = job.run().into_iter().flat_map(|run| {
            run.allocation.shares.iter().chain(run.losses.iter().flat_map(|it| lost_shares(it)))
        });
        self.matches_on(job, shares)
    }

    fn matches_on<'a>(&self, job: &Job, nodes: impl Iterator<Item = &'a Share>) -> bool {
        charge(Work::Glance, 2);
        (self.names_whole(job) || self.named_tasks(job).next().is_some())
            && allows(&self.uids, [&job.uid()])
            && allows(&self.gids, [&job.owner.gid])
            && (self.names.is_empty() || self.names.contains(job.labels.name()))
            && allows(&self.partitions, job.partitions())
            && allows(&self.accounts, [&job.spec.account])
            && allows(&self.qos, [&job.spec.qos])
            && allows(&self.wckeys, [&job.spec.wckey])
            && allows(&self.reservations, [&job.spec.reservation])
            && allows(&self.licenses, job.spec.licenses.iter().map(|license| &license.name))
            && allows(&self.nodes, nodes.map(|share| &share.node))
    }

    /// The tasks that the filter picks from a matching job. `None` if it picks all of them.
    pub fn some_tasks(&self, job: &Job) -> Option<TaskSet> {
        let picked = (!self.names_whole(job)).then(|| TaskSet::from_iter(self.named_tasks(job)));
        picked.filter(|picked| picked.len() < job.task_count())
    }

    pub(super) fn names_whole(&self, job: &Job) -> bool {
        let first = job.first_component();
        let names = |id| {
            self.ids.contains(&id) && self.components.get(&id).is_none_or(|it| Some(*it) == first)
        };
        !self.is_named()
            || names(job.id())
            || names(job.submitted_id())
            || first.is_some_and(|first| self.names_components(first))
    }

    fn names_components(&self, first: JobId) -> bool {
        self.ids.contains(&first) && !self.components.contains_key(&first)
    }

    /// The other components that the filter names through `job`, and not by their own ids.
    pub fn later_components(&self, job: &Job) -> impl Iterator<Item = JobId> {
        let is_first = job.first_component() == Some(job.id()) && self.names_components(job.id());
        job.component_ids().filter(move |id| is_first && !self.ids.contains(id))
    }

    pub fn named_tasks<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = u32> {
        let both =
            job.part.as_ref().and_then(|part| Some((&part.tasks, self.tasks.get(&part.array)?)));
        both.into_iter().flat_map(|(own, named)| own.common(named))
    }

    /// The live jobs with ids above `after` that might match, in ascending order. If the filter
    /// names ids or owners, no other jobs are visited.
    pub fn candidates<'a>(
        &'a self,
        state: &'a State,
        after: JobId,
    ) -> impl Iterator<Item = &'a Arc<Job>> {
        let is_narrow = self.is_named() || !self.uids.is_empty();
        let named = is_narrow.then(|| self.named_ids(state, after, std::iter::empty()));
        let all = (!is_narrow).then(|| state.jobs((Bound::Excluded(after), Bound::Unbounded)));
        named.into_iter().flatten().filter_map(|id| state.job(id)).chain(all.into_iter().flatten())
    }

    /// In ascending order and above `after`: the named ids with their live parts, or else the named
    /// owners' jobs. The ids in `more`, which must ascend, are merged in.
    pub fn named_ids<'a>(
        &'a self,
        state: &'a State,
        after: JobId,
        more: impl Iterator<Item = JobId> + 'a,
    ) -> impl Iterator<Item = JobId> {
        let arrays = state.array_parts();
        let later = (Bound::Excluded(after), Bound::Unbounded);
        let mut lists: Vec<Box<dyn Iterator<Item = JobId>>> = vec![
            Box::new(more),
            Box::new(self.ids.range(later).copied()),
            Box::new(self.tasks.range(later).map(|(array, _)| *array)),
        ];
        let named = self.ids.iter().chain(self.tasks.keys());
        for array in named.filter(|id| state.array(**id).is_some()) {
            lists.push(Box::new(arrays.parts_after(*array, false, after)));
            lists.push(Box::new(arrays.parts_after(*array, true, after)));
        }
        // The first components may have ended, so the next live job from each id is looked at.
        let earliest =
            |id: &JobId| state.jobs(*id..).next().filter(|job| job.first_component() == Some(*id));
        for job in self.ids.iter().filter_map(earliest) {
            let is_picked = move |id: &JobId| state.job(*id).is_some_and(|it| self.names_whole(it));
            lists.push(Box::new(
                job.component_ids().filter(move |id| *id > after).filter(is_picked),
            ));
        }
        for owner in self.uids.iter().filter(|_| !self.is_named()) {
            lists.push(Box::new(state.owned_after(*owner, after)));
        }
        merge(lists)
    }
}

/// Merges ascending lists into one, with each id once.
fn merge(mut lists: Vec<impl Iterator<Item = JobId>>) -> impl Iterator<Item = JobId> {
    let firsts = lists.iter_mut().enumerate().filter_map(|(at, list)| Some((list.next()?, at)));
    let mut group_fronts = BinaryHeap::from_iter(firsts.map(Reverse));
    let mut last = None;
    let all = std::iter::from_fn(move || {
        let Reverse((id, at)) = group_fronts.pop()?;
        group_fronts.extend(lists[at].next().map(|next| Reverse((next, at))));
        Some(id)
    });
    all.filter(move |id| last.replace(*id) != Some(*id))
}

fn too_long() -> Refusal {
    refuse_with(
        Code::TooLarge,
        format!("a list may have {FILTER_ENTRIES} entries, and name {ARRAY_SIZE} tasks"),
    )
}

pub(crate) fn set<T, U: Ord>(
    entries: Vec<T>,
    convert: impl Fn(T) -> U,
) -> Result<BTreeSet<U>, Refusal> {
    if entries.len() > FILTER_ENTRIES {
        return Err(too_long());
    }
    charge(Work::Glance, entries.len());
    Ok(entries.into_iter().map(convert).collect())
}

pub(crate) fn tasks(entries: &[Tasks]) -> Result<BTreeMap<JobId, TaskSet>, Refusal> {
    let mut by_array = BTreeMap::<_, TaskSet>::new();
    let mut count = 0;
    let mut words = 0;
    for Tasks { array, ranges } in entries {
        let tasks = TaskSet::from_ranges(ranges).ok_or_else(|| refuse(Code::InvalidJobId))?;
        count += TaskSet::count(ranges).unwrap_or(0);
        words += tasks.words().max(1);
        if count > ARRAY_SIZE || words > FILTER_ENTRIES {
            return Err(too_long());
        }
        by_array.entry(JobId(*array)).and_modify(|known| known.add(&tasks)).or_insert(tasks);
    }
    Ok(by_array)
}

pub(crate) fn allows<'a, T: Ord + 'a>(
    wanted: &BTreeSet<T>,
    has: impl IntoIterator<Item = &'a T>,
) -> bool {
    wanted.is_empty() || has.into_iter().any(|value| wanted.contains(value))
}
