//! Saves what `squeue` and `sacct` print at moments of a chaos run, and holds `muster at` to it afterwards.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use muster::local::CONTROLLERS;

use super::lab::PATIENCE;
use super::run::Clock;
use super::{Lab, POLL, tool};

const MOMENTS: u32 = 100;
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
/// How far back each `sacct` looks.
const WINDOW: Duration = Duration::from_mins(2);

pub struct Saved {
    moment: String,
    line: String,
    output: String,
}

/// A moment that an outage has delayed is made up for.
pub fn save(lab: &Lab, clock: &Clock, span: Duration) -> Result<Vec<Saved>> {
    let (mut saved, mut next) = (Vec::new(), Instant::now());
    while clock.is_running() {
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
            saved.push(Saved {
                moment: moment.into(),
                line,
                output: String::from_utf8(ran.stdout)?.trim_end().into(),
            });
        }
    }
    Ok(saved)
}

/// Asks the cluster, and then a follower's files.
pub fn compare(lab: &Lab, saved: &[Saved]) -> Result<()> {
    let (leader, _) = lab.whole()?;
    let follower = CONTROLLERS.into_iter().find(|name| *name != leader).unwrap_or(leader);
    let copy: PathBuf = lab.site.data(follower).join("log");
    let cache = lab.site.root().join("cache");
    let mut reasons_differ = 0;
    for Saved { moment, line, output } in saved {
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
