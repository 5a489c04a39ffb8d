//! Measures the CPU time and memory of real daemons while nothing happens.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use muster::local::CONTROLLERS;

use crate::cluster::BenchCluster;
use crate::measure::{cpu_time, memory, mib, until};

const SPAN: Duration = Duration::from_secs(8);

pub fn run() -> Result<()> {
    let cluster = BenchCluster::new()?;
    cluster.write(
        "slurm.conf",
        "NodeName=n[1-4] RealMemory=100\nPartitionName=p Nodes=ALL Default=YES",
    )?;
    cluster.muster("up --conf slurm.conf")?;
    cluster.write("job", "#!/bin/sh\necho $PPID >supervisor\nexec sleep 600")?;
    cluster.muster("sbatch -w n1 job")?;
    let mark = cluster.local.root().with_file_name("supervisor");
    until("the job", || mark.metadata().is_ok_and(|file| file.len() > 0))?;

    let spent =
        || CONTROLLERS.iter().map(|name| cpu_time(&cluster.pid(name)?)).collect::<Result<Vec<_>>>();
    let before = spent()?;
    std::thread::sleep(SPAN);
    let most = spent()?.into_iter().zip(before).map(|(after, before)| after.saturating_sub(before));
    let share = most.max().context("no controller")?.div_duration_f64(SPAN);
    println!("the busiest controller   {:.2}% of a core", share * 100.0);
    println!("an agent, resident       {:.1} MiB", mib(memory(&cluster.pid("n1")?, "VmRSS")?));
    println!("an agent, private        {:.1} MiB", mib(memory(&cluster.pid("n1")?, "RssAnon")?));
    let supervisor = memory(fs::read_to_string(mark)?.trim_end(), "RssAnon")?;
    println!("a supervisor, private    {:.2} MiB", mib(supervisor));
    Ok(())
}
