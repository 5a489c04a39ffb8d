//! Erases attachments in the background. The leader logs the erasure of those that have outlived
//! their retention, and every controller removes erased bytes from its own disk.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use muster_core::policy::retention::AttachmentRetention;
use muster_core::state::State;
use muster_raft::Runtime;
use muster_slurm::limits::NAMES_PER_ERASURE;
use muster_slurm::units::Time;
use tokio::sync::oneshot;
use tokio::time::sleep;
use tracing::warn;

use super::periodic::RETRY;
use crate::controller::Controller;
use crate::leader::handle::LeaderRequest;
use crate::lock::lock;
use crate::platform::Platform;
use crate::replica::{ExpiredAttachments, ReplicaView};

/// Expired attachments are searched for this many times in each retention period, and at least
/// daily.
const SWEEPS: u64 = 10;
const LONGEST_SWEEP_S: u64 = 86_400;

impl<P: Platform> Controller<P> {
    /// Removes the bytes of erased attachments from this controller's disk.
    pub(crate) async fn shred(&self) -> ! {
        loop {
            let ReplicaView { state, history, .. } = self.replica.view();
            let revision = state.history_revision();
            drop(state);
            let done = async {
                let Some(erasure) = P::Runtime::blocking(move || history.next_erasure()).await??
                else {
                    self.shredded.store(revision + 1, Relaxed);
                    self.replica
                        .when(|state| (state.history_revision() != revision).then_some(()))
                        .await;
                    return io::Result::Ok(());
                };
                let replica = self.replica.clone();
                let done = erasure.clone();
                self.log.erase(erasure).await?;
                P::Runtime::blocking(move || replica.note_shredded(&done)).await
            };
            if let Err(error) = done.await {
                warn!("cannot remove erased attachments: {error}");
                sleep(RETRY).await;
            }
        }
    }

    pub(crate) async fn expire(&self) -> ! {
        let period = |state: &State| {
            Some(
                (AttachmentRetention::of(state)?.age().as_secs() / SWEEPS)
                    .clamp(1, LONGEST_SWEEP_S),
            )
        };
        self.while_leading("erase what has outlived its retention", period, || self.sweep()).await
    }

    /// Logs the erasure of every attachment that has outlived its retention.
    async fn sweep(&self) -> io::Result<()> {
        let lead_lost = || io::Error::other("the lead was lost");
        // The whole sweep uses one run of the leader's loop, since only that run knows which
        // attachments were handed in meanwhile.
        let requests = self.leader().map_err(|_| lead_lost())?.requests;
        loop {
            let ReplicaView { state, history, .. } = self.replica.view();
            let Some(retention) = AttachmentRetention::of(&state) else { return Ok(()) };
            let swept = lock(&self.swept).filter(|(earlier, _)| *earlier == retention);
            let since = swept.map_or(Time(0), |(_, resume)| resume);
            // With this cutoff, any use that is not yet committed is later than the cutoff, and the
            // leader's attachment store protects it.
            let cutoff = (self.platform.now() - retention.age()).min(state.now());
            let find = move || history.expired(&state, retention, since, cutoff);
            let ExpiredAttachments { names, resume } = P::Runtime::blocking(find).await??;
            *lock(&self.swept) = Some((retention, resume));
            let has_more = names.len() == NAMES_PER_ERASURE;
            if !names.is_empty() {
                let (done, committed) = oneshot::channel();
                requests
                    .send(LeaderRequest::Expire(names, retention, cutoff, done))
                    .await
                    .map_err(|_| lead_lost())?;
                committed.await.map_err(|_| lead_lost())?;
            }
            if !has_more {
                return Ok(());
            }
        }
    }
}
