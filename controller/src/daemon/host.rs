//! The real world, as a controller sees it.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::SystemTime;

use futures_util::future::BoxFuture;
use muster_proto::Address;
use muster_proto::tls::{Credentials, Signature};
use muster_proto::v1::controller_client::ControllerClient;
use muster_proto::v1::{ControllerStatus, ProbeRequest, RejoinRequest, User};
use muster_raft::{Member, Production};
use muster_slurm::units::{Time, Uid};
use tokio::sync::{Semaphore, SetOnce};
use tonic::Code;
use tonic::transport::Channel;

use super::reserve::Reserve;
use super::{LookUp, Options};
use crate::replica::lock;
use crate::service::{Space, World};
use crate::{Call, site};

/// A look-up that hangs keeps its thread, and the history is read from the same pool.
static LOOK_UPS: Semaphore = Semaphore::const_new(16);

/// How much less the reads' threads count for the kernel than the others.
const READ_NICE: i32 = 5;

/// Only its threads for blocking work are used. Most of them wait for their turn in the pool.
static READERS: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| {
    let lower_priority = || _ = rustix::process::nice(READ_NICE);
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.thread_name("read").max_blocking_threads(64).on_thread_start(lower_priority);
    builder.build().expect("a runtime without I/O asks nothing of the system")
});

pub struct Host {
    credentials: Credentials,
    seeds: Vec<Member>,
    /// By address.
    clients: Mutex<BTreeMap<String, ControllerClient<Channel>>>,
    mailer: Option<&'static str>,
    look_up: LookUp,
    /// From the site's programs.
    hidden: Vec<PathBuf>,
    /// Set once a peer has said that this controller's certificate is revoked.
    pub dismissed: SetOnce<String>,
    pub reserve: Arc<Reserve>,
}

impl Host {
    pub fn new(credentials: &Credentials, options: &Options) -> anyhow::Result<Self> {
        // Links are followed once, since a program might change one.
        let resolve = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path));
        let own = [options.credentials.path(), &options.data];
        let hidden = own.into_iter().chain(options.hidden.iter().map(PathBuf::as_path));
        Ok(Self {
            credentials: credentials.clone(),
            seeds: credentials.folder().controllers()?.iter().map(|it| it.member(0)).collect(),
            clients: Mutex::default(),
            mailer: options.system_mail.then(site::system_mailer).flatten(),
            look_up: options.look_up,
            hidden: hidden.map(resolve).collect::<io::Result<_>>()?,
            dismissed: SetOnce::new(),
            reserve: Reserve::new(&options.data),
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

impl World for Host {
    type Runtime = Production;

    fn now(&self) -> Time {
        Time(0) + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
    }

    fn secret(&self) -> [u8; 32] {
        let mut secret = [0; 32];
        getrandom::fill(&mut secret).expect("the kernel gave the randomness for TLS");
        secret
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
        let (look_up, turn) = (self.look_up, LOOK_UPS.acquire().await);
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

    fn space(&self) -> Space {
        self.reserve.space()
    }

    fn mailer(&self) -> Option<&str> {
        self.mailer
    }

    async fn run(&self, call: Call) -> io::Result<Vec<u8>> {
        site::run(call, &self.hidden).await
    }
}
