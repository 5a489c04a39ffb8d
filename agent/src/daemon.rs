//! Starts and stops the agent, and kills the jobs of an agent that has stopped.

use std::future::pending;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use muster_proto::tls::{Credentials, TlsFolder};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::runtime::Builder;
use tokio::select;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tracing::warn;

use crate::link::{ControllerLink, renewal};
use crate::node::NodeStateMachine;
use crate::relay::CommandSocket;
use crate::session::LeaderSession;
use crate::session::lease_holder::LeaseHolder;
use crate::spool::{CommandSymlinks, Spool, lease};
use crate::steps::{LocalSupervisors, StepCallers, StepRouter};
use crate::units::health::HealthCheck;
use crate::units::{UnitManager, gpu_errors};
use crate::{relay, steps, units};

/// The agent's own work is light, and the machine's CPUs are for jobs.
const WORKER_THREADS: usize = 2;
/// How long a stopping agent waits for a hung directory service or disk.
const SHUTDOWN_LIMIT: Duration = Duration::from_secs(2);

#[derive(Clone, Debug)]
pub struct AgentOptions {
    /// The folder with the host's certificate, which names the node.
    pub credentials: TlsFolder,
    pub socket: PathBuf,
    /// The spool folder, or `None` for a login agent, which only relays.
    pub spool: Option<PathBuf>,
    /// `HOST:PORT`, where a node's agent listens for other agents. Port 0 is any free one.
    pub listen: String,
    /// `SLURM_CONF` for jobs.
    pub slurm_conf: Option<PathBuf>,
    /// The v2 cgroup that jobs go under instead of the agent's own, spelled as in
    /// `/proc/PID/cgroup`.
    pub cgroup: Option<String>,
    /// The command names that this binary answers to. The agent links them into the spool, where
    /// hooks find them first.
    pub commands: Vec<&'static str>,
    /// Ends every job and returns, for a machine that is going down. The agent opens no session, so
    /// it gets no new job. It still serves commands and steps, because a script would otherwise
    /// wait for its `srun` and never run its trap.
    pub stops_jobs: bool,
}

/// Runs the agent until SIGTERM or SIGINT. Jobs keep running after it returns. `beside` is spawned
/// once the agent's sockets are bound.
pub fn run(
    options: AgentOptions,
    beside: impl Future<Output = ()> + Send + 'static,
) -> anyhow::Result<()> {
    if options.stops_jobs && options.spool.is_none() {
        return Ok(());
    }
    // Each job and each caller takes a descriptor.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let runtime =
        Builder::new_multi_thread().worker_threads(WORKER_THREADS).enable_all().build()?;
    let result = runtime.block_on(serve(options, beside));
    runtime.shutdown_timeout(SHUTDOWN_LIMIT);
    result
}

async fn serve(
    options: AgentOptions,
    beside: impl Future<Output = ()> + Send + 'static,
) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    survive_broken_pipes()?;
    let credentials = Credentials::load(&options.credentials)?;
    let link = ControllerLink::start(&credentials)?;
    let spool = options.spool.as_deref().map(Spool::open).transpose()?;
    let socket = CommandSocket::bind(&options.socket)
        .with_context(|| format!("cannot listen on {}", options.socket.display()))?;
    let (local, session, served) = match spool {
        Some(spool) => {
            // On a full disk the agent must still start, to report how its jobs ended.
            if let Err(error) = CommandSymlinks::in_spool(spool.path()).link(&options.commands) {
                warn!("cannot link the commands in {}: {error}", spool.path().display());
            }
            let node = &credentials.identity().host;
            let (listener, address) = steps::listen(&options.listen, node, &spool.port_file())
                .with_context(|| format!("cannot listen on {}", options.listen))?;
            let slurm_conf = options.slurm_conf.map(std::path::absolute).transpose()?;
            let lease = lease::lock(spool.path())
                .with_context(|| format!("cannot keep a lease in {}", spool.path().display()))?;
            let (units, recovered) = UnitManager::recover(
                spool,
                node,
                address,
                slurm_conf.clone(),
                options.cgroup.as_deref(),
            )?;
            let check =
                HealthCheck { node: node.clone(), slurm_conf, stages: units.stages.clone() };
            let (checked, is_checked) = watch::channel(false);
            tokio::spawn(check.repeat(units.hardware.site(), checked));
            let lease = LeaseHolder::new(lease, recovered.incarnation.clone(), link.clone());
            tokio::spawn(lease.clone().poll(credentials.clone(), units.stages.clone()));
            let local = LocalSupervisors { node: node.clone(), stages: units.stages.clone() };
            let callers = StepCallers::new(local.clone(), link.clone());
            let served = steps::serve(credentials.clone(), listener, callers, lease.clone());
            let node = NodeStateMachine::new(recovered);
            let gpus = units.hardware.gpus.clone();
            let gpu_errors = gpu_errors::watch(gpus, units.hardware.site(), units.stages.clone());
            let session =
                LeaderSession { node, units, link: link.clone(), lease, is_checked, gpu_errors };
            let session = match options.stops_jobs {
                true => tokio::spawn(session.units.stop_for_shutdown()),
                false => tokio::spawn(session.run()),
            };
            (Some(local), session, tokio::spawn(served))
        }
        None => (None, tokio::spawn(pending()), tokio::spawn(pending())),
    };
    tokio::spawn(renewal::keep_current(credentials.clone(), link.clone()));
    tokio::spawn(beside);
    let router = StepRouter::new(credentials, link.clone(), local);
    if let Some(local) = router.local() {
        tokio::spawn(steps::release_scripts(local.clone(), router.clone()));
    }
    select! {
        result = tokio::spawn(relay::serve(socket, link, router)) => result??,
        result = served => result??,
        result = session => result?,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    Ok(())
}

/// Kills every job of an agent that is no longer running, and removes their cgroups. Their outcomes
/// stay in the spool, for the agent to report when it next starts.
pub fn end_all(spool: &Path) -> anyhow::Result<()> {
    if !spool.exists() {
        return Ok(());
    }
    let runtime = Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        survive_broken_pipes()?;
        units::end_all(Spool::open(spool)?).await
    })
}

/// Ignores SIGPIPE, because a supervisor may exit just as the agent writes to it. Tokio's handler
/// stays installed after its stream is dropped.
fn survive_broken_pipes() -> std::io::Result<()> {
    signal(SignalKind::pipe()).map(drop)
}
