//! Runs the cases in `cases/` and compares what they print with what Slurm 22.05.8 printed.
//! `README.md` says how a case is written.

mod case;
#[path = "../support/mod.rs"]
mod support;

use std::path::Path;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};

use libtest_mimic::{Arguments, Trial};

use case::Case;
use support::Cluster;
use support::trials::{Needs, is_installed};

const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/conformance");
/// Cases mostly wait, so more clusters than cores still save time.
const CLUSTERS: usize = 4;
/// What some cases use and a machine may lack.
const TOOLS: [&str; 2] = ["mpicc", "python3"];

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(CLUSTERS);
    let cases = Case::all(Path::new(HERE));

    let idle = Arc::new(Mutex::new(Vec::new()));
    let trials = cases.into_iter().map(|case| {
        let lacks = |tool: &&str| case.script().contains(tool) && !is_installed(tool);
        let ignored = TOOLS.iter().any(lacks) || !Needs::Root.is_met();
        let idle = idle.clone();
        let name = case.name.clone();
        let run = move || {
            let spare = idle.lock().unwrap().pop();
            let cluster = spare.unwrap_or_else(|| Cluster::with_conf(include_str!("cluster.conf")));
            // After a failure the cluster is dropped, since the case may have left it changed.
            case.check(&cluster)?;
            idle.lock().unwrap().push(cluster);
            Ok(())
        };
        Trial::test(name, run).with_ignored_flag(ignored)
    });
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}
