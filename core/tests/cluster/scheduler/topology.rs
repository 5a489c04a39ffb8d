//! Where a job's nodes lie: in a row, under switches, or in blocks.

use crate::world::*;

const NODES: &str =
    "NodeName=t[1-8] CPUs=1 RealMemory=99\nPartitionName=t Nodes=t[1-8] MaxTime=600";
const TREE: &str = "TopologyPlugin=topology/tree
    SwitchName=a Nodes=t[1-3]\nSwitchName=b Nodes=t[4-6]\nSwitchName=c Nodes=t[7-8]
    SwitchName=rest Nodes=n[1-2],g[1-2]\nSwitchName=top Switches=a,b,c,rest";
const BLOCKS: &str = "TopologyPlugin=topology/block
    BlockName=a Nodes=t[1-4]\nBlockName=b Nodes=t[5-8]\nBlockName=rest Nodes=n[1-2],g[1-2]
    BlockSizes=4,8";

/// A cluster on which the `busy` nodes have a job for ten minutes.
fn world(topology: &str, busy: &[&str]) -> World {
    let mut world = World::with(&format!("{NODES}\n{topology}"));
    for node in busy {
        world.submit(&format!("p=t t=10 w={node}"));
    }
    world
}

#[test]
fn a_job_gets_nodes_that_lie_close() {
    let chosen: [(_, &[_], _, _); 11] = [
        ("", &["t3"], "N=3", "t[1-2,4]"),
        ("", &["t3"], "N=3 contiguous", "t[4-6]"),
        ("", &["t3", "t6"], "N=3 contiguous", "Resources"),
        (TREE, &[], "N=2", "t[7-8]"),
        (TREE, &["t1"], "N=3", "t[4-6]"),
        (TREE, &["t1"], "N=2 w=t4", "t[4-5]"),
        (TREE, &["t1", "t2"], "N=5", "t[4-8]"),
        (BLOCKS, &["t5"], "N=3", "t[6-8]"),
        (BLOCKS, &["t1", "t2", "t5", "t6"], "N=3", "Resources"),
        (BLOCKS, &["t1", "t2", "t5", "t6"], "N=4 segment=2", "t[3-4,7-8]"),
        (BLOCKS, &["t1", "t5", "t6", "t7"], "N=4 segment=2", "Resources"),
    ];
    for (topology, busy, words, expected) in chosen {
        let mut world = world(topology, busy);
        let job = world.submit(&format!("p=t {words}"));
        assert_eq!(world.status(job), expected, "{words} beside {busy:?}");
    }
}

#[test]
fn a_job_waits_for_few_switches_only_so_long() {
    let mut world = world(TREE, &["t1", "t4"]);
    let job = world.submit("p=t N=3 switches=1");
    world.wait(99);
    assert_eq!(world.status(job), "Resources");
    assert!(world.why(job).contains("under 1 of the leaf switches"), "{}", world.why(job));
    world.wait(2);
    assert_eq!(world.view(job).state(), JobState::Running);
}

#[test]
fn backfill_keeps_a_block_for_the_job_that_waits_for_it() {
    let mut world = world(BLOCKS, &["t1", "t2"]);
    world.submit("p=t t=60 N=2 w=t[5-6]");
    let wide = world.submit("p=t t=5 N=4");
    assert!(world.why(wide).contains("waits for a block"), "{}", world.why(wide));
    assert_eq!(world.forecast(wide), Some((600, "t[1-4]".into())));
    let jobs = ["t=30 N=2", "t=30", "t=5"].map(|words| world.submit(&format!("p=t {words}")));
    world.backfill();
    assert_eq!(world.statuses(jobs), ["t[7-8]", "Priority", "t3"]);
}
