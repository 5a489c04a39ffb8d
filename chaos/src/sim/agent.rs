//! An agent's process: it keeps a session open, and carries out the effects of the real `NodeStateMachine`.

use std::sync::Arc;

use futures_util::StreamExt;
use muster_agent::link::KnownLeader;
use muster_agent::node::{NodeEffect, NodeInput, NodeStateMachine};
use muster_proto::v1::{Order, Outcome, Report, Vitals, report};
use muster_raft::SimulatedProcess;
use muster_slurm::units::Unit;
use tokio::select;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::link::{Link, SimulatedTransport};
use super::machine::{Agent, MachineCommand};
use super::network::StreamSender;
use super::{CONTROLLERS, NODES, Sim, SimHost, lock};

struct SimulatedSession {
    sim: Arc<Sim>,
    index: usize,
    node: NodeStateMachine,
    ends: mpsc::UnboundedReceiver<(Unit, Outcome)>,
}

impl Sim {
    /// Does nothing if the agent runs, or a fault or the lack of power keeps it from starting.
    pub(super) fn start_agent(self: &Arc<Self>, index: usize) {
        let mut machine = lock(&self.machines[index]);
        if machine.holds > 0 || machine.is_off || machine.agent.is_some() {
            return;
        }
        self.note(NODES[index], "the agent starts");
        let host = SimulatedProcess::new(0);
        let link = Link::new(SimulatedTransport::new(self.clone(), index));
        let (end, ends) = mpsc::unbounded_channel();
        machine.agent = Some(Agent { host: host.clone(), link: link.clone(), end });
        let node = NodeStateMachine::new(machine.recover());
        for controller in 0..CONTROLLERS.len() {
            host.spawn(link.clone().keep_probing(controller));
        }
        self.hold_lease(index, &host, &link);
        host.spawn(SimulatedSession { sim: self.clone(), index, node, ends }.run(link));
    }
}

impl SimulatedSession {
    async fn run(mut self, link: Arc<Link>) {
        loop {
            let (leader, _) = link.leader().await;
            let is_broken = select! {
                biased;
                _ = self.run_session(leader) => true,
                () = link.until_replaced(leader) => false,
            };
            if self.node.heartbeat_interval().is_some() {
                self.sim.note(NODES[self.index], "the session ends");
            }
            self.node.handle(self.sim.node_clock(self.index), NodeInput::Disconnected);
            if is_broken {
                link.failed(leader);
                link.stagger().await;
            }
        }
    }

    /// Returns when the session is over.
    async fn run_session(&mut self, leader: KnownLeader) -> Option<()> {
        let name = NODES[self.index];
        let here = SimHost::Node(self.index);
        let there = SimHost::Controller(leader.index);
        let is_not_hello = |sent: &Report| !matches!(sent.kind, Some(report::Kind::Hello(_)));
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
            self.handle(NodeInput::Ended(unit, outcome), &reports)?;
        }
        self.node.set_vitals(self.vitals());
        self.handle(NodeInput::Connected, &reports)?;
        let mut next_beat = Instant::now();
        loop {
            let interval = self.node.heartbeat_interval();
            let input = select! {
                biased;
                order = orders.next() => NodeInput::Order(Box::new(order?)),
                Some((unit, outcome)) = self.ends.recv() => NodeInput::Ended(unit, outcome),
                () = sleep_until(next_beat), if interval.is_some() => {
                    next_beat = Instant::now() + interval.unwrap_or_default();
                    let frozen = lock(&self.sim.machines[self.index]).frozen.clone();
                    for (unit, frozen) in frozen {
                        self.handle(NodeInput::Thawed(unit.attempt, frozen), &reports)?;
                    }
                    for input in self.sim.gpu_news(self.index) {
                        self.handle(input, &reports)?;
                    }
                    NodeInput::Heartbeat(self.vitals())
                }
            };
            self.handle(input, &reports)?;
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

    /// Carries out the effects of one input. Returns `None` if the node hangs up.
    fn handle(&mut self, input: NodeInput, reports: &StreamSender<Report>) -> Option<()> {
        let sim = &self.sim;
        let index = self.index;
        let machine = || lock(&sim.machines[index]);
        for effect in self.node.handle(sim.node_clock(index), input) {
            match effect {
                NodeEffect::Send(report) => _ = reports.send(*report),
                NodeEffect::HangUp => return None,
                NodeEffect::KeepTerm(term) => machine().term = term,
                NodeEffect::Start(unit, launch) => sim.supervise(index, unit, *launch),
                NodeEffect::Stop(unit, stop) => {
                    machine().tell(unit, MachineCommand::Stop(stop.cause()))
                }
                NodeEffect::Signal(unit, order) => {
                    machine().tell(unit, MachineCommand::Signal(order.signal.unwrap_or_default()));
                }
                NodeEffect::Terms(unit, terms) => sim.amend(index, unit, terms),
                NodeEffect::Lease(grant) => {
                    sim.checker().leased(NODES[index], grant.timeout_s);
                    machine().change_lease(|lease| *lease = grant.into())
                }
                NodeEffect::Reboot(_) => sim.reboot(index),
                NodeEffect::Remove(unit) => _ = machine().spool.remove(&unit),
            }
        }
        Some(())
    }
}
