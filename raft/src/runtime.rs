//! The trait that supplies tasks, threads and randomness, and its adapter to openraft.

use std::fmt::Debug;
use std::io;
use std::marker::PhantomData;
use std::time::Duration;

use futures_util::future::BoxFuture;
use muster_proto::raft::Member;
use openraft::{AsyncRuntime, RaftTypeConfig, impls};
use openraft_rt_tokio::{TokioInstant, TokioMpsc, TokioMutex, TokioOneshot, TokioRuntime};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use tokio::task::{JoinError, JoinHandle};
use tokio::time::error::Elapsed;
use tokio::time::{Sleep, Timeout};

use crate::entry::{Entry, EntryContent, LeaderId, Membership, Vote};
use crate::{Error, watch};

/// All that differs between a real process and a simulated one, except the disk and the network.
/// Both use tokio's clock.
pub trait Runtime: Copy + Debug + Default + Ord + Send + Sync + Unpin + 'static {
    fn spawn<T: Send + 'static>(task: impl Future<Output = T> + Send + 'static) -> JoinHandle<T>;

    /// Runs work that may block, without holding up other tasks. Fails only if the work panics or
    /// is cancelled.
    fn blocking<T: Send + 'static>(
        work: impl FnOnce() -> T + Send + 'static,
    ) -> BoxFuture<'static, io::Result<T>>;

    fn random() -> u64;
}

/// The caller's tokio runtime, with its pool of blocking threads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ProductionRuntime;

impl Runtime for ProductionRuntime {
    fn spawn<T: Send + 'static>(task: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
        tokio::spawn(task)
    }

    fn blocking<T: Send + 'static>(
        work: impl FnOnce() -> T + Send + 'static,
    ) -> BoxFuture<'static, io::Result<T>> {
        Box::pin(async { Ok(tokio::task::spawn_blocking(work).await?) })
    }

    fn random() -> u64 {
        rand::random()
    }
}

/// Lends a value to blocking work, and returns it with the result.
pub(crate) async fn lend<R: Runtime, V: Send + 'static, T: Send + 'static>(
    mut value: V,
    work: impl FnOnce(&mut V) -> T + Send + 'static,
) -> Result<(V, T), Error> {
    let lent = move || {
        let result = work(&mut value);
        (value, result)
    };
    R::blocking(lent).await.map_err(Error::internal)
}

/// The types and the runtime that openraft is built on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct OpenraftTypes<R>(PhantomData<R>);

impl<R: Runtime> RaftTypeConfig for OpenraftTypes<R> {
    type D = EntryContent;
    type R = ();
    type NodeId = u64;
    type Node = Member;
    type Term = u64;
    type LeaderId = LeaderId;
    type Vote = Vote;
    type Membership = Membership;
    type MembershipEdit = impls::ChangeMembers<u64, Member>;
    type Payload = EntryContent;
    type Entry = Entry;
    type AsyncRuntime = Self;
    type Responder<T: Send + 'static> = impls::OneshotResponder<Self, T>;
    type Batch<T: Send + 'static> = impls::InlineBatch<T>;
    type ErrorSource = impls::BoxedErrorSource;
}

impl<R: Runtime> AsyncRuntime for OpenraftTypes<R> {
    type JoinError = JoinError;
    type JoinHandle<T: Send + 'static> = JoinHandle<T>;
    type Sleep = Sleep;
    type Instant = TokioInstant;
    type TimeoutError = Elapsed;
    type Timeout<T, F: Future<Output = T> + Send> = Timeout<F>;
    type ThreadLocalRng = SmallRng;
    type Mpsc = TokioMpsc;
    type Watch = watch::OrderedWatch;
    type Oneshot = TokioOneshot;
    type Mutex<T: Send + 'static> = TokioMutex<T>;

    fn spawn<F: Future<Output: Send + 'static> + Send + 'static>(task: F) -> JoinHandle<F::Output> {
        R::spawn(task)
    }

    fn spawn_blocking<F, T>(work: F) -> impl Future<Output = io::Result<T>> + Send
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        R::blocking(work)
    }

    fn sleep(duration: Duration) -> Sleep {
        tokio::time::sleep(duration)
    }

    fn sleep_until(deadline: TokioInstant) -> Sleep {
        TokioRuntime::sleep_until(deadline)
    }

    fn timeout<T, F: Future<Output = T> + Send>(duration: Duration, future: F) -> Timeout<F> {
        tokio::time::timeout(duration, future)
    }

    fn timeout_at<T, F: Future<Output = T> + Send>(
        deadline: TokioInstant,
        future: F,
    ) -> Timeout<F> {
        TokioRuntime::timeout_at(deadline, future)
    }

    fn is_panic(error: &JoinError) -> bool {
        error.is_panic()
    }

    fn thread_rng() -> SmallRng {
        SmallRng::seed_from_u64(R::random())
    }

    fn new(_threads: usize) -> Self {
        Self::default()
    }

    fn block_on<F: Future<Output = T>, T>(&mut self, future: F) -> T {
        TokioRuntime::new(1).block_on(future)
    }
}
