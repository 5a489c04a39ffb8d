//! Fair Tree: siblings are ordered by shares over usage, and users are ranked in that order, depth first.
//! So every user of an account that has had less than its share is ahead of every user of one that has not.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use muster_proto::v1::Association;
use muster_slurm::directory::{Directory, ROOT};
use muster_slurm::tres::{BILLION, MILLION};
use muster_slurm::units::Time;

use super::priority::ratio;
use crate::state::{Payer, State};

/// Fractions are in billionths.
#[derive(Clone, Copy, Debug, Default)]
pub struct Place {
    /// Billing times milliseconds, with all that is below it.
    pub usage: u128,
    /// Its part of its siblings' shares, and of their usage.
    pub shares: u128,
    pub level_usage: u128,
    /// The one over the other. [`u128::MAX`] is infinite.
    pub level: u128,
    /// For a user's association.
    pub factor: Option<u128>,
}

/// By association.
pub type FairTree = BTreeMap<u32, Place>;

pub fn fair_tree(state: &State, now: Time) -> FairTree {
    let directory = state.directory();
    let Some(root) = directory.own(ROOT) else { return FairTree::new() };
    let mut places = FairTree::new();
    for id in directory.subtree(root.id).into_iter().rev() {
        let own = state.meters().used(&Payer::Association(id), now).get("billing") / MILLION;
        let below: u128 = directory.children(id).map(|child| places[&child.id].usage).sum();
        places.insert(id, Place { usage: own + below, ..Place::default() });
    }
    let users = directory.associations().filter(|it| !it.user.is_empty()).count() as u128;
    let mut walk = Walk { directory, places, users, unranked: users, rank: users };
    let top = walk.level(root);
    walk.rank(top, false);
    walk.places
}

struct Walk<'a> {
    directory: &'a Directory,
    places: FairTree,
    users: u128,
    unranked: u128,
    /// Of the last user.
    rank: u128,
}

impl<'a> Walk<'a> {
    /// Those that share an account's place. The children of one with `Fairshare=parent` stand in for it.
    fn siblings(&self, account: &Association) -> Vec<&'a Association> {
        let stand_ins =
            |child: &'a Association| match child.shares.is_none() && child.user.is_empty() {
                true => self.siblings(child),
                false => vec![child],
            };
        self.directory.children(account.id).flat_map(stand_ins).collect()
    }

    /// Works out the level of each of an account's children, and gives them.
    fn level(&mut self, account: &Association) -> Vec<&'a Association> {
        let (siblings, all_usage) = (self.siblings(account), self.places[&account.id].usage);
        let all_shares: u128 = siblings.iter().filter_map(|it| it.shares).map(u128::from).sum();
        self.divide_usage(account, all_usage);
        for sibling in &siblings {
            let place = self.places.entry(sibling.id).or_default();
            let shares = sibling.shares.map_or(all_shares, u128::from);
            place.shares = (shares * BILLION).checked_div(all_shares).unwrap_or(0);
            let level =
                (shares * BILLION).saturating_mul(all_usage).checked_div(all_shares * place.usage);
            place.level = match sibling.shares {
                None => u128::MAX,
                Some(0) => 0,
                Some(_) => level.unwrap_or(u128::MAX),
            };
        }
        siblings
    }

    /// Gives each child its part of `all_usage`, and so too the children that stand in for one.
    fn divide_usage(&mut self, account: &Association, all_usage: u128) {
        for child in self.directory.children(account.id) {
            let place = self.places.entry(child.id).or_default();
            place.level_usage = (place.usage * BILLION).checked_div(all_usage).unwrap_or(0);
            if child.shares.is_none() {
                self.divide_usage(child, all_usage);
            }
        }
    }

    /// Users that tie share a rank, accounts that tie are merged, and a user that ties with an account
    /// shares the rank of its first user.
    fn rank(&mut self, mut siblings: Vec<&'a Association>, mut is_tied: bool) {
        let key = |it: &Association| (Reverse(self.places[&it.id].level), it.user.is_empty());
        siblings.sort_by_key(|sibling| key(sibling));
        let ties = Vec::from_iter(siblings.chunk_by(|a, b| key(a).0 == key(b).0));
        for tie in ties {
            let (users, accounts) = tie.split_at(tie.partition_point(|it| !it.user.is_empty()));
            for user in users {
                if !std::mem::replace(&mut is_tied, true) {
                    self.rank = self.unranked;
                }
                self.places.entry(user.id).or_default().factor =
                    Some(ratio(self.rank, self.users).into());
                self.unranked -= 1;
            }
            let merged = accounts.iter().flat_map(|account| self.level(account)).collect();
            self.rank(merged, std::mem::take(&mut is_tied));
        }
    }
}

const ONE: u128 = BILLION * BILLION;
/// The square root of a half, the square root of that, and so on, in units of [`ONE`].
const ROOTS_OF_A_HALF: [u128; 48] = {
    let mut roots = [(ONE / 2 * ONE).isqrt(); 48];
    let mut place = 1;
    while place < roots.len() {
        roots[place] = (roots[place - 1] * ONE).isqrt();
        place += 1;
    }
    roots
};

/// What is left after `elapsed` of something with this half-life, in billionths.
pub fn remainder(elapsed: Duration, half_life: Duration) -> u64 {
    let elapsed = elapsed.as_millis();
    let half_life = half_life.as_millis().max(1);
    let mut left =
        ONE.checked_shr((elapsed / half_life).try_into().unwrap_or(u32::MAX)).unwrap_or(0);
    // Each binary digit of the fraction of a half-life is worth a further square root of a half.
    let mut fraction = elapsed % half_life;
    for root in ROOTS_OF_A_HALF {
        fraction *= 2;
        if fraction >= half_life {
            fraction -= half_life;
            left = left * root / ONE;
        }
    }
    (left / BILLION) as u64
}
