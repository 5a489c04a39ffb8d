//! Power saving, reboots and dynamic nodes.

use std::time::Duration;

use muster_core::decide::{self, PowerManager};
use muster_core::facts::Payer;
use muster_core::sessions::NodeSessions;
use muster_core::view::report::ClusterCapacity;
use muster_proto::v1::node_power::Phase::{self, *};
use muster_proto::v1::reboot_terms::NextState;
use muster_proto::v1::switch_nodes::Change;
use muster_slurm::syntax::hostlist;

use crate::world::*;

const CLOUD: &str =
    "ResumeProgram=/up\nSuspendProgram=/down\nResumeFailProgram=/fail\nRebootProgram=/boot
    NodeName=c[1-3] CPUs=4 RealMemory=1000 State=CLOUD Weight=0 Features=far
    PartitionName=cloud Nodes=c[1-3] SuspendTime=100 MaxTime=60";

struct Site {
    world: World,
    manager: PowerManager,
    boots: u32,
}

impl Site {
    fn with(lines: &str) -> Self {
        Self { world: World::with(&format!("{CLOUD}\n{lines}")), manager: <_>::default(), boots: 0 }
    }

    /// Lets time pass, and does what a leader does at a tick.
    fn tick(&mut self, seconds: u64) {
        let world = &mut self.world;
        world.wait(seconds);
        world.happen(self.manager.tick(
            &world.state,
            &world.soft_state(),
            Duration::from_secs(seconds),
        ));
        for job in Vec::from_iter(world.state.configuring().cloned()) {
            world.happen(decide::launch_if_ready(&world.state, &job, |_| true));
        }
    }

    fn greet(&mut self, node: &str) {
        let hello = Hello { incarnation: self.boots.to_string().into(), ..Hello::default() };
        self.world.happen(decide::register(&self.world.state, node, &hello));
    }

    fn boot(&mut self, node: &str) {
        self.boots += 1;
        self.greet(node);
    }

    fn switch(&mut self, nodes: &str, change: Change, next_state: NextState) {
        let (change, next_state) = (change.into(), next_state.into());
        let request =
            SwitchNodes { nodes: nodes.into(), change, next_state, reason: String::new() };
        self.world.ask(ROOT, Action::SwitchNodes(request)).unwrap();
    }

    fn nodes_in(&self, phase: Phase) -> String {
        let state = &self.world.state;
        let nodes = state.layout().nodes().filter(|(node, _)| state.power().phase(*node) == phase);
        hostlist::fold(nodes.map(|(_, node)| &node.name))
    }

    fn due(&self, kind: ProgramKind) -> Vec<&str> {
        self.world.state.programs().after(kind, 0).map(|due| &*due.nodes).collect()
    }

    fn reason(&self, node: &str) -> Option<&str> {
        self.world.state.outage(node).map(|outage| &*outage.reason)
    }

    fn amend(&mut self, subject: amend::Subject, words: &str) -> Result<(), Code> {
        let pairs = words.split_whitespace().filter_map(|word| word.split_once('='));
        let settings = pairs.map(|(key, value)| Setting { key: key.into(), value: value.into() });
        let request = Amend { subject: Some(subject), settings: settings.collect() };
        self.world.ask(ROOT, Action::Amend(request)).map(drop)
    }
}

#[test]
fn a_job_wakes_its_nodes_and_its_time_and_bill_begin_once_they_are_up() {
    let mut site = Site::with("");
    assert_eq!(site.nodes_in(PoweredDown), "c[1-3]");
    let job = site.world.submit("p=cloud N=2");
    site.tick(1);
    assert_eq!(
        (site.due(ProgramKind::Resume), &*site.world.status(job)),
        (vec!["c[1-2]"], "Configuring")
    );
    site.boot("c1");
    let orders = NodeSessions::default().open(&site.world.state, "c1", std::iter::empty());
    assert!(orders.is_empty(), "{orders:?}");
    site.tick(29);
    site.boot("c2");
    site.tick(0);
    assert_eq!((&*site.world.status(job), site.world.view(job).start_ms), ("c[1-2]", Some(30_000)));
    let state = &site.world.state;
    assert!(state.meters().used(&Payer::Qos("normal".into()), state.now()).is_nothing());

    site.world.finish(job, exited(0));
    site.tick(99);
    assert_eq!(site.nodes_in(PoweringDown), "");
    site.tick(1);
    assert_eq!(site.due(ProgramKind::Suspend), ["c[1-2]"]);
    let next = site.world.submit("p=cloud N=3");
    site.boot("c1");
    site.tick(29);
    assert_eq!(site.world.view(next).state(), JobState::Pending);
    site.tick(1);
    assert_eq!(site.world.status(next), "Configuring");
}

#[test]
fn a_delay_after_a_jobs_start_counts_from_the_end_of_its_boot() {
    let mut site = Site::with("");
    let first = site.world.submit("p=cloud");
    let second = site.world.submit(&format!("d=after:{first}+1"));
    site.tick(1);
    site.tick(29);
    site.boot("c1");
    site.tick(0);
    site.tick(59);
    assert_eq!(site.world.view(second).state(), JobState::Pending);
    site.tick(1);
    assert_eq!(site.world.status(second), "c1");
}

#[test]
fn a_node_that_is_on_goes_before_one_with_a_lower_weight_that_is_not() {
    let mut site = Site::with("");
    let job = site.world.submit("");
    assert_eq!(site.world.status(job), "n1");
}

#[test]
fn the_job_of_a_node_that_never_comes_is_requeued_and_a_new_leader_waits_in_full() {
    let mut site = Site::with("");
    let job = site.world.submit("p=cloud N=2");
    site.tick(0);
    site.boot("c1");
    site.tick(59);
    site.manager = PowerManager::default();
    site.tick(59);
    assert_eq!((site.world.view(job).attempt, site.reason("c2")), (0, None));
    site.tick(1);
    assert_eq!(
        (site.world.view(job).attempt, site.reason("c2")),
        (1, Some("ResumeTimeout reached"))
    );
    assert_eq!(site.due(ProgramKind::ResumeFail), ["c2"]);
}

#[test]
fn only_a_new_agent_ends_a_boot_and_it_is_no_unexpected_reboot() {
    let mut site = Site::with("ReturnToService=1");
    site.boot("c1");
    site.switch("c1", Change::PowerDown, NextState::Keep);
    site.tick(0);
    site.tick(30);
    site.switch("c1", Change::PowerUp, NextState::Keep);
    site.tick(0);
    site.greet("c1");
    assert_eq!(site.nodes_in(PoweringUp), "c1");
    site.boot("c1");
    assert_eq!((&*site.nodes_in(PoweringUp), site.reason("c1")), ("", None));
}

#[test]
fn a_job_that_is_cancelled_while_it_is_configuring_ends_at_once() {
    let mut site = Site::with("");
    let job = site.world.submit("p=cloud N=2");
    site.world.cancel(OWNER, job).unwrap();
    assert_eq!(site.world.status(job), "Cancelled");
}

#[test]
fn rates_and_exclusions_hold_nodes_back() {
    let mut site = Site::with(
        "ResumeRate=2\nSuspendTime=10\nSuspendExcNodes=n1,g[1-2]:1\nSuspendExcStates=drain",
    );
    site.world.set_nodes("n2", update_nodes::Change::Drain);
    site.world.submit("p=cloud N=3");
    site.tick(10);
    assert_eq!([site.nodes_in(PoweringUp), site.nodes_in(PoweringDown)], ["c[1-2]", "g2"]);
    ["c1", "c2"].into_iter().for_each(|node| site.boot(node));
    site.tick(59);
    assert_eq!(site.due(ProgramKind::Resume), ["c[1-2]"]);
    site.tick(1);
    assert_eq!(
        (site.due(ProgramKind::Resume), site.due(ProgramKind::Suspend)),
        (vec!["c[1-2]", "c3"], vec!["g2"])
    );
}

#[test]
fn powering_down_waits_for_jobs_unless_it_is_forced_and_undoes_only_its_own_drain() {
    let mut site = Site::with("");
    let jobs = ["w=n1", "w=n2"].map(|words| site.world.submit(words));
    site.world.set_nodes("g1", update_nodes::Change::Drain);
    site.switch("n1,g1", Change::PowerDownAsap, NextState::Keep);
    site.switch("n2", Change::PowerDownForce, NextState::Keep);
    site.tick(1);
    assert_eq!(jobs.map(|job| site.world.view(job).attempt), [0, 1]);
    assert_eq!(site.nodes_in(PoweringDown), "n2,g1");
    assert_eq!(
        ["n1", "n2", "g1"].map(|it| site.reason(it)),
        [Some("POWER_DOWN_ASAP"), None, Some("test")]
    );
    site.world.set_nodes("n2", update_nodes::Change::Resume);
    assert_eq!(site.world.status(jobs[1]), "Configuring");
}

#[test]
fn a_partition_can_have_its_nodes_powered_down_after_their_jobs() {
    let mut site = Site::with("PartitionName=once Nodes=n1 PowerDownOnIdle=YES");
    for (partition, down) in [("all", ""), ("once", "n1")] {
        let job = site.world.submit(&format!("p={partition} w=n1"));
        site.world.finish(job, exited(0));
        site.tick(1);
        assert_eq!(site.nodes_in(PoweringDown), down);
    }
}

#[test]
fn a_reboot_waits_for_jobs_and_ends_in_the_state_that_was_asked_for() {
    let mut site = Site::with("ReturnToService=2");
    let job = site.world.submit("w=n1");
    site.switch("n1", Change::RebootAsap, NextState::Keep);
    site.switch("n2", Change::Reboot, NextState::Down);
    site.switch("g[1-2]", Change::RebootAsap, NextState::Keep);
    site.switch("g2", Change::CancelReboot, NextState::Keep);
    site.tick(1);
    assert_eq!((&*site.nodes_in(Rebooting), site.reason("n1")), ("n2,g1", Some("Reboot ASAP")));
    site.world.finish(job, exited(0));
    site.tick(1);
    let orders = NodeSessions::default().open(&site.world.state, "n1", std::iter::empty());
    assert!(matches!(&orders[0].order, order::Kind::Reboot(it) if it.program == "/boot"));
    ["n1", "n2"].into_iter().for_each(|node| site.boot(node));
    site.tick(60);
    assert_eq!(
        ["n1", "n2", "g1", "g2"].map(|node| site.reason(node)),
        [
            None,
            Some("reboot requested : reboot issued : reboot complete"),
            Some("Reboot ASAP : reboot issued : reboot timed out"),
            None
        ]
    );
}

#[test]
fn nothing_is_wished_that_no_program_could_do() {
    let mut world = World::new();
    for change in [Change::PowerDown, Change::Reboot] {
        let request = SwitchNodes { nodes: "n1".into(), change: change.into(), ..<_>::default() };
        assert_eq!(world.ask(OWNER, Action::SwitchNodes(request.clone())), Err(Code::AccessDenied));
        assert_eq!(world.ask(ROOT, Action::SwitchNodes(request)), Err(Code::Disabled));
    }
}

#[test]
fn cloud_nodes_that_are_powered_down_count_as_planned_down() {
    let mut site = Site::with("");
    site.boot("c1");
    site.world.set_nodes("c2", update_nodes::Change::Down);
    let capacity = ClusterCapacity::of(&site.world.state);
    assert_eq!((capacity.powered_down["cpu"], capacity.down.get("cpu")), (8, None));
}

#[test]
fn dynamic_nodes_join_open_partitions_and_outlast_a_new_file() {
    use amend::Subject::{CreateNodes, DeleteNodes, UpdateNodes};
    let lines = "MaxNodeCount=9\nNodeSet=far Feature=far\nPartitionName=far Nodes=far";
    let mut site = Site::with(lines);
    let mut create = |nodes: &str, words| site.amend(CreateNodes(nodes.into()), words);
    assert_eq!(create("d1", "CPUs=4"), Err(Code::InvalidNodeState));
    assert_eq!(create("c1", "State=CLOUD"), Err(Code::NodeExists));
    assert_eq!(create("d[1-3]", "State=CLOUD"), Err(Code::NodeTableFull));
    create("d1", "State=CLOUD CPUs=4 RealMemory=1000 Features=far").unwrap();
    create("d2", "State=FUTURE").unwrap();
    site.amend(UpdateNodes("d1,c1".into()), "NodeAddr=10.0.0.[7-8]").unwrap();
    site.world
        .ask(ROOT, Action::Configure(parse(&format!("{CLOUD}\n{lines}\nKillWait=1"))))
        .unwrap();

    let config = site.world.state.config();
    let members = Vec::from_iter(config.partitions.iter().map(|it| hostlist::fold(&it.nodes)));
    assert_eq!(members, ["n[1-2],g[1-2],c[1-3],d[1-2]", "c[1-3]", "c[1-3],d1"]);
    assert_eq!([&config.nodes[7].address, &config.nodes[4].address], ["10.0.0.7", "10.0.0.8"]);
    assert_eq!(site.nodes_in(PoweredDown), "c[1-3],d1");
    assert!(site.world.state.outage("d2").is_some_and(|outage| outage.future));

    site.world.submit("w=d1");
    assert_eq!(site.amend(DeleteNodes("d1".into()), ""), Err(Code::NodesBusy));
    assert_eq!(site.amend(DeleteNodes("n1".into()), ""), Err(Code::InvalidNodeState));
    site.amend(DeleteNodes("d2".into()), "").unwrap();
    site.amend(CreateNodes("d2".into()), "State=CLOUD").unwrap();
    assert_eq!(site.reason("d2"), None);
}
