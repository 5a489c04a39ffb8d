//! Measures what sampling costs a node that runs 64 jobs, of which 8 have a GPU of a stub of NVML.
//!
//! Sampling cannot be turned off, and supervisors do other work too. So a second node samples every
//! second, and the difference between the two gives the cost of one sample.

use std::fs;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::cluster::BenchCluster;
use crate::measure::{cpu_time, until};

const JOBS: usize = 64;
const GPUS: usize = 8;
const DEFAULT_INTERVAL_S: f64 = 30.0;
/// A young job is sampled more often. From this age on, the pauses are those asked for.
const YOUTH: Duration = Duration::from_mins(2);
const SPAN: Duration = Duration::from_mins(1);

const SITE: &str = "SlurmdParameters=config_overrides\nDefMemPerCPU=10\n\
    NodeName=n[1-2] CPUs=64 RealMemory=1000 Gres=gpu:8\nPartitionName=p Nodes=ALL Default=YES";
/// Each job is three processes, and adds its supervisor to its node's list.
const JOB: &str = "#!/bin/sh\necho $PPID >>$SLURMD_NODENAME\nsleep 900 | sleep 900";

pub fn run() -> Result<()> {
    let cluster = BenchCluster::new()?;
    let path = |name: &str| cluster.local.root().with_file_name(name);
    cluster.write("slurm.conf", SITE)?;
    cluster.write("gres.conf", &format!("Name=gpu File={}[0-7]", path("nvidia").display()))?;
    cluster.write("job", JOB)?;
    cluster.write("nvml.c", include_str!("../../agent/tests/processes/nvml.c"))?;
    cluster.write("gpus", &String::from_iter((0..GPUS).map(|it| format!("{it} 50 9000 0 0\n"))))?;
    (0..GPUS).try_for_each(|minor| cluster.write(&format!("nvidia{minor}"), ""))?;
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-o", "nvml.so", "nvml.c"]).current_dir(path(""));
    ensure!(cc.status()?.success(), "cannot compile the stub of NVML");
    let mut up = cluster.command("up --conf slurm.conf")?;
    up.env("MUSTER_NVML_LIBRARY", path("nvml.so")).env("STUB_GPUS", path("gpus"));
    ensure!(up.output()?.status.success(), "cannot start the cluster");

    for options in ["-w n1", "-w n2 --acctg-freq=1"] {
        cluster.muster(&format!("sbatch {options} -a 1-{GPUS} --gres=gpu:1 job"))?;
        cluster.muster(&format!("sbatch {options} -a 1-{} job", JOBS - GPUS))?;
    }
    let supervisors = |node: &str| fs::read_to_string(path(node)).unwrap_or_default();
    until("the jobs", || ["n1", "n2"].iter().all(|it| supervisors(it).lines().count() == JOBS))?;
    let spent = || -> Result<[Duration; 3]> {
        let of_jobs = |node| supervisors(node).lines().map(cpu_time).sum::<Result<Duration>>();
        Ok([cpu_time(&cluster.pid("n1")?)?, of_jobs("n1")?, of_jobs("n2")?])
    };
    let percents = |span: Duration| -> Result<[f64; 3]> {
        let before = spent()?;
        std::thread::sleep(span);
        let after = spent()?;
        Ok([0, 1, 2].map(|index| 100.0 * (after[index] - before[index]).div_duration_f64(span)))
    };
    let [young_agent, young, _] = percents(YOUTH)?;
    let [agent, supervisors, every_second] = percents(SPAN)?;
    let samples = (every_second - supervisors) / (DEFAULT_INTERVAL_S - 1.0);
    println!("with {JOBS} running jobs, in % of a core:");
    println!("sampling CPU time and memory every 30 s     {samples:.3}");
    println!("the same every second                       {:.3}", samples * DEFAULT_INTERVAL_S);
    println!("all work of the agent, with {GPUS} GPUs          {agent:.3}");
    println!("all work of the supervisors, with leases    {supervisors:.3}");
    println!("both, in the jobs' first two minutes        {:.3}", young_agent + young);
    Ok(())
}
