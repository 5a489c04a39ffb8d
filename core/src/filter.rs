//! Picks jobs by a `JobFilter`, for commands and queries alike.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::sync::Arc;

use muster_proto::v1::{JobFilter, JobState, Refusal};

use crate::limits::FILTER_ENTRIES;
use crate::refusal::{Code, refuse_with};
use crate::state::{Job, State};
use crate::syntax::hostlist;
use crate::units::{JobId, Uid};

pub struct Filter {
    pub ids: BTreeSet<JobId>,
    pub states: BTreeSet<JobState>,
    uids: BTreeSet<Uid>,
    gids: BTreeSet<u32>,
    names: BTreeSet<String>,
    partitions: BTreeSet<String>,
    accounts: BTreeSet<String>,
    qos: BTreeSet<String>,
    nodes: BTreeSet<String>,
    wckeys: BTreeSet<String>,
}

impl Filter {
    pub fn new(filter: Option<JobFilter>) -> Result<Self, Refusal> {
        let filter = filter.unwrap_or_default();
        let nodes = hostlist::expand(&filter.nodes)
            .map_err(|error| refuse_with(Code::InvalidNodeName, error.to_string()))?;
        Ok(Self {
            // A state that this build does not know stays in the set, and matches nothing.
            states: set(filter.states, |state| state.try_into().unwrap_or_default())?,
            ids: set(filter.ids, JobId)?,
            uids: set(filter.uids, Uid)?,
            gids: set(filter.gids, u32::from)?,
            names: set(filter.names, String::from)?,
            partitions: set(filter.partitions, String::from)?,
            accounts: set(filter.accounts, |account| account.to_ascii_lowercase())?,
            qos: set(filter.qos, |qos| qos.to_ascii_lowercase())?,
            nodes: set(nodes, String::from)?,
            wckeys: set(filter.wckeys, String::from)?,
        })
    }

    pub fn matches(&self, job: &Job) -> bool {
        allows(&self.states, [&job.state()]) && self.matches_in_any_state(job)
    }

    pub fn matches_in_any_state(&self, job: &Job) -> bool {
        let nodes =
            job.run().into_iter().flat_map(|run| &run.allocation.shares).map(|share| &share.node);
        allows(&self.ids, [&job.id()])
            && allows(&self.uids, [&job.uid()])
            && allows(&self.gids, [&job.owner.gid])
            && allows(&self.names, [&job.spec.name])
            && allows(&self.partitions, job.partitions())
            && allows(&self.accounts, [&job.spec.account])
            && allows(&self.qos, [&job.spec.qos])
            && allows(&self.wckeys, [&job.spec.wckey])
            && allows(&self.nodes, nodes)
    }

    /// The live jobs above `after` that might match, by id. If ids are named, no others are visited.
    pub fn candidates<'a>(
        &'a self,
        state: &'a State,
        after: JobId,
    ) -> impl Iterator<Item = &'a Arc<Job>> {
        let above = (Bound::Excluded(after), Bound::Unbounded);
        let named = self.ids.range(above).filter_map(|id| state.job(*id));
        named.chain(self.ids.is_empty().then(|| state.jobs(above)).into_iter().flatten())
    }
}

fn set<T, U: Ord>(entries: Vec<T>, convert: impl Fn(T) -> U) -> Result<BTreeSet<U>, Refusal> {
    if entries.len() > FILTER_ENTRIES {
        return Err(refuse_with(
            Code::TooLarge,
            format!("a list may have {FILTER_ENTRIES} entries"),
        ));
    }
    Ok(entries.into_iter().map(convert).collect())
}

fn allows<'a, T: Ord + 'a>(wanted: &BTreeSet<T>, has: impl IntoIterator<Item = &'a T>) -> bool {
    wanted.is_empty() || has.into_iter().any(|value| wanted.contains(value))
}
