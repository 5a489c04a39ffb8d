//! Fair share under `PriorityFlags=NO_FAIR_TREE`. The factor is a half to the power of an association's
//! effective usage over its shares, so it is 0.5 for one that has had just its share.

use std::collections::BTreeMap;

use muster_proto::v1::Association;
use muster_slurm::associations::{Associations, ROOT};
use muster_slurm::tres::BILLION;
use muster_slurm::units::Time;

use super::decay::{ONE, power_of_a_half};
use super::fair_tree::{FairTree, with_usage};
use crate::state::State;

/// Fractions of the cluster's shares and usage, in units of [`ONE`].
#[derive(Clone, Copy)]
struct Standing {
    shares: u128,
    /// The association's own usage, moved towards its account's.
    effective_usage: u128,
}

/// The sums over the associations that compete within one account.
#[derive(Clone, Copy, Default)]
struct Siblings {
    raw_shares: u128,
    /// A fraction of the cluster's usage.
    usage: u128,
}

/// The nearest account above an association that has shares of its own.
pub(super) fn sharing_account(directory: &Associations, association: &Association) -> u32 {
    let has_shares = |it: &&Association| it.shares.is_some() || it.account == ROOT;
    directory.lineage(association).skip(1).find(has_shares).unwrap_or(association).id
}

pub fn classic_shares(state: &State, now: Time) -> FairTree {
    let directory = state.directory();
    let Some(root) = directory.own(ROOT) else { return FairTree::new() };
    let priorities = state.config().priorities.unwrap_or_default();
    let is_oblivious = priorities.flags.is_some_and(|flags| flags.depth_oblivious);
    let mut entries = with_usage(state, root, now);
    let all_usage = entries[&root.id].usage;

    // Accounts come before those below them.
    let below = directory.subtree(root.id).into_iter().skip(1);
    let below = Vec::from_iter(below.filter_map(|id| directory.association(id)).map(|it| {
        (it, sharing_account(directory, it), fraction(entries[&it.id].usage, all_usage))
    }));
    let mut siblings = BTreeMap::<u32, Siblings>::new();
    for (association, account, usage) in &below {
        let sums = siblings.entry(*account).or_default();
        sums.raw_shares += association.shares.map_or(0, u128::from);
        sums.usage += association.shares.map_or(0, |_| *usage);
    }
    let mut standings = BTreeMap::from([(root.id, Standing { shares: ONE, effective_usage: ONE })]);
    for (association, account, usage) in below {
        let above = standings[&account];
        let siblings = siblings[&account];
        let part_of =
            |whole: u128, raw: u32| (whole * u128::from(raw)).checked_div(siblings.raw_shares);
        let shares =
            association.shares.map_or(Some(above.shares), |raw| part_of(above.shares, raw));
        let shares = shares.unwrap_or(0);
        let effective_usage = match association.shares {
            _ if account == root.id => usage,
            None => above.effective_usage,
            Some(_) if is_oblivious => oblivious_usage(above, shares, usage, siblings.usage),
            Some(raw) => part_of(above.effective_usage.saturating_sub(usage), raw)
                .map_or(above.effective_usage, |more| usage + more),
        };
        standings.insert(association.id, Standing { shares, effective_usage });
    }

    let dampening = u128::from(priorities.dampening.unwrap_or(1).max(1));
    for (id, Standing { shares, effective_usage }) in standings {
        let entry = entries.entry(id).or_default();
        let factor = (shares > 0).then(|| power_of_a_half(effective_usage, shares * dampening));
        entry.shares = shares / BILLION;
        entry.level_usage = effective_usage / BILLION;
        entry.factor = Some(factor.unwrap_or(0) / BILLION);
    }
    entries
}

/// `part` over `whole`, in units of [`ONE`].
fn fraction(part: u128, whole: u128) -> u128 {
    // The low bits are dropped, so that the product cannot overflow.
    let excess = 64_u32.saturating_sub(whole.leading_zeros());
    ((part >> excess) * ONE).checked_div(whole >> excess).unwrap_or(0)
}

/// 1, as [`log2`] counts it.
const LOG_ONE: i128 = 1 << 40;

/// The effective usage under `DEPTH_OBLIVIOUS`. An association's ratio of usage to shares is its
/// account's ratio times its own ratio among its siblings. Where the two lie on opposite sides of
/// 1, its own counts for less the further the account's is from 1.
fn oblivious_usage(above: Standing, shares: u128, usage: u128, sibling_usage: u128) -> u128 {
    /// The square of 5 times the natural logarithm of 2, in billionths.
    const STEEPNESS: i128 = 12_011_325_348;
    if [shares, usage, above.shares, above.effective_usage].contains(&0) {
        return usage;
    }
    let of_account = log2(above.effective_usage) - log2(above.shares);
    let mut own = log2(usage) - log2(shares) - (log2(sibling_usage) - log2(above.shares));
    if of_account * own < 0 {
        let distance = of_account * of_account / LOG_ONE * STEEPNESS / BILLION.cast_signed();
        own = own * LOG_ONE / (LOG_ONE + distance);
    }
    let halvings = log2(ONE) - (log2(shares) + of_account + own);
    power_of_a_half(halvings.max(0).cast_unsigned(), LOG_ONE.cast_unsigned())
}

/// The binary logarithm of a number from 1 to 2^62.
fn log2(number: u128) -> i128 {
    const POINT: u32 = 62;
    let mut log = i128::from(number.ilog2());
    // This stays between 1 and 2. Each squaring gives one more binary digit of the logarithm.
    let mut rest = number << (POINT - number.ilog2());
    for _ in 0..LOG_ONE.ilog2() {
        rest = (rest * rest) >> POINT;
        let digit = rest >> (POINT + 1);
        rest >>= digit;
        log = 2 * log + digit.cast_signed();
    }
    log
}
