//! Ends a step through the controllers, which know whether its job is being stopped already.

use std::time::Duration;

use muster_client::Connection;
use muster_proto::v1::signal::Scope;
use muster_proto::v1::{Cancel, JobFilter, Signal, UnitId, command, reply};
use muster_slurm::syntax::signal::KILL;

/// After this the nodes are told directly.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Force {
    /// SIGTERM, and SIGKILL after `KillWait`.
    Stop,
    Kill,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Taken,
    /// It has ended, or has been given its time to end.
    Refused,
    Unanswered,
}

/// A step that is killed is stopped too, so that it does not wait for its output to be read.
pub async fn cancel(connection: Connection, unit: UnitId, force: Force) -> Verdict {
    let mut connection = connection.with_patience(PATIENCE);
    let filter = Some(JobFilter { ids: vec![unit.job], ..JobFilter::default() });
    let mut send = async |signal| {
        let request = Cancel { filter: filter.clone(), signal, after: 0, step: unit.step };
        match connection.execute(command::Action::Cancel(request)).await {
            Ok(reply::Result::JobsChanged(changed)) if changed.refusals.is_empty() => {
                Verdict::Taken
            }
            Ok(reply::Result::JobsChanged(_)) => Verdict::Refused,
            _ => Verdict::Unanswered,
        }
    };
    if force == Force::Stop {
        return send(None).await;
    }
    let verdict = send(Some(Signal { number: KILL, scope: Scope::Steps.into() })).await;
    if verdict == Verdict::Taken {
        send(None).await;
    }
    verdict
}
