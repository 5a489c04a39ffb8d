//! The sums behind `sreport`: what jobs held during a period, and what the cluster had to offer.

mod capacity;
mod capacity_change;
mod goodput;
mod occurrences;
mod planned;
mod reservation_usage;
mod reserved;

use std::collections::BTreeMap;

pub use capacity::ClusterCapacity;
pub use capacity_change::{CapacityChange, CapacityRecorder};
pub use goodput::{Goodput, kept_for_expedited};
use muster_proto::v1::{Allocation, JobView, Share, UsageQuery};
use muster_slurm::associations::{Associations, ROOT};
use muster_slurm::units::{Time, Uid};
use muster_slurm::usage::{Amounts, BILLING, CPU, GPU, JOBS, MEMORY, NODE, Period, add};
pub use occurrences::ReservationOccurrences;
pub use planned::PlannedTime;
pub use reservation_usage::{ReservationUsage, take};
pub use reserved::ReservedCapacity;

/// A user in an account, or the account itself if `user` is empty, at one position in the tree of
/// accounts.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct UsageOwner {
    pub account: String,
    pub user: String,
    /// The accounts above `account`, from the root down.
    pub above: Vec<String>,
    /// These two are set only if the query splits usage by them.
    pub wckey: String,
    pub cpus: u64,
}

/// Each owner's usage, in amounts times seconds.
pub type UsageTotals = BTreeMap<UsageOwner, Amounts>;

/// Adds what one attempt held during the period. `now` is when its view was made.
pub fn count(
    totals: &mut UsageTotals,
    directory: &Associations,
    job: &JobView,
    query: UsageQuery,
    period: Period,
    now: Time,
) {
    let seconds = seconds_run(job, period, now);
    if let (Some(spec), Some(owner), Some(allocation), 1..) =
        (&job.spec, &job.owner, &job.allocation, seconds)
    {
        let above = directory.accounts_above(spec, Time(job.submit_ms));
        let user = user_name(directory, spec.association, &owner.name, Uid(owner.uid));
        let held = held(allocation);
        // A star marks a wckey that the job got by default.
        let wckey = if query.by_wckey { spec.wckey.trim_start_matches('*') } else { "" }.into();
        let cpus = if query.by_size { held[CPU] } else { 0 };
        let total = totals
            .entry(UsageOwner { account: spec.account.clone(), user, above, wckey, cpus })
            .or_default();
        add(total, &held, seconds);
        if query.by_size {
            *total.entry(JOBS.into()).or_default() += 1;
        }
    }
}

/// The name under which a job's usage is reported. A user who is renamed takes their past along.
pub(super) fn user_name(
    directory: &Associations,
    association: u32,
    owner: &str,
    uid: Uid,
) -> String {
    // The user who runs a cluster without being root may borrow root's association.
    match directory.user_of(association).filter(|user| *user != ROOT) {
        Some(user) => user.clone(),
        None if owner.is_empty() => uid.0.to_string(),
        None => owner.to_owned(),
    }
}

fn held(allocation: &Allocation) -> Amounts {
    let sum = |count: fn(&Share) -> u64| allocation.shares.iter().map(count).sum();
    let charge = allocation.charge.clone().unwrap_or_default();
    let always = [
        (CPU, sum(|share| share.cpus.len() as u64)),
        (MEMORY, sum(|share| share.memory_mib)),
        (NODE, sum(|_| 1)),
        (GPU, sum(|share| share.gpus.len() as u64)),
        (BILLING, charge.billing_millionths),
    ];
    charge.named.into_iter().chain(always.map(|(name, amount)| (name.into(), amount))).collect()
}

fn seconds_run(job: &JobView, period: Period, now: Time) -> u64 {
    let Some(start) = job.start_ms.map(Time) else { return 0 };
    seconds_within(start, job.end_ms.map_or(now, Time), job.suspended_ms, period)
}

/// A record says how long an attempt was suspended, and not when. So that time is spread evenly over
/// its span, and the periods that cover an attempt add up to its `Elapsed`.
pub(super) fn seconds_within(start: Time, end: Time, suspended_ms: u64, period: Period) -> u64 {
    let span = seconds(start, end);
    let elapsed = seconds(start, Time(end.0.saturating_sub_unsigned(suspended_ms)));
    let run_by = |time: Time| {
        let part = u128::from(elapsed) * u128::from(seconds(start, time).min(span));
        part.checked_div(span.into()).unwrap_or(0) as u64
    };
    run_by(period.until).saturating_sub(run_by(period.since))
}

fn seconds(from: Time, to: Time) -> u64 {
    (to.0.div_euclid(1000) - from.0.div_euclid(1000)).max(0).unsigned_abs()
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::{Charge, JobSpec, User};

    use super::*;

    fn attempt(user: &str, start_s: i64, end_s: Option<i64>, suspended_s: u64) -> JobView {
        let share = Share { cpus: vec![0, 1], memory_mib: 100, ..Share::default() };
        let charge = Charge { billing_millionths: 2_780_000, ..Charge::default() };
        JobView {
            owner: Some(User { name: user.into(), ..User::default() }),
            spec: Some(JobSpec { account: "lab".into(), ..JobSpec::default() }),
            allocation: Some(Allocation {
                shares: vec![share],
                charge: Some(charge),
                ..Allocation::default()
            }),
            start_ms: Some(start_s * 1000 + 700),
            end_ms: end_s.map(|end| end * 1000 + 200),
            suspended_ms: suspended_s * 1000,
            ..JobView::default()
        }
    }

    fn period(since_s: i64, until_s: i64) -> Period {
        Period { since: Time(since_s * 1000), until: Time(until_s * 1000) }
    }

    #[test]
    fn attempts_are_clipped_to_the_period_and_to_now() {
        let jobs = [
            attempt("ann", 0, Some(110), 0),
            attempt("ann", 150, None, 0),
            attempt("bob", 0, Some(100), 0),
        ];
        let mut totals = UsageTotals::new();
        for job in &jobs {
            count(
                &mut totals,
                &Associations::default(),
                job,
                UsageQuery::default(),
                period(100, 200),
                Time(170_000),
            );
        }
        let (usage_owner, ann) = totals.first_key_value().unwrap();
        assert_eq!(usage_owner.user, "ann");
        assert_eq!((ann[CPU], ann[MEMORY], ann[BILLING]), (60, 3000, 83_400_000));
        assert_eq!(totals.len(), 1);
    }

    #[test]
    fn periods_add_up_to_the_time_run_wherever_they_meet() {
        let job = attempt("ann", 10, Some(110), 33);
        for cut in 0..120 {
            let run = |period| seconds_run(&job, period, Time(500_000));
            assert_eq!(run(period(0, cut)) + run(period(cut, 200)), 67);
        }
    }
}
