//! What `sacctmgr` says about the accounting service itself, which in Muster is the controllers' log.

use muster_client::console::Exit;
use muster_proto::v1::ClusterQuery;
use muster_proto::v1::query::Subject;

use super::words::RequestWord;
use super::{NAME, SacctmgrShell};
use crate::table::CellValue;
use crate::views::controllers::leader;
use crate::views::settings::settings;
use crate::{json, output, queries};

/// The keys of `scontrol show config` that bear on accounting.
const KEYS: [&str; 9] = [
    "AccountingStorageEnforce",
    "AccountingStorageTRES",
    "AccountingStorageType",
    "AccountingStoreFlags",
    "AuthType",
    "PrivateData",
    "SLURM_CONF",
    "SLURM_VERSION",
    "TrackWCKey",
];
/// The kinds of record that Slurm can purge. The log keeps them all.
const RECORDS: [&str; 7] = ["Event", "Job", "Resv", "Step", "Suspend", "TXN", "Usage"];

pub fn config(shell: &mut SacctmgrShell, _: &[RequestWord]) -> Result<(), Exit> {
    let answer = shell.load(Subject::Cluster(ClusterQuery::default()))?;
    let mut settings = settings(&answer, &[]);
    settings.retain(|(key, _)| KEYS.contains(&&**key));
    let purges = RECORDS.map(|kind| (format!("Purge{kind}After"), "NONE".to_owned()));
    output::print(&output::style(NAME), answer.now_ms, |page| {
        if shell.json {
            let records = settings.into_iter().chain(purges).map(json::cluster::setting);
            return json::write(page, &answer, json::plain("settings"), records);
        }
        page.literal("Configuration data as of ")?;
        page.line(CellValue::time(answer.now_ms))?;
        settings.iter().try_for_each(|(key, value)| page.line(format!("{key:22} = {value}")))?;
        page.literal("\nSlurmDBD configuration:\n")?;
        purges.iter().try_for_each(|(key, value)| page.line(format!("{key:22} = {value}")))
    })
}

/// A runaway job is one that accounting has as running and the queue has lost. Both are computed
/// from one log, so a cluster that answers has none.
pub fn runaway_jobs(shell: &mut SacctmgrShell, _: &[RequestWord]) -> Result<(), Exit> {
    let cluster = shell.load(queries::name_query())?.cluster_name;
    output::print(&output::style(NAME), 0, |page| {
        page.line(format!("Runaway Jobs: No runaway jobs found on cluster {cluster}"))
    })
}

pub fn ping(shell: &mut SacctmgrShell) -> Result<(), Exit> {
    let controllers = shell.client()?.controllers()?;
    let leader = leader(&controllers).ok_or_else(|| Exit::error("no controller leads"))?;
    output::print(&output::style(NAME), 0, |page| {
        page.line(format!("slurmdbd(primary) at {} is UP", leader.name))
    })
}
