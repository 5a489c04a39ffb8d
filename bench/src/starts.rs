//! Times the start of jobs that ask for no container, under this `muster` and under another.
//!
//! The two clusters take turns job by job, so that other load on the machine falls on both alike.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use crate::cluster::binary;
use crate::measure::{median, percentile, timed};

const ROUNDS: usize = 300;
const SITE: &str = "SlurmdParameters=config_overrides\nDefMemPerCPU=10\n\
    NodeName=n1 CPUs=64 RealMemory=1000\nPartitionName=p Nodes=ALL Default=YES";
const COMMANDS: [&str; 2] = ["srun true", "sbatch -W -o /dev/null --wrap true"];

/// A local cluster that is run by its own binary throughout, since that may be of another release.
struct ClusterOf<'a> {
    binary: &'a Path,
    folder: TempDir,
}

impl<'a> ClusterOf<'a> {
    fn start(binary: &'a Path) -> Result<Self> {
        let cluster = Self { binary, folder: tempfile::tempdir()? };
        std::fs::write(cluster.folder.path().join("site.conf"), SITE)?;
        cluster.run("up --conf site.conf")?;
        Ok(cluster)
    }

    fn run(&self, line: &str) -> Result<()> {
        let root = self.folder.path().join("site");
        let mut command = Command::new(self.binary);
        command.args(line.split(' ')).current_dir(self.folder.path());
        let ran = command
            .env("SLURM_CONF", root.join("etc/slurm.conf"))
            .env("MUSTER_DIR", root)
            .output()?;
        ensure!(ran.status.success(), "{line}: {}", String::from_utf8_lossy(&ran.stderr));
        Ok(())
    }
}

impl Drop for ClusterOf<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.run("down") {
            eprintln!("cannot stop the cluster: {error:#}");
        }
    }
}

pub fn run(other: &Path) -> Result<()> {
    let binaries = [binary()?, other.canonicalize()?];
    let clusters = [ClusterOf::start(&binaries[0])?, ClusterOf::start(&binaries[1])?];
    println!("{:36}{:>24}{:>24}", "median and 90th percentile", "this", "other");
    for line in COMMANDS {
        let mut times = [Vec::<Duration>::new(), Vec::new()];
        for round in 0..2 * ROUNDS {
            // The order is ABBA, so that each follows the other as often as itself.
            let index = round.div_ceil(2) % 2;
            times[index].push(timed(|| clusters[index].run(line))?);
        }
        let [this, other] =
            times.map(|it| format!("{:.2?}, {:.2?}", median(it.clone()), percentile(it, 90)));
        println!("{line:36}{this:>24}{other:>24}");
    }
    Ok(())
}
