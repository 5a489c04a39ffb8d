//! Fair Tree: siblings are ordered by shares over usage, and users are ranked in that order, depth first.
//! So every user of an account that has had less than its share is ahead of every user of one that has not.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use muster_proto::v1::Association;
use muster_slurm::associations::{Associations, ROOT};
use muster_slurm::tres::{BILLION, MILLION};
use muster_slurm::units::Time;

use crate::facts::Payer;
use crate::state::State;

/// One association's figures, as `sshare` shows them. Fractions are in billionths.
#[derive(Clone, Copy, Debug, Default)]
pub struct FairTreeEntry {
    /// Billing times milliseconds, including all associations below.
    pub usage: u128,
    /// The association's fraction of its siblings' shares. `level_usage` is its fraction of their
    /// usage. Under classic fair share, they are its normalised shares and its effective usage.
    pub shares: u128,
    pub level_usage: u128,
    /// `shares` divided by `level_usage`. [`u128::MAX`] means infinite.
    pub level: u128,
    /// The fair-share factor. In a Fair Tree, only a user's association has one.
    pub factor: Option<u128>,
}

/// Keyed by association id.
pub type FairTree = BTreeMap<u32, FairTreeEntry>;

pub fn fair_tree(state: &State, now: Time) -> FairTree {
    let directory = state.directory();
    let Some(root) = directory.own(ROOT) else { return FairTree::new() };
    let entries = with_usage(state, root, now);
    let users = directory.associations().filter(|it| !it.user.is_empty()).count() as u128;
    let mut walk = FairTreeWalk { directory, entries, users, unranked: users, rank: users };
    let top = walk.level(root);
    walk.rank(top, false);
    walk.entries
}

/// An entry for each association, with nothing but its usage.
pub(super) fn with_usage(state: &State, root: &Association, now: Time) -> FairTree {
    let directory = state.directory();
    let mut entries = FairTree::new();
    for id in directory.subtree(root.id).into_iter().rev() {
        let own = state.meters().used(&Payer::Association(id), now).get("billing") / MILLION;
        let below: u128 = directory.children(id).map(|child| entries[&child.id].usage).sum();
        entries.insert(id, FairTreeEntry { usage: own + below, ..FairTreeEntry::default() });
    }
    entries
}

struct FairTreeWalk<'a> {
    directory: &'a Associations,
    entries: FairTree,
    users: u128,
    unranked: u128,
    /// The rank of the user who was ranked last.
    rank: u128,
}

impl<'a> FairTreeWalk<'a> {
    /// The associations that compete within an account. A subaccount with `Fairshare=parent` is
    /// replaced by its children.
    fn siblings(&self, account: &Association) -> Vec<&'a Association> {
        let stand_ins =
            |child: &'a Association| match child.shares.is_none() && child.user.is_empty() {
                true => self.siblings(child),
                false => vec![child],
            };
        self.directory.children(account.id).flat_map(stand_ins).collect()
    }

    /// Works out the level of each of an account's children, and returns the children.
    fn level(&mut self, account: &Association) -> Vec<&'a Association> {
        let siblings = self.siblings(account);
        let all_usage = self.entries[&account.id].usage;
        let all_shares: u128 = siblings.iter().filter_map(|it| it.shares).map(u128::from).sum();
        self.divide_usage(account, all_usage);
        for sibling in &siblings {
            let entry = self.entries.entry(sibling.id).or_default();
            let shares = sibling.shares.map_or(all_shares, u128::from);
            entry.shares = (shares * BILLION).checked_div(all_shares).unwrap_or(0);
            let level =
                (shares * BILLION).saturating_mul(all_usage).checked_div(all_shares * entry.usage);
            entry.level = match sibling.shares {
                None => u128::MAX,
                Some(0) => 0,
                Some(_) => level.unwrap_or(u128::MAX),
            };
        }
        siblings
    }

    /// Sets each child's fraction of `all_usage`, and does the same below each child with
    /// `Fairshare=parent`.
    fn divide_usage(&mut self, account: &Association, all_usage: u128) {
        for child in self.directory.children(account.id) {
            let entry = self.entries.entry(child.id).or_default();
            entry.level_usage = (entry.usage * BILLION).checked_div(all_usage).unwrap_or(0);
            if child.shares.is_none() {
                self.divide_usage(child, all_usage);
            }
        }
    }

    /// Users that tie share a rank, accounts that tie are merged, and a user that ties with an account
    /// shares the rank of its first user.
    fn rank(&mut self, mut siblings: Vec<&'a Association>, mut is_tied: bool) {
        let key = |association: &Association| {
            (Reverse(self.entries[&association.id].level), association.user.is_empty())
        };
        siblings.sort_by_key(|sibling| key(sibling));
        let ties = Vec::from_iter(siblings.chunk_by(|a, b| key(a).0 == key(b).0));
        for tie in ties {
            let (users, accounts) = tie.split_at(tie.partition_point(|it| !it.user.is_empty()));
            for user in users {
                if !std::mem::replace(&mut is_tied, true) {
                    self.rank = self.unranked;
                }
                self.entries.entry(user.id).or_default().factor =
                    Some(ratio(self.rank, self.users).into());
                self.unranked -= 1;
            }
            let merged = accounts.iter().flat_map(|account| self.level(account)).collect();
            self.rank(merged, std::mem::take(&mut is_tied));
        }
    }
}

/// A fraction in billionths, capped at 1. It is rounded up, so that a third of 300 is 100 and not
/// 99.
pub(super) fn ratio(part: impl Into<u128>, whole: impl Into<u128>) -> u64 {
    match whole.into() {
        0 => 0,
        whole => (part.into() * BILLION).div_ceil(whole).min(BILLION) as u64,
    }
}
