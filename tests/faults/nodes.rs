//! Nodes that must be taken out of service, and nodes that must not.

use std::fs;
use std::path::{Path, PathBuf};

use muster::local::CONTROLLERS;

use crate::support::{Cluster, wait_for};

crate::tests! {
    Nothing: a_new_leader_marks_no_healthy_node_down,
    Nothing: a_node_that_fails_launches_is_drained_before_it_burns_requeues,
    Nothing: no_job_starts_before_the_first_health_check_has_ended,
    Nothing: declared_states_are_shown_as_in_slurm,
    Nothing: a_node_may_have_another_name_than_its_host,
    That(has_v1_freezer): an_unkillable_job_drains_its_node_until_it_is_resumed,
}

const FREEZER: &str = "/sys/fs/cgroup/freezer";
const OUTAGES: &str = "sinfo -hR -o '%N %T %E'";

/// On v2, SIGKILL ends a frozen process too.
fn has_v1_freezer() -> bool {
    muster_agent::unenforced().is_none() && Path::new(FREEZER).join("tasks").exists()
}

fn a_new_leader_marks_no_healthy_node_down() {
    let cluster = Cluster::with_settings("SlurmdTimeout=3\nReturnToService=0");
    let job = cluster.started("-w n1 --no-requeue", "true");
    // With no quorum for longer than the timeout, and then the first leader's successor.
    cluster.submit("-w n1 --wrap 'touch began; sleep 4; touch overdue'");
    wait_for(true, || cluster.path("began").exists());
    let leader = cluster.leader();
    CONTROLLERS.iter().filter(|name| **name != leader).for_each(|name| cluster.kill(name));
    wait_for(true, || cluster.path("overdue").exists());
    cluster.up();
    cluster.kill(&cluster.leader());

    // By the time the dead node is marked down, the new leader has checked the other node's timeout too.
    cluster.kill("n2");
    wait_for("n2 down* Not responding", || cluster.sh(OUTAGES));
    fs::write(cluster.path("go"), "").unwrap();
    cluster.wait_state(&job, "COMPLETED");
}

fn a_node_that_fails_launches_is_drained_before_it_burns_requeues() {
    let cluster = Cluster::with_settings("MaxBatchRequeue=1");
    fs::rename(cluster.local.spool("n1"), cluster.path("spool")).unwrap();
    let jobs = cluster.sh("for n in 1 2 3 4 5; do sbatch --parsable -H --wrap true; done");
    cluster.sh(&format!("scontrol release {}", jobs.replace('\n', ",")));
    for job in jobs.lines() {
        cluster.wait_state(job, "COMPLETED");
    }
    assert_eq!(cluster.account("1", "State,NodeList -D"), "NODE_FAIL|n1\nCOMPLETED|n2");
    assert!(cluster.sh(OUTAGES).starts_with("n1 drained Job launch failed: "));

    fs::rename(cluster.path("spool"), cluster.local.spool("n1")).unwrap();
    cluster.sh("scontrol update NodeName=n1 State=RESUME && sbatch -W -w n1 --wrap true");
}

fn no_job_starts_before_the_first_health_check_has_ended() {
    let check =
        "[ $SLURMD_NODENAME = n2 ] && exit; touch checking; until [ -e go ]; do sleep 0.05; done";
    let cluster = Cluster::with_program("HealthCheckProgram", check, "");
    wait_for(true, || cluster.path("checking").exists());
    let job = cluster.submit("-w n1 --wrap 'test -e go'");
    cluster.sh("sbatch -W -w n2 --wrap true");
    assert_eq!(cluster.account(&job, "State"), "PENDING");
    cluster.sh("touch go");
    cluster.wait_state(&job, "COMPLETED");
}

fn declared_states_are_shown_as_in_slurm() {
    let cluster = Cluster::with_settings(
        "NodeName=o1 State=DOWN\nNodeName=o2 State=DRAIN Reason=\"bad disk\"\n\
         NodeName=o3 State=FAIL\nNodeName=o4 State=FUTURE",
    );
    assert_eq!(
        cluster.sh("sinfo -hN -n o[1-4] -o '%N %t %T %E %u'"),
        format!(
            "o1 down down none Unknown\no2 drain drained bad disk {}\no3 fail fail none Unknown",
            cluster.sh("id -un")
        )
    );
    assert_eq!(cluster.sh("sinfo -h --future -n o4 -o '%t %T'"), "futr future");
    assert_eq!(cluster.run("scontrol show node o4").out, "Node o4 not found");
    assert_eq!(
        cluster.sh("scontrol --future show node o[1-4] | grep -o 'State=[^ ]*' | xargs"),
        "State=DOWN State=IDLE+DRAIN State=IDLE+FAIL State=FUTURE"
    );
    cluster.sh("scontrol update NodeName=o[1-4] State=RESUME");
    assert_eq!(cluster.sh("sinfo -h -o '%T %D'"), "idle 6");
}

fn a_node_may_have_another_name_than_its_host() {
    let cluster = Cluster::start();
    cluster.sh("sed -i 's/NodeName=n.1-2./NodeName=a[1-2] NodeHostname=n[1-2]/' slurm.conf");
    cluster.sh("muster config apply slurm.conf");
    assert_eq!(cluster.sh("srun -N2 printenv SLURMD_NODENAME | sort | xargs"), "a1 a2");
    wait_for("a1 n1 n1 idle", || cluster.sh("sinfo -hN -o '%N %n %o %T' -n a1"));
}

/// A frozen cgroup below a job's own. It is thawed however the test ends.
struct FrozenCgroup(PathBuf);

impl Drop for FrozenCgroup {
    fn drop(&mut self) {
        fs::write(self.0.join("freezer.state"), "THAWED").unwrap();
    }
}

fn an_unkillable_job_drains_its_node_until_it_is_resumed() {
    let cluster = Cluster::with_settings("UnkillableStepTimeout=1");
    let job = cluster.submit("-w n1 --wrap 'echo $$ >new; mv new pid; exec sleep 600'");
    wait_for(true, || cluster.path("pid").exists());
    let own = cluster.sh("sed -n 's|.*:freezer:/||p' /proc/$(cat pid)/cgroup");
    assert!(own.ends_with(&format!("/job-{job}.0/script")), "{own}");
    let folder = Path::new(FREEZER).join(own).join("stuck");
    fs::create_dir(&folder).unwrap();
    let frozen = FrozenCgroup(folder);
    fs::write(frozen.0.join("cgroup.procs"), cluster.read("pid")).unwrap();
    fs::write(frozen.0.join("freezer.state"), "FROZEN").unwrap();
    wait_for("FROZEN", || cluster.read(frozen.0.join("freezer.state")));

    cluster.sh(&format!("scancel {job}"));
    wait_for("n1 drained Kill task failed", || cluster.sh(OUTAGES));
    assert!(cluster.account(&job, "State").starts_with("CANCELLED"));
    let next = cluster.submit("-w n1 --wrap true");
    assert_eq!(cluster.account(&next, "State"), "PENDING");

    drop(frozen);
    cluster.sh("scontrol update NodeName=n1 State=RESUME");
    cluster.wait_state(&next, "COMPLETED");
}
