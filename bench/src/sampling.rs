//! Measures what sampling costs a node that runs 64 jobs, of which 8 have a GPU of a stub of NVML.
//!
//! Sampling cannot be turned off, and a node does other work too. So a second node has no GPUs, and
//! samples its 64 jobs every second. The difference between the agents is the cost of the GPUs, and
//! that between the supervisors gives the cost of one sample.

use std::fs;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::cluster::BenchCluster;
use crate::measure::{cpu_time, until};

const JOBS: usize = 64;
const GPUS: usize = 8;
const DEFAULT_INTERVAL_S: f64 = 30.0;
/// A job's pauses between samples are a quarter of its age, up to the interval. So it takes this many
/// samples in `SPAN`, which follows `YOUTH`.
const SAMPLES_IN_SPAN: f64 = 5.0;
const YOUTH: Duration = Duration::from_secs(25);
const SPAN: Duration = Duration::from_secs(50);

const SITE: &str = "SlurmdParameters=config_overrides\nDefMemPerCPU=10\n\
    NodeName=DEFAULT CPUs=64 RealMemory=1000\nNodeName=n1 Gres=gpu:8\nNodeName=n2\n\
    PartitionName=p Nodes=ALL Default=YES";
/// Each job is three processes, and adds its supervisor to the list that its argument names.
const JOB: &str = "#!/bin/sh\necho $PPID >>$1\nsleep 900 | sleep 900";

pub fn run() -> Result<()> {
    let cluster = BenchCluster::new()?;
    let path = |name: &str| cluster.local.root().with_file_name(name);
    cluster.write("slurm.conf", SITE)?;
    cluster.write(
        "gres.conf",
        &format!("NodeName=n1 Name=gpu File={}[0-7]", path("nvidia").display()),
    )?;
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

    let groups = [
        ("plain", JOBS - GPUS, "-w n1"),
        ("with-gpu", GPUS, "-w n1 --gres=gpu:1"),
        ("every-second", JOBS, "-w n2 --acctg-freq=1"),
    ];
    for (list, jobs, options) in groups {
        cluster.muster(&format!("sbatch {options} -J {list} -a 1-{jobs} job {list}"))?;
    }
    let supervisors = |list: &str| fs::read_to_string(path(list)).unwrap_or_default();
    until("the jobs", || groups.iter().all(|it| supervisors(it.0).lines().count() == it.1))?;
    let spent = || -> Result<[Duration; 5]> {
        let of =
            |group: usize| supervisors(groups[group].0).lines().map(cpu_time).sum::<Result<_>>();
        Ok([cpu_time(&cluster.pid("n1")?)?, of(0)?, of(1)?, of(2)?, cpu_time(&cluster.pid("n2")?)?])
    };
    let percents = |span: Duration| -> Result<[f64; 5]> {
        let before = spent()?;
        std::thread::sleep(span);
        let after = spent()?;
        Ok(std::array::from_fn(|index| {
            100.0 * (after[index] - before[index]).div_duration_f64(span)
        }))
    };
    let young: f64 = percents(YOUTH)?[..3].iter().sum();
    let [agent, plain, with_gpu, every_second, agent_without_gpus] = percents(SPAN)?;
    let ids = cluster.muster("squeue -h -n with-gpu -o %i")?;
    let report = cluster.muster(&format!("seff {}", ids.lines().next().unwrap_or_default()))?;
    ensure!(report.contains("GPU Utilized"), "no GPU was sampled:\n{report}");

    let each_plain = plain / (JOBS - GPUS) as f64;
    let more_samples_a_second = 1.0 - SAMPLES_IN_SPAN / SPAN.as_secs_f64();
    let one_a_second = (every_second - each_plain * JOBS as f64) / more_samples_a_second;
    let of_processes = one_a_second / DEFAULT_INTERVAL_S;
    let of_curves = with_gpu - each_plain * GPUS as f64;
    let of_nvml = agent - agent_without_gpus;
    println!("with {JOBS} running jobs, in % of a core:");
    for (what, percent) in [
        ("sampling, in all", of_processes + of_curves + of_nvml),
        ("  CPU time and memory, every 30 s", of_processes),
        ("  reading 8 GPUs, every second", of_nvml),
        ("  adding those to the jobs' curves", of_curves),
        ("all work of the agent and supervisors", agent + plain + with_gpu),
        ("the same in the jobs' first 25 s", young),
    ] {
        println!("{what:40}{percent:.3}");
    }
    Ok(())
}
