//! Times what the kernel must do for a batch job, with no daemon, supervisor or log.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use anyhow::{Result, ensure};

use crate::measure::timed;

const WORKERS: u32 = 16;
const JOBS_PER_WORKER: u32 = 125;
/// The hierarchies in which a job without GPUs or pinned CPUs has cgroups.
const CONTROLLERS: [&str; 4] = ["cpu", "cpuacct", "freezer", "memory"];
const SCRIPT: &str = r#"for cgroup; do echo 0 >"$cgroup/tasks"; done"#;

/// Returns this process's cgroups in the hierarchies of `CONTROLLERS`.
pub(super) fn own_cgroups() -> Result<Vec<PathBuf>> {
    let memberships = fs::read_to_string("/proc/self/cgroup")?;
    let folders = memberships.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let is_used = controllers.split(',').any(|name| CONTROLLERS.contains(&name));
        is_used.then(|| PathBuf::from(format!("/sys/fs/cgroup/{controllers}{path}")))
    });
    let folders = Vec::from_iter(folders);
    ensure!(!folders.is_empty(), "this machine has no cgroup v1");
    Ok(folders)
}

/// Runs a script in new cgroups below `parents`: one for the job, and one in that for the script.
pub(super) fn run_script(name: &str, parents: &[PathBuf]) -> Result<()> {
    let jobs = Vec::from_iter(parents.iter().map(|parent| parent.join(name)));
    let scripts = Vec::from_iter(jobs.iter().map(|job| job.join("batch")));
    jobs.iter().chain(&scripts).try_for_each(fs::create_dir)?;
    let status = Command::new("/bin/sh").args(["-ec", SCRIPT, "sh"]).args(&scripts).status();
    scripts.iter().chain(&jobs).try_for_each(fs::remove_dir)?;
    ensure!(status?.success(), "a script could not enter its cgroups");
    Ok(())
}

fn keep_exit_status(file: &Path) -> Result<()> {
    let mut file = File::options().create(true).append(true).open(file)?;
    file.write_all(b"0")?;
    Ok(file.sync_data()?)
}

/// Has several workers repeat `job`, each with its own name, and prints the rate.
fn measure(what: &str, job: impl Fn(&str) -> Result<()> + Sync) -> Result<()> {
    let work = |worker| {
        let name = format!("muster-floor-{}-{worker}", std::process::id());
        (0..JOBS_PER_WORKER).try_for_each(|_| job(&name))
    };
    let took = timed(|| {
        thread::scope(|scope| {
            let workers = Vec::from_iter((0..WORKERS).map(|it| scope.spawn(move || work(it))));
            workers.into_iter().try_for_each(|worker| worker.join().expect("no worker panics"))
        })
    })?;
    println!("{what:34} {:.0} a second", f64::from(WORKERS * JOBS_PER_WORKER) / took.as_secs_f64());
    Ok(())
}

pub fn run() -> Result<()> {
    let cgroups = own_cgroups()?;
    let spool = tempfile::tempdir()?;
    let task = |name: &str| {
        run_script(name, &cgroups)?;
        keep_exit_status(&spool.path().join(name))
    };
    measure("scripts", |name| run_script(name, &[]))?;
    measure("in cgroups, with a synced status", task)?;
    measure("and a process to submit each", |name| {
        Command::new("true").status()?;
        task(name)
    })
}
