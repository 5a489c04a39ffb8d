//! Keeps the node's session open with whichever controller leads, and carries out `Node`'s effects.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use muster_proto::v1::{Report, Vitals};
use muster_slurm::units::Unit;
use tokio::select;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;
use tracing::{info, warn};

use crate::controllers::Controller;
use crate::host::Host;
use crate::leader::{Leader, PAUSE};
use crate::lease::{self, LeaseHolder};
use crate::link::{Link, is_broken};
use crate::machine;
use crate::node::{Effect, Input, Node};

/// The longest pause before a leader that refused the node is asked again.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How long the first `Hello` waits for the list of GPUs. If that comes later, there is another.
const SURVEY_PATIENCE: Duration = Duration::from_secs(2);

pub struct Session {
    pub node: Node,
    pub host: Host,
    pub link: Arc<Link>,
    pub lease: Arc<LeaseHolder>,
    /// Whether the first health check has ended.
    pub is_checked: watch::Receiver<bool>,
}

impl Session {
    pub async fn run(mut self) {
        let link = self.link.clone();
        let mut pause = PAUSE;
        self.host.equipment.gpus.settle(SURVEY_PATIENCE).await;
        loop {
            let (leader, controller) = link.leader().await;
            let name = &controller.address.name;
            let ending = select! {
                Err(status) = self.attend(leader, &controller) => Some(status),
                () = link.outlast(leader) => None,
            };
            if self.node.heartbeat_interval().is_some() {
                info!("lost the session with {name}");
                pause = PAUSE;
            }
            self.node.handle(machine::now(), Input::Disconnected);
            match ending {
                Some(status) if is_broken(&status) => {
                    link.failed(leader);
                    link.stagger().await;
                }
                Some(refusal) => {
                    if pause < LONGEST_PAUSE {
                        warn!("no session with {name}: {}", refusal.message());
                    }
                    sleep(pause).await;
                    pause = (pause * 2).min(LONGEST_PAUSE);
                }
                None => {}
            }
        }
    }

    async fn attend(
        &mut self,
        leader: Leader,
        controller: &Controller,
    ) -> Result<Infallible, Status> {
        // Unbounded, but it never holds more than a few reports for each unit, and heartbeats
        // until the connection's own pings fail.
        let (reports, outgoing) = mpsc::unbounded_channel();
        while let Some((unit, outcome)) = self.host.ended().now_or_never() {
            self.feed(Input::Ended(unit, outcome), &reports)?;
        }
        let gpus = self.host.equipment.uuids();
        self.node.set_hardware(self.host.equipment.hardware());
        self.node.set_vitals(self.vitals());
        self.feed(Input::Connected, &reports)?;
        let mut client = controller.for_node.clone();
        let mut orders = client.attend(UnboundedReceiverStream::new(outgoing)).await?.into_inner();
        let mut next_beat = Instant::now();
        loop {
            let interval = self.node.heartbeat_interval();
            let input = select! {
                order = orders.message() => {
                    let closed = || Status::unavailable("the leader closed the session");
                    Input::Order(Box::new(order?.ok_or_else(closed)?))
                }
                (unit, outcome) = self.host.ended() => {
                    self.tell_frozen(unit, &reports)?;
                    // The leader may have withheld the lease until this unit was gone.
                    if self.lease.is_overdue() {
                        next_beat = Instant::now();
                    }
                    Input::Ended(unit, outcome)
                }
                Ok(()) = self.is_checked.changed() => Input::Heartbeat(self.vitals()),
                () = sleep_until(next_beat), if interval.is_some() => {
                    next_beat = Instant::now() + interval.unwrap_or_default();
                    if self.host.equipment.uuids() != gpus {
                        return Err(Status::aborted("this node has found other GPUs"));
                    }
                    if let Some(reason) = self.host.equipment.trouble() {
                        self.feed(Input::Trouble(reason), &reports)?;
                    }
                    for job in self.host.roster.jobs() {
                        self.tell_frozen(job, &reports)?;
                    }
                    Input::Heartbeat(self.vitals())
                }
            };
            self.feed(input, &reports)?;
            if interval.is_none() && self.node.heartbeat_interval().is_some() {
                info!("in session with {} in term {}", controller.address.name, leader.term);
                self.host.equipment.configure(self.node.site().cloned().unwrap_or_default());
            }
        }
    }

    fn tell_frozen(
        &mut self,
        unit: Unit,
        reports: &mpsc::UnboundedSender<Report>,
    ) -> Result<(), Status> {
        match lease::frozen_for(&self.host.roster.folder(unit)) {
            Some(frozen) => self.feed(Input::Thawed(unit.attempt, frozen), reports),
            None => Ok(()),
        }
    }

    fn vitals(&self) -> Vitals {
        Vitals {
            lease_timeout_s: self.lease.timeout_s(),
            is_unchecked: !*self.is_checked.borrow(),
            ..self.link.vitals()
        }
    }

    fn feed(
        &mut self,
        input: Input,
        reports: &mpsc::UnboundedSender<Report>,
    ) -> Result<(), Status> {
        for effect in self.node.handle(machine::now(), input) {
            match effect {
                // If the session has just broken, the next `Hello` says the same.
                Effect::Send(report) => drop(reports.send(*report)),
                Effect::HangUp => {
                    return Err(Status::aborted("this node has known a leader of a later term"));
                }
                Effect::KeepTerm(term) => self.host.keep_term(term),
                Effect::Start(unit, launch) => self.host.start(unit, *launch),
                Effect::Stop(unit, stop) => self.host.stop(unit, stop),
                Effect::Signal(unit, signal) => self.host.signal(unit, signal),
                Effect::Terms(unit, terms) => self.host.set_terms(unit, terms),
                Effect::Lease(grant) => self.lease.accept(grant),
                Effect::Remove(unit) => self.host.remove(unit),
            }
        }
        Ok(())
    }
}
