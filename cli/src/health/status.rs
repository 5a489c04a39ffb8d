//! `muster status` and `muster leader`. Both ask each controller, so they work without a quorum.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use muster_client::BlockingClient;
use muster_proto::v1::ControllerStatus;
use muster_proto::v1::controller_status::Role;

use crate::local::LocalClusterArgs;
use crate::output::print;

/// Long enough for several elections.
const PATIENCE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(20);
/// A follower that has been without a leader for longer than this no longer knows of one.
const LEADERLESS_MS: u64 = 2000;
const NO_LEADER: &str =
    "no controller leads: most of them must be running and able to reach each other";

pub fn status(folder: &LocalClusterArgs) -> Result<()> {
    let statuses = connect(folder)?.controllers()?;
    print(table(&statuses))?;
    ensure!(find_leader(&statuses).is_some(), why_no_leader(&statuses));
    Ok(())
}

pub fn leader(folder: &LocalClusterArgs) -> Result<()> {
    let name = await_leader(&mut connect(folder)?).context("cannot name the leader")?;
    print(name + "\n")
}

pub fn await_leader(client: &mut BlockingClient) -> Result<String> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let statuses = client.controllers()?;
        if let Some(leader) = find_leader(&statuses) {
            return Ok(leader.name.clone());
        }
        ensure!(Instant::now() < deadline, why_no_leader(&statuses));
        std::thread::sleep(POLL);
    }
}

/// Connects to the local cluster that `--dir` names. Without that, connects to the cluster that Slurm's
/// commands would use, or else to the default local cluster.
pub(super) fn connect(folder: &LocalClusterArgs) -> Result<BlockingClient> {
    let cluster = folder.cluster()?;
    match BlockingClient::connect() {
        Ok(client) if folder.dir.is_none() => Ok(client.with_retry_timeout(PATIENCE)),
        Err(error) if folder.dir.is_none() && !cluster.exists() => Err(error.into()),
        _ => cluster.addresses().and_then(|_| cluster.client(PATIENCE)),
    }
}

pub(super) fn find_leader(statuses: &[ControllerStatus]) -> Option<&ControllerStatus> {
    statuses.iter().filter(|status| status.role() == Role::Leader).max_by_key(|status| status.term)
}

/// The leader that a follower is hearing from, if it does not answer this host.
pub(super) fn unseen_leader(statuses: &[ControllerStatus]) -> Option<&str> {
    let is_silent =
        |name: &&str| statuses.iter().any(|it| it.name == *name && it.role() == Role::Unreachable);
    let led = statuses
        .iter()
        .filter(|it| it.role() == Role::Follower && it.leaderless_ms < LEADERLESS_MS);
    led.map(|follower| &*follower.leader).find(is_silent)
}

fn why_no_leader(statuses: &[ControllerStatus]) -> String {
    match unseen_leader(statuses) {
        Some(name) => {
            format!("{name} leads, as another controller says, and does not answer this host")
        }
        None if statuses.iter().all(|status| status.role() == Role::Unreachable) => {
            "no controller answers this host: they are down, or this host cannot reach them".into()
        }
        None => NO_LEADER.into(),
    }
}

/// The lag is counted in log entries, from the controller that has applied the most.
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
