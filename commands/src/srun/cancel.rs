//! Ends a step through the controllers, which know whether its job is being stopped already.

use std::time::Duration;

use muster_client::ClusterConnection;
use muster_proto::v1::signal::Scope;
use muster_proto::v1::{Cancel, JobFilter, Signal, UnitId, command, reply};
use muster_slurm::syntax::signal::KILL;

/// If the controllers do not answer within this time, the caller signals the nodes directly.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CancelMode {
    /// The tasks get SIGTERM, and SIGKILL after `KillWait`.
    Stop,
    Kill,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CancelOutcome {
    Taken,
    /// The step has ended, or is already in its grace period.
    Refused,
    Unanswered,
}

/// Asks the controllers to end each component of a step.
pub async fn cancel(
    connection: ClusterConnection,
    units: Vec<UnitId>,
    cancel_mode: CancelMode,
) -> CancelOutcome {
    let mut outcome = CancelOutcome::Refused;
    for unit in units {
        match cancel_one(connection.clone(), unit, cancel_mode).await {
            CancelOutcome::Unanswered => return CancelOutcome::Unanswered,
            CancelOutcome::Taken => outcome = CancelOutcome::Taken,
            CancelOutcome::Refused => {}
        }
    }
    outcome
}

/// A kill is followed by a stop, so that the step does not wait for its output to be read.
async fn cancel_one(
    connection: ClusterConnection,
    unit: UnitId,
    cancel_mode: CancelMode,
) -> CancelOutcome {
    let mut connection = connection.with_retry_timeout(CANCEL_TIMEOUT);
    let filter = Some(JobFilter { ids: vec![unit.job], ..JobFilter::default() });
    let mut send = async |signal| {
        let request =
            Cancel { filter: filter.clone(), signal, step: unit.step, ..Cancel::default() };
        match connection.execute(command::Action::Cancel(request)).await {
            Ok(reply::Result::JobsChanged(changed)) if changed.refusals.is_empty() => {
                CancelOutcome::Taken
            }
            Ok(reply::Result::JobsChanged(_)) => CancelOutcome::Refused,
            _ => CancelOutcome::Unanswered,
        }
    };
    if cancel_mode == CancelMode::Stop {
        return send(None).await;
    }
    let outcome = send(Some(Signal { number: KILL, scope: Scope::Steps.into() })).await;
    if outcome == CancelOutcome::Taken {
        send(None).await;
    }
    outcome
}
