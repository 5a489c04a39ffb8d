//! The simulator's faults. Each lasts a while, and is then undone.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use muster_raft::Store;
use tokio::time::{sleep, timeout};

use super::machine::SimulatedMachine;
use super::network::NetworkFaults;
use super::server::ControllerHost;
use super::{CONTROLLERS, NODE_TIMEOUT, NODES, Sim, SimHost, lock, millis, pick};

const HAND_OVER_LIMIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
enum FaultTarget {
    Controller,
    Node,
    Network,
}

macro_rules! faults {
    ($($(#[$doc:meta])* $fault:ident, $target:ident, $weight:literal, $longest_ms:literal;)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Fault { $($(#[$doc])* $fault),+ }

        pub const FAULTS: &[Fault] = &[$(Fault::$fault),+];

        impl Fault {
            /// The name under which the fault is counted.
            pub fn name(self) -> &'static str {
                match self { $(Self::$fault => concat!("fault: ", stringify!($fault))),+ }
            }

            /// Returns the fault's target, its weight in the random choice, and its longest duration in
            /// milliseconds.
            fn traits(self) -> (FaultTarget, usize, u64) {
                match self { $(Self::$fault => (FaultTarget::$target, $weight, $longest_ms)),+ }
            }
        }
    };
}

faults! {
    /// `kill -9`. What was written is kept.
    Crash, Controller, 4, 2000;
    /// Writes that were not synced are lost or torn.
    PowerCut, Controller, 4, 2000;
    /// A power cut of all controllers at once.
    Blackout, Controller, 3, 500;
    /// The other two controllers crash.
    LostQuorum, Controller, 1, 8000;
    /// SIGTERM, and a start.
    Restart, Controller, 2, 500;
    Pause, Controller, 4, 3000;
    /// Writes fail from some point on, until the power is cut.
    FailingDisk, Controller, 2, 1000;
    FullDisk, Controller, 3, 4000;
    SlowDisk, Controller, 3, 4000;
    /// Every controller's writes take as long as the fault lasts.
    StalledDisks, Controller, 1, 8000;
    /// A controller's disk is wiped. The controller is repaired, and rejoins.
    LostDisk, Controller, 2, 1000;
    /// One bit of a controller's disk flips. The controller is repaired, and rejoins.
    DamagedDisk, Controller, 2, 2000;
    /// A controller's history index or checkpoint is damaged.
    DamagedShelf, Controller, 2, 500;
    ClockJump, Controller, 3, 4000;
    /// A controller cannot send, or cannot receive.
    OneWayPartition, Controller, 4, 3000;
    /// A controller is cut off from one of its peers, or both.
    TwoWayPartition, Controller, 4, 3000;
    Delay, Network, 3, 3000;
    Loss, Network, 2, 2000;
    Duplication, Network, 3, 4000;
    AgentCrash, Node, 3, 1500;
    AgentPause, Node, 2, 8000;
    NodePartition, Node, 4, 10_000;
    NodeClockJump, Node, 1, 4000;
    Reboot, Node, 2, 1500;
    /// A node is off for longer than its timeout.
    LostNode, Node, 1, 2000;
    /// A node reboots with an empty spool.
    LostSpool, Node, 2, 1500;
    SupervisorCrash, Node, 1, 1;
    FailingLaunches, Node, 2, 3000;
    UnkillableJobs, Node, 2, 2000;
}

impl Sim {
    /// Injects random faults. They may overlap, but at most one disk is lost or damaged at a time.
    pub(super) async fn inject_random_faults(self: &Arc<Self>) {
        let mut rng = self.rng();
        // A missing wait for a sync shows only if a sync can take longer than a round trip.
        let write_time = millis(pick(&mut rng, &[0, 3, 15]));
        self.servers.iter().for_each(|server| lock(server).set_write_time(write_time));
        let weighted = FAULTS.iter().flat_map(|&it| std::iter::repeat_n(it, it.traits().1));
        let weighted = weighted.collect::<Vec<_>>();
        let count = rng.usize(5..=14);
        let mut struck = Vec::new();
        let one_disk = Arc::new(());
        while struck.len() < count {
            sleep(millis(rng.u64(..26_000 / count as u64))).await;
            if rng.bool() {
                self.next_commit().await;
            }
            let fault = pick(&mut rng, &weighted);
            let (target, _, longest_ms) = fault.traits();
            let index = match (target, self.leader()) {
                (FaultTarget::Node, _) => rng.usize(..NODES.len()),
                (_, Some(leader)) if rng.bool() => leader,
                _ => rng.usize(..CONTROLLERS.len()),
            };
            let ruins_disk = matches!(fault, Fault::LostDisk | Fault::DamagedDisk);
            if !self.would_have_effect(fault, index)
                || ruins_disk && Arc::strong_count(&one_disk) > 1
            {
                continue;
            }
            let sim = self.clone();
            let turn = ruins_disk.then(|| one_disk.clone());
            let length = millis(rng.u64(longest_ms / 20..=longest_ms));
            struck.push(tokio::spawn(async move {
                sim.inject(fault, index, length).await;
                drop(turn);
            }));
        }
        join_all(struck).await;
    }

    /// Waits briefly for the next commit, which is when the most messages are in flight.
    async fn next_commit(&self) {
        let entries = self.checker().entries();
        let commit = async {
            while self.checker().entries() == entries {
                sleep(millis(1)).await;
            }
        };
        let _ = timeout(millis(300), commit).await;
    }

    /// Whether the fault's target is running. A fault that would have no effect is not injected or
    /// counted.
    fn would_have_effect(&self, fault: Fault, index: usize) -> bool {
        match fault.traits().0 {
            FaultTarget::Controller => self.process(index).is_some(),
            FaultTarget::Node if fault == Fault::SupervisorCrash => {
                !self.machine(index, |it| it.running()).is_empty()
            }
            FaultTarget::Node => self.machine(index, |machine| machine.agent.is_some()),
            FaultTarget::Network => true,
        }
    }

    /// Injects a fault into the controller or node with this index, and returns once the fault is
    /// undone.
    pub async fn inject(self: &Arc<Self>, fault: Fault, index: usize, length: Duration) {
        let target = fault.traits().0;
        let what = match target {
            FaultTarget::Controller => format!("{fault:?} of {}", CONTROLLERS[index]),
            FaultTarget::Node => format!("{fault:?} of {}", NODES[index]),
            FaultTarget::Network => format!("{fault:?}"),
        };
        self.note("fault", &what);
        self.count(fault.name(), 1);
        self.count("faults", 1);
        self.apply_fault(fault, index, length).await;
        self.note("fault", format!("{what} is over"));
    }

    async fn apply_fault(self: &Arc<Self>, fault: Fault, index: usize, length: Duration) {
        let mut rng = self.rng();
        let all = 0..CONTROLLERS.len();
        let others: Vec<_> = all.clone().filter(|&other| other != index).collect();
        let leap_ms = pick(&mut rng, &[-3_600_000, -20_000, -900, 900, 20_000, 3_600_000]);
        let power_cut = |server: &mut ControllerHost| server.cut_power(&mut self.rng());
        match fault {
            Fault::Crash => self.hold_down(index, length, ControllerHost::kill).await,
            Fault::PowerCut => self.hold_down(index, length, power_cut).await,
            Fault::Blackout => {
                _ = join_all(all.map(|it| self.hold_down(it, length, power_cut))).await
            }
            Fault::LostQuorum => {
                join_all(others.iter().map(|&it| self.hold_down(it, length, ControllerHost::kill)))
                    .await;
            }
            Fault::Restart => self.restart(index, length).await,
            Fault::Pause => pause(self.server(index, |server| server.host.clone()), length).await,
            Fault::FailingDisk => {
                self.server(index, |server| server.disk.fail_after(Some(rng.u64(..12))));
                self.allow_stops(index, length).await;
                self.server(index, power_cut);
            }
            Fault::FullDisk => {
                let (disk, history_store) =
                    self.server(index, |it| (it.disk.clone(), it.history_store.clone()));
                let tree_store = self.server(index, |it| it.tree_store.clone());
                let fill = |full| {
                    (disk.set_full(full), history_store.set_full(full), tree_store.set_full(full))
                };
                self.checker().was_disk_full = true;
                fill(true);
                sleep(length).await;
                fill(false);
            }
            Fault::SlowDisk => {
                self.slow(index, millis(pick(&mut rng, &[30, 80, 250])), length).await
            }
            Fault::StalledDisks => _ = join_all(all.map(|it| self.slow(it, length, length))).await,
            Fault::LostDisk => {
                self.server(index, |server| (server.kill(), server.disk.wipe()));
                self.allow_stops(index, length).await;
                self.repair(index).await;
            }
            Fault::DamagedDisk => self.damage_disk(index, length).await,
            Fault::DamagedShelf => {
                let damage = |server: &mut ControllerHost| {
                    _ = (server.kill(), server.history_store.damage(&mut rng));
                    server.tree_store.damage(&mut rng)
                };
                self.hold_down(index, length, damage).await;
            }
            Fault::ClockJump => self.skew(index, leap_ms, length).await,
            Fault::OneWayPartition | Fault::TwoWayPartition => {
                let peers = others.iter().take(pick(&mut rng, &[1, 2, 2]));
                let peers = peers.map(|&peer| SimHost::Controller(peer)).collect();
                let way = (fault == Fault::OneWayPartition).then(|| rng.bool());
                self.cut(SimHost::Controller(index), peers, way, length).await;
            }
            Fault::Delay => {
                let most = pick(&mut rng, &[10, 60, 200]);
                self.with_network_fault(length, |faults, on| {
                    faults.most_delay_ms = if on { most } else { 0 }
                })
                .await;
            }
            Fault::Loss => {
                self.with_network_fault(length, |it, on| it.lost = if on { 0.05 } else { 0.0 })
                    .await
            }
            Fault::Duplication => {
                self.with_network_fault(length, |it, on| it.doubled = if on { 0.3 } else { 0.0 })
                    .await;
            }
            Fault::AgentCrash => {
                self.machine(index, SimulatedMachine::kill_agent);
                self.hold_agent(index, length).await;
            }
            Fault::AgentPause => {
                self.absent(index, length);
                pause(self.machine(index, |it| Some(it.agent.as_ref()?.host.clone())), length)
                    .await;
            }
            Fault::NodePartition => {
                self.absent(index, length);
                let way = pick(&mut rng, &[None, Some(true), Some(false)]);
                self.cut(SimHost::Node(index), all.map(SimHost::Controller).collect(), way, length)
                    .await;
            }
            Fault::NodeClockJump => {
                self.with_node_fault(index, length, |machine, on| {
                    machine.skew_ms = if on { leap_ms } else { 0 }
                })
                .await
            }
            Fault::Reboot | Fault::LostNode | Fault::LostSpool => {
                self.power_off(index, fault == Fault::LostSpool);
                let extra = if fault == Fault::LostNode { NODE_TIMEOUT } else { Duration::ZERO };
                self.hold_agent(index, length + extra).await;
            }
            Fault::SupervisorCrash => {
                let victim = rng.choice(self.machine(index, |machine| machine.running()));
                victim.into_iter().for_each(|unit| self.kill_supervisor(index, unit));
            }
            Fault::FailingLaunches => {
                self.with_node_fault(index, length, |it, on| it.fails_launches = on).await
            }
            Fault::UnkillableJobs => {
                self.with_node_fault(index, length, |it, on| it.cannot_kill = on).await
            }
        }
    }

    fn server<T>(&self, index: usize, act: impl FnOnce(&mut ControllerHost) -> T) -> T {
        act(&mut lock(&self.servers[index]))
    }

    fn machine<T>(&self, index: usize, act: impl FnOnce(&mut SimulatedMachine) -> T) -> T {
        act(&mut lock(&self.machines[index]))
    }

    async fn hold_down(
        &self,
        index: usize,
        length: Duration,
        stop: impl FnOnce(&mut ControllerHost),
    ) {
        self.server(index, stop);
        self.server(index, |server| server.holds += 1);
        sleep(length).await;
        self.server(index, |server| server.holds -= 1);
    }

    async fn slow(&self, index: usize, write_time: Duration, length: Duration) {
        let (disk, usual) = self.server(index, |it| (it.disk.clone(), it.write_time));
        disk.set_slow(write_time);
        sleep(length).await;
        disk.set_slow(usual);
    }

    /// For a while, allows a controller to stop or to fail to start.
    async fn allow_stops(&self, index: usize, length: Duration) {
        self.server(index, |server| server.stop_causes += 1);
        sleep(length).await;
        self.server(index, |server| server.stop_causes -= 1);
    }

    async fn restart(&self, index: usize, length: Duration) {
        let Some((host, controller)) = self.process(index) else { return };
        self.server(index, |server| (server.holds += 1, server.stop_causes += 1));
        let stop = host.spawn(async move {
            let _ = timeout(HAND_OVER_LIMIT, controller.log().hand_over()).await;
            controller.log().shutdown().await;
        });
        let _ = stop.await;
        self.hold_down(index, length, ControllerHost::kill).await;
        self.server(index, |server| (server.holds -= 1, server.stop_causes -= 1));
    }

    /// A flipped bit in the last frame looks like a torn write, and loses acknowledged entries. Muster
    /// makes no promise about that together with another fault, so such a disk is repaired at once.
    async fn damage_disk(&self, index: usize, length: Duration) {
        let disk = self.server(index, |server| server.disk.clone());
        self.server(index, |server| server.cut_power(&mut self.rng()));
        drop(Store::open(disk.clone()));
        disk.flip_bit("");
        if !Store::open(disk).is_ok_and(|store| store.torn_tail().is_some()) {
            self.allow_stops(index, length).await;
        }
        self.repair(index).await;
    }

    async fn repair(&self, index: usize) {
        self.note(CONTROLLERS[index], "is repaired");
        self.server(index, |server| server.repair(index, &mut self.rng()));
        self.until("a repaired controller rejoins", || self.is_whole()).await;
    }

    /// Sets a controller's clock wrong for a while.
    pub async fn skew(&self, index: usize, by_ms: i64, length: Duration) {
        self.server(index, |server| server.skew_ms += by_ms);
        sleep(length).await;
        self.server(index, |server| server.skew_ms -= by_ms);
    }

    /// Cuts what `place` sends to `others` if `outward` is true, what it receives if false, and both if
    /// `None`.
    async fn cut(
        &self,
        place: SimHost,
        others: Vec<SimHost>,
        outward: Option<bool>,
        length: Duration,
    ) {
        let ways =
            others.iter().flat_map(|&other| [(true, (place, other)), (false, (other, place))]);
        let cuts: Vec<_> =
            ways.filter(|(way, _)| outward != Some(!way)).map(|(_, cut)| cut).collect();
        lock(&self.network_faults).cuts.extend(&cuts);
        sleep(length).await;
        let all = &mut lock(&self.network_faults).cuts;
        for cut in cuts {
            all.iter().position(|each| *each == cut).map(|found| all.remove(found));
        }
    }

    async fn with_network_fault(&self, length: Duration, set: impl Fn(&mut NetworkFaults, bool)) {
        set(&mut lock(&self.network_faults), true);
        sleep(length).await;
        set(&mut lock(&self.network_faults), false);
    }

    async fn with_node_fault(
        &self,
        index: usize,
        length: Duration,
        set: impl Fn(&mut SimulatedMachine, bool),
    ) {
        self.machine(index, |machine| set(machine, true));
        sleep(length).await;
        self.machine(index, |machine| set(machine, false));
    }

    async fn hold_agent(self: &Arc<Self>, index: usize, length: Duration) {
        self.absent(index, length);
        self.machine(index, |machine| machine.holds += 1);
        sleep(length).await;
        self.machine(index, |machine| machine.holds -= 1);
        self.start_agent(index);
    }

    /// A node counts as healthy until its absences add up to half of its timeout.
    fn absent(&self, index: usize, length: Duration) {
        self.machine(index, |machine| machine.absence += length);
        if self.machine(index, |machine| machine.absence) >= NODE_TIMEOUT / 2 {
            self.checker().excuse(NODES[index]);
        }
    }
}

async fn pause(process: Option<muster_raft::SimulatedProcess>, length: Duration) {
    process.iter().for_each(muster_raft::SimulatedProcess::pause);
    sleep(length).await;
    process.iter().for_each(muster_raft::SimulatedProcess::resume);
}
