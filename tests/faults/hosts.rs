//! Clusters whose daemons each have an address and a disk of their own.

use std::time::Duration;

use muster::local::CONTROLLERS;
use muster_chaos::real::{
    BinaryUnderTest, ChaosRunArgs, ControllerStorage, LabCluster, NetworkCut, tool,
};

use crate::support::{CommandOutput, MUSTER, wait_for};
use crate::{SANDBOX, is_sandboxed};

crate::tests! {
    That(is_sandboxed): a_short_chaos_run_loses_nothing,
    That(is_sandboxed): a_cluster_on_a_network_outlasts_a_leader_that_is_cut_off,
    That(is_sandboxed): users_do_not_notice_one_full_disk,
    That(is_sandboxed): on_full_disks_jobs_still_end_and_an_administrator_makes_room,
    That(is_sandboxed): a_majority_of_full_disks_is_named_and_recovered_from,
}

const USER: u32 = 60_001;

fn lab(name: &str) -> LabCluster {
    LabCluster::up(SANDBOX.get().unwrap(), name, MUSTER.as_ref(), ControllerStorage::Separate)
        .unwrap()
}

#[track_caller]
fn say(lab: &LabCluster, line: &str) -> String {
    tool(&mut lab.command(USER, line)).unwrap()
}

/// Submits a job. Each script is different, and too large for the free space in a file's last block.
fn submit(lab: &LabCluster, name: &str, patience: &str) -> CommandOutput {
    let script = format!("#{name}{}", "x".repeat(100_000));
    let mut command =
        lab.command(USER, &format!("sbatch -W -o /dev/null -J {name} --wrap {script}"));
    CommandOutput::of(command.env("MUSTER_TIMEOUT", patience))
}

#[track_caller]
fn complete(lab: &LabCluster, name: &str) {
    let ran = submit(lab, name, "60");
    assert_eq!((ran.code, &*ran.err), (0, ""));
}

fn a_short_chaos_run_loses_nothing() {
    let binary = BinaryUnderTest { muster: Some(MUSTER.into()) };
    let run = ChaosRunArgs { span: Duration::from_secs(15), seed: Some(1), binary };
    run.run(SANDBOX.get().unwrap()).unwrap();
}

fn a_cluster_on_a_network_outlasts_a_leader_that_is_cut_off() {
    let lab = lab("network");
    assert_eq!(say(&lab, "muster status").matches(" 192.0.2.").count(), 3);
    let (old, _) = lab.whole().unwrap();
    // The agents can still reach the old leader, and must stop following it.
    let peers = Vec::from_iter(CONTROLLERS.into_iter().filter(|name| *name != old));
    let partition = lab.network.part(old, &peers, NetworkCut::Both).unwrap();
    complete(&lab, "apart");
    assert_ne!(say(&lab, "muster leader"), old);
    partition.heal().unwrap();
    lab.whole().unwrap();
}

fn users_do_not_notice_one_full_disk() {
    let lab = lab("one-full");
    for leads in [true, false] {
        let (leader, _) = lab.whole().unwrap();
        let victim = CONTROLLERS.into_iter().find(|name| (*name == leader) == leads).unwrap();
        lab.disks[victim].fill().unwrap();
        complete(&lab, &format!("first-{leads}"));
        wait_for(1, || say(&lab, "muster status").matches("(disk full)").count());
        complete(&lab, &format!("second-{leads}"));
        lab.disks[victim].make_room().unwrap();
    }
    lab.whole().unwrap();
}

fn on_full_disks_jobs_still_end_and_an_administrator_makes_room() {
    let lab = lab("reserve");
    complete(&lab, "before");
    let job = say(&lab, "sbatch --parsable -o /dev/null --wrap sleep${IFS}600");
    wait_for("RUNNING", || say(&lab, "squeue -h -o %T"));
    CONTROLLERS.iter().for_each(|name| lab.disks[name].fill().unwrap());
    // The leader hears of the others' disks within a second or two.
    wait_for(true, || {
        CommandOutput::of(lab.command(USER, "scontrol release 999").env("MUSTER_TIMEOUT", "1"))
            .err
            .contains("the disk is full on ctl")
    });
    assert_eq!(submit(&lab, "refused", "1").code, 1);

    for line in [
        &format!("scancel {job}"),
        "sacctmgr -Qi modify qos normal set MaxJobs=9",
        "muster log erase --job 1",
    ] {
        tool(&mut lab.command(0, line)).unwrap();
    }
    wait_for("", || say(&lab, "squeue -h"));
    CONTROLLERS.iter().for_each(|name| lab.disks[name].make_room().unwrap());
    complete(&lab, "after");
}

fn a_majority_of_full_disks_is_named_and_recovered_from() {
    let lab = lab("many-full");
    complete(&lab, "before");
    // The leader has index 0, so the rounds take its followers, itself and a follower, and all three.
    for (round, victims) in [1..3, 0..2, 0..3].into_iter().enumerate() {
        let (leader, _) = lab.whole().unwrap();
        let mut controllers = CONTROLLERS;
        controllers.sort_by_key(|name| *name != leader);
        let victims = &controllers[victims];
        victims.iter().for_each(|name| lab.disks[name].fill_without_reserve().unwrap());

        let name = format!("refused{round}");
        let ran = submit(&lab, &name, "2");
        assert_eq!((ran.code, ran.err.lines().count()), (1, 1), "{ran:?}");
        assert!(ran.err.contains("the disk is full on ctl"), "{ran:?}");
        assert!(ran.err.ends_with("may have been taken"), "{ran:?}");
        assert_eq!(say(&lab, "sacct -nPX -j 1 -o jobname,state"), "before|COMPLETED");
        assert_eq!(say(&lab, "sinfo -h -o %T,%D"), "idle,4");

        victims.iter().for_each(|name| lab.disks[name].make_room().unwrap());
        complete(&lab, &format!("after{round}"));
        assert!(say(&lab, &format!("sacct -nPX --name {name} -o jobid")).lines().count() <= 1);
    }
}
