//! Measures each of the manual's limits at a tenth and in full, on a new local cluster each time.

mod cases;

use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use cases::{CASES, Case};

use crate::measure::{Peak, mib};
use crate::rig::Rig;

const CONF: &str = "ClusterName=bench MaxArraySize=4000001 MaxJobCount=5000000 DefMemPerCPU=100\n\
    SlurmdParameters=config_overrides\nNodeName=n[1-4] CPUs=16 RealMemory=64000 Features=a\n\
    PartitionName=main Nodes=ALL Default=YES\n";

pub fn run(only: &str) -> Result<()> {
    println!(
        "| Limit | Size | Seconds | The leader's MiB added | The command's MiB |\n|---|--:|--:|--:|--:|"
    );
    for case in CASES.iter().filter(|case| case.name.contains(only)) {
        let [tenth, whole] = [case.limit / 10, case.limit].map(|size| measure(case, size));
        match tenth.and_then(|tenth| Ok((tenth, whole?))) {
            Ok((a, b)) => println!(
                "| {} | {} | {:.2}, {:.2} | {:.0}, {:.0} | {:.0}, {:.0} |",
                case.name, case.limit, a[0], b[0], a[1], b[1], a[2], b[2]
            ),
            Err(error) => println!("| {} | {} | failed: {error:#} | | |", case.name, case.limit),
        }
    }
    Ok(())
}

fn measure(case: &Case, size: u64) -> Result<[f64; 3]> {
    let rig = Rig::new()?;
    rig.write("slurm.conf", CONF)?;
    rig.muster("up --conf slurm.conf")?;
    let shell =
        |script: &str| rig.shell(&format!("set -e; N={size}\n{}\n{script}", cases::HELPERS));
    peak_bytes(shell(case.setup)?).context("its setup")?;
    let (leader, began) = (Peak::watch(rig.pid(&rig.muster("leader")?)?)?, Instant::now());
    let command = peak_bytes(shell(case.measured)?)?;
    Ok([began.elapsed().as_secs_f64(), mib(leader.added()?), mib(command)])
}

/// Runs it, and gives the peak of its largest process.
fn peak_bytes(mut command: Command) -> Result<u64> {
    let pid = command.stdout(Stdio::null()).spawn()?.id();
    let (mut status, mut usage) = (0, libc::rusage::default());
    // SAFETY: both pointers are to values that outlive the call.
    let waited = unsafe { libc::wait4(pid.try_into()?, &mut status, 0, &mut usage) };
    ensure!(waited > 0 && status == 0, "it ends with status {status}");
    Ok(u64::try_from(usage.ru_maxrss)? << 10)
}
