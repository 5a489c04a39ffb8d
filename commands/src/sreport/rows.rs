//! The rows of each report: whose use they show, and in which order.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use muster_proto::v1::{UsageView, UserUsage};
use muster_slurm::associations::{Associations, ROOT};
use muster_slurm::usage::{Amounts, add};

use super::request::{SreportRequest, UsageReportKind};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct UsageRow {
    pub account: String,
    /// The user is empty in the row of a whole account or of the cluster.
    pub user: String,
    pub used: Amounts,
    /// The depth in the tree of accounts.
    pub depth: usize,
}

/// Builds the report's rows. `by` is the resource that ranks users.
pub fn of(
    request: &SreportRequest,
    usage: &UsageView,
    directory: &Associations,
    by: &str,
) -> Vec<UsageRow> {
    let is_asked = |account: &&str| request.accounts.iter().any(|asked| asked == account);
    let wanted = usage.users.iter().filter(|usage| {
        (request.users.is_empty() || request.users.contains(&usage.user))
            && (request.accounts.is_empty() || path(directory, usage).iter().any(is_asked))
    });
    let mut rows = match request.report {
        UsageReportKind::Utilization => {
            return vec![UsageRow { used: usage.allocated.clone(), ..UsageRow::default() }];
        }
        UsageReportKind::AccountsByUser => {
            let is_shown = |path: &[&str], user: &str| match user {
                "" if !request.users.is_empty() => false,
                _ => request.accounts.is_empty() || path.iter().any(is_asked),
            };
            return by_account(wanted, directory, is_shown);
        }
        UsageReportKind::Top if request.group => by_user(by_name(wanted)),
        UsageReportKind::Top | UsageReportKind::UsersByAccount => by_name(wanted),
    };
    rows.sort_by_key(|row| Reverse(row.used.get(by).copied()));
    if request.report == UsageReportKind::Top {
        rows.truncate(request.top());
    }
    rows
}

/// Gives each account's total including its subaccounts, then its users, then its subaccounts.
fn by_account<'a>(
    uses: impl Iterator<Item = &'a UserUsage>,
    directory: &'a Associations,
    is_shown: impl Fn(&[&str], &str) -> bool,
) -> Vec<UsageRow> {
    let mut sums = BTreeMap::<(Vec<&str>, &str), Amounts>::new();
    for usage @ UserUsage { user, used, .. } in uses {
        let path = path(directory, usage);
        let accounts = (1..=path.len()).map(|length| (path[..length].to_vec(), ""));
        let users = (!user.is_empty()).then(|| (path.clone(), user.as_str()));
        for key in accounts.chain(users) {
            add(sums.entry(key).or_default(), used, 1);
        }
    }
    sums.retain(|(path, user), _| is_shown(path, user));
    let row = |((path, user), used): ((Vec<&str>, &str), _)| UsageRow {
        account: path.last().copied().unwrap_or(ROOT).into(),
        user: user.into(),
        used,
        depth: path.len() - usize::from(user.is_empty()),
    };
    sums.into_iter().map(row).collect()
}

/// Gives a row for each pair of user and account, regardless of where the account was in the tree.
fn by_name<'a>(uses: impl Iterator<Item = &'a UserUsage>) -> Vec<UsageRow> {
    let mut sums = BTreeMap::<_, Amounts>::new();
    for UserUsage { account, user, used, .. } in uses.filter(|usage| !usage.user.is_empty()) {
        add(sums.entry((account.clone(), user.clone())).or_default(), used, 1);
    }
    sums.into_iter()
        .map(|((account, user), used)| UsageRow { account, user, used, depth: 0 })
        .collect()
}

fn by_user(rows: Vec<UsageRow>) -> Vec<UsageRow> {
    let mut sums = BTreeMap::<String, UsageRow>::new();
    for row in rows {
        let join = |sum: &mut UsageRow| {
            sum.account = format!("{}, {}", sum.account, row.account);
            add(&mut sum.used, &row.used, 1);
        };
        sums.entry(row.user.clone()).and_modify(join).or_insert(row);
    }
    sums.into_values().collect()
}

/// The accounts from the root down to this usage's. A leader of the earlier release does not send
/// them, so the current tree is used then.
fn path<'a>(directory: &'a Associations, usage: &'a UserUsage) -> Vec<&'a str> {
    let mut path = match (&usage.above[..], directory.own(&usage.account)) {
        ([], Some(own)) => directory.lineage(own).map(|above| &*above.account).collect(),
        ([], None) => vec![&*usage.account, ROOT],
        (above, _) => {
            [&usage.account].into_iter().chain(above.iter().rev()).map(|it| &**it).collect()
        }
    };
    path.reverse();
    path
}
