//! The network: calls that may be late, lost or doubled, and streams that keep their order or break.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use tokio::select;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, sleep_until};

use super::server::Controller;
use super::{CONTROLLERS, NODES, Sim, lock, millis};

/// How long a connection's pings take to find that its other end has vanished.
const PING_LIMIT: Duration = Duration::from_secs(7);
const RETRANSMIT: Duration = Duration::from_millis(200);
/// How far behind the original a copy of a call may be.
const LATEST_COPY_MS: u64 = 3000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Controller(usize),
    Node(usize),
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::Controller(index) => CONTROLLERS[index],
            Self::Node(index) => NODES[index],
        })
    }
}

#[derive(Default)]
pub struct Weather {
    /// Nothing passes from the first to the second. A pair is listed once for each fault that cuts it.
    pub cuts: Vec<(Place, Place)>,
    pub most_delay_ms: u64,
    /// Each is a share of all messages.
    pub lost: f32,
    pub doubled: f32,
}

/// The sending end of a stream.
pub struct Pipe<T>(mpsc::UnboundedSender<(Instant, T)>);

impl<T> Pipe<T> {
    /// Returns whether the stream still stands.
    pub fn send(&self, message: T) -> bool {
        self.0.send((Instant::now(), message)).is_ok()
    }
}

impl Sim {
    fn latency(&self) -> Duration {
        millis(self.rng().u64(1..=2 + lock(&self.weather).most_delay_ms))
    }

    fn is_cut(&self, from: Place, to: Place) -> bool {
        lock(&self.weather).cuts.contains(&(from, to))
    }

    fn doubles(&self) -> bool {
        self.rng().f32() < lock(&self.weather).doubled
    }

    /// Takes a message across, and says whether it arrived.
    pub(super) async fn cross(&self, from: Place, to: Place) -> bool {
        sleep(self.latency()).await;
        !self.is_cut(from, to) && self.rng().f32() >= lock(&self.weather).lost
    }

    /// Has a controller do some work. `None` if the connection is refused, or breaks.
    pub(super) async fn call<T, F>(
        self: &Arc<Self>,
        from: Place,
        to: usize,
        work: impl FnOnce(Arc<Controller>) -> F + Clone + Send + 'static,
    ) -> Option<T>
    where
        T: Send + 'static,
        F: Future<Output = T> + Send + 'static,
    {
        if self.doubles() {
            let (sim, work) = (self.clone(), work.clone());
            tokio::spawn(async move {
                sleep(millis(sim.rng().u64(..LATEST_COPY_MS))).await;
                let (answer, _awaited) = oneshot::channel();
                sim.deliver(from, to, work, answer).await;
            });
        }
        // A task of no host's, since a request that has left arrives even if its sender dies.
        let (answer, answered) = oneshot::channel();
        tokio::spawn(self.clone().deliver(from, to, work, answer));
        answered.await.ok()
    }

    async fn deliver<T, F>(
        self: Arc<Self>,
        from: Place,
        to: usize,
        work: impl FnOnce(Arc<Controller>) -> F,
        mut answer: oneshot::Sender<T>,
    ) where
        T: Send + 'static,
        F: Future<Output = T> + Send + 'static,
    {
        if self.cross(from, Place::Controller(to)).await {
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
            if self.cross(Place::Controller(to), from).await {
                return drop(done.map(|done| answer.send(done)));
            }
        }
        let _ = tokio::time::timeout(PING_LIMIT, answer.closed()).await;
    }

    /// One direction of a connection. A message for which `may_repeat` holds may come twice.
    pub(super) fn pipe<T: Clone + Send + 'static>(
        self: &Arc<Self>,
        (from, to): (Place, Place),
        may_repeat: fn(&T) -> bool,
    ) -> (Pipe<T>, BoxStream<'static, T>) {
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
        (Pipe(sender), messages.flatten().boxed())
    }
}
