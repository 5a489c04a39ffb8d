//! An agent's questions when its lease is not renewed. The real `Lease` judges the answers.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use muster_agent::leader::PROBE_TIMEOUT;
use muster_agent::node::lease::{Heard, Lease, Span, Uptime, span_by_controllers};
use muster_raft::Host;
use tokio::time::{sleep, timeout};

use super::link::Link;
use super::{CONTROLLERS, NODES, Place, Sim, lock};

impl Sim {
    /// All nodes share it, and none can tell. It is never 0, which means an agent without leases.
    pub(super) fn uptime(&self) -> Uptime {
        self.began.elapsed() + Duration::from_secs(1)
    }

    pub(super) fn hold_lease(self: &Arc<Self>, node: usize, host: &Host, link: &Arc<Link>) {
        let sim = self.clone();
        host.spawn(async move {
            loop {
                sim.until_overdue(node).await;
                sim.credit(node, sim.ask_controllers(node).await);
            }
        });
        let (sim, link) = (self.clone(), link.clone());
        host.spawn(async move {
            loop {
                let lease = sim.until_overdue(node).await;
                sim.credit(node, sim.ask_witnesses(node, &lease, link.leaderless_for()).await);
            }
        });
    }

    async fn until_overdue(&self, node: usize) -> Lease {
        loop {
            let pause = lock(&self.machines[node]).lease.poll_interval();
            sleep(pause).await;
            let machine = lock(&self.machines[node]);
            if machine.lease.is_overdue(self.uptime()) && !machine.running().is_empty() {
                return machine.lease.clone();
            }
        }
    }

    fn credit(&self, node: usize, span: Option<Span>) {
        if let Some(span) = span {
            lock(&self.machines[node]).change_lease(|lease| _ = lease.credit(span));
        }
    }

    async fn ask_controllers(self: &Arc<Self>, node: usize) -> Option<Span> {
        let asked = self.uptime();
        let answers = (0..CONTROLLERS.len()).map(async |index| {
            let probe = self.call(Place::Node(node), index, |it| async move { it.status() });
            let answer = timeout(PROBE_TIMEOUT, probe).await.ok().flatten().unwrap_or_default();
            Heard { answer, at: self.uptime() }
        });
        span_by_controllers(asked, &join_all(answers).await)
    }

    async fn ask_witnesses(&self, node: usize, lease: &Lease, own: Duration) -> Option<Span> {
        let asked = self.uptime();
        let others = lease.witnesses().iter();
        let others = others.filter_map(|peer| NODES.iter().position(|name| *name == peer.host));
        let answers = others.map(|other| timeout(PROBE_TIMEOUT, self.ask_witness(node, other)));
        let answers = join_all(answers).await.into_iter().flatten().flatten();
        lease.span_by_witnesses(asked, own, &Vec::from_iter(answers))
    }

    /// `None` if the connection is refused.
    async fn ask_witness(&self, node: usize, other: usize) -> Option<Heard<Duration>> {
        let (here, there) = (Place::Node(node), Place::Node(other));
        if !self.cross(here, there).await {
            return pending().await;
        }
        let answer = {
            let machine = lock(&self.machines[other]);
            let agent = machine.agent.as_ref()?;
            let link = agent.link.clone();
            agent.host.spawn(async move { link.leaderless_for() })
        };
        let answer = answer.await.ok()?;
        if !self.cross(there, here).await {
            return pending().await;
        }
        Some(Heard { answer, at: self.uptime() })
    }
}
