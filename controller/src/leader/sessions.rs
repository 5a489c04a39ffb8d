//! The leader's side of the agents' sessions: their start, their reports, their orders and their
//! end.

use muster_core::decide;
use muster_core::sessions::{NodeOrder, heartbeat_interval, site};
use muster_core::state::State;
use muster_proto::v1::{Ended, Hello, Vitals, Welcome, order, report};
use muster_slurm::units::Unit;

use super::handle::{OrderSender, SessionId};
use super::state::{AgentSession, LeaderState};

impl LeaderState {
    /// Opens a node's session in place of any earlier one, and orders whatever repairs the
    /// difference between the node and the state.
    pub fn on_hello(&mut self, host: &str, session: SessionId, hello: Hello, orders: OrderSender) {
        let node = &self.state.node_of_host(host).to_owned();
        self.close(node);
        let ended: Vec<_> =
            hello.ended.iter().filter_map(|ended| self.decide_end(node, ended.clone())).collect();
        self.record_for(node, decide::register(&self.state, host, &hello));

        let welcome = welcome(&self.state, node);
        let session =
            AgentSession { id: session, host: host.into(), orders, welcome: welcome.clone() };
        self.sessions.insert(node.to_owned(), session);
        self.send(node, [order::Kind::Welcome(welcome).into()]);
        let repairs =
            self.node_sessions.open(&self.state, node, hello.running.into_iter().map(Unit::from));
        for (other, lease) in self.node_sessions.renew_unwitnessed(&self.state, node) {
            self.send(&other, [lease]);
        }
        self.on_heartbeat(node, hello.vitals);
        let forgets: Vec<_> =
            ended.into_iter().filter_map(|unit| self.node_sessions.forget(node, unit)).collect();
        self.send(node, forgets.into_iter().chain(repairs));
        self.restore_if_ready(node);
    }

    /// Takes in a report from a node's agent. `None` means that the session has ended.
    pub fn on_report(&mut self, host: &str, session: SessionId, report: Option<report::Kind>) {
        let node = &self.state.node_of_host(host).to_owned();
        if self.sessions.get(node).is_none_or(|current| current.id != session) {
            return;
        }
        let was_ready = self.node_sessions.is_ready(node);
        match report {
            Some(report::Kind::Heartbeat(vitals)) => self.on_heartbeat(node, Some(vitals)),
            Some(report::Kind::Ended(ended)) => {
                self.node_sessions.hear(&self.state, node, None);
                let forget =
                    ended.unit.and_then(|unit| self.node_sessions.forget(node, unit.into()));
                self.decide_end(node, ended);
                self.send(node, forget);
            }
            Some(report::Kind::Trouble(reason)) => {
                self.record_for(node, decide::drain_for_fault(&self.state, node, reason))
            }
            Some(report::Kind::Frozen(frozen)) => {
                self.record_for(node, decide::thawed(&self.state, node, frozen))
            }
            Some(report::Kind::GpuError(error)) => {
                self.record_for(node, decide::gpu_error(&self.state, node, error))
            }
            Some(report::Kind::IdleGpus(idle)) => self.idle_gpus.hear(&self.state, node, &idle),
            Some(report::Kind::Hello(_)) | None => self.close(node),
        }
        if !was_ready {
            self.restore_if_ready(node);
        }
    }

    fn decide_end(&mut self, node: &str, ended: Ended) -> Option<Unit> {
        let unit = ended.unit?.into();
        self.record_for(
            node,
            decide::ended(&self.state, node, unit, ended.outcome.unwrap_or_default()),
        );
        Some(unit)
    }

    fn on_heartbeat(&mut self, node: &str, vitals: Option<Vitals>) {
        self.node_sessions.hear(&self.state, node, vitals);
        let lease = vitals.and_then(|vitals| self.node_sessions.renew(&self.state, node, vitals));
        self.send(node, lease);
    }

    fn restore_if_ready(&mut self, node: &str) {
        if self.node_sessions.is_ready(node) {
            self.record_for(node, decide::return_to_service(&self.state, node));
            self.request_schedule();
        }
    }

    fn close(&mut self, node: &str) {
        self.sessions.remove(node);
        self.node_sessions.close(node);
    }

    pub(super) fn close_host(&mut self, host: &str) {
        let node = self.state.node_of_host(host).to_owned();
        if self.sessions.get(&node).is_none_or(|session| session.host == host) {
            self.close(&node);
        }
    }

    pub(super) fn send(&mut self, node: &str, node_orders: impl IntoIterator<Item = NodeOrder>) {
        if let Some(AgentSession { orders, .. }) = self.sessions.get(node) {
            node_orders
                .into_iter()
                .for_each(|node_order| self.round.effects.order(orders, node_order));
        }
    }

    pub(super) fn reconfigure(&mut self) {
        self.forget_order();
        self.node_sessions.expect(&self.state);
        let outdated = self.sessions.extract_if(.., |node, session| {
            self.state.node_of_host(&session.host) != node
                || session.welcome != welcome(&self.state, node)
        });
        outdated.for_each(|(node, _)| self.node_sessions.close(&node));
    }
}

fn welcome(state: &State, node: &str) -> Welcome {
    let heartbeat_interval_ms = heartbeat_interval(state.config()).as_millis() as u32;
    Welcome {
        heartbeat_interval_ms,
        site: Some(site(state, node)),
        grants_leases: true,
        takes_gpu_reports: true,
    }
}
