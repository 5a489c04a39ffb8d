//! `sacctmgr dump`: the tree of associations, in Slurm's file format.

use muster_proto::v1::Association;
use muster_proto::v1::limit::Kind;
use muster_proto::v1::person::Level;
use muster_slurm::associations::{Associations, ROOT};

use super::change::{LEVELS, name_of, replace_quotes};
use super::limits::LimitKeyword;
use crate::accounting::association_tree::{PARENT_SHARES, below, tree};

const HEADER: &str = "\
# A cluster's accounts and users. `sacctmgr load FILE` reads them back.
# Each Account or User line belongs to the Parent line above it, which names an earlier account.
# Settings follow a name, with colons between. Times are in minutes.
# A QOS must exist before a file that names it is loaded.
";

/// The limits, in the order in which a line has them.
const LIMITS: [(&str, Kind); 14] = [
    ("GrpTRESMins", Kind::GrpTresMins),
    ("GrpTRESRunMins", Kind::GrpTresRunMins),
    ("GrpTRES", Kind::GrpTres),
    ("GrpJobs", Kind::GrpJobs),
    ("GrpJobsAccrue", Kind::GrpJobsAccrue),
    ("GrpSubmitJobs", Kind::GrpSubmitJobs),
    ("GrpWall", Kind::GrpWall),
    ("MaxTRESMinsPerJob", Kind::MaxTresMins),
    ("MaxTRESPerJob", Kind::MaxTres),
    ("MaxTRESPerNode", Kind::MaxTresPerNode),
    ("MaxJobs", Kind::MaxJobs),
    ("MaxJobsAccrue", Kind::MaxJobsAccrue),
    ("MaxSubmitJobs", Kind::MaxSubmitJobs),
    ("MaxWallDurationPerJob", Kind::MaxWall),
];

pub fn text(directory: &Associations, cluster: &str) -> String {
    let mut text = String::from(HEADER);
    text.extend(directory.own(ROOT).map(|root| line(directory, cluster, root)));
    for parent in tree(directory) {
        let children = below(directory, parent);
        if !children.is_empty() {
            text += &format!("Parent - '{}'\n", parent.account);
        }
        text.extend(children.into_iter().map(|child| line(directory, cluster, child)));
    }
    text
}

/// The line for one association, with the settings of its account or user.
pub fn line(directory: &Associations, cluster: &str, association: &Association) -> String {
    let Association { account, user, partition, .. } = association;
    let mut line = match (&**account, &**user) {
        (ROOT, "") => format!("Cluster - '{cluster}'"),
        (_, "") => format!("Account - '{account}'"),
        _ => format!("User - '{user}'"),
    };
    line += &quoted("Partition", partition);
    if let Some(person) = directory.people.get(user) {
        line += &quoted("DefaultAccount", &person.default_account);
        line += &quoted("DefaultWCKey", &person.default_wckey);
        if person.level() != Level::None {
            line += &quoted("AdminLevel", name_of(&LEVELS, person.level()));
        }
        let theirs = directory.accounts.values().filter(|it| it.coordinators.contains(user));
        line += &quoted("Coordinator", &Vec::from_iter(theirs.map(|it| &*it.name)).join(","));
        line += &quoted("WCKeys", &person.wckeys.join(","));
    } else if let Some(account) = directory.accounts.get(account).filter(|it| it.name != ROOT) {
        line += &format!(":Description='{}'", replace_quotes(&account.description));
        line += &format!(":Organization='{}'", replace_quotes(&account.organization));
    }
    line += &quoted("Comment", &association.comment);
    line += &quoted("DefaultQOS", &association.default_qos);
    line += &format!(":Fairshare={}", association.shares.unwrap_or(PARENT_SHARES));
    for (name, kind) in LIMITS {
        let key = LimitKeyword::of(kind);
        let limits = &association.limits;
        let value = match key.is_list() {
            true => Some(key.show(limits)).filter(|list| !list.is_empty()),
            false => key.number(limits).map(|number| number.to_string()),
        };
        line.extend(value.map(|value| format!(":{name}={value}")));
    }
    line.extend(association.priority.map(|priority| format!(":Priority={priority}")));
    line + &quoted("QOS", &association.qos.join(",")) + "\n"
}

fn quoted(key: &str, value: &str) -> String {
    if value.is_empty() { String::new() } else { format!(":{key}='{value}'") }
}
