//! A requeued job's two attempts never write at once, and no job freezes while nobody could requeue it.

use std::fs;

use muster::local::CONTROLLERS;
use muster_chaos::real::{ControllerStorage, LabCluster, NODES, NetworkCut, tool};

use crate::support::{Cluster, MUSTER, wait_for};
use crate::{SANDBOX, is_sandboxed};

crate::tests! {
    Nothing: a_job_whose_agent_stays_dead_stops_writing_before_it_is_requeued,
    That(is_sandboxed): a_job_that_is_cut_off_stops_writing_before_it_is_requeued,
    Nothing: jobs_run_on_while_all_controllers_are_down,
    That(is_sandboxed): jobs_run_on_while_most_controllers_say_that_nobody_leads,
    Nothing: a_job_with_no_evidence_freezes_and_thaws_and_is_not_charged,
}

/// A job whose script and step each append their attempt number to `marks`, for ever.
const WRITER: &str = r#"#!/bin/bash
write() { while sleep 0.02; do echo "${SLURM_RESTART_COUNT:-0} $1" >>marks; done; }
export -f write
write script &
srun bash -c 'write step'
"#;
/// A job that, once `cut` exists, needs more running time than one lease gives.
const OUTLASTER: &str = "#!/bin/bash
echo $$ >new; mv new pid
until [ -e cut ]; do sleep 0.05; done
for n in {1..100}; do sleep 0.1; done
touch outlasted
";

#[track_caller]
fn assert_apart(marks: &str) {
    let after = &marks[marks.find("1 ").unwrap()..];
    assert!(!after.contains("0 "), "the first attempt wrote after the second had begun");
}

fn lab_running(name: &str, script: &str) -> LabCluster {
    let lab =
        LabCluster::up(SANDBOX.get().unwrap(), name, MUSTER.as_ref(), ControllerStorage::Shared)
            .unwrap();
    fs::write(lab.work().join("script"), script).unwrap();
    let path = format!("{}:/usr/bin:/bin", lab.local.bin().display());
    tool(lab.command(0, "sbatch script").env("PATH", path)).unwrap();
    lab
}

fn a_job_whose_agent_stays_dead_stops_writing_before_it_is_requeued() {
    let cluster = Cluster::with_settings("SlurmdTimeout=4");
    fs::write(cluster.path("script"), WRITER).unwrap();
    let job = cluster.submit("-o out script");
    wait_for(true, || cluster.read("marks").contains("0 step"));
    cluster.kill("n1");
    wait_for(true, || cluster.read("marks").contains("1 step"));
    cluster.up();
    wait_for("idle", || cluster.sh("sinfo -h -n n1 -o %T"));
    assert_eq!(cluster.account(&job, "State,NodeList -D"), "NODE_FAIL|n1\nRUNNING|n2");
    assert_apart(&cluster.read("marks"));
    assert_eq!(cluster.read("out"), "");
}

fn a_job_that_is_cut_off_stops_writing_before_it_is_requeued() {
    let lab = lab_running("cut-node", WRITER);
    let marks = || fs::read_to_string(lab.work().join("marks")).unwrap_or_default();
    wait_for(true, || marks().contains("0 step"));
    let partition = lab.network.part("n1", &CONTROLLERS, NetworkCut::Both).unwrap();
    wait_for(true, || marks().contains("1 step"));
    partition.heal().unwrap();
    wait_for("idle", || tool(&mut lab.command(0, "sinfo -h -n n1 -o %T")).unwrap());
    assert_apart(&marks());
}

fn jobs_run_on_while_all_controllers_are_down() {
    let cluster = Cluster::with_settings("SlurmdTimeout=6");
    fs::write(cluster.path("script"), OUTLASTER).unwrap();
    let job = cluster.submit("script");
    wait_for(true, || cluster.path("pid").exists());
    CONTROLLERS.iter().for_each(|name| cluster.kill(name));
    fs::write(cluster.path("cut"), "").unwrap();
    wait_for(true, || cluster.path("outlasted").exists());
    cluster.up();
    cluster.wait_state(&job, "COMPLETED");
}

fn jobs_run_on_while_most_controllers_say_that_nobody_leads() {
    let lab = lab_running("no-leader", OUTLASTER);
    wait_for(true, || lab.work().join("pid").exists());
    NODES[1..].iter().for_each(|node| lab.kill(node).unwrap());
    lab.kill(CONTROLLERS[0]).unwrap();
    let partition = lab.network.part(CONTROLLERS[1], &CONTROLLERS[2..], NetworkCut::Both).unwrap();
    fs::write(lab.work().join("cut"), "").unwrap();
    wait_for(true, || lab.work().join("outlasted").exists());
    partition.heal().unwrap();
}

fn a_job_with_no_evidence_freezes_and_thaws_and_is_not_charged() {
    let cluster = Cluster::with_settings("SlurmdTimeout=4");
    let writer = "while sleep 0.02; do echo >>marks; done";
    let job = cluster.submit(&format!("-w n1 --wrap '{writer}'"));
    // This job cannot be requeued, so it runs on. It reports when the other job has written nothing for
    // 2 s.
    let still =
        "until [ -e cut ] && [ \"$was\" = $(wc -l <marks) ]; do was=$(wc -l <marks); sleep 2; done";
    cluster.submit(&format!("-w n1 --no-requeue --wrap 'touch began; {still}; touch still'"));
    wait_for(true, || cluster.path("marks").exists() && cluster.path("began").exists());
    CONTROLLERS.iter().chain(&["n2"]).for_each(|name| cluster.kill(name));
    fs::write(cluster.path("cut"), "").unwrap();
    wait_for(true, || cluster.path("still").exists());

    let marks = || fs::metadata(cluster.path("marks")).unwrap().len();
    let before = marks();
    cluster.up();
    wait_for(true, || marks() > before && cluster.account(&job, "Suspended") != "00:00:00");
    assert_eq!(cluster.account(&job, "State -D"), "RUNNING");
}
