//! Compares all the variables that scripts and tasks get with those that Slurm set.

use std::collections::{BTreeMap, BTreeSet};

use crate::support::Cluster;

crate::tests! {
    Root: scripts_and_tasks_get_the_variables_that_slurm_gives,
    Nothing: a_job_is_told_when_it_started_and_when_it_will_end,
    Nothing: a_step_in_another_job_keeps_its_launch_address,
}

const SITE: &str = "ClusterName=test\nDefMemPerCPU=100\nKillWait=1\nLicenses=lic:9\nGresTypes=gpu
    SlurmdParameters=config_overrides
    NodeName=n[1-2] CPUs=16 RealMemory=64000 Features=skylake,ib
    NodeName=n[3-4] CPUs=16 RealMemory=64000 Features=epyc128,ib Gres=gpu:2080ti:2
    PartitionName=general Nodes=n[1-4] Default=YES DefaultTime=01:00:00
    PartitionName=gpu Nodes=n[3-4]\nPartitionName=open Nodes=n1\n";

/// Only variables with these prefixes are compared.
const PREFIXES: &str = "SLURM SRUN_ CUDA_ ROCR_ ZE_ GPU_ HYDRA_ I_MPI_ OMPI_ PRTE_ PMI_ \
    ENVIRONMENT= HOSTNAME= TMPDIR= KEPT= A=";
/// Muster does not set these. They name `srun`'s port or pass it `--external-launcher`, and Muster's
/// `srun` has neither.
const ABSENT: &str = "SLURM_SRUN_COMM_PORT SLURM_STEP_LAUNCHER_PORT";
/// The manual lists these as set where Slurm may not set them.
const ADDED: &str = "CUDA_DEVICE_ORDER SLURM_DISTRIBUTION SLURM_GPUS_PER_NODE SLURM_GPUS_PER_TASK \
    SLURM_JOB_CONSTRAINTS SLURM_MEM_PER_CPU SLURM_NODE_ALIASES TMPDIR";

type Variables = BTreeMap<&'static str, &'static str>;

fn recorded() -> Vec<(&'static str, Variables)> {
    let mut commands: Vec<(&str, Variables)> = Vec::new();
    let mut base = 0;
    for line in include_str!("../variables.txt").lines().filter(|line| !line.starts_with('#')) {
        if let Some(command) = line.strip_prefix("$ ") {
            base = commands.len();
            commands.push((command, Variables::new()));
        } else if let Some(command) = line.strip_prefix("+ ") {
            commands.push((command, commands[base].1.clone()));
        } else {
            for word in line.split_whitespace() {
                let variables = &mut commands.last_mut().unwrap().1;
                match word.split_once('=') {
                    Some((name, value)) => variables.insert(name, value),
                    None => variables.remove(&word[1..]),
                };
            }
        }
    }
    commands
}

fn scripts_and_tasks_get_the_variables_that_slurm_gives() {
    let cluster = Cluster::with_conf(SITE);
    let is_among = |list: &str, name: &str| list.split_whitespace().any(|listed| listed == name);
    let mut differences = Vec::new();
    for (command, expected) in recorded() {
        // The last job may hold its node for a moment after its command has returned.
        let idle = "while [ -n \"$(squeue -h)\" ]; do sleep 0.02; done";
        cluster.sh(&format!("export KEPT=1; rm -f out; {idle}; {command}"));
        let out = cluster.read("out");
        let is_compared = |line: &&str| PREFIXES.split_whitespace().any(|it| line.starts_with(it));
        let got = BTreeMap::from_iter(
            out.lines().filter(is_compared).filter_map(|it| it.split_once('=')),
        );
        for name in BTreeSet::from_iter(expected.keys().chain(got.keys())) {
            match (expected.get(name), got.get(name)) {
                (Some(&slurms), Some(&ours))
                    if slurms == ours || slurms == "*" && !ours.is_empty() => {}
                (Some(_), None) if is_among(ABSENT, name) => {}
                (None, Some(_)) if is_among(ADDED, name) => {}
                (slurms, ours) => {
                    differences.push(format!("{command}: {name} is {ours:?}, not {slurms:?}"))
                }
            }
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

fn a_job_is_told_when_it_started_and_when_it_will_end() {
    let cluster = Cluster::start();
    let show = "printenv SLURM_JOB_START_TIME SLURM_JOB_END_TIME";
    for (limit, seconds) in [(5, 300), (0, 365 * 24 * 60 * 60)] {
        let job =
            cluster.submit(&format!("-W -t{limit} -o out -e err --wrap '{show}; srun {show}'"));
        let start = cluster.sh(&format!("SLURM_TIME_FORMAT=%s sacct -XnP -j {job} -o Start"));
        let end = start.parse::<u64>().unwrap() + seconds;
        assert_eq!(cluster.read("out"), format!("{start}\n{end}\n{start}\n{end}"));
    }
}

fn a_step_in_another_job_keeps_its_launch_address() {
    let cluster = Cluster::start();
    let job = cluster.started("", "true");
    let show = "printenv SLURM_JOB_ID SLURM_LAUNCH_NODE_IPADDR SLURM_SRUN_COMM_HOST";
    let seen = cluster.sh(&format!("salloc -Q srun --jobid={job} {show}"));
    assert_eq!(seen, format!("{job}\n127.0.0.1\n127.0.0.1"));
}
