//! The real [`Platform`]: this host's clock, name service, disk and programs, and gRPC to the
//! peers.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, SystemTime};

use futures_util::future::BoxFuture;
use muster_proto::Address;
use muster_proto::tls::{Credentials, Signature};
use muster_proto::v1::controller_client::ControllerClient;
use muster_proto::v1::{ControllerStatus, ProbeRequest, RejoinRequest, User};
use muster_raft::{Member, ProductionRuntime};
use muster_slurm::units::{Time, Uid};
use tokio::sync::{Semaphore, SetOnce};
use tonic::Code;
use tonic::transport::Channel;

use super::reserve::DiskReserve;
use super::{ControllerOptions, UserLookUp};
use crate::lock::lock;
use crate::platform::{DiskSpace, Platform, ProgramCall, WarmProgram};
use crate::site::program;
use muster_proto::tls::Authority;

/// Changing this voids every token.
const TOKEN_KEY_CONTEXT: &str = "Muster 2027-01 tokens of users";
/// Changing this changes the key that `muster log key` prints.
const CHECKPOINT_SEED_CONTEXT: &str = "Muster 2027-01 checkpoints of the log";

/// How long a thread for blocking work may stay idle. The allocator keeps what a thread has freed until that
/// thread works again or ends, and with tokio's 10 s the periodic tasks would keep every thread alive.
pub const IDLE_THREAD_LIFETIME: Duration = Duration::from_millis(100);

/// Limits the look-ups in progress. One that hangs keeps its thread, and the history is read on the
/// same pool of threads.
static LOOK_UPS: Semaphore = Semaphore::const_new(16);

/// What is added to the nice value of the threads that serve reads.
const READ_NICE: i32 = 5;

/// The threads that serve reads. Only the runtime's blocking threads are used, and most of them
/// wait for their turn in the read pool.
static READERS: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| {
    // SAFETY: the call takes one integer. On Linux it changes only the calling thread.
    let lower_priority = || _ = unsafe { libc::nice(READ_NICE) };
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder
        .thread_name("read")
        .max_blocking_threads(64)
        .thread_keep_alive(IDLE_THREAD_LIFETIME)
        .on_thread_start(lower_priority);
    builder.build().expect("a runtime without I/O asks nothing of the system")
});

pub struct RealPlatform {
    credentials: Credentials,
    token_key: [u8; 32],
    checkpoint_seed: [u8; 32],
    seeds: Vec<Member>,
    /// The connection to each peer, by address.
    clients: Mutex<BTreeMap<String, ControllerClient<Channel>>>,
    mailer: Option<&'static str>,
    switches_power: bool,
    look_up: UserLookUp,
    /// The folders that are hidden from the site's programs.
    hidden: Vec<PathBuf>,
    /// Set once a peer has said that this controller's certificate is revoked.
    pub dismissed: SetOnce<String>,
    pub reserve: Arc<DiskReserve>,
}

impl RealPlatform {
    pub fn new(
        credentials: &Credentials,
        authority: &Authority,
        options: &ControllerOptions,
    ) -> anyhow::Result<Self> {
        // Links are resolved only once, since a site's program might change one.
        let resolve = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path));
        let own = [options.credentials.path(), &options.data];
        let hidden = own.into_iter().chain(options.hidden.iter().map(PathBuf::as_path));
        Ok(Self {
            credentials: credentials.clone(),
            token_key: blake3::derive_key(TOKEN_KEY_CONTEXT, authority.key().as_bytes()),
            checkpoint_seed: blake3::derive_key(
                CHECKPOINT_SEED_CONTEXT,
                authority.key().as_bytes(),
            ),
            seeds: credentials.folder().controllers()?.iter().map(|it| it.member(0)).collect(),
            clients: Mutex::default(),
            mailer: options.system_mail.then(program::system_mailer).flatten(),
            switches_power: options.switches_power,
            look_up: options.look_up,
            hidden: hidden.map(resolve).collect::<io::Result<_>>()?,
            dismissed: SetOnce::new(),
            reserve: DiskReserve::new(&options.data),
        })
    }

    fn client(&self, peer: &Member) -> Option<ControllerClient<Channel>> {
        let mut clients = lock(&self.clients);
        if !clients.contains_key(&peer.address) {
            let channel = self.credentials.dial(&Address::of_member(peer)?.for_agents()).ok()?;
            clients.insert(peer.address.clone(), ControllerClient::new(channel));
        }
        clients.get(&peer.address).cloned()
    }

    fn answer<T>(&self, result: tonic::Result<tonic::Response<T>>) -> Option<T> {
        if let Some(refusal) = result.as_ref().err().filter(|it| it.code() == Code::Unauthenticated)
        {
            let _ = self.dismissed.set(refusal.message().to_owned());
        }
        result.ok().map(tonic::Response::into_inner)
    }
}

impl Platform for RealPlatform {
    type Runtime = ProductionRuntime;

    fn now(&self) -> Time {
        Time(0) + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
    }

    fn secret(&self) -> [u8; 32] {
        let mut secret = [0; 32];
        getrandom::fill(&mut secret).expect("the kernel gave the randomness for TLS");
        secret
    }

    fn token_key(&self) -> [u8; 32] {
        self.token_key
    }

    fn checkpoint_seed(&self) -> [u8; 32] {
        self.checkpoint_seed
    }

    fn sign(&self, statement: &[u8]) -> io::Result<Signature> {
        self.credentials.sign(statement).map_err(io::Error::other)
    }

    async fn probe(&self, peer: &Member) -> Option<ControllerStatus> {
        self.answer(self.client(peer)?.probe(ProbeRequest::default()).await)
    }

    async fn rejoin(&self, peer: &Member, me: &Member) {
        if let Some(mut client) = self.client(peer) {
            self.answer(
                client.rejoin(RejoinRequest { id: me.id, address: me.address.clone() }).await,
            );
        }
    }

    fn seeds(&self) -> &[Member] {
        &self.seeds
    }

    async fn look_up(&self, uid: Uid) -> io::Result<Option<User>> {
        let look_up = self.look_up;
        let turn = LOOK_UPS.acquire().await;
        let found = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            look_up(uid.0)
        });
        found.await?
    }

    fn readers(&self) -> usize {
        std::thread::available_parallelism().map_or(1, |cores| cores.get() / 2).clamp(2, 8)
    }

    fn background<T: Send + 'static>(
        work: impl FnOnce() -> T + Send + 'static,
    ) -> BoxFuture<'static, io::Result<T>> {
        Box::pin(async { Ok(READERS.spawn_blocking(work).await?) })
    }

    fn space(&self) -> DiskSpace {
        self.reserve.space()
    }

    fn switches_power(&self) -> bool {
        self.switches_power
    }

    fn mailer(&self) -> Option<&str> {
        self.mailer
    }

    async fn run(&self, call: ProgramCall) -> io::Result<Vec<u8>> {
        program::run(call, &self.hidden).await
    }

    fn start(&self, call: ProgramCall) -> io::Result<Box<dyn WarmProgram>> {
        Ok(Box::new(program::PipedProgram::start(&call, &self.hidden)?))
    }
}
