//! Asks the controllers and witnesses for a leader when a node's lease is overdue. The real `Lease`
//! judges the answers.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use muster_agent::link::PROBE_TIMEOUT;
use muster_agent::node::lease::{LeaderlessSpan, Lease, TimedAnswer, Uptime, span_by_controllers};
use muster_raft::SimulatedProcess;
use tokio::time::{sleep, timeout};

use super::link::{Link, leaderless_for};
use super::{CONTROLLERS, NODES, Sim, SimHost, lock};

impl Sim {
    /// All nodes share one uptime, which is safe because they never compare uptimes. It is never 0,
    /// which would mean an agent without leases.
    pub(super) fn uptime(&self) -> Uptime {
        self.began.elapsed() + Duration::from_secs(1)
    }

    pub(super) fn hold_lease(
        self: &Arc<Self>,
        node: usize,
        host: &SimulatedProcess,
        link: &Arc<Link>,
    ) {
        let sim = self.clone();
        let probing_link = link.clone();
        host.spawn(async move {
            loop {
                sim.until_overdue(node).await;
                sim.credit(node, sim.ask_controllers(&probing_link).await);
            }
        });
        let sim = self.clone();
        let link = link.clone();
        host.spawn(async move {
            loop {
                let lease = sim.until_overdue(node).await;
                sim.credit(node, sim.ask_witnesses(node, &lease, leaderless_for(&link)).await);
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

    fn credit(&self, node: usize, span: Option<LeaderlessSpan>) {
        if let Some(span) = span {
            lock(&self.machines[node]).change_lease(|lease| _ = lease.credit(span));
        }
    }

    async fn ask_controllers(&self, link: &Arc<Link>) -> Option<LeaderlessSpan> {
        let asked = self.uptime();
        let answers = (0..CONTROLLERS.len()).map(async |index| {
            let answer = link.probe(&index, false).await;
            TimedAnswer { answer, at: self.uptime() }
        });
        span_by_controllers(asked, &join_all(answers).await)
    }

    async fn ask_witnesses(
        &self,
        node: usize,
        lease: &Lease,
        own: Duration,
    ) -> Option<LeaderlessSpan> {
        let asked = self.uptime();
        let others = lease.witnesses().iter();
        let others = others.filter_map(|peer| NODES.iter().position(|name| *name == peer.host));
        let answers = others.map(|other| timeout(PROBE_TIMEOUT, self.ask_witness(node, other)));
        let answers = join_all(answers).await.into_iter().flatten().flatten();
        lease.span_by_witnesses(asked, own, &Vec::from_iter(answers))
    }

    /// Returns `None` if the connection is refused.
    async fn ask_witness(&self, node: usize, other: usize) -> Option<TimedAnswer<Duration>> {
        let here = SimHost::Node(node);
        let there = SimHost::Node(other);
        if !self.cross(here, there).await {
            return pending().await;
        }
        let answer = {
            let machine = lock(&self.machines[other]);
            let agent = machine.agent.as_ref()?;
            let link = agent.link.clone();
            agent.host.spawn(async move { leaderless_for(&link) })
        };
        let answer = answer.await.ok()?;
        if !self.cross(there, here).await {
            return pending().await;
        }
        Some(TimedAnswer { answer, at: self.uptime() })
    }
}
