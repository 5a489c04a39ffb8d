//! Imports another scheduler's totals of what each association and QOS has used.
//!
//! A balance replaces the usage that was imported earlier, and leaves the usage of jobs that ran
//! here alone.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_proto::v1::event::Kind;
use muster_proto::v1::{Balance, Balances, Imported, OwnBalance, Refusal, UsageImported, reply};
use muster_slurm::associations::ROOT;
use muster_slurm::limits::{BALANCE_TRES, NAME_BYTES};
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::tres::{BILLION, METERED_SECOND, Tres};
use muster_slurm::units::{Minutes, Time};

use super::SKEW;
use super::charge::half_life;
use crate::decide::Decision;
use crate::facts::Payer;
use crate::policy::decay::remainder;
use crate::state::State;

/// Amounts times seconds, by TRES.
type TresSeconds = BTreeMap<String, u64>;

pub(super) fn import(state: &State, all: Balances, only_check: bool) -> Result<Decision, Refusal> {
    let taken = Time(all.taken_ms);
    check(state, &all)?;
    let mut counts = Imported::default();
    let mut given = BTreeMap::new();
    for balance in all.balances {
        match payer(state, &balance) {
            Some(payer) => {
                let seconds = decayed(state, &payer, taken, balance.seconds);
                given.insert(payer, seconds);
            }
            None if balance.qos.is_empty() => counts.without_association += 1,
            None => counts.without_qos += 1,
        }
    }
    let mut balances = Vec::new();
    for (payer, mut seconds) in own_parts(state, given) {
        seconds.retain(|tres, _| state.counted_until(&payer, tres) < taken);
        if seconds.is_empty() {
            counts.known += 1;
            continue;
        }
        counts.added += 1;
        balances.push(OwnBalance { payer: Some(payer.into()), seconds });
    }
    if counts.added > 0 && taken < state.meters().last_imported_end() {
        let cause =
            "jobs that ended after these balances were taken are here already; take them again";
        return Err(refuse_with(Code::InvalidImport, cause));
    }
    let event = Kind::UsageImported(UsageImported { taken_ms: taken.0, balances });
    let events = Vec::from_iter((counts.added > 0 && !only_check).then_some(event));
    Ok(Decision { events, result: reply::Result::Imported(counts) })
}

fn check(state: &State, all: &Balances) -> Result<(), Refusal> {
    if all.taken_ms <= 0 || Time(all.taken_ms) > state.now() + SKEW {
        let cause = "the balances are dated in the future, or before 1970";
        return Err(refuse_with(Code::InvalidImport, cause));
    }
    let names = BTreeSet::from_iter(all.balances.iter().flat_map(|it| it.seconds.keys()));
    if names.len() > BALANCE_TRES || names.iter().any(|name| name.len() > NAME_BYTES) {
        let cause =
            format!("balances may have {BALANCE_TRES} TRES, with names of {NAME_BYTES} bytes");
        return Err(refuse_with(Code::TooLarge, cause));
    }
    Ok(())
}

fn payer(state: &State, Balance { account, user, partition, qos, .. }: &Balance) -> Option<Payer> {
    let directory = state.directory();
    match qos.is_empty() {
        true => directory.find(account, user, partition).map(|it| Payer::Association(it.id)),
        false => directory.qos.contains_key(qos).then(|| Payer::Qos(qos.clone())),
    }
}

/// Both schedulers decay usage once a period, so a balance that is less than a period old is
/// unchanged.
fn decayed(state: &State, payer: &Payer, taken: Time, mut seconds: TresSeconds) -> TresSeconds {
    if taken < super::charge::last_reset(state, payer) {
        seconds.values_mut().for_each(|amount| *amount = 0);
    }
    let Some(half_life) = half_life(state, payer) else { return seconds };
    let period = Minutes(state.config().priorities.unwrap_or_default().period_minutes.max(1));
    let age_s = state.now().since(taken).as_secs();
    let left =
        remainder(Duration::from_secs(age_s - age_s % period.horizon().as_secs()), half_life);
    for amount in seconds.values_mut() {
        *amount = ((u128::from(*amount) * u128::from(left) + BILLION / 2) / BILLION) as u64;
    }
    seconds
}

/// Subtracts from each account's balance the balances below it. The rest, such as a deleted user's
/// usage, is the account's own.
fn own_parts(
    state: &State,
    mut given: BTreeMap<Payer, TresSeconds>,
) -> BTreeMap<Payer, TresSeconds> {
    let directory = state.directory();
    let ids = directory.own(ROOT).map(|root| directory.subtree(root.id)).unwrap_or_default();
    let mut totals = BTreeMap::<u32, Tres>::new();
    for id in ids.into_iter().rev() {
        let payer = Payer::Association(id);
        let mut below = Tres::default();
        for child in directory.children(id) {
            below.add(&totals.remove(&child.id).unwrap_or_default());
        }
        let mut total = state.meters().imported(&payer);
        total.add(&below);
        for (tres, seconds) in given.get_mut(&payer).into_iter().flatten() {
            total.set(tres, u128::from(*seconds) * METERED_SECOND);
            let own = total.get(tres).saturating_sub(below.get(tres));
            *seconds = own.div_ceil(METERED_SECOND) as u64;
        }
        totals.insert(id, total);
    }
    given
}
