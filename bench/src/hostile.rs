//! One user's submissions, alone and beside another user who sends the most costly requests there are.

use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use muster::local::CONTROLLERS;

use crate::cluster::BenchCluster;
use crate::measure::{memory, mib, percentile, timed};

const CONF: &str = "ClusterName=bench MaxArraySize=200001 MaxJobCount=1000000 DefMemPerCPU=100\n\
    SlurmdParameters=config_overrides PriorityWeightAge=1000\nNodeName=n[1-4] CPUs=16 RealMemory=64000\n\
    PartitionName=main Nodes=ALL Default=YES\n";
const HOSTILE: u32 = 61_001;
const VICTIM: u32 = 61_002;
const PAUSE: Duration = Duration::from_millis(50);
const PERIODS: u32 = 12;

pub fn run(minutes: u64) -> Result<()> {
    let cluster = BenchCluster::new()?;
    cluster.write("slurm.conf", CONF)?;
    cluster.muster("up --conf slurm.conf")?;
    println!(
        "{:10} {:>8} {:>9} {:>9} {:>9}  controllers' MiB",
        "", "sbatches", "p50", "p99", "longest"
    );
    let period = Duration::from_mins(minutes) / PERIODS;
    report(&cluster, "alone", submit_for(&cluster, period / 2)?)?;

    let mut hostile = cluster.shell(include_str!("hostile.sh"))?;
    let mut hostile =
        hostile.uid(HOSTILE).gid(HOSTILE).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let mut all = Vec::new();
    for number in 1..=PERIODS {
        let times = submit_for(&cluster, period)?;
        all.extend(&times);
        report(&cluster, &format!("period {number}"), times)?;
    }
    report(&cluster, "all", all)?;
    cluster.write("stop", "")?;
    ensure!(hostile.try_wait()?.is_none(), "the hostile user ended early");
    print!("{}", String::from_utf8(hostile.wait_with_output()?.stdout)?);
    Ok(())
}

fn submit_for(cluster: &BenchCluster, span: Duration) -> Result<Vec<Duration>> {
    let (began, mut times) = (Instant::now(), Vec::new());
    let as_victim = |line| {
        let status = cluster.command(line)?.uid(VICTIM).gid(VICTIM).status()?;
        ensure!(status.success(), "{line} fails");
        Ok(())
    };
    while began.elapsed() < span {
        times.push(timed(|| as_victim("sbatch -QH --wrap true"))?);
        std::thread::sleep(PAUSE);
    }
    as_victim("scancel --me").map(|()| times)
}

fn report(cluster: &BenchCluster, name: &str, times: Vec<Duration>) -> Result<()> {
    let [p50, p99, most] = [50, 99, 100].map(|rank| percentile(times.clone(), rank));
    let sizes = CONTROLLERS.iter().map(|name| Ok(mib(memory(&cluster.pid(name)?, "VmRSS")?)));
    let sizes = sizes.collect::<Result<Vec<_>>>()?;
    println!("{name:10} {:8} {p50:9.1?} {p99:9.1?} {most:9.1?}  {sizes:.0?}", times.len());
    Ok(())
}
