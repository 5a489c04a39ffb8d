//! Logs Slurm's QOS, accounts and users, from what `sacctmgr show` prints. An ordinary user may not
//! `sacctmgr dump`, so the tables are turned into a dump here.

use std::collections::BTreeMap;

use anyhow::Result;
use muster_commands::sacctmgr::draft::AssociationsDraft;
use muster_commands::sacctmgr::load::{self, DumpLoadOptions};
use muster_core::decide::{self, EndedJobs, HistoryLookup};
use muster_core::facts::PayloadNames;
use muster_proto::v1::command::Action;
use muster_proto::v1::edit::Kind as Edit;
use muster_proto::v1::{Qos, User};

use super::log::ShadowLog;
use super::slurm::ASSOCIATION_SETTINGS;

/// The most lines of one table that are loaded without their settings.
const BARE_LINES: usize = 100;

pub struct AccountTables {
    pub qos: String,
    pub users: String,
    pub associations: String,
}

/// A line to load, and what is loaded in its place if Muster does not take one of its settings.
struct LoadedLine {
    whole: String,
    bare: String,
}

pub fn follow_accounts(log: &mut ShadowLog, tables: &AccountTables) -> Result<()> {
    let state = log.state.clone();
    let mut cause = String::new();
    // An association that is gone in Slurm must stay for as long as the log has a live job of it.
    for clean in [true, false] {
        let mut draft = AssociationsDraft::new(&state.config().cluster_name, state.directory());
        // An empty cell changes nothing, so each QOS begins with no setting.
        for name in state.directory().qos.keys() {
            let qos = Qos { name: name.clone(), description: name.clone(), ..Qos::default() };
            draft.after.edit(&Edit::Qos(qos));
        }
        let options = DumpLoadOptions { clean, is_renamed: true };
        load_leniently(log, &mut draft, qos_lines(&tables.qos), &options);
        load_leniently(log, &mut draft, dump_lines(tables), &options);
        let action = Action::EditDirectory(draft.edits());
        let past =
            EndedJobs { lookup: HistoryLookup::new(&state, &action), ..EndedJobs::default() };
        match decide::command(&state, &past, &User::default(), action, |_| PayloadNames::default())
        {
            Ok(decision) => return decision.events.into_iter().try_for_each(|it| log.record(it)),
            Err(refusal) => cause = refusal.detail,
        }
    }
    log.warn(format!("the accounts are left as they were: {cause}"));
    Ok(())
}

fn load_leniently(
    log: &mut ShadowLog,
    draft: &mut AssociationsDraft,
    mut lines: Vec<LoadedLine>,
    options: &DumpLoadOptions,
) {
    let before = draft.after.clone();
    for _ in 0..=BARE_LINES {
        let text = Vec::from_iter(lines.iter().map(|line| &*line.whole)).join("\n");
        let Err((number, cause)) = load::plan(draft, &text, options) else { return };
        draft.after = before.clone();
        let Some(line) = lines.get_mut(number - 1).filter(|line| line.whole != line.bare) else {
            return log.warn(format!("the accounts or the QOS are left as they were: {cause}"));
        };
        log.warn(format!("{} has none of its settings: {cause}", line.bare.trim_end_matches('|')));
        line.whole.clone_from(&line.bare);
    }
    log.warn(format!("over {BARE_LINES} accounts or QOS have such settings, so none is loaded"));
}

fn qos_lines(table: &str) -> Vec<LoadedLine> {
    let line = |whole: &str| {
        let name = whole.split('|').next().unwrap_or_default();
        let bare = name.to_owned() + &"|".repeat(whole.matches('|').count());
        LoadedLine { whole: whole.into(), bare }
    };
    table.lines().map(line).collect()
}

/// Slurm lists an account before all that is below it, as a dump needs.
fn dump_lines(tables: &AccountTables) -> Vec<LoadedLine> {
    let defaults = BTreeMap::from_iter(tables.users.lines().filter_map(|it| it.split_once('|')));
    let mut lines = Vec::new();
    for row in tables.associations.lines() {
        let cells = Vec::from_iter(row.split('|'));
        let [account, parent, user, partition, values @ ..] = &cells[..] else { continue };
        let (above, mut bare) = match (*user, *parent) {
            ("", "") => ("", "Cluster - 'slurm'".to_owned()),
            ("", _) => (*parent, format!("Account - '{account}'")),
            _ => (*account, format!("User - '{user}'")),
        };
        if !above.is_empty() {
            let bare = format!("Parent - '{above}'");
            lines.push(LoadedLine { whole: bare.clone(), bare });
        }
        let setting = |(key, value): (&str, &str)| match value {
            "" => String::new(),
            value => format!(":{key}='{value}'"),
        };
        bare += &setting(("Partition", partition));
        if defaults.get(user) == Some(account) {
            bare += &setting(("DefaultAccount", account));
        }
        let settings = ASSOCIATION_SETTINGS.into_iter().zip(values.iter().copied()).map(setting);
        lines.push(LoadedLine { whole: bare.clone() + &String::from_iter(settings), bare });
    }
    lines
}
