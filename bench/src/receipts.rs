//! Times `muster receipt` against a real controller with a long log, and measures the receipts.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;
use muster::local::{CONTROLLERS, DaemonLauncher, LOGIN};

use crate::cluster::BenchCluster;
use crate::history::{self, HistorySize};
use crate::measure::{cpu_time, median, memory, mib, percentile, timed, until};

const RECEIPTS: usize = 200;
const MOST_BYTES: usize = 8 << 10;
const LONGEST: Duration = Duration::from_millis(50);

pub fn run(jobs: u32) -> Result<()> {
    let cluster = BenchCluster::new()?;
    let name = CONTROLLERS[0];
    let data = cluster.local.data(name);
    fs::remove_dir_all(&data)?;
    let me = cluster.local.addresses()?[0].member(1);
    let size = HistorySize { jobs, batch: 64, pace: Duration::from_millis(100) };
    tokio::runtime::Runtime::new()?.block_on(history::write(&data, me, size))?;

    let launcher = DaemonLauncher::new(&cluster.local);
    launcher.spawn(LOGIN)?;
    let start = |what: &str| {
        let controller = launcher.spawn(name)?;
        let answer = |line| timed(|| until("an answer", || cluster.muster(line).is_ok()));
        let serving = answer("log head")?;
        let signing = answer("log key")?;
        println!("{what:20} {serving:.1?} to serve, and {signing:.1?} more to sign");
        anyhow::Ok(controller)
    };
    // The first start builds the tree from the log. After the second, none of it is in memory.
    let mut controller = start("first start")?;
    let pid = cluster.pid(name)?;
    let peak = mib(memory(&pid, "VmHWM")?);
    println!("{:20} {:.1?} of CPU, {peak:.0} MiB at most", "", cpu_time(&pid)?);
    controller.kill().and_then(|()| controller.wait())?;
    let mut controller = start("restart")?;

    cluster.write("key", &cluster.muster("log key")?)?;
    let mut rng = Rng::with_seed(1);
    let mut times = Vec::new();
    let mut largest = 0;
    for _ in 0..RECEIPTS {
        let began = Instant::now();
        let receipt = cluster.muster(&format!("receipt {}", rng.u32(1..=jobs)))? + "\n";
        times.push(began.elapsed());
        largest = largest.max(receipt.len());
        cluster.write("receipt", &receipt)?;
        cluster.muster("receipt verify receipt --key key")?;
    }
    let checkpoint = cluster.muster("log checkpoint")?;
    controller.kill().and_then(|()| controller.wait())?;

    let leaves = checkpoint.lines().nth(1).unwrap_or_default();
    let stored = fs::metadata(data.join("derived/tree/index/rows"))?;
    let stored = mib(stored.blocks() * 512);
    let slowest = percentile(times.clone(), 100);
    println!("{:20} {jobs} jobs, {leaves} leaves, {stored:.0} MiB on disk", "tree");
    println!("{:20} {:.1?} at the median, {slowest:.1?} at most", "muster receipt", median(times));
    println!("{:20} {largest} bytes at most", "receipt");
    ensure!(largest < MOST_BYTES && slowest < LONGEST, "a receipt is too large or too slow");
    Ok(())
}
