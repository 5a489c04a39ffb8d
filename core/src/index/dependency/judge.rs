//! Whether one condition of a dependency is met, given how the job that it names has fared.

use std::time::Duration;

use muster_proto::v1::Condition;
use muster_proto::v1::condition::Kind;
use muster_slurm::units::Time;

use crate::facts::AwaitedStatus;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ConditionStatus {
    /// The condition is met from this time on. The time may be in the future.
    Met(Time),
    Open,
    Failed,
}

impl ConditionStatus {
    /// The combined status of two conditions. If `any`, one of them is enough.
    pub(super) fn join(self, other: Self, any: bool) -> Self {
        use ConditionStatus::{Failed, Met, Open};
        match (self, other) {
            (Met(a), Met(b)) => Met(if any { a.min(b) } else { a.max(b) }),
            (Met(time), _) | (_, Met(time)) if any => Met(time),
            (Failed, Failed) => Failed,
            (Failed, _) | (_, Failed) if !any => Failed,
            _ => Open,
        }
    }
}

/// `awaited_status` describes the job, array or task that the condition names.
pub(crate) fn judge(condition: &Condition, awaited_status: AwaitedStatus) -> ConditionStatus {
    let once_ended = |is_met| match awaited_status.ended {
        Some(time) if is_met => ConditionStatus::Met(time),
        Some(_) => ConditionStatus::Failed,
        None => ConditionStatus::Open,
    };
    match condition.kind() {
        Kind::After => {
            let delay = Duration::from_mins(condition.delay_minutes.into());
            awaited_status
                .begun
                .map_or(ConditionStatus::Open, |begun| ConditionStatus::Met(begun + delay))
        }
        Kind::AfterAny => once_ended(true),
        Kind::AfterOk | Kind::AfterCorr => once_ended(!awaited_status.failed),
        Kind::AfterNotOk => once_ended(awaited_status.failed),
        Kind::Singleton => ConditionStatus::Open,
    }
}
