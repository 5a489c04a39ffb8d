//! `muster status` and `muster leader`. Both ask each controller, so they work without a quorum.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use muster_client::Client;
use muster_proto::v1::ControllerStatus;
use muster_proto::v1::controller_status::Role;

use super::{Folder, print};

/// Several elections' worth.
const PATIENCE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(20);
const NO_LEADER: &str =
    "no controller leads: most of them must be running and able to reach each other";

pub(super) fn status(folder: &Folder) -> Result<()> {
    let statuses = connect(folder)?.controllers()?;
    print(table(&statuses))?;
    ensure!(find_leader(&statuses).is_some(), NO_LEADER);
    Ok(())
}

pub(super) fn leader(folder: &Folder) -> Result<()> {
    let name = await_leader(&mut connect(folder)?).context("cannot name the leader")?;
    print(name + "\n")
}

pub(super) fn await_leader(client: &mut Client) -> Result<String> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(leader) = find_leader(&client.controllers()?) {
            return Ok(leader.name.clone());
        }
        ensure!(Instant::now() < deadline, NO_LEADER);
        std::thread::sleep(POLL);
    }
}

/// The cluster in the named folder, else the one that Slurm's commands would use, else the default local one.
pub(super) fn connect(folder: &Folder) -> Result<Client> {
    let site = folder.site()?;
    match Client::connect() {
        Ok(client) if folder.dir.is_none() => Ok(client.with_patience(PATIENCE)),
        Err(error) if folder.dir.is_none() && !site.exists() => Err(error.into()),
        _ => site.addresses().and_then(|_| site.client(PATIENCE)),
    }
}

pub(super) fn find_leader(statuses: &[ControllerStatus]) -> Option<&ControllerStatus> {
    statuses.iter().filter(|status| status.role() == Role::Leader).max_by_key(|status| status.term)
}

/// The lag is in log entries, behind whichever controller has applied the most.
fn table(statuses: &[ControllerStatus]) -> String {
    let newest = statuses.iter().map(|status| status.applied).max().unwrap_or(0);
    let line = |[name, role, term, index, lag, address]: [&str; 6]| {
        format!("{name:<10} {role:<12} {term:>5} {index:>10} {lag:>6}  {address}\n")
    };
    let rows = statuses.iter().map(|status| {
        let known = |number: u64| {
            if status.role() == Role::Unreachable { "-".to_owned() } else { number.to_string() }
        };
        let role = status.role().as_str_name().to_lowercase();
        let address = format!(
            "{}{}",
            status.address,
            if status.is_out_of_space() { "  (disk full)" } else { "" }
        );
        line([
            &status.name,
            &role,
            &known(status.term),
            &known(status.applied),
            &known(newest - status.applied),
            &address,
        ])
    });
    line(["NAME", "ROLE", "TERM", "INDEX", "LAG", "ADDRESS"]) + &rows.collect::<String>()
}
