//! Waits until a job's nodes have run their Prologs, by asking each of them.

use std::time::Duration;

use futures_util::stream::{self, StreamExt};
use muster_proto::v1::{LiveUsage, Target};
use muster_slurm::units::Unit;
use tokio::time::{Instant, sleep};
use tonic::{Code, Status};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const FAN_OUT: usize = 32;
/// How long a node may be unreachable before `complain` is called.
const COMPLAIN_AFTER: Duration = Duration::from_secs(30);
/// The message with which a supervisor of release 0.1 refuses to measure a job that is past its
/// Prolog.
const NO_SCRIPT: &str = "no script runs there";

/// Returns when every node has run its Prolog. The call never returns if a Prolog fails or a node
/// is lost, so the caller must watch for the job's end. `complain` is called once for each node
/// that stays unreachable.
pub async fn await_prologs<F>(
    job: Unit,
    nodes: Vec<String>,
    measure: impl Fn(Target) -> F,
    complain: impl Fn(&Status),
) where
    F: Future<Output = Result<LiveUsage, Status>>,
{
    let measure = &measure;
    let complain = &complain;
    let await_node = |node| async move {
        let target = Target { node, unit: Some(job.into()), ..Target::default() };
        let mut complain_at = Some(Instant::now() + COMPLAIN_AFTER);
        let mut pause = FIRST_PAUSE;
        loop {
            match measure(target.clone()).await {
                Ok(live) if !live.in_prolog => return,
                Err(status) if status.message() == NO_SCRIPT => return,
                Err(status) if status.code() == Code::Unavailable => {
                    if complain_at.take_if(|at| *at <= Instant::now()).is_some() {
                        complain(&status);
                    }
                }
                Ok(_) | Err(_) => {
                    complain_at = complain_at.map(|_| Instant::now() + COMPLAIN_AFTER)
                }
            }
            sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    };
    stream::iter(nodes).for_each_concurrent(FAN_OUT, await_node).await;
}
