//! Names the GPU and the job of each Xid error. This is done at once, with or without a leader,
//! because the error is likely to end the job.

use muster_proto::v1::{GpuError, Site};
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{mpsc, watch};

use super::stages::UnitStages;
use crate::gpu::{GpuMonitor, RaisedXid};
use crate::machine;

/// How many errors wait for a session. Later ones are dropped.
const WAITING: usize = 1024;

pub fn watch(
    gpus: GpuMonitor,
    site: watch::Receiver<Site>,
    stages: UnitStages,
) -> mpsc::Receiver<GpuError> {
    let (sender, errors) = mpsc::channel(WAITING);
    let mut raised = gpus.xids();
    tokio::spawn(async move {
        loop {
            let RaisedXid { uuid, xid } = match raised.recv().await {
                Ok(raised) => raised,
                Err(RecvError::Lagged(_)) => continue,
                Err(RecvError::Closed) => return,
            };
            let mut jobs = stages.jobs().into_iter();
            let holder = jobs.find(|job| stages.folder(*job).gpus().contains(&uuid));
            let inventory = gpus.inventory_now(&site.borrow());
            let _ = sender.try_send(GpuError {
                node: String::new(),
                gpu: inventory.measured().find(|(_, own)| *own == uuid).map(|(index, _)| index),
                uuid,
                xid,
                attempt: holder.map(|job| job.attempt.into()),
                time_ms: machine::now().0,
                count: 1,
            });
        }
    });
    errors
}
