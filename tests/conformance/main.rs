//! Runs the recorded cases, and compares what they print with what Slurm printed.
//! `README.md` says how a case is written.

mod case;
mod placement;
#[path = "../support/mod.rs"]
mod support;

use std::path::Path;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};

use case::ConformanceCase;
use libtest_mimic::{Arguments, Trial};
use support::Cluster;
use support::trials::{TestNeeds, is_installed};

const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/conformance");
/// Cases mostly wait, so more clusters than cores still save time.
const CLUSTERS: usize = 4;
/// What some cases use and a machine may lack.
const TOOLS: [&str; 2] = ["mpicc", "python3"];
/// Each folder of cases, with the configuration that they were recorded on.
const FOLDERS: [(&str, &str); 3] = [
    ("cases", include_str!("cluster.conf")),
    ("lua", include_str!("lua/cluster.conf")),
    ("threads", include_str!("threads/cluster.conf")),
];

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(CLUSTERS);
    let trials = FOLDERS.into_iter().flat_map(|(folder, conf)| trials(folder, conf));
    let placement = Trial::test("parallel-placement", || Ok(placement::check()?));
    let trials = [placement.with_ignored_flag(!TestNeeds::Root.is_met())].into_iter().chain(trials);
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}

fn trials(folder: &str, conf: &'static str) -> Vec<Trial> {
    let cases = ConformanceCase::all(Path::new(HERE), folder);
    let idle = Arc::new(Mutex::new(Vec::new()));
    let trials = cases.into_iter().map(|case| {
        let lacks = |tool: &&str| case.script().contains(tool) && !is_installed(tool);
        let ignored = TOOLS.iter().any(lacks) || !TestNeeds::Root.is_met();
        let idle = idle.clone();
        let name = case.name.clone();
        let run = move || {
            let spare = idle.lock().unwrap().pop();
            let cluster = spare.unwrap_or_else(|| Cluster::with_conf(conf));
            // After a failure the cluster is dropped, since the case may have left it changed.
            case.check(&cluster)?;
            idle.lock().unwrap().push(cluster);
            Ok(())
        };
        Trial::test(name, run).with_ignored_flag(ignored)
    });
    trials.collect()
}
