//! Saves what `squeue` and `sacct` print during a chaos run, and afterwards checks that `muster at`
//! prints the same.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use muster::local::CONTROLLERS;

use super::lab::PATIENCE;
use super::timer::RunTimer;
use super::{LabCluster, POLL, tool};

const MOMENTS: u32 = 100;
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
/// How far back each `sacct` looks.
const WINDOW: Duration = Duration::from_mins(2);

pub struct SavedOutput {
    moment: String,
    line: String,
    output: String,
}

/// Saves outputs at regular intervals. If an outage delays one, the next ones follow sooner.
pub fn save(lab: &LabCluster, timer: &RunTimer, span: Duration) -> Result<Vec<SavedOutput>> {
    let mut saved = Vec::new();
    let mut next = Instant::now();
    while timer.is_running() {
        if Instant::now() < next || saved.len() == 2 * MOMENTS as usize {
            std::thread::sleep(POLL);
            continue;
        }
        next += SHORTEST_PAUSE.max(span / (MOMENTS + 2));
        let since = (SystemTime::UNIX_EPOCH.elapsed()? - WINDOW).as_secs();
        for line in ["squeue".to_owned(), format!("sacct -a -S uts{since}")] {
            let mut command = lab.command(0, &line);
            let ran = command
                .env("MUSTER_CITE", "1")
                .env("MUSTER_TIMEOUT", PATIENCE.as_secs().to_string())
                .output()?;
            let said = String::from_utf8(ran.stderr)?;
            let moment = said
                .trim_end()
                .strip_prefix("muster: as of ")
                .with_context(|| format!("{line}: {said}"))?;
            saved.push(SavedOutput {
                moment: moment.into(),
                line,
                output: String::from_utf8(ran.stdout)?.trim_end().into(),
            });
        }
    }
    Ok(saved)
}

/// Repeats each command with `muster at`, on the cluster and on a follower's files.
pub fn compare(lab: &LabCluster, saved: &[SavedOutput]) -> Result<()> {
    let (leader, _) = lab.whole()?;
    let follower = CONTROLLERS.into_iter().find(|name| *name != leader).unwrap_or(leader);
    let copy: PathBuf = lab.local.data(follower).join("log");
    let cache = lab.local.root().join("cache");
    let mut reasons_differ = 0;
    for SavedOutput { moment, line, output } in saved {
        let mut differs = false;
        for source in [String::new(), format!("--from {} ", copy.display())] {
            let at = format!("muster at {source}{moment} {line}");
            let again = tool(lab.command(0, &at).env("XDG_CACHE_HOME", &cache))?;
            differs |= again != *output;
            let is_same = again == *output
                || line == "squeue" && without_reasons(&again) == without_reasons(output);
            ensure!(is_same, "`{at}` prints\n{again}\nand it was\n{output}");
        }
        reasons_differ += u32::from(differs);
    }
    fs::remove_dir_all(cache)?;
    println!(
        "{:>7} outputs of squeue and sacct are as `muster at` gives them, live and from a copy",
        saved.len()
    );
    println!("{reasons_differ:>11} but for pending reasons");
    tool(&mut lab.command(0, "muster log verify")).map(drop)
}

/// A node that is silent, and not yet down, changes why jobs wait and leaves no trace in the log.
fn without_reasons(squeue: &str) -> Vec<&str> {
    squeue.lines().map(|row| row.split_once(" (").map_or(row, |(before, _)| before)).collect()
}
