//! Times what `srun true` cannot do without, with no supervisor, stream, TLS, Raft or scheduler.

use std::process::Command;
use std::thread;

use anyhow::Result;

use super::commit::{PAUSE, call, relayed_log};
use super::launch::{own_cgroups, run_script};
use crate::measure::{median, timed};

const ROUNDS: usize = 200;

pub fn run() -> Result<()> {
    let cgroups = own_cgroups()?;
    let name = format!("muster-floor-{}", std::process::id());
    let mut agent = relayed_log()?;
    let mut measure = |what: &str, commits_each_side: usize| {
        let mut commit = || (0..commits_each_side).try_for_each(|_| call(&mut agent, &[1; _]));
        let mut srun = || {
            Command::new("true").status()?;
            commit()?;
            run_script(&name, &cgroups)?;
            Ok(commit()?)
        };
        let rounds = (0..ROUNDS).map(|_| timed(&mut srun).inspect(|_| thread::sleep(PAUSE)));
        println!("{what:56} {:.2?}", median(rounds.collect::<Result<_>>()?));
        anyhow::Ok(())
    };
    measure("a process, and a task in cgroups between two commits", 1)?;
    measure("the same, with commits for the job and for its step", 2)
}
