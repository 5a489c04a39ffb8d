//! What a running controller does unasked: lead when elected, make checkpoints, and watch its peers.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use muster_raft::{Member, Runtime, Status};
use tokio::select;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use crate::leader;
use crate::replica::lock;
use crate::service::{Controller, Error, World};

pub const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// A slower answer says too little about the peer's clock.
const PROBE_TIMEOUT: Duration = Duration::from_millis(250);
const REJOIN_INTERVAL: Duration = Duration::from_millis(250);
/// An admission lasts as long as copying the log does, and goes on from where it was if it is asked for again.
const REJOIN_TIMEOUT: Duration = Duration::from_secs(10);

impl<W: World> Controller<W> {
    /// Runs until the controller must stop, and says why.
    pub async fn run(self: Arc<Self>) -> Error {
        // It must know the others' clocks before it stamps anything.
        self.probe_peers().await;
        let error = select! {
            biased;
            error = self.log.stopped() => error.into(),
            error = self.failure.wait() => error.clone(),
            error = self.watch_peers() => error,
            // Boxed, or the compiler cannot see that this future is `Send`.
            never = leader::serve(&self).boxed() => never,
            never = self.make_checkpoints() => never,
            never = self.file_history() => never,
            never = self.wakeups.run(&self.replica) => never,
            never = self.deliver_mail().boxed() => never,
            never = self.shred().boxed() => never,
            never = self.expire().boxed() => never,
            never = self.hand_out_heads().boxed() => never,
            never = self.forget_moments().boxed() => never,
            never = self.rejoin() => never,
        };
        *lock(&self.office) = None;
        if let Error::Diverged(_) = error {
            let replica = self.replica.clone();
            if let Err(cause) = W::Runtime::blocking(move || replica.disown()).await.flatten() {
                warn!("cannot drop the checkpoints of the state that differs: {cause}");
            }
        }
        error
    }

    async fn watch_peers(&self) -> Error {
        loop {
            sleep(PROBE_INTERVAL).await;
            self.probe_peers().await;
            if let Some(index) = lock(&self.peers).outvote_state(&self.replica.digests()) {
                return Error::Diverged(index);
            }
        }
    }

    async fn probe_peers(&self) {
        let peers = self.others();
        lock(&self.peers).expect(&peers.iter().map(|peer| &*peer.name).collect());
        join_all(peers.iter().map(|peer| self.probe_peer(peer))).await;
    }

    /// The members that have another name than this one. Until it has a vote its log may be far
    /// behind, so it goes by the seeds too.
    pub(crate) fn others(&self) -> Vec<Member> {
        let Status { me, mut members, admitted, .. } = self.log.status();
        for seed in self.world.seeds().iter().filter(|_| !admitted) {
            if !members.iter().any(|it| (&it.name, &it.address) == (&seed.name, &seed.address)) {
                members.insert(0, seed.clone());
            }
        }
        members.retain(|member| member.name != me.name);
        members
    }

    async fn probe_peer(&self, peer: &Member) {
        let asked = Instant::now();
        // A timeout does not fire for an answer that arrived while this process was stopped.
        if let Ok(Some(status)) = timeout(PROBE_TIMEOUT, self.world.probe(peer)).await
            && asked.elapsed() <= PROBE_TIMEOUT
        {
            lock(&self.peers).note(status);
        }
    }

    async fn make_checkpoints(&self) -> ! {
        loop {
            let (replica, snapshot) = (self.replica.clone(), self.replica.next_due().await);
            if let Err(error) =
                W::Runtime::blocking(move || replica.checkpoint(&snapshot)).await.flatten()
            {
                warn!("cannot make a checkpoint: {error}");
            }
        }
    }

    async fn file_history(&self) -> ! {
        loop {
            self.replica.has_rows_to_file().await;
            let replica = self.replica.clone();
            let _ = W::Runtime::blocking(move || replica.file_rows()).await;
        }
    }

    /// A new or repaired controller has no vote until the leader admits it.
    async fn rejoin(&self) -> ! {
        let has_vote = || self.log.status().admitted;
        if !has_vote() {
            info!("asking to join, and copying the log");
            let me = self.log.status().me;
            while !has_vote() {
                // It may itself have been elected, halfway through.
                let _ = timeout(REJOIN_TIMEOUT, self.log.admit(me.clone())).await;
                let peers = self.others();
                let ask = |peer| timeout(REJOIN_TIMEOUT, self.world.rejoin(peer, &me));
                join_all(peers.iter().map(ask)).await;
                sleep(REJOIN_INTERVAL).await;
            }
            info!("joined");
        }
        std::future::pending().await
    }
}
