//! The controller as a process. It has one runtime for the log and one for the rest, and listens on
//! three ports: for agents, for Raft and for monitoring.

mod grpc;
mod http_post;
mod metrics;
mod monitor;
mod platform;
mod renewal;
mod reserve;
mod witnesses;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use muster_core::facts::FORMAT_VERSION;
use muster_proto::tls::{AnonymousPeers, Authority, Credentials, TlsFolder};
use muster_proto::v1::{Founded, User, WitnessStatus};
use muster_proto::{Address, tls};
use muster_raft::{Grpc, LocalDisk, Log, Member, Store, StoreError};
use muster_slurm::units::JobId;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::geteuid;
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Handle};
use tokio::select;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tracing::{info, warn};

use self::platform::RealPlatform;
use crate::controller::Controller;
use crate::error::ControllerError;
use crate::replica::{RedbHistoryStore, Replica};
use crate::tree::{EventTree, SAVE_BYTES};

/// The number of log entries between checkpoints. It bounds what a restart replays.
const CHECKPOINT_INTERVAL: u64 = 1024;
/// The subfolder of the data folder for whatever can be rebuilt from the log.
const DERIVED: &str = "derived";
/// The subfolder of `DERIVED` for the Merkle tree of the log's events.
const TREE: &str = "tree";
/// The nice value of the log's threads, if the kernel allows it. It keeps a busy host from causing
/// elections.
const LOG_NICE: i32 = -10;
const HAND_OVER_LIMIT: Duration = Duration::from_secs(1);

/// Looks up a uid's account and groups in the name service. It blocks.
pub type UserLookUp = fn(u32) -> std::io::Result<Option<User>>;

#[derive(Clone, Debug)]
pub struct ControllerOptions {
    pub data: PathBuf,
    pub credentials: TlsFolder,
    /// Where to serve metrics. The default is on loopback.
    pub metrics: Option<SocketAddr>,
    /// Whether this host's own mailer stands in for a missing `MailProg`.
    pub system_mail: bool,
    /// Whether nodes may be powered down and up, and rebooted.
    pub switches_power: bool,
    /// The folders that the site's programs must not reach, besides the data and the credentials.
    pub hidden: Vec<PathBuf>,
    pub look_up: UserLookUp,
    /// Jobs that have stopped every leader. The scheduler skips them.
    pub set_aside: Vec<JobId>,
}

/// A running controller, with its credentials and its data folder.
struct ControllerDaemon {
    controller: Arc<Controller<RealPlatform>>,
    credentials: Credentials,
    authority: Authority,
    data: PathBuf,
    /// Empty unless this controller leads.
    witnesses: Mutex<Vec<WitnessStatus>>,
}

/// Runs the controller until SIGTERM or SIGINT, until it is removed from the cluster, or until it
/// fails. `beside` is spawned once the controller serves.
pub fn run(
    options: &ControllerOptions,
    beside: impl Future<Output = ()> + Send + 'static,
) -> Result<()> {
    serve(options, beside).map_err(|error| match needs_repair(&error) {
        true => anyhow!(
            "{error}\nRun `muster repair {}` to have it copy the log from the other controllers.",
            options.data.display()
        ),
        false => error,
    })
}

fn serve(
    options: &ControllerOptions,
    beside: impl Future<Output = ()> + Send + 'static,
) -> Result<()> {
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE).map_err(std::io::Error::from)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).map_err(std::io::Error::from)?;
    if !geteuid().is_root() {
        // The site's programs then run under this uid. They could cause a core dump, and read the
        // CA's key in it.
        setrlimit(Resource::RLIMIT_CORE, 0, 0).map_err(std::io::Error::from)?;
    }

    let credentials = Credentials::load(&options.credentials)?;
    let authority = Authority::open(&options.credentials)?;
    let store = Store::open_from_manifests(LocalDisk::new(&options.data))?;
    let me = store.me().clone();
    let host = &credentials.identity().host;
    let address = Address::of_member(&me).filter(|address| address.name == *host);
    let address = address
        .with_context(|| format!("the log is {}'s, and the certificate {host}'s", me.name))?;
    let derived = options.data.join(DERIVED);
    let open = |history_store| {
        let history_store: Arc<RedbHistoryStore> = Arc::new(history_store);
        let holds = |position: &_| store.holds(position);
        Replica::open(history_store.clone(), CHECKPOINT_INTERVAL, &options.set_aside, holds)
            .map(|replica| (replica, history_store))
    };
    let (replica, history_store) = RedbHistoryStore::open_checked(&derived, open)
        .flatten()
        .with_context(|| derived.display().to_string())?;
    let open_tree = |tree_store| {
        let tree_store: Arc<RedbHistoryStore> = Arc::new(tree_store);
        (EventTree::open(tree_store.clone(), SAVE_BYTES, |it| store.holds(it)), tree_store)
    };
    let (tree, tree_store) = RedbHistoryStore::open_checked(&derived.join(TREE), open_tree)
        .with_context(|| derived.join(TREE).display().to_string())?;

    // SAFETY: the call takes three integers. On Linux it changes only the calling thread.
    let raise_priority = || _ = unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, LOG_NICE) };
    let log_runtime = Builder::new_multi_thread()
        .worker_threads(1)
        .thread_name("log")
        .on_thread_start(raise_priority)
        .enable_all()
        .build()?;
    let runtime = Builder::new_multi_thread()
        .thread_keep_alive(platform::IDLE_THREAD_LIFETIME)
        .enable_all()
        .build()?;
    let (log, peer_server) =
        log_runtime.block_on(start_log(store, replica.clone(), &credentials, &address))?;
    let result = runtime.block_on(async {
        let founded = Founded {
            format_version: FORMAT_VERSION,
            ca_certificate: credentials.ca().to_owned(),
            operator_uid: geteuid().as_raw(),
        };
        let platform = RealPlatform::new(&credentials, &authority, options)?;
        let controller = Controller::new(platform, log.clone(), replica, tree, founded);
        let checking = controller.clone();
        tokio::task::spawn_blocking(move || {
            history_store.check_rows().map_err(|error| checking.storage_failed(error))
        });
        tokio::task::spawn_blocking(move || {
            tree_store.check_rows().inspect_err(|cause| warn!("cannot check the tree: {cause}"))
        });
        let data = options.data.clone();
        let witnesses = Mutex::default();
        let daemon =
            Arc::new(ControllerDaemon { controller, credentials, authority, data, witnesses });
        let (stopped, has_stopped) = oneshot::channel();
        let result = select! {
            served = peer_server => served?.map_err(Into::into),
            result = daemon.serve(&address, options.metrics, beside, stopped) => result,
        };
        let _ = tokio::time::timeout(HAND_OVER_LIMIT, log.hand_over()).await;
        log.shutdown().await;
        // The controller stops with its log, unless it is stuck. It must not outlast its runtime.
        let _ = tokio::time::timeout(HAND_OVER_LIMIT, has_stopped).await;
        result
    });
    runtime.shutdown_background();
    log_runtime.shutdown_background();
    result
}

impl ControllerDaemon {
    /// Serves until the daemon must stop. The spawned tasks keep running after this returns, so
    /// that callers are answered while the lead is handed over.
    async fn serve(
        self: Arc<Self>,
        address: &Address,
        metrics: Option<SocketAddr>,
        beside: impl Future<Output = ()> + Send + 'static,
        stopped: oneshot::Sender<()>,
    ) -> Result<()> {
        self.renew_if_due()?;
        let listener = listen(&address.host, address.port)?;
        let routes = grpc::routes(&self);
        let api = self.credentials.clone().serve(
            Server::builder(),
            listener,
            AnonymousPeers::Admitted,
            routes,
        );
        let usual = SocketAddr::new(Ipv4Addr::LOCALHOST.into(), address.metrics_port());
        let wanted = metrics.unwrap_or(usual);
        match TcpListener::bind(wanted).await.with_context(|| format!("no metrics on {wanted}")) {
            Ok(listener) => drop(tokio::spawn(monitor::serve(self.clone(), listener))),
            Err(error) if metrics.is_none() => warn!("{error:#}"),
            Err(error) => return Err(error),
        }
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        info!("{address} is serving");
        tokio::spawn(self.clone().keep_credentials());
        tokio::spawn(self.controller.platform.reserve.clone().keep());
        tokio::spawn(self.clone().send_to_witnesses());
        tokio::spawn(beside);
        // The controller runs on a thread of its own, so that the other threads can report a
        // leader's loop that is stuck.
        let runtime = Handle::current();
        let controller = self.controller.clone();
        let run = tokio::task::spawn_blocking(move || {
            let _stopped = stopped;
            runtime.block_on(controller.run())
        });
        select! {
            error = run => return Err(error?.into()),
            served = tokio::spawn(api) => served??,
            why = self.controller.platform.dismissed.wait() => warn!("stopping, because {why}"),
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        Ok(())
    }
}

/// Whether the error is damage to the log. Damage may be found when the log is opened, while it is
/// replayed, or by any later read.
fn needs_repair(error: &anyhow::Error) -> bool {
    let of_log = match error.downcast_ref() {
        Some(ControllerError::Log(error)) => Some(error),
        _ => error.downcast_ref(),
    };
    match of_log {
        Some(muster_raft::Error::Store(error)) => error.needs_repair(),
        _ => error.downcast_ref().is_some_and(StoreError::needs_repair),
    }
}

type RaftServer = tokio::task::JoinHandle<Result<(), tls::Error>>;

async fn start_log(
    store: Store,
    replica: Replica,
    credentials: &Credentials,
    address: &Address,
) -> Result<(Log, RaftServer)> {
    let dialler = credentials.clone();
    let network = Grpc::new(move |peer: &Member| dialler.dial(&peer.address));
    let log = Log::start(store, network, replica.clone()).await?;
    credentials.set_revocations(replica.state().hosts().revocations());
    let listener = listen(&address.host, address.port + 1)?;
    let routes = Routes::new(muster_raft::service(log.clone()));
    let server =
        credentials.clone().serve(Server::builder(), listener, AnonymousPeers::Refused, routes);
    Ok((log, tokio::spawn(server)))
}

/// Listens on `host` if that is an IP address, and else on all addresses. A host's own name often
/// resolves to loopback on that host.
fn listen(host: &str, port: u16) -> Result<TcpIncoming> {
    let bind = |address: IpAddr| TcpIncoming::bind(SocketAddr::new(address, port));
    match host.trim_matches(['[', ']']).parse() {
        Ok(address) => bind(address),
        Err(_) => {
            bind(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| bind(Ipv4Addr::UNSPECIFIED.into()))
        }
    }
    .with_context(|| format!("cannot listen on {host}:{port}"))
}
