//! The controller as a process: its two runtimes and its three ports.

mod grpc;
mod host;
mod metrics;
mod monitor;
mod renewal;
mod reserve;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use muster_core::state::FORMAT_VERSION;
use muster_proto::Address;
use muster_proto::tls::{self, Authority, Credentials, Folder, Guests};
use muster_proto::v1::{Founded, User};
use muster_raft::{Directory, Grpc, Log, Member, Store, StoreError};
use muster_slurm::units::JobId;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::select;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tracing::{info, warn};

use self::host::Host;
use crate::replica::{Replica, SledShelf};
use crate::service::{Controller, Error};

/// In log entries. It bounds what a restart replays.
const CHECKPOINT_INTERVAL: u64 = 1024;
/// What the log can rebuild, within the data folder.
const DERIVED: &str = "derived";
/// The nice value of the log's threads where it is allowed, so that a busy host holds no elections.
const LOG_NICE: i32 = -10;
const HAND_OVER_LIMIT: Duration = Duration::from_secs(1);

/// Gives a uid's account and groups from the name service, if it has them. It blocks.
pub type LookUp = fn(u32) -> std::io::Result<Option<User>>;

#[derive(Clone, Debug)]
pub struct Options {
    pub data: PathBuf,
    pub credentials: Folder,
    /// Unset, on loopback.
    pub metrics: Option<SocketAddr>,
    /// Whether this host's own mailer stands in for a missing `MailProg`.
    pub system_mail: bool,
    /// What the site's programs must not reach, besides the data and the credentials.
    pub hidden: Vec<PathBuf>,
    pub look_up: LookUp,
    /// Jobs that no leader can get past.
    pub set_aside: Vec<JobId>,
}

/// A running controller, with what it has of its host.
struct Daemon {
    controller: Arc<Controller<Host>>,
    credentials: Credentials,
    authority: Authority,
    data: PathBuf,
}

/// Runs the controller until SIGTERM or SIGINT, until it is removed, or until it must stop.
/// `beside` is run with it from when it serves.
pub fn run(options: &Options, beside: impl Future<Output = ()> + Send + 'static) -> Result<()> {
    serve(options, beside).map_err(|error| match needs_repair(&error) {
        true => anyhow!(
            "{error}\nRun `muster repair {}` to have it copy the log from the other controllers.",
            options.data.display()
        ),
        false => error,
    })
}

fn serve(options: &Options, beside: impl Future<Output = ()> + Send + 'static) -> Result<()> {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    if !rustix::process::geteuid().is_root() {
        // The site's programs then have this uid. They could cause a core dump, and read the CA's key in it.
        setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    }

    let credentials = Credentials::load(&options.credentials)?;
    let authority = Authority::open(&options.credentials)?;
    let store = Store::open(Directory::new(&options.data))?;
    let (me, host) = (store.me().clone(), &credentials.identity().host);
    let address = Address::of_member(&me).filter(|address| address.name == *host);
    let address = address
        .with_context(|| format!("the log is {}'s, and the certificate {host}'s", me.name))?;
    let derived = options.data.join(DERIVED);
    let open = |shelf| {
        Replica::open(Arc::new(shelf), CHECKPOINT_INTERVAL, &options.set_aside, |position| {
            store.holds(position)
        })
    };
    let replica =
        SledShelf::open(&derived, open).flatten().with_context(|| derived.display().to_string())?;

    let raise_priority = || _ = rustix::process::setpriority_process(None, LOG_NICE);
    let log_runtime = Builder::new_multi_thread()
        .worker_threads(1)
        .thread_name("log")
        .on_thread_start(raise_priority)
        .enable_all()
        .build()?;
    let runtime = Runtime::new()?;
    let (log, peer_server) =
        log_runtime.block_on(start_log(store, replica.clone(), &credentials, &address))?;
    let result = runtime.block_on(async {
        let founded = Founded {
            format_version: FORMAT_VERSION,
            ca_certificate: credentials.ca().to_owned(),
            operator_uid: rustix::process::geteuid().as_raw(),
        };
        let host = Host::new(&credentials, options)?;
        let controller = Controller::new(host, log.clone(), replica, founded);
        let data = options.data.clone();
        let daemon = Arc::new(Daemon { controller, credentials, authority, data });
        let (stopped, has_stopped) = oneshot::channel();
        let result = select! {
            served = peer_server => served?.map_err(Into::into),
            result = daemon.serve(&address, options.metrics, beside, stopped) => result,
        };
        let _ = tokio::time::timeout(HAND_OVER_LIMIT, log.hand_over()).await;
        log.shutdown().await;
        // Unless it is stuck, the controller stops with its log. It must not outlast its runtime.
        let _ = tokio::time::timeout(HAND_OVER_LIMIT, has_stopped).await;
        result
    });
    runtime.shutdown_background();
    log_runtime.shutdown_background();
    result
}

impl Daemon {
    /// All that it spawns goes on when it returns, so that callers are answered during the handover.
    async fn serve(
        self: Arc<Self>,
        address: &Address,
        metrics: Option<SocketAddr>,
        beside: impl Future<Output = ()> + Send + 'static,
        stopped: oneshot::Sender<()>,
    ) -> Result<()> {
        self.renew_if_due()?;
        let (listener, routes) = (listen(&address.host, address.port)?, grpc::routes(&self));
        let api =
            self.credentials.clone().serve(Server::builder(), listener, Guests::Admitted, routes);
        let usual = SocketAddr::new(Ipv4Addr::LOCALHOST.into(), address.metrics_port());
        let wanted = metrics.unwrap_or(usual);
        match TcpListener::bind(wanted).await.with_context(|| format!("no metrics on {wanted}")) {
            Ok(listener) => drop(tokio::spawn(monitor::serve(self.clone(), listener))),
            Err(error) if metrics.is_none() => warn!("{error:#}"),
            Err(error) => return Err(error),
        }
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        info!("{address} is serving");
        tokio::spawn(self.clone().keep_credentials());
        tokio::spawn(self.controller.world.reserve.clone().keep());
        tokio::spawn(beside);
        // On a thread of its own, a leader's loop that is stuck leaves the rest able to say so.
        let (runtime, controller) = (Handle::current(), self.controller.clone());
        let run = tokio::task::spawn_blocking(move || {
            let _stopped = stopped;
            runtime.block_on(controller.run())
        });
        select! {
            error = run => return Err(error?.into()),
            served = tokio::spawn(api) => served??,
            why = self.controller.world.dismissed.wait() => warn!("stopping, because {why}"),
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        Ok(())
    }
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

type Serving = tokio::task::JoinHandle<Result<(), tls::Error>>;

async fn start_log(
    store: Store,
    replica: Replica,
    credentials: &Credentials,
    address: &Address,
) -> Result<(Log, Serving)> {
    let dialler = credentials.clone();
    let network = Grpc::new(move |peer: &Member| dialler.dial(&peer.address));
    let log = Log::start(store, network, replica.clone()).await?;
    credentials.set_revocations(replica.state().hosts().revocations());
    let (listener, routes) =
        (listen(&address.host, address.port + 1)?, Routes::new(muster_raft::service(log.clone())));
    let server = credentials.clone().serve(Server::builder(), listener, Guests::Refused, routes);
    Ok((log, tokio::spawn(server)))
}

/// A host's own name often resolves to loopback there, so a name stands for all its addresses.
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
