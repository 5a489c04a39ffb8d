//! What a running controller does without being asked: it leads when elected, saves checkpoints,
//! watches its peers, erases attachments, hands out heads and grows the tree of events.

mod erasure;
mod heads;
mod periodic;
mod suspects;
mod tree;

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use muster_raft::{Member, Runtime};
use tokio::select;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use crate::controller::Controller;
use crate::controller::peers::PROBE_INTERVAL;
use crate::error::ControllerError;
use crate::leader_loop::lead_when_elected;
use crate::lock::lock;
use crate::platform::Platform;

/// A slower answer says too little about the peer's clock.
const PROBE_TIMEOUT: Duration = Duration::from_millis(250);
const REJOIN_INTERVAL: Duration = Duration::from_millis(250);
/// An admission lasts as long as copying the log does. If it times out, the next request continues
/// the copy.
const REJOIN_TIMEOUT: Duration = Duration::from_secs(10);

impl<P: Platform> Controller<P> {
    /// Runs until the controller must stop, and returns the reason.
    pub async fn run(self: Arc<Self>) -> ControllerError {
        // The controller must know its peers' clocks before it stamps any batch.
        self.probe_peers().await;
        let error = select! {
            biased;
            error = self.log.stopped() => error.into(),
            error = self.failure.wait() => error.clone(),
            error = self.watch_peers() => error,
            // Without the box, the compiler cannot see that this future is `Send`.
            never = lead_when_elected(&self).boxed() => never,
            never = self.make_checkpoints() => never,
            never = self.write_history() => never,
            never = self.wakeups.run(&self.replica) => never,
            never = self.deliver_mail().boxed() => never,
            never = self.run_due_programs().boxed() => never,
            never = self.shred().boxed() => never,
            never = self.expire().boxed() => never,
            never = self.hand_out_heads().boxed() => never,
            never = self.watch_for_suspects().boxed() => never,
            never = self.grow_tree().boxed() => never,
            never = self.forget_moments().boxed() => never,
            never = self.rejoin() => never,
        };
        *lock(&self.leader) = None;
        if let ControllerError::Diverged(_) = error {
            let replica = self.replica.clone();
            if let Err(cause) =
                P::Runtime::blocking(move || replica.discard_saved_state()).await.flatten()
            {
                warn!("cannot drop the checkpoints of the state that differs: {cause}");
            }
        }
        error
    }

    async fn watch_peers(&self) -> ControllerError {
        loop {
            sleep(PROBE_INTERVAL).await;
            self.probe_peers().await;
            if let Some(index) = lock(&self.peers).outvote_state(&self.replica.digests()) {
                return ControllerError::Diverged(index);
            }
        }
    }

    async fn probe_peers(&self) {
        let peers = self.other_members();
        lock(&self.peers).expect(&peers.iter().map(|peer| &*peer.name).collect());
        join_all(peers.iter().map(|peer| self.probe_peer(peer))).await;
    }

    async fn probe_peer(&self, peer: &Member) {
        let asked = Instant::now();
        // A timeout does not fire for an answer that arrived while this process was stopped.
        if let Ok(Some(status)) = timeout(PROBE_TIMEOUT, self.platform.probe(peer)).await
            && asked.elapsed() <= PROBE_TIMEOUT
        {
            lock(&self.peers).note(status);
        }
    }

    async fn make_checkpoints(&self) -> ! {
        loop {
            let replica = self.replica.clone();
            let snapshot = self.replica.next_due().await;
            if let Err(error) =
                P::Runtime::blocking(move || replica.checkpoint(&snapshot)).await.flatten()
            {
                warn!("cannot make a checkpoint: {error}");
            }
        }
    }

    async fn write_history(&self) -> ! {
        loop {
            self.replica.pending_rows_grew().await;
            let replica = self.replica.clone();
            let _ = P::Runtime::blocking(move || replica.write_pending_rows()).await;
        }
    }

    /// Asks to be admitted until this controller has a vote. A new or repaired controller has none
    /// until the leader admits it.
    async fn rejoin(&self) -> ! {
        let has_vote = || self.log.status().admitted;
        if !has_vote() {
            info!("asking to join, and copying the log");
            let me = self.log.status().me;
            while !has_vote() {
                // This controller may itself have been elected halfway through its admission.
                let _ = timeout(REJOIN_TIMEOUT, self.log.admit(me.clone())).await;
                let peers = self.other_members();
                let ask = |peer| timeout(REJOIN_TIMEOUT, self.platform.rejoin(peer, &me));
                join_all(peers.iter().map(ask)).await;
                sleep(REJOIN_INTERVAL).await;
            }
            info!("joined");
        }
        std::future::pending().await
    }
}
