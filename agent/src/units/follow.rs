//! Forwards orders to a running supervisor, and collects the unit's outcome when it has exited.

use std::fs::File;
use std::io;
use std::io::Write;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use muster_proto::v1::{Outcome, outcome};
use muster_slurm::units::Unit;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::select;
use tokio::sync::mpsc;
use tracing::warn;

use super::fork_server::supervisor_command;
use crate::blocking::blocking;
use crate::cgroup::CgroupRoots;
use crate::gpu::{GpuMonitor, GpuUsageMeter};
use crate::machine;
use crate::spool::UnitFolder;
use crate::supervisor::SupervisorOrder;

/// How long the processes of a job whose supervisor died may take to exit before they count as
/// unkillable.
const UNKILLABLE_AFTER: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub type OrderReceiver = mpsc::UnboundedReceiver<SupervisorOrder>;

/// Forwards orders to a supervisor for as long as it lives, and then returns the unit's outcome.
pub async fn follow_supervisor(
    unit: Unit,
    folder: UnitFolder,
    fifo: Option<File>,
    mut orders: OrderReceiver,
    roots: Arc<CgroupRoots>,
    gpus: GpuMonitor,
) -> Outcome {
    let mut meter = gpus.meter(folder.gpus());
    // The agent's own shortage of memory or descriptors says nothing about the job, so the agent
    // retries.
    let wait_out = async |error: io::Error| {
        warn!("cannot follow {}: {error}", folder.0.display());
        tokio::time::sleep(RETRY_PAUSE).await;
    };
    while let Some(fifo) = &fifo
        && let Err(error) = forward_orders(fifo, &mut orders, &mut meter).await
    {
        wait_out(error).await;
    }
    loop {
        let folder = folder.clone();
        let roots = roots.clone();
        match blocking(move || collect_outcome(unit, &folder, &roots)).await {
            Ok(outcome) => return outcome,
            Err(error) => wait_out(error).await,
        }
    }
}

/// Returns when the FIFO has lost its reader, which the kernel reports as an error on it.
async fn forward_orders(
    fifo: &File,
    orders: &mut OrderReceiver,
    meter: &mut GpuUsageMeter,
) -> io::Result<()> {
    let interest = Interest::WRITABLE | Interest::ERROR;
    // SAFETY: a borrowed descriptor stays open, and the same, for as long as it is registered.
    let watched = unsafe { AsyncFd::register_with_interest(fifo.as_fd(), interest) }?;
    let forward = async {
        loop {
            let order = select! {
                Some(order) = orders.recv() => order,
                Some(sample) = meter.next() => SupervisorOrder::GpuSample(sample),
                else => return std::future::pending().await,
            };
            let frames = order.into_frames();
            let _ = watched.async_io(Interest::WRITABLE, |_| (&*fifo).write(&frames)).await;
        }
    };
    select! {
        gone = watched.ready(Interest::ERROR) => gone.map(drop),
        never = forward => never,
    }
}

fn collect_outcome(unit: Unit, folder: &UnitFolder, roots: &CgroupRoots) -> io::Result<Outcome> {
    if let Some(outcome) = folder.outcome()? {
        return Ok(outcome);
    }
    let is_gone = roots.of(unit).destroy(UNKILLABLE_AFTER);
    let mut outcome = Outcome {
        kind: outcome::Kind::Lost.into(),
        unkillable: !is_gone,
        detail: "the job's supervisor ended before the job did".into(),
        end_ms: machine::now().0,
        ..Outcome::default()
    };
    // The cleanup runs before the outcome is recorded, so that the next agent repeats it if this
    // agent dies.
    let duties = [
        folder.lost_notice(),
        folder.epilog(),
        folder.containers(),
        folder.private_dirs(),
        folder.x11_cookies(),
    ];
    if duties.iter().any(|file| file.exists()) {
        let status = supervisor_command(&folder.0).status().inspect_err(|error| {
            warn!("cannot start a supervisor in {}: {error}", folder.0.display());
        });
        outcome.epilog_failed = !status.is_ok_and(|it| it.success()) && folder.epilog().exists();
    }
    // If the write fails, the next agent only finds the unit lost again.
    if let Err(error) = folder.record_outcome(&outcome) {
        warn!("cannot record an outcome in {}: {error}", folder.0.display());
    }
    Ok(outcome)
}
