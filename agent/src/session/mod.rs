//! Keeps the node's session open with whichever controller leads, and carries out `NodeStateMachine`'s effects.

pub mod lease_holder;

use std::convert::Infallible;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use muster_proto::v1::{GpuError, Report, Vitals};
use muster_slurm::units::Unit;
use tokio::select;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;
use tracing::{info, warn};

use self::lease_holder::LeaseHolder;
use crate::link::choice::{KnownLeader, RETRY_PAUSE};
use crate::link::controllers::ControllerConnection;
use crate::link::{ControllerLink, is_broken};
use crate::machine;
use crate::node::{NodeEffect, NodeInput, NodeStateMachine};
use crate::spool::lease;
use crate::units::UnitManager;

/// The longest pause before a leader that refused the node is asked again.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How long the first `Hello` waits for the list of GPUs. If the list comes later, the agent opens
/// a new session.
const SURVEY_PATIENCE: Duration = Duration::from_secs(2);

/// The node's main loop. `run` connects to the leader, passes orders, ended units and heartbeats to
/// `node`, and carries out the effects through `units` and `lease`. It reconnects whenever the
/// session ends.
pub struct LeaderSession {
    pub node: NodeStateMachine,
    pub units: UnitManager,
    pub link: Arc<ControllerLink>,
    pub lease: Arc<LeaseHolder>,
    /// Whether the first health check has ended.
    pub is_checked: watch::Receiver<bool>,
    pub gpu_errors: mpsc::Receiver<GpuError>,
}

impl LeaderSession {
    pub async fn run(mut self) {
        let link = self.link.clone();
        let mut pause = RETRY_PAUSE;
        self.units.hardware.gpus.wait_for_survey(SURVEY_PATIENCE).await;
        loop {
            let (leader, controller) = link.leader().await;
            let name = &controller.address.name;
            let ending = select! {
                Err(status) = self.run_session(leader, &controller) => Some(status),
                () = link.until_replaced(leader) => None,
            };
            if self.node.heartbeat_interval().is_some() {
                info!("lost the session with {name}");
                pause = RETRY_PAUSE;
            }
            self.node.handle(machine::now(), NodeInput::Disconnected);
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

    async fn run_session(
        &mut self,
        leader: KnownLeader,
        controller: &ControllerConnection,
    ) -> Result<Infallible, Status> {
        // The channel is unbounded, but holds at most a few reports for each unit, and the
        // heartbeats sent before the connection's pings fail.
        let (reports, outgoing) = mpsc::unbounded_channel();
        while let Some((unit, outcome)) = self.units.ended().now_or_never() {
            self.handle(NodeInput::Ended(unit, outcome), &reports)?;
        }
        let gpus = self.units.hardware.uuids();
        self.node.set_hardware(self.units.hardware.describe());
        self.node.set_vitals(self.vitals());
        self.handle(NodeInput::Connected, &reports)?;
        let mut client = controller.for_node.clone();
        let mut orders = client.attend(UnboundedReceiverStream::new(outgoing)).await?.into_inner();
        let mut next_beat = Instant::now();
        loop {
            let interval = self.node.heartbeat_interval();
            let input = select! {
                order = orders.message() => {
                    let closed = || Status::unavailable("the leader closed the session");
                    NodeInput::Order(Box::new(order?.ok_or_else(closed)?))
                }
                (unit, outcome) = self.units.ended() => {
                    self.report_frozen(unit, &reports)?;
                    // The leader may have withheld the lease until this unit was gone.
                    if self.lease.is_overdue() {
                        next_beat = Instant::now();
                    }
                    NodeInput::Ended(unit, outcome)
                }
                Some(error) = self.gpu_errors.recv() => NodeInput::GpuError(error),
                Ok(()) = self.is_checked.changed() => NodeInput::Heartbeat(self.vitals()),
                () = sleep_until(next_beat), if interval.is_some() => {
                    next_beat = Instant::now() + interval.unwrap_or_default();
                    if self.units.hardware.uuids() != gpus {
                        return Err(Status::aborted("this node has found other GPUs"));
                    }
                    if let Some(reason) = self.units.hardware.trouble() {
                        self.handle(NodeInput::Trouble(reason), &reports)?;
                    }
                    let jobs = self.units.stages.jobs();
                    if !jobs.is_empty() && let Some(idle) = self.units.hardware.idle_gpus() {
                        self.handle(NodeInput::IdleGpus(idle), &reports)?;
                    }
                    for job in jobs {
                        self.report_frozen(job, &reports)?;
                    }
                    NodeInput::Heartbeat(self.vitals())
                }
            };
            self.handle(input, &reports)?;
            if interval.is_none() && self.node.heartbeat_interval().is_some() {
                info!("in session with {} in term {}", controller.address.name, leader.term);
                self.units.hardware.configure(self.node.site().cloned().unwrap_or_default());
            }
        }
    }

    fn report_frozen(
        &mut self,
        unit: Unit,
        reports: &mpsc::UnboundedSender<Report>,
    ) -> Result<(), Status> {
        match lease::frozen_for(&self.units.stages.folder(unit)) {
            Some(frozen) => self.handle(NodeInput::Thawed(unit.attempt, frozen), reports),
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

    fn handle(
        &mut self,
        input: NodeInput,
        reports: &mpsc::UnboundedSender<Report>,
    ) -> Result<(), Status> {
        for effect in self.node.handle(machine::now(), input) {
            match effect {
                // If the session has just broken, the next `Hello` repeats the report.
                NodeEffect::Send(report) => drop(reports.send(*report)),
                NodeEffect::HangUp => {
                    return Err(Status::aborted("this node has known a leader of a later term"));
                }
                NodeEffect::KeepTerm(term) => self.units.keep_term(term),
                NodeEffect::Start(unit, launch) => self.units.start(unit, *launch),
                NodeEffect::Stop(unit, stop) => self.units.stop(unit, stop),
                NodeEffect::Signal(unit, signal) => self.units.signal(unit, signal),
                NodeEffect::Terms(unit, terms) => self.units.set_terms(unit, terms),
                NodeEffect::Lease(grant) => self.lease.accept(grant),
                NodeEffect::Remove(unit) => self.units.remove(unit),
                NodeEffect::Reboot(program) => reboot(program),
            }
        }
        Ok(())
    }
}

/// Runs `RebootProgram`. As in Slurm, the shell reads it, so it may have arguments.
fn reboot(program: String) {
    info!("rebooting with {program}");
    tokio::task::spawn_blocking(move || {
        let mut command = Command::new("/bin/sh");
        match command.args(["-c", &program]).stdin(Stdio::null()).status() {
            Ok(status) if status.success() => {}
            Ok(status) => warn!("RebootProgram {program}: {status}"),
            Err(error) => warn!("RebootProgram {program}: {error}"),
        }
    });
}
