//! The simulated network: calls that may be late, lost or duplicated, and streams that keep their order
//! or break.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use tokio::select;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, sleep_until};

use super::server::Controller;
use super::{Sim, SimHost, lock, millis};

/// How long a connection's pings take to find that its other end has vanished.
const PING_LIMIT: Duration = Duration::from_secs(7);
const RETRANSMIT: Duration = Duration::from_millis(200);
/// How far behind the original a copy of a call may be.
const LATEST_COPY_MS: u64 = 3000;

#[derive(Default)]
pub struct NetworkFaults {
    /// Nothing passes from the first to the second. A pair is listed once for each fault that cuts it.
    pub cuts: Vec<(SimHost, SimHost)>,
    pub most_delay_ms: u64,
    /// This and `doubled` are fractions of all messages.
    pub lost: f32,
    pub doubled: f32,
}

/// The sending end of a stream.
pub struct StreamSender<T>(mpsc::UnboundedSender<(Instant, T)>);

impl<T> StreamSender<T> {
    /// Returns whether the stream is still open.
    pub fn send(&self, message: T) -> bool {
        self.0.send((Instant::now(), message)).is_ok()
    }
}

impl Sim {
    fn latency(&self) -> Duration {
        millis(self.rng().u64(1..=2 + lock(&self.network_faults).most_delay_ms))
    }

    fn is_cut(&self, from: SimHost, to: SimHost) -> bool {
        lock(&self.network_faults).cuts.contains(&(from, to))
    }

    fn doubles(&self) -> bool {
        self.rng().f32() < lock(&self.network_faults).doubled
    }

    /// Waits for one message's latency, and returns whether the message arrived.
    pub(super) async fn cross(&self, from: SimHost, to: SimHost) -> bool {
        sleep(self.latency()).await;
        !self.is_cut(from, to) && self.rng().f32() >= lock(&self.network_faults).lost
    }

    /// Runs `work` on a controller. Returns `None` if the connection is refused or breaks.
    pub(super) async fn call<T, F>(
        self: &Arc<Self>,
        from: SimHost,
        to: usize,
        work: impl FnOnce(Arc<Controller>) -> F + Clone + Send + 'static,
    ) -> Option<T>
    where
        T: Send + 'static,
        F: Future<Output = T> + Send + 'static,
    {
        if self.doubles() {
            let sim = self.clone();
            let work = work.clone();
            tokio::spawn(async move {
                sleep(millis(sim.rng().u64(..LATEST_COPY_MS))).await;
                let (answer, _awaited) = oneshot::channel();
                sim.deliver(from, to, work, answer).await;
            });
        }
        // The task belongs to no host, since a request that has been sent arrives even if its sender
        // dies.
        let (answer, answered) = oneshot::channel();
        tokio::spawn(self.clone().deliver(from, to, work, answer));
        answered.await.ok()
    }

    async fn deliver<T, F>(
        self: Arc<Self>,
        from: SimHost,
        to: usize,
        work: impl FnOnce(Arc<Controller>) -> F,
        mut answer: oneshot::Sender<T>,
    ) where
        T: Send + 'static,
        F: Future<Output = T> + Send + 'static,
    {
        if self.cross(from, SimHost::Controller(to)).await {
            let Some((host, controller)) = self.process(to) else { return };
            let mut task = host.spawn(work(controller));
            let done = select! {
                biased;
                done = &mut task => done.ok(),
                () = answer.closed() => {
                    sleep(self.latency()).await;
                    return task.abort();
                }
            };
            if self.cross(SimHost::Controller(to), from).await {
                return drop(done.map(|done| answer.send(done)));
            }
        }
        let _ = tokio::time::timeout(PING_LIMIT, answer.closed()).await;
    }

    /// Opens one direction of a connection. A message for which `may_repeat` holds may arrive twice.
    pub(super) fn pipe<T: Clone + Send + 'static>(
        self: &Arc<Self>,
        (from, to): (SimHost, SimHost),
        may_repeat: fn(&T) -> bool,
    ) -> (StreamSender<T>, BoxStream<'static, T>) {
        let (sender, receiver) = mpsc::unbounded_channel::<(Instant, T)>();
        let messages =
            stream::unfold((self.clone(), receiver), move |(sim, mut receiver)| async move {
                // The end of the stream has to cross too.
                let (sent, message) = receiver.recv().await.unzip();
                sleep_until(sent.unwrap_or_else(Instant::now) + sim.latency()).await;
                let stalled = Instant::now();
                while sim.is_cut(from, to) {
                    if stalled.elapsed() > PING_LIMIT {
                        return None;
                    }
                    sleep(RETRANSMIT).await;
                }
                let message = message?;
                let copy = (may_repeat(&message) && sim.doubles()).then(|| message.clone());
                Some((stream::iter(copy.into_iter().chain([message])), (sim, receiver)))
            });
        (StreamSender(sender), messages.flatten().boxed())
    }
}
