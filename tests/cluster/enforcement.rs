//! Memory limits, from the configuration files to what `sacct` says.

use std::fs;

use crate::support::{Cluster, MUSTER, wait_for};

crate::tests! {
    Cgroups: the_files_decide_whether_a_job_runs_out_of_memory,
    Cgroups: a_script_cleans_up_after_a_child_unless_oom_kill_step_is_set,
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
    match cluster.site.exists() {
        true => cluster.sh("muster config apply slurm.conf"),
        false => cluster.sh(&format!("'{MUSTER}' up --conf slurm.conf")),
    };
}

fn the_files_decide_whether_a_job_runs_out_of_memory() {
    let cluster = Cluster::unstarted();
    let (small, held) = ("--mem=40M", "ConstrainRAMSpace=yes ConstrainSwapSpace=yes");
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
