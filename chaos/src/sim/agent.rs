//! An agent's process: it keeps a session open, and carries out the effects of the real `Node`.

use std::sync::Arc;

use futures_util::StreamExt;
use muster_agent::leader::Leader;
use muster_agent::node::{Effect, Input, Node};
use muster_proto::v1::{Order, Outcome, Report, Vitals, report};
use muster_raft::Host;
use muster_slurm::units::Unit;
use tokio::select;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::link::Link;
use super::machine::{Agent, Control};
use super::network::Pipe;
use super::{CONTROLLERS, NODES, Place, Sim, lock};

struct Session {
    sim: Arc<Sim>,
    index: usize,
    node: Node,
    ends: mpsc::UnboundedReceiver<(Unit, Outcome)>,
}

impl Sim {
    /// Does nothing if the agent runs, or a fault still keeps it from starting.
    pub(super) fn start_agent(self: &Arc<Self>, index: usize) {
        let mut machine = lock(&self.machines[index]);
        if machine.holds > 0 || machine.agent.is_some() {
            return;
        }
        self.note(NODES[index], "the agent starts");
        let (host, link) = (Host::new(0), Link::new(self.clone(), Place::Node(index)));
        let (end, ends) = mpsc::unbounded_channel();
        machine.agent = Some(Agent { host: host.clone(), link: link.clone(), end });
        let node = Node::new(machine.recover());
        for controller in 0..CONTROLLERS.len() {
            host.spawn(link.clone().keep_probing(controller));
        }
        self.hold_lease(index, &host, &link);
        host.spawn(Session { sim: self.clone(), index, node, ends }.run(link));
    }
}

impl Session {
    async fn run(mut self, link: Arc<Link>) {
        loop {
            let leader = link.leader().await;
            let is_broken = select! {
                biased;
                _ = self.attend(leader) => true,
                () = link.outlast(leader) => false,
            };
            if self.node.heartbeat_interval().is_some() {
                self.sim.note(NODES[self.index], "the session ends");
            }
            self.node.handle(self.sim.node_clock(self.index), Input::Disconnected);
            if is_broken {
                link.failed(leader).await;
            }
        }
    }

    /// Returns when the session is over.
    async fn attend(&mut self, leader: Leader) -> Option<()> {
        let (name, here, there) =
            (NODES[self.index], Place::Node(self.index), Place::Controller(leader.index));
        let is_not_hello = |it: &Report| !matches!(it.kind, Some(report::Kind::Hello(_)));
        let (reports, incoming) = self.sim.pipe((here, there), is_not_hello);
        let (outgoing, mut orders) = self.sim.pipe::<Order>((there, here), |_| true);
        let (host, controller) = self.sim.process(leader.index)?;
        host.spawn(async move {
            let mut orders = controller
                .attend(name.to_owned(), muster_slurm::units::Time(0), incoming)
                .await
                .ok()?;
            while outgoing.send(orders.next().await?) {}
            Some(())
        });

        while let Ok((unit, outcome)) = self.ends.try_recv() {
            self.feed(Input::Ended(unit, outcome), &reports)?;
        }
        self.node.set_vitals(self.vitals());
        self.feed(Input::Connected, &reports)?;
        let mut next_beat = Instant::now();
        loop {
            let interval = self.node.heartbeat_interval();
            let input = select! {
                biased;
                order = orders.next() => Input::Order(Box::new(order?)),
                Some((unit, outcome)) = self.ends.recv() => Input::Ended(unit, outcome),
                () = sleep_until(next_beat), if interval.is_some() => {
                    next_beat = Instant::now() + interval.unwrap_or_default();
                    let frozen = lock(&self.sim.machines[self.index]).frozen.clone();
                    for (unit, frozen) in frozen {
                        self.feed(Input::Thawed(unit.attempt, frozen), &reports)?;
                    }
                    Input::Heartbeat(self.vitals())
                }
            };
            self.feed(input, &reports)?;
            if interval.is_none() && self.node.heartbeat_interval().is_some() {
                self.sim.note(name, format!("in session with {there} in term {}", leader.term));
            }
        }
    }

    fn vitals(&self) -> Vitals {
        Vitals {
            uptime_ms: self.sim.uptime().as_millis() as u64,
            lease_timeout_s: lock(&self.sim.machines[self.index]).lease.timeout_s(),
            ..Vitals::default()
        }
    }

    /// `None` if the node hangs up.
    fn feed(&mut self, input: Input, reports: &Pipe<Report>) -> Option<()> {
        let (sim, index) = (&self.sim, self.index);
        let machine = || lock(&sim.machines[index]);
        for effect in self.node.handle(sim.node_clock(index), input) {
            match effect {
                Effect::Send(report) => _ = reports.send(*report),
                Effect::HangUp => return None,
                Effect::KeepTerm(term) => machine().term = term,
                Effect::Start(unit, launch) => sim.supervise(index, unit, *launch),
                Effect::Stop(unit, stop) => machine().tell(unit, Control::Stop(stop.cause())),
                Effect::Signal(unit, order) => {
                    machine().tell(unit, Control::Signal(order.signal.unwrap_or_default()));
                }
                Effect::Terms(unit, terms) => sim.amend(index, unit, terms),
                Effect::Lease(grant) => {
                    sim.witness().leased(NODES[index], grant.timeout_s);
                    machine().change_lease(|lease| *lease = grant.into())
                }
                Effect::Remove(unit) => _ = machine().spool.remove(&unit),
            }
        }
        Some(())
    }
}
