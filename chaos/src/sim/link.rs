//! The transport on which the agent's real link runs over the simulated network.

use std::sync::Arc;
use std::time::Duration;

use muster_agent::link::{CallPace, ControllerLink, LinkTransport, ProbeSender};
use muster_agent::node::lease::Uptime;
use muster_controller::Unavailable;
use muster_proto::v1::ControllerStatus;

use super::server::Controller;
use super::{Sim, SimHost};

pub type Link = ControllerLink<SimulatedTransport>;

/// A controller is named by its index. None leaves the cluster, and no certificate is revoked.
pub struct SimulatedTransport {
    sim: Arc<Sim>,
    from: SimHost,
    agent_started: Uptime,
}

impl SimulatedTransport {
    pub fn new(sim: Arc<Sim>, node: usize) -> Self {
        Self { agent_started: sim.uptime(), sim, from: SimHost::Node(node) }
    }
}

impl LinkTransport for SimulatedTransport {
    type Connection = usize;
    type Stub = usize;
    type Error = Unavailable;

    fn connection(&self, index: usize) -> Option<usize> {
        Some(index)
    }

    fn index_of(&index: &usize) -> usize {
        index
    }

    fn stub_for_users(&index: &usize) -> usize {
        index
    }

    async fn probe(&self, &index: &usize, _health: bool) -> Option<ControllerStatus> {
        self.sim.call(self.from, index, |controller| async move { controller.status() }).await
    }

    fn on_probed(_: &Arc<Link>, _: &usize, _: &mut ControllerStatus, _: ProbeSender) {}

    fn is_broken(_: &Unavailable) -> bool {
        true
    }

    fn no_leader_error(&self) -> Unavailable {
        Unavailable
    }

    fn is_revoked(&self) -> bool {
        false
    }

    fn uptime(&self) -> Duration {
        self.sim.uptime()
    }

    fn random_part_of(&self, span: Duration) -> Duration {
        span.mul_f64(self.sim.rng().f64())
    }
}

/// Has the leader do `work`, with the link's retries. Returns `None` if the link gives up.
pub async fn call_leader<T, F>(
    link: Arc<Link>,
    work: impl FnOnce(Arc<Controller>) -> F + Clone + Send + 'static,
) -> Option<T>
where
    T: Send + 'static,
    F: Future<Output = Result<T, Unavailable>> + Send + 'static,
{
    let SimulatedTransport { sim, from, .. } = link.transport();
    let send = move |index| {
        let answer = sim.call(*from, index, work.clone());
        async move { answer.await.unwrap_or(Err(Unavailable)) }
    };
    let (_, answer) = link.call(CallPace::Prompt, send).await.ok()?;
    Some(answer)
}

/// Returns the time since the link lost its leader, or since the agent started if it never had one.
pub fn leaderless_for(link: &Link) -> Duration {
    if link.has_leader() {
        return Duration::ZERO;
    }
    let transport = link.transport();
    transport.uptime() - link.lost_leader_at().unwrap_or(transport.agent_started)
}
