//! Many light agents in one process. Each has its own certificate, and uses the real agent's
//! connections, probes and session logic. Only the jobs are simulated.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use futures_util::stream::{FuturesUnordered, StreamExt};
use muster::local::LocalCluster;
use muster_agent::link::{ControllerLink, ControllerStub, LinkTransport};
use muster_agent::node::{NodeEffect, NodeInput, NodeStateMachine, RecoveredSpool};
use muster_proto::tls::{Authority, Credentials, Identity, Role, TlsFolder};
use muster_proto::v1::{Outcome, Vitals, order, outcome};
use muster_slurm::config::CERTIFICATE_LIFETIME;
use muster_slurm::units::{Time, Unit};
use tokio::select;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;

use crate::workload;

/// Jobs run for ever, until a line on standard input says for how many milliseconds at most. The process
/// ends with its input.
#[derive(Args)]
pub struct FleetArgs {
    site: PathBuf,
    first: u32,
    count: u32,
}

type JobLifetime = watch::Receiver<Option<u64>>;

impl FleetArgs {
    pub fn run(self) -> Result<()> {
        let local = LocalCluster::at(Some(&self.site))?;
        let runtime = tokio::runtime::Runtime::new()?;
        let authority = Authority::open(&local.authority())?;
        let lifetime = watch::Sender::new(None);
        let scratch = tempfile::tempdir_in("/dev/shm")?;
        let folder = TlsFolder::at(scratch.path());
        folder.keep_controllers(&local.addresses()?)?;
        for name in (self.first..self.first + self.count).map(workload::node) {
            authority.issue(
                &Identity::founder(name, Role::Agent),
                CERTIFICATE_LIFETIME,
                &folder,
            )?;
            let credentials = Credentials::load(&folder)?;
            let link = runtime.block_on(async {
                let link = ControllerLink::start(&credentials)?;
                link.leader().await;
                anyhow::Ok(link)
            })?;
            runtime.spawn(LightAgent::new(lifetime.subscribe()).run(link));
        }
        drop(scratch);
        for line in std::io::stdin().lines() {
            lifetime.send_replace(line?.parse().ok());
        }
        runtime.shutdown_background();
        Ok(())
    }
}

struct LightAgent {
    node: NodeStateMachine,
    lifetime: JobLifetime,
    running: FuturesUnordered<futures_util::future::BoxFuture<'static, Unit>>,
}

fn now() -> Time {
    Time(jiff::Timestamp::now().as_millisecond())
}

fn success() -> Outcome {
    Outcome { kind: outcome::Kind::Ran.into(), end_ms: now().0, ..Outcome::default() }
}

impl LightAgent {
    fn new(lifetime: JobLifetime) -> Self {
        // The address appears in leases, but nothing connects to it.
        let incarnation = "light".into();
        let address = "127.0.0.1:1".into();
        let node = NodeStateMachine::new(RecoveredSpool {
            incarnation,
            address,
            ..RecoveredSpool::default()
        });
        Self { node, lifetime, running: FuturesUnordered::new() }
    }

    async fn run(mut self, link: Arc<ControllerLink>) {
        loop {
            let (leader, controller) = link.leader().await;
            select! {
                _ = self.attend(controller.for_node.clone(), &link) => link.failed(leader),
                () = link.until_replaced(leader) => {}
            }
            self.node.handle(now(), NodeInput::Disconnected);
            link.stagger().await;
        }
    }

    async fn attend(
        &mut self,
        mut leader: ControllerStub,
        link: &ControllerLink,
    ) -> Result<Infallible, Status> {
        let (reports, outgoing) = mpsc::unbounded_channel();
        let mut effects = self.node.handle(now(), NodeInput::Connected);
        effects.drain(..).for_each(|effect| self.carry_out(effect, &reports));
        let mut orders = leader.attend(UnboundedReceiverStream::new(outgoing)).await?.into_inner();
        let mut next_beat = Instant::now();
        let mut lease_timeout_s = 0;
        loop {
            let interval = self.node.heartbeat_interval();
            let input = select! {
                order = orders.message() => {
                    let order = order?.ok_or(Status::unavailable(""))?;
                    if let Some(order::Kind::Lease(lease)) = &order.kind {
                        lease_timeout_s = lease.timeout_s;
                    }
                    NodeInput::Order(order.into())
                }
                Some(unit) = self.running.next() => NodeInput::Ended(unit, success()),
                () = sleep_until(next_beat), if interval.is_some() => {
                    next_beat = Instant::now() + interval.unwrap_or_default();
                    let uptime_ms = link.transport().uptime().as_millis() as u64;
                    NodeInput::Heartbeat(Vitals { uptime_ms, lease_timeout_s, ..Vitals::default() })
                }
            };
            self.node.handle(now(), input).into_iter().for_each(|it| self.carry_out(it, &reports));
        }
    }

    fn carry_out(
        &mut self,
        effect: NodeEffect,
        reports: &mpsc::UnboundedSender<muster_proto::v1::Report>,
    ) {
        match effect {
            NodeEffect::Send(report) => drop(reports.send(*report)),
            NodeEffect::Start(unit, launch) if launch.payload.is_some() => {
                let mut lifetime = self.lifetime.clone();
                self.running.push(Box::pin(async move {
                    let most = lifetime.wait_for(Option::is_some).await.ok().and_then(|it| *it);
                    sleep(Duration::from_millis(fastrand::u64(..=most.unwrap_or(0)))).await;
                    unit
                }));
            }
            NodeEffect::Stop(unit, _) => self.running.push(Box::pin(std::future::ready(unit))),
            _ => {}
        }
    }
}
