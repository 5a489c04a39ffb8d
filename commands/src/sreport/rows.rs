//! The rows of each report: whose use they show, and in which order.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use muster_proto::v1::{UsageView, UserUsage};
use muster_slurm::directory::{Directory, ROOT};
use muster_slurm::usage::{Amounts, add};

use super::request::{Report, Request};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Row {
    pub account: String,
    /// Empty for all of an account, or of the cluster.
    pub user: String,
    pub used: Amounts,
    /// In the tree of accounts.
    pub depth: usize,
}

/// `by` is the resource that ranks users.
pub fn of(request: &Request, usage: &UsageView, directory: &Directory, by: &str) -> Vec<Row> {
    let is_asked = |account: &&str| request.accounts.iter().any(|asked| asked == account);
    let wanted = usage.users.iter().filter(|it| {
        (request.users.is_empty() || request.users.contains(&it.user))
            && (request.accounts.is_empty() || path(directory, it).iter().any(is_asked))
    });
    let mut rows = match request.report {
        Report::Utilization => {
            return vec![Row { used: usage.allocated.clone(), ..Row::default() }];
        }
        Report::AccountsByUser => {
            let is_shown = |path: &[&str], user: &str| match user {
                "" if !request.users.is_empty() => false,
                _ => request.accounts.is_empty() || path.iter().any(is_asked),
            };
            return by_account(wanted, directory, is_shown);
        }
        Report::Top if request.group => by_user(by_name(wanted)),
        Report::Top | Report::UsersByAccount => by_name(wanted),
    };
    rows.sort_by_key(|row| Reverse(row.used.get(by).copied()));
    if request.report == Report::Top {
        rows.truncate(request.top());
    }
    rows
}

/// Each account with all below it, then its users, then the accounts below it.
fn by_account<'a>(
    uses: impl Iterator<Item = &'a UserUsage>,
    directory: &'a Directory,
    is_shown: impl Fn(&[&str], &str) -> bool,
) -> Vec<Row> {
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
    let row = |((path, user), used): ((Vec<&str>, &str), _)| Row {
        account: path.last().copied().unwrap_or(ROOT).into(),
        user: user.into(),
        used,
        depth: path.len() - usize::from(user.is_empty()),
    };
    sums.into_iter().map(row).collect()
}

/// Each user in each account, wherever in the tree that was.
fn by_name<'a>(uses: impl Iterator<Item = &'a UserUsage>) -> Vec<Row> {
    let mut sums = BTreeMap::<_, Amounts>::new();
    for UserUsage { account, user, used, .. } in uses.filter(|usage| !usage.user.is_empty()) {
        add(sums.entry((account.clone(), user.clone())).or_default(), used, 1);
    }
    sums.into_iter().map(|((account, user), used)| Row { account, user, used, depth: 0 }).collect()
}

fn by_user(rows: Vec<Row>) -> Vec<Row> {
    let mut sums = BTreeMap::<String, Row>::new();
    for row in rows {
        let join = |sum: &mut Row| {
            sum.account = format!("{}, {}", sum.account, row.account);
            add(&mut sum.used, &row.used, 1);
        };
        sums.entry(row.user.clone()).and_modify(join).or_insert(row);
    }
    sums.into_values().collect()
}

/// From the root down. A leader of the earlier release sends no accounts above, so today's tree gives them.
fn path<'a>(directory: &'a Directory, usage: &'a UserUsage) -> Vec<&'a str> {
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
