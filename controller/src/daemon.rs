//! The controller as a process: its folder, its two runtimes and its two ports.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail};
use muster_core::state::FORMAT_VERSION;
use muster_core::units::Time;
use muster_proto::tls::{Credentials, Role, Signature};
use muster_proto::v1::controller_client::ControllerClient;
use muster_proto::v1::{ControllerStatus, Founded, ProbeRequest, RejoinRequest};
use muster_raft::{Directory, Grpc, Log, Member, Production, Store, StoreError};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};
use tokio::select;
use tokio::signal::unix::{SignalKind, signal};
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;
use tonic::transport::server::TcpIncoming;
use tracing::{info, warn};

use crate::replica::{Replica, SledShelf};
use crate::service::{Controller, Error, World};
use crate::{Address, Call, grpc, site};

/// In log entries. It bounds what a restart replays.
const CHECKPOINT_INTERVAL: u64 = 1024;
/// What the log can rebuild, within the data folder.
const DERIVED: &str = "derived";
/// The nice value of the log's threads where it is allowed, so that a busy host holds no elections.
const LOG_NICE: i32 = -10;
const HAND_OVER_LIMIT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct Options {
    pub data: PathBuf,
    /// The folder of this host's credentials. The host that they name is this controller.
    pub credentials: PathBuf,
    /// All of them, this one included.
    pub controllers: Vec<Address>,
}

impl Options {
    fn identify(&self) -> Result<(Credentials, &Address)> {
        let credentials = Credentials::load(&self.credentials)?;
        let name = &credentials.identity().host;
        let address = self.controllers.iter().find(|address| address.name == *name);
        let address = address.with_context(|| {
            format!("the certificate names {name}, which is not among the controllers")
        })?;
        Ok((credentials, address))
    }
}

/// Makes the first log of one of a new cluster's controllers. Each must be given the same list.
pub fn found(options: &Options) -> Result<()> {
    let (_, address) = options.identify()?;
    let founders: Vec<_> =
        (1..).zip(&options.controllers).map(|(id, address)| member(id, address)).collect();
    let me = founders
        .iter()
        .find(|founder| founder.name == address.name)
        .cloned()
        .expect("it was just found");
    Ok(Store::create(Directory::new(&options.data), me, Some(founders))?)
}

/// Gives a stopped controller an empty log under a new id, so that it copies its peers' when it starts.
/// It has forgotten its votes, so under its old id it could help elect a second leader. Nothing is
/// deleted: returns the folder that now holds what was there, if anything was.
pub fn repair(options: &Options) -> Result<Option<PathBuf>> {
    let (_, address) = options.identify()?;
    let data = &options.data;
    if let Err(in_use @ StoreError::InUse { .. }) = Store::open(Directory::new(data)) {
        bail!("{in_use}; stop the controller first");
    }
    let id = getrandom::u64().map_err(|error| anyhow!("no randomness: {error}"))?;
    // Within the folder, since it may be a file system of its own.
    let aside = data.join(format!("replaced-{id:016x}"));
    let mut kept = None;
    for entry in std::fs::read_dir(data).into_iter().flatten() {
        let name = entry?.file_name();
        if !name.as_encoded_bytes().starts_with(b"replaced-") && name != "lost+found" {
            std::fs::create_dir_all(kept.insert(aside.clone()))?;
            std::fs::rename(data.join(&name), aside.join(&name))?;
        }
    }
    Store::create(Directory::new(data), member(id, address), None)?;
    Ok(kept)
}

fn member(id: u64, address: &Address) -> Member {
    Member { id, name: address.name.clone(), address: address.for_log() }
}

/// Runs the controller until SIGTERM or SIGINT, or until it must stop.
/// With `system_mail`, this host's own mailer stands in for a missing `MailProg`.
pub fn run(options: &Options, system_mail: bool) -> Result<()> {
    serve(options, system_mail.then(site::system_mailer).flatten()).map_err(|error| match needs_repair(&error) {
        true => anyhow!(
            "{error}\nRun `muster repair {}` to have it copy the log from the other controllers.",
            options.data.display()
        ),
        false => error,
    })
}

fn serve(options: &Options, mailer: Option<&'static str>) -> Result<()> {
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: files.maximum, ..files },
    )?;

    let (credentials, address) = options.identify()?;
    let store = open_store(&options.data)?;
    let derived = options.data.join(DERIVED);
    let open = |shelf| {
        Replica::open(Arc::new(shelf), CHECKPOINT_INTERVAL, |position| store.holds(position))
    };
    let replica =
        SledShelf::open(&derived, open).flatten().with_context(|| derived.display().to_string())?;

    let raise_priority = || _ = rustix::process::setpriority_process(None, LOG_NICE);
    let log_runtime = Builder::new_multi_thread()
        .worker_threads(2)
        .thread_name("log")
        .on_thread_start(raise_priority)
        .enable_all()
        .build()?;
    let runtime = Runtime::new()?;
    let (log, peer_server) =
        log_runtime.block_on(start_log(store, replica.clone(), &credentials, address))?;
    let result = runtime.block_on(async {
        let operator_uid = rustix::process::geteuid().as_raw();
        let founded = Founded {
            format_version: FORMAT_VERSION,
            ca_certificate: credentials.ca().to_owned(),
            operator_uid,
        };
        let controller = Controller::new(
            Host::new(&credentials, &options.controllers, mailer)?,
            log.clone(),
            replica,
            founded,
        );
        let api = credentials.server()?.add_service(grpc::service(controller.clone()));
        let api = api.serve_with_incoming(listen(&address.for_agents()).await?);
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        info!("{address} is serving");
        let result = select! {
            error = tokio::spawn(controller.run()) => Err(error?.into()),
            served = tokio::spawn(api) => Ok(served??),
            served = peer_server => Ok(served??),
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
        };
        let _ = tokio::time::timeout(HAND_OVER_LIMIT, log.hand_over()).await;
        log.shutdown().await;
        result
    });
    runtime.shutdown_background();
    log_runtime.shutdown_background();
    result
}

fn open_store(data: &Path) -> Result<Store> {
    let store = Store::open(Directory::new(data))?;
    if let Some(torn) = store.torn_tail() {
        warn!("{torn}");
    }
    Ok(store)
}

/// Damage may be found when the log is opened, as it is replayed, or by a read at any later time.
fn needs_repair(error: &anyhow::Error) -> bool {
    let of_log = match error.downcast_ref() {
        Some(Error::Log(error)) => Some(error),
        _ => error.downcast_ref(),
    };
    match of_log {
        Some(muster_raft::Error::Store(error)) => error.needs_repair(),
        _ => error.downcast_ref().is_some_and(StoreError::needs_repair),
    }
}

type Serving = tokio::task::JoinHandle<Result<(), tonic::transport::Error>>;

async fn start_log(
    store: Store,
    replica: Replica,
    credentials: &Credentials,
    address: &Address,
) -> Result<(Log, Serving)> {
    let dialler = credentials.clone();
    let log =
        Log::start(store, Grpc::new(move |peer: &Member| dialler.dial(&peer.address)), replica)
            .await?;
    let controllers_only = |request| grpc::host(&request, Role::Controller).map(|_| request);
    let server = credentials
        .server()?
        .add_service(InterceptedService::new(muster_raft::service(log.clone()), controllers_only));
    Ok((log, tokio::spawn(server.serve_with_incoming(listen(&address.for_log()).await?))))
}

async fn listen(address: &str) -> Result<TcpIncoming> {
    let listener =
        TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    Ok(TcpIncoming::from(listener).with_nodelay(Some(true)))
}

/// The real world.
struct Host {
    credentials: Credentials,
    names: Vec<String>,
    clients: BTreeMap<String, ControllerClient<Channel>>,
    mailer: Option<&'static str>,
}

impl Host {
    fn new(
        credentials: &Credentials,
        controllers: &[Address],
        mailer: Option<&'static str>,
    ) -> Result<Self> {
        let peers = controllers.iter().filter(|peer| peer.name != credentials.identity().host);
        let clients = peers.map(|peer| {
            Ok((peer.name.clone(), ControllerClient::new(credentials.dial(&peer.for_agents())?)))
        });
        let clients: BTreeMap<_, _> = clients.collect::<Result<_>>()?;
        Ok(Self {
            credentials: credentials.clone(),
            names: clients.keys().cloned().collect(),
            clients,
            mailer,
        })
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

    fn sign(&self, statement: &[u8]) -> std::io::Result<Signature> {
        self.credentials.sign(statement).map_err(std::io::Error::other)
    }

    async fn probe(&self, name: &str) -> Option<ControllerStatus> {
        Some(self.clients.get(name)?.clone().probe(ProbeRequest {}).await.ok()?.into_inner())
    }

    async fn rejoin(&self, name: &str, me: &Member) {
        if let Some(client) = self.clients.get(name) {
            let _ = client
                .clone()
                .rejoin(RejoinRequest { id: me.id, address: me.address.clone() })
                .await;
        }
    }

    fn peers(&self) -> &[String] {
        &self.names
    }

    fn mailer(&self) -> Option<&str> {
        self.mailer
    }

    async fn run(&self, call: Call) -> std::io::Result<Vec<u8>> {
        site::run(call).await
    }
}
