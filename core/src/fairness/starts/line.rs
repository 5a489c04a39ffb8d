//! The order of the queue, kept from start to start so that a start costs the same however long the queue
//! is. A large site's line may lag behind the log. That can hide a passed job, and never accuses wrongly,
//! since every proof is made again on the true state.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_proto::v1::Config;
use muster_slurm::units::JobId;

use super::room::{Opening, Outlook};
use super::start::Start;
use crate::fairness::queue::{Turn, Waiting, group_count};
use crate::policy::priority::{FairShares, Priorities};
use crate::state::State;

/// What is no larger than this is worked out for every start. Anything larger is worked out once for as
/// many starts as it has times `SIZE_PER_START`.
const SMALL: usize = 256;
const SIZE_PER_START: usize = 32;
/// A node counts for this many groups, since the search for a time looks at its jobs again and again.
const NODE_SIZE: usize = 16;
/// How many groups are looked at for one start, and how many of those that contest it are judged.
const SCANNED: usize = 1024;
const JUDGED: usize = 64;
const JUDGED_AT_LIMITS: usize = 8;

#[derive(Default)]
pub struct Line {
    config: Arc<Config>,
    /// The first job of each group, apart by whether a limit held it.
    free: Vec<Waiting>,
    at_limits: Vec<Waiting>,
    /// When each job could start at the soonest, by the job and the partition's index.
    soonest: BTreeMap<(JobId, usize), Option<Opening>>,
    shares: FairShares,
    associations: usize,
    line_age: CacheAge,
    soonest_age: CacheAge,
    shares_age: CacheAge,
}

/// The starts since something was last worked out.
#[derive(Default)]
struct CacheAge(usize);

impl CacheAge {
    /// Counts a start, and returns whether something of this size is to be worked out again.
    fn expires(&mut self, size: usize) -> bool {
        let is_due = size <= SMALL || size <= (self.0 + 1) * SIZE_PER_START;
        self.0 = if is_due { 0 } else { self.0 + 1 };
        is_due
    }
}

impl Line {
    /// Call this once for each start. Returns the priorities to judge it by.
    pub fn renew(&mut self, state: &State) -> Priorities {
        if self.shares_age.expires(self.associations) {
            self.associations = state.directory().associations().count();
            self.shares = FairShares::default();
        }
        let priorities = Priorities::with_shares(state.now(), self.shares.clone());
        let is_reconfigured = !std::ptr::eq(&*self.config, state.config());
        self.config = state.shared_config();
        if self.line_age.expires(group_count(state)) || is_reconfigured {
            let fronts = Waiting::fronts(state, &priorities).into_iter();
            (self.free, self.at_limits) = fronts.partition(|it| it.permit(state).is_ok());
        }
        if self.soonest_age.expires(state.config().nodes.len() * NODE_SIZE) || is_reconfigured {
            self.soonest.clear();
        }
        priorities
    }

    pub fn has_present_shares(&self) -> bool {
        self.shares_age.0 == 0
    }

    /// The first jobs of the groups up to `last` that want what the start takes, in order.
    pub fn contenders(
        &self,
        (state, priorities): (&State, &Priorities),
        start: &Start,
        last: Turn,
    ) -> Vec<Waiting> {
        let mut all = Vec::new();
        for (line, most) in [(&self.free, JUDGED), (&self.at_limits, JUDGED_AT_LIMITS)] {
            let ahead = line.iter().take(SCANNED).take_while(|it| it.turn <= last);
            let contesting = ahead.filter(|it| start.is_contested_by(state, it));
            all.extend(contesting.filter_map(|it| it.front(state, priorities)).take(most));
        }
        all.sort_by_key(|it| it.turn);
        all
    }

    /// As [`Outlook::soonest`], which on a large cluster is too costly for every start.
    pub fn soonest(&mut self, outlook: &Outlook) -> Option<&Opening> {
        let key = (outlook.waiting.job.id(), outlook.waiting.partition);
        self.soonest.entry(key).or_insert_with(|| outlook.soonest()).as_ref()
    }
}
