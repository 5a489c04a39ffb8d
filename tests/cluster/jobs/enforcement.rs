//! Memory limits, from the configuration files to what `sacct` says.

use std::fs;

use crate::support::{Cluster, MUSTER, wait_for};

crate::tests! {
    Cgroups: the_files_decide_whether_a_job_runs_out_of_memory,
    Cgroups: a_script_cleans_up_after_a_child_unless_oom_kill_step_is_set,
    Cgroups: steps_that_fail_in_a_job_whose_memory_is_full_drain_no_node,
}

const HOG: &str = "head -c 100M /dev/zero | tail >/dev/null";
const NODE: &str = "NodeName=n1 CPUs=1 RealMemory=1000";

/// Applies `slurm.conf` with these lines and, if it has any, `cgroup.conf`.
fn configure(cluster: &Cluster, lines: &str, cgroup_conf: &str) {
    let conf = format!("{lines}\nPartitionName=main Nodes=ALL Default=YES\n");
    fs::write(cluster.path("slurm.conf"), conf).unwrap();
    cluster.sh("rm -f cgroup.conf");
    if !cgroup_conf.is_empty() {
        fs::write(cluster.path("cgroup.conf"), cgroup_conf.replace(' ', "\n")).unwrap();
    }
    match cluster.local.exists() {
        true => cluster.sh("muster config apply slurm.conf"),
        false => cluster.sh(&format!("'{MUSTER}' up --conf slurm.conf")),
    };
}

fn the_files_decide_whether_a_job_runs_out_of_memory() {
    let cluster = Cluster::unstarted();
    let small = "--mem=40M";
    let held = "ConstrainRAMSpace=yes ConstrainSwapSpace=yes";
    for (lines, cgroup_conf, options, state) in [
        ("NodeName=n1 CPUs=1", "", "", "COMPLETED"),
        (NODE, "", small, "OUT_OF_MEMORY"),
        (&format!("TaskPlugin=task/affinity\n{NODE}"), "", small, "COMPLETED"),
        (NODE, "ConstrainCores=yes", small, "COMPLETED"),
        (NODE, held, small, "OUT_OF_MEMORY"),
        (NODE, &format!("{held} AllowedRAMSpace=500"), small, "COMPLETED"),
        (NODE, &format!("{held} MinRAMSpace=200"), small, "COMPLETED"),
    ] {
        configure(&cluster, lines, cgroup_conf);
        let job = cluster.submit(&format!("{options} --wrap '{HOG}'"));
        wait_for("", || cluster.sh("squeue -h"));
        assert_eq!(cluster.account(&job, "State"), state, "{lines} {cgroup_conf}");
    }
}

fn a_script_cleans_up_after_a_child_unless_oom_kill_step_is_set() {
    let cluster = Cluster::unstarted();
    for (setting, rest, cleans_up) in [("None", "true", true), ("OOMKillStep", "sleep 600", false)]
    {
        configure(&cluster, &format!("TaskPluginParam={setting}\n{NODE}"), "");
        let job = cluster.submit(&format!("--mem=40M --wrap '{HOG}; {rest}; touch {setting}'"));
        let states = || cluster.sh(&format!("sacct -nP -j {job} -o State"));
        wait_for("OUT_OF_MEMORY\nOUT_OF_MEMORY", states);
        assert_eq!(cluster.path(setting).exists(), cleans_up);
    }
}

/// The kernel charges a step's cgroup to its job, and no process holds a file's pages.
fn steps_that_fail_in_a_job_whose_memory_is_full_drain_no_node() {
    let cluster = Cluster::unstarted();
    configure(&cluster, NODE, "ConstrainRAMSpace=yes ConstrainSwapSpace=yes");
    let file = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    let fill = format!("srun sh -c 'head -c 60M /dev/zero >{}'", file.path().display());
    let steps = "for _ in $(seq 8); do srun --overlap sleep 1 & done; wait";
    fs::write(cluster.path("script"), format!("{fill}\n{steps}\n")).unwrap();
    cluster.run("salloc -Q --mem=30 sh script");
    assert_eq!(cluster.sh("sacct -nPj 1.0 -o State"), "OUT_OF_MEMORY");
    wait_for("idle", || cluster.sh("sinfo -h -o %T"));
}
