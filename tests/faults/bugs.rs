//! A leader that hangs or panics. Builds for tests let a job's comment plant either fault.

use muster::local::CONTROLLERS;

use crate::support::{Cluster, wait_for};

crate::tests! {
    Nothing: a_panic_in_a_decision_costs_only_that_request,
    Nothing: a_job_on_which_the_scheduler_panics_is_set_aside,
    Programs(&["curl"]): a_stuck_leader_names_its_job_and_an_administrator_cancels_that,
}

fn a_panic_in_a_decision_costs_only_that_request() {
    let cluster = Cluster::start();
    let ran = cluster.run("sbatch --comment 'planted panic in submit' --wrap true");
    assert!(ran.code == 1 && ran.err.contains("the leader met a bug"), "{ran:?}");
    assert_eq!(cluster.submit("-W --wrap true"), "1");
    assert!(!cluster.sh("muster status").contains("unreachable"));
}

fn a_job_on_which_the_scheduler_panics_is_set_aside() {
    let cluster = Cluster::start();
    let job = cluster.submit("--begin now+2 --comment 'planted panic in start' --wrap true");
    wait_for(true, || {
        cluster.run("muster doctor").out.contains(&format!("job {job} is set aside"))
    });
    cluster.submit("-W --wrap true");
    cluster.sh(&format!("scancel {job}"));
    wait_for(false, || cluster.run("muster doctor").out.contains("set aside"));
    assert!(!cluster.sh("muster status").contains("unreachable"));
}

fn a_stuck_leader_names_its_job_and_an_administrator_cancels_that() {
    let cluster = Cluster::start();
    let running = cluster.started("", "true");
    let job = cluster.submit("--begin now+4 --comment 'planted hang in start' --wrap true");
    wait_for(true, || {
        cluster.run("muster doctor").out.contains(&format!("in the scheduler, on job {job}"))
    });
    let ask_all = |page: &str| {
        let addresses = cluster.local.addresses().unwrap();
        let urls = String::from_iter(
            addresses.iter().map(|it| format!(" 127.0.0.1:{}/{page}", it.metrics_port())),
        );
        cluster.sh(&format!("curl -s --noproxy '*'{urls}"))
    };
    assert!(ask_all("health").contains("the leader's loop is stuck"));
    let metrics = ask_all("metrics");
    let mut stuck =
        metrics.lines().filter_map(|line| line.strip_prefix("muster_leader_stuck_seconds "));
    assert!(stuck.any(|seconds| seconds.parse::<f64>().unwrap() >= 5.0));

    for name in CONTROLLERS {
        cluster.signal(name, nix::sys::signal::Signal::SIGTERM);
        cluster.await_exit(name);
    }
    cluster.sh(&format!("MUSTER_SET_ASIDE={job} muster up; scancel {job}; touch go"));
    cluster.wait_state(&running, "COMPLETED");
    assert!(cluster.account(&job, "State").starts_with("CANCELLED"));
}
