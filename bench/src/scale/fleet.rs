//! Many light agents in one process. Each has its own certificate, and the real agent's connections, probes
//! and side of the session. Only the jobs are pretence.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use futures_util::stream::{FuturesUnordered, StreamExt};
use muster::local::Site;
use muster_agent::link::{Client, Link};
use muster_agent::node::{Effect, Input, Node, Recovered};
use muster_proto::tls::{Authority, Credentials, Folder, Identity, Role};
use muster_proto::v1::{Outcome, outcome};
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
pub struct Fleet {
    site: PathBuf,
    first: u32,
    count: u32,
}

type Lifetime = watch::Receiver<Option<u64>>;

impl Fleet {
    pub fn run(self) -> Result<()> {
        let (site, runtime) = (Site::at(Some(&self.site))?, tokio::runtime::Runtime::new()?);
        let (authority, lifetime) = (Authority::open(&site.authority())?, watch::Sender::new(None));
        let scratch = tempfile::tempdir_in("/dev/shm")?;
        let folder = Folder::at(scratch.path());
        folder.keep_controllers(&site.addresses()?)?;
        for name in (self.first..self.first + self.count).map(workload::node) {
            authority.issue(
                &Identity::founder(name, Role::Agent),
                CERTIFICATE_LIFETIME,
                &folder,
            )?;
            let credentials = Credentials::load(&folder)?;
            let link = runtime.block_on(async {
                let link = Link::start(&credentials)?;
                link.leader().await;
                anyhow::Ok(link)
            })?;
            runtime.spawn(Agent::new(lifetime.subscribe()).run(link));
        }
        drop(scratch);
        for line in std::io::stdin().lines() {
            lifetime.send_replace(line?.parse().ok());
        }
        runtime.shutdown_background();
        Ok(())
    }
}

struct Agent {
    node: Node,
    lifetime: Lifetime,
    running: FuturesUnordered<futures_util::future::BoxFuture<'static, Unit>>,
}

fn now() -> Time {
    Time(jiff::Timestamp::now().as_millisecond())
}

impl Agent {
    fn new(lifetime: Lifetime) -> Self {
        // Leases name the address, and nothing dials it.
        let (incarnation, address) = ("light".into(), "127.0.0.1:1".into());
        let node = Node::new(Recovered { incarnation, address, ..Recovered::default() });
        Self { node, lifetime, running: FuturesUnordered::new() }
    }

    async fn run(mut self, link: Arc<Link>) {
        loop {
            let (leader, controller) = link.leader().await;
            select! {
                _ = self.attend(controller.for_node.clone(), &link) => link.failed(leader),
                () = link.outlast(leader) => {}
            }
            self.node.handle(now(), Input::Disconnected);
            link.stagger().await;
        }
    }

    async fn attend(&mut self, mut leader: Client, link: &Link) -> Result<Infallible, Status> {
        let (reports, outgoing) = mpsc::unbounded_channel();
        let mut effects = self.node.handle(now(), Input::Connected);
        effects.drain(..).for_each(|effect| self.carry_out(effect, &reports));
        let mut orders = leader.attend(UnboundedReceiverStream::new(outgoing)).await?.into_inner();
        let mut next_beat = Instant::now();
        loop {
            let interval = self.node.heartbeat_interval();
            let input = select! {
                order = orders.message() => Input::Order(order?.ok_or(Status::unavailable(""))?.into()),
                Some(unit) = self.running.next() => {
                    let (kind, end_ms) = (outcome::Kind::Ran.into(), now().0);
                    Input::Ended(unit, Outcome { kind, end_ms, ..Outcome::default() })
                }
                () = sleep_until(next_beat), if interval.is_some() => {
                    next_beat = Instant::now() + interval.unwrap_or_default();
                    Input::Heartbeat(link.vitals())
                }
            };
            self.node.handle(now(), input).into_iter().for_each(|it| self.carry_out(it, &reports));
        }
    }

    fn carry_out(
        &mut self,
        effect: Effect,
        reports: &mpsc::UnboundedSender<muster_proto::v1::Report>,
    ) {
        match effect {
            Effect::Send(report) => drop(reports.send(*report)),
            Effect::Start(unit, launch) if launch.payload.is_some() => {
                let mut lifetime = self.lifetime.clone();
                self.running.push(Box::pin(async move {
                    let most = lifetime.wait_for(Option::is_some).await.ok().and_then(|it| *it);
                    sleep(Duration::from_millis(fastrand::u64(..=most.unwrap_or(0)))).await;
                    unit
                }));
            }
            Effect::Stop(unit, _) => self.running.push(Box::pin(std::future::ready(unit))),
            _ => {}
        }
    }
}
