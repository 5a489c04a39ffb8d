//! Measures each of the manual's limits at a tenth and in full, on a new local cluster each time.

mod cases;

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cases::{CASES, Case, SAME_CLUSTER};

use crate::cluster::BenchCluster;
use crate::measure::{PeakMemoryMeter, cpu_time, mib};

const CONF: &str = "ClusterName=bench MaxArraySize=4000001 MaxJobCount=5000000 DefMemPerCPU=100\n\
    SlurmdParameters=config_overrides\nNodeName=n[1-4] CPUs=16 RealMemory=64000 Features=a\n\
    PartitionName=main Nodes=ALL Default=YES\n";

/// What one case cost at one size.
struct Cost {
    wall: Duration,
    /// The leader's and the command's together. Other work on the machine bears less on this.
    cpu: Duration,
    leader_bytes: u64,
    command_bytes: u64,
}

/// Measures the cases whose names hold any of the `wanted` texts, or all.
pub fn run(wanted: &[String]) -> Result<()> {
    println!(
        "| Limit | Size | Seconds | CPU seconds | The leader's MiB added | The command's MiB |"
    );
    println!("|---|--:|--:|--:|--:|--:|");
    let is_wanted =
        |case: &Case| wanted.is_empty() || wanted.iter().any(|text| case.name.contains(text));
    let groups = CASES.chunk_by(|_, next| next.setup == SAME_CLUSTER);
    for cases in groups.filter(|cases| cases.iter().any(is_wanted)) {
        match measure(cases, 10).and_then(|tenths| Ok((tenths, measure(cases, 1)?))) {
            Ok((tenths, wholes)) => {
                for (case, (tenth, whole)) in cases.iter().zip(tenths.iter().zip(&wholes)) {
                    print_row(case, [tenth, whole]);
                }
            }
            Err(error) => {
                println!("| {} | {} | failed: {error:#} | | | |", cases[0].name, cases[0].limit)
            }
        }
    }
    Ok(())
}

fn print_row(case: &Case, costs: [&Cost; 2]) {
    let seconds =
        |of: fn(&Cost) -> Duration| costs.map(|cost| format!("{:.2}", of(cost).as_secs_f64()));
    let mibs = |of: fn(&Cost) -> u64| costs.map(|cost| format!("{:.0}", mib(of(cost))));
    let cells = [
        seconds(|cost| cost.wall),
        seconds(|cost| cost.cpu),
        mibs(|cost| cost.leader_bytes),
        mibs(|cost| cost.command_bytes),
    ];
    println!(
        "| {} | {} | {} |",
        case.name,
        case.limit,
        cells.map(|pair| pair.join(", ")).join(" | ")
    );
}

/// Runs the cases in turn on one new cluster, each at its limit divided by `divisor`.
fn measure(cases: &[Case], divisor: u64) -> Result<Vec<Cost>> {
    let cluster = BenchCluster::new()?;
    cluster.write("slurm.conf", CONF)?;
    cluster.muster("up --conf slurm.conf")?;
    let measure_one = |case: &Case| {
        let size = case.limit / divisor;
        let shell = |script: &str| {
            cluster.shell(&format!("set -e; N={size}\n{}\n{script}", cases::HELPERS))
        };
        usage_of(shell(case.setup)?).context("its setup")?;
        let leader = cluster.pid(&cluster.muster("leader")?)?;
        let peak = PeakMemoryMeter::watch(leader.clone())?;
        let cpu_before = cpu_time(&leader)?;
        let began = Instant::now();
        let usage = usage_of(shell(case.measured)?)?;
        let command_cpu =
            [usage.ru_utime, usage.ru_stime].map(|time| time.tv_sec * 1_000_000 + time.tv_usec);
        let command_cpu = Duration::from_micros(command_cpu.iter().sum::<i64>().try_into()?);
        Ok(Cost {
            wall: began.elapsed(),
            cpu: command_cpu + cpu_time(&leader)? - cpu_before,
            leader_bytes: peak.added()?,
            command_bytes: u64::try_from(usage.ru_maxrss)? << 10,
        })
    };
    cases.iter().map(measure_one).collect()
}

/// Runs it, and gives what it and its children used.
fn usage_of(mut command: Command) -> Result<libc::rusage> {
    let pid = command.stdout(Stdio::null()).spawn()?.id();
    let mut status = 0;
    let mut usage = libc::rusage::default();
    // SAFETY: both pointers are to values that outlive the call.
    let waited = unsafe { libc::wait4(pid.try_into()?, &mut status, 0, &mut usage) };
    ensure!(waited > 0 && status == 0, "it ends with status {status}");
    Ok(usage)
}
