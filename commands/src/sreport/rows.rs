//! The rows of each report: whose use they show, and in which order.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use muster_proto::v1::{ReservationUse, UsageView, UserUsage};
use muster_slurm::associations::{Associations, ROOT};
use muster_slurm::usage::{Amounts, add};

use super::request::{SreportRequest, UsageReportKind};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct UsageRow {
    pub account: String,
    /// The user is empty in the row of a whole account or of the cluster.
    pub user: String,
    pub used: Amounts,
    /// The depth in the tree of accounts.
    pub depth: usize,
    pub wckey: String,
    pub reservation: Option<ReservationUse>,
}

/// Builds the report's rows. `by` is the resource that ranks users.
pub fn of(
    request: &SreportRequest,
    usage: &UsageView,
    directory: &Associations,
    by: &str,
) -> Vec<UsageRow> {
    let is_asked = |account: &&str| request.accounts.iter().any(|asked| asked == account);
    let wanted = wanted(request, usage, directory);
    let mut rows = match request.report {
        UsageReportKind::Utilization | UsageReportKind::Goodput => {
            return vec![UsageRow { used: usage.allocated.clone(), ..UsageRow::default() }];
        }
        UsageReportKind::AccountsByUser => {
            let is_shown = |path: &[&str], user: &str| match user {
                "" if !request.users.is_empty() => false,
                _ => request.accounts.is_empty() || path.iter().any(is_asked),
            };
            return by_account(wanted, directory, is_shown);
        }
        UsageReportKind::Reservations => {
            let is_named =
                |it: &&ReservationUse| request.names.is_empty() || request.names.contains(&it.name);
            let row = |it: &ReservationUse| UsageRow {
                used: it.allocated.clone(),
                reservation: Some(it.clone()),
                ..UsageRow::default()
            };
            return usage.reservations.iter().filter(is_named).map(row).collect();
        }
        UsageReportKind::WckeysByUser => return by_wckey(wanted, true),
        UsageReportKind::UsersByWckey => by_wckey(wanted, false),
        UsageReportKind::Top if request.group => by_user(by_name(wanted)),
        UsageReportKind::Top | UsageReportKind::UsersByAccount | UsageReportKind::Sizes(_) => {
            by_name(wanted)
        }
    };
    rows.sort_by_key(|row| Reverse(row.used.get(by).copied()));
    if request.report == UsageReportKind::Top {
        rows.truncate(request.top());
    }
    rows
}

/// The usage that meets the request's conditions.
pub fn wanted<'a>(
    request: &'a SreportRequest,
    usage: &'a UsageView,
    directory: &'a Associations,
) -> impl Iterator<Item = &'a UserUsage> {
    let allows =
        |asked: &[String], name: &str| asked.is_empty() || asked.iter().any(|it| it == name);
    usage.users.iter().filter(move |usage| {
        allows(&request.users, &usage.user)
            && path(directory, usage).iter().any(|account| allows(&request.accounts, account))
            && allows(&request.wckeys, &usage.wckey)
            && !(request.report.has_wckeys() && usage.wckey.is_empty())
    })
}

/// Gives a row for each pair of wckey and user. With `totals`, each wckey's own row comes first.
fn by_wckey<'a>(uses: impl Iterator<Item = &'a UserUsage>, totals: bool) -> Vec<UsageRow> {
    let mut sums = BTreeMap::<(&str, &str), Amounts>::new();
    for UserUsage { wckey, user, used, .. } in uses {
        for user in totals.then_some("").into_iter().chain([&**user]) {
            add(sums.entry((wckey, user)).or_default(), used, 1);
        }
    }
    let row = |((wckey, user), used): ((&str, &str), _)| UsageRow {
        wckey: wckey.into(),
        user: user.into(),
        used,
        ..UsageRow::default()
    };
    sums.into_iter().map(row).collect()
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
        ..UsageRow::default()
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
        .map(|((account, user), used)| UsageRow { account, user, used, ..UsageRow::default() })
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
pub fn path<'a>(directory: &'a Associations, usage: &'a UserUsage) -> Vec<&'a str> {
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
