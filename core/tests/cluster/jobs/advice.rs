//! What a refused job's owner is told, beyond Slurm's message.

use muster_core::decide;
use muster_core::decide::EndedJobs;
use muster_core::facts::PayloadNames;

use crate::world::*;

const SITE: &str = "GresTypes=gpu,fpga\nLicenses=solver:2\nEnforcePartLimits=ALL\n\
                    NodeName=big CPUs=8 RealMemory=4096 TmpDisk=10 Features=skylake,ib Gres=fpga:1\n\
                    PartitionName=bigmem Nodes=big\nPartitionName=bigger Nodes=big Hidden=YES";

fn advice(world: &World, uid: u32, spec: JobSpec) -> String {
    let submit =
        Submit { spec: Some(spec), payload: Some(Payload::default()), ..Submit::default() };
    let attach = |_| PayloadNames::default();
    let decided = decide::command(
        &world.state,
        &EndedJobs::default(),
        &user(uid),
        Action::Submit(submit),
        attach,
    );
    decided.err().expect("it is refused").advice.join(" / ")
}

#[test]
fn a_mistyped_name_brings_the_nearest_that_exist() {
    let world = World::with(SITE);
    for (words, expected) in [
        ("p=all,bigmme", "there is no partition 'bigmme'; did you mean bigmem?"),
        ("p=ALL", "there is no partition 'ALL'; did you mean all?"),
        ("p=big", "there is no partition 'big'; did you mean bigmem?"),
        ("p=zzz", "there is no partition 'zzz'; choose from all, bigmem"),
        ("C=ib&skylak", "there is no feature 'skylak'; did you mean skylake?"),
        ("gres=gup:1", "there is no generic resource 'gup'; did you mean gpu?"),
        ("q=nomral", "there is no QOS 'nomral'; did you mean normal?"),
        ("R=x", "there is no reservation for you 'x'; there are none"),
        ("w=n9", "there is no node 'n9'; `sinfo -N` lists them"),
    ] {
        assert_eq!(advice(&world, OWNER, spec(words)), expected);
    }
    let mut mistyped = spec("gpu=1");
    mistyped.resources.as_mut().unwrap().gpus.as_mut().unwrap().model = "A10".into();
    assert_eq!(advice(&world, OWNER, mistyped), "there is no GPU type 'A10'; did you mean a100?");
}

#[test]
fn a_request_that_is_too_large_is_told_what_is_short_and_the_most_there_is() {
    let world = World::with(SITE);
    let otherwise = "among the nodes of all that suit it otherwise";
    for (words, expected) in [
        ("c=9", "it needs 9 CPUs on a node, and the most in the partition all is 8 CPUs"),
        (
            "mem=8192",
            "it needs 8G of memory on a node, and the most in the partition all is 4G of memory",
        ),
        ("gpu=3", "it needs 3 GPUs on a node, and the most in the partition all is 2 GPUs"),
        ("gpu=1 c=8", &format!("it needs 8 CPUs on a node, and the most {otherwise} is 4 CPUs")),
        ("G=5", &format!("it needs 5 GPUs, and the most on 2 nodes {otherwise} is 4 GPUs")),
        ("N=2 n=13", "it needs 13 CPUs, and the most on 2 nodes in the partition all is 12 CPUs"),
        ("N=3 gpu=1", "it needs 3 nodes, and the partition all has 2 that could take a part"),
        (
            "gres=fpga:2",
            "it needs 2 of fpga on a node, and the most in the partition all is 1 of fpga",
        ),
        ("L=3", "it needs 3 of the licence solver, and there are 2"),
        (
            "t=601",
            "it asks for 10:01:00, and the partition all allows 10:00:00 / it would fit in the partition bigmem",
        ),
        (
            "p=bigmem w=n1",
            "the node n1 is not in the partition bigmem / it would fit in the partition all",
        ),
    ] {
        assert_eq!(advice(&world, OWNER, spec(words)), expected);
    }
}
