//! `sshare`: each association's shares, its usage, and its fair-share factor.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::process::ExitCode;

use muster_client::console::Exit;
use muster_client::{BlockingClient, console};
use muster_proto::v1::limit::Kind;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, Association, ClusterQuery, DirectoryQuery, ShareView};
use muster_slurm::associations::{Associations, ROOT};

use crate::accounting::association_tree::{depths, tree};
use crate::accounting::columns::{AccountingColumns, ColumnOptions};
use crate::host::users;
use crate::json::TresIds;
use crate::json::directory::DirectoryRecords;
use crate::options::{CommandSyntax, OperandOrder, Opt, parts, set};
use crate::table::{BLANK, CellValue};
use crate::views::node::site_tres_names;
use crate::views::tres;
use crate::{json, output, queries};

const NAME: &str = "sshare";
const SHORT: &str = "RawShares,NormShares,RawUsage,EffectvUsage,FairShare";
const LONG: &str = "RawShares,NormShares,RawUsage,NormUsage,EffectvUsage,FairShare";

/// The fair shares in the answer to [`query`]. The dashboard takes its rows from here too.
pub struct ShareTable<'a> {
    pub directory: Associations,
    shares: BTreeMap<u32, &'a ShareView>,
    cluster: &'a str,
    pub has_fair_tree: bool,
}

pub struct SshareRow<'a> {
    pub association: &'a Association,
    pub share: &'a ShareView,
    cluster: &'a str,
    /// The cluster's generic resources and licences.
    site_tres: &'a [String],
    indent: usize,
    has_fair_tree: bool,
}

pub type SshareGetter = for<'a> fn(&SshareRow<'a>) -> CellValue<'a>;

#[rustfmt::skip]
pub static FIELDS: &[(&str, i32, SshareGetter)] = &[
    ("Account", -20, |row| (" ".repeat(row.indent) + &row.association.account).into()),
    ("Cluster", 10, |row| row.cluster.into()),
    ("EffectvUsage", 13, |row| fraction(if row.is_top() { BILLION } else { row.share.usage_billionths })),
    ("FairShare", 10, |row| row.share.factor_billionths.map_or(BLANK, fraction)),
    ("GrpTRESMins", 30, |row| {
        let limits = row.association.limits.iter().filter(|it| it.kind() == Kind::GrpTresMins);
        row.list(&limits.map(|it| (it.tres.clone(), it.value)).collect(), None)
    }),
    ("GrpTRESRaw", 30, |row| row.list(&row.share.used_minutes, Some(0))),
    ("ID", 6, |row| row.association.id.into()),
    ("LevelFS", 10, |row| match row.share.level_billionths {
        _ if row.is_top() && row.has_fair_tree || row.association.shares.is_none() => BLANK,
        level => level.map_or("inf".into(), fraction),
    }),
    ("NormShares", 11, |row| fraction(row.share.shares_billionths)),
    ("NormUsage", 11, |row| if row.is_top() { BLANK } else { fraction(row.share.cluster_usage_billionths) }),
    ("Partition", 12, |row| (&row.association.partition).into()),
    ("RawShares", 10, |row| match row.association.shares {
        _ if row.is_top() => BLANK,
        shares => shares.map_or("parent".into(), CellValue::from),
    }),
    ("RawUsage", 11, |row| row.share.raw_usage.into()),
    ("TRESRunMins", 30, |row| row.list(&row.share.running_minutes, Some(0))),
    ("User", 10, |row| (&row.association.user).into()),
];

const BILLION: u64 = 1_000_000_000;

pub fn query() -> Subject {
    Subject::Directory(DirectoryQuery { shares: true, ..DirectoryQuery::default() })
}

impl<'a> ShareTable<'a> {
    pub fn new(answer: &'a Answer) -> Self {
        let flags = answer.priorities.and_then(|it| it.flags);
        Self {
            directory: answer.directory.clone().unwrap_or_default().into(),
            shares: answer.shares.iter().map(|it| (it.association, it)).collect(),
            cluster: &answer.cluster_name,
            has_fair_tree: !flags.is_some_and(|it| it.no_fair_tree),
        }
    }

    /// Gives `None` if the association's share is private.
    pub fn row(&'a self, association: &'a Association) -> Option<SshareRow<'a>> {
        Some(SshareRow {
            association,
            share: self.shares.get(&association.id)?,
            cluster: self.cluster,
            site_tres: &[],
            indent: 0,
            has_fair_tree: self.has_fair_tree,
        })
    }
}

impl SshareRow<'_> {
    fn is_top(&self) -> bool {
        self.association.account == ROOT && self.association.user.is_empty()
    }

    /// Lists amounts, with the standard resources first. A resource without an amount shows
    /// `absent`, or is left out if that is `None`.
    fn list(&self, amounts: &BTreeMap<String, u64>, absent: Option<u64>) -> CellValue<'static> {
        let named = BTreeSet::from_iter(amounts.keys().chain(self.site_tres).map(String::as_str));
        let others = named.into_iter().filter(|it| !tres::STANDARD.contains(it));
        let entry = |name| Some(format!("{name}={}", amounts.get(name).copied().or(absent)?));
        Vec::from_iter(tres::STANDARD.into_iter().chain(others).filter_map(entry)).join(",").into()
    }
}

/// Writes a fraction. A large value gets an exponent, to fit its column.
fn fraction(billionths: u64) -> CellValue<'static> {
    match billionths as f64 / BILLION as f64 {
        number @ ..1000.0 => format!("{number:.6}").into(),
        number => {
            let power = number.log10().floor();
            format!("{:.4}e+{power:02}", number / 10_f64.powf(power)).into()
        }
    }
}

#[derive(Default)]
pub(crate) struct SshareSettings {
    column_options: ColumnOptions,
    accounts: BTreeSet<String>,
    users: BTreeSet<String>,
    clusters: Vec<String>,
    all_users: bool,
    only_users: bool,
    long: bool,
    json: bool,
    partitions: bool,
}

parts!(SshareSettings { column_options: ColumnOptions });

pub(crate) fn command() -> CommandSyntax<SshareSettings> {
    type O = Opt<SshareSettings>;
    let mut options = vec![
        O::value("accounts", "NAMES").short('A').does("These accounts", |s, v| {
            s.accounts.extend(v.list().iter().map(|name| name.to_ascii_lowercase()));
            Ok(())
        }),
        O::flag("all").short('a').does("Every user", |s, _| set(&mut s.all_users, true)),
        O::value("users", "NAMES").short('u').does("These users, in place of you", |s, v| {
            let name = |user: String| user.parse().ok().and_then(users::user_name).unwrap_or(user);
            let (all, named): (Vec<_>, _) = v.list().into_iter().partition(|user| user == "-1");
            s.all_users |= !all.is_empty();
            s.users.extend(named.into_iter().map(name));
            Ok(())
        }),
        O::flag("Users")
            .short('U')
            .does("Leave out the accounts' own rows", |s, _| set(&mut s.only_users, true)),
        O::flag("long").short('l').does("Show more", |s, _| set(&mut s.long, true)),
        O::flag("partition")
            .short('m')
            .does("Show each association's partition", |s, _| set(&mut s.partitions, true)),
        O::value("clusters", "NAMES")
            .short('M')
            .does("This cluster's name, or all", |s, v| set(&mut s.clusters, v.list())),
        O::flag("helpformat").short('e').does("List the fields", |_, _| {
            let line = |fields: &[(&str, i32, SshareGetter)]| {
                Vec::from_iter(fields.iter().map(|(name, ..)| format!("{name:17}"))).join(" ")
                    + "\n"
            };
            console::print(String::from_iter(FIELDS.chunks(4).map(line))).and(Err(Exit::silent(0)))
        }),
        O::flag("verbose").short('v').ignored(),
        json::option(|s: &mut SshareSettings, v| json::choose(&mut s.json, v)),
        json::yaml(),
        O::help(),
        O::usage(),
        O::version(),
    ];
    options.extend(ColumnOptions::options());
    options.push(
        O::flag("noheader").short('h').does("", |s, _| set(&mut s.column_options.no_header, true)),
    );
    CommandSyntax {
        name: NAME,
        operands: "",
        summary: "Show the shares and usage of accounts and users, and the fair share that follows.",
        order: OperandOrder::Permute,
        misuse_status: 1,
        options,
    }
}

impl SshareSettings {
    fn columns(&self, has_fair_tree: bool) -> Result<AccountingColumns<SshareGetter>, Exit> {
        let partition = if self.partitions { "Partition" } else { "" };
        let level = if has_fair_tree { "LevelFS" } else { "" };
        let list = match self.column_options.formats.join(",") {
            list if !list.is_empty() => list,
            _ if self.long => {
                format!("Account,User,{partition},{LONG},{level},GrpTRESMins,TRESRunMins")
            }
            _ => format!("Account,User,{partition},{SHORT}"),
        };
        AccountingColumns::choose(&list, self.column_options.mode, |start| {
            let begins = |name: &str| {
                name.get(..start.len()).is_some_and(|it| it.eq_ignore_ascii_case(start))
            };
            let field = FIELDS.iter().find(|(name, ..)| begins(name));
            let invalid = || Exit::error(format_args!("Invalid field requested: \"{start}\""));
            field.map(|&(name, width, get)| (get, name.into(), width)).ok_or_else(invalid)
        })
    }

    fn shows(&self, Association { account, user, .. }: &Association) -> bool {
        let is_wanted = if user.is_empty() {
            !self.only_users
        } else {
            self.users.contains(user) || self.all_users && self.users.is_empty()
        };
        is_wanted && (self.accounts.is_empty() || self.accounts.contains(account))
    }
}

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, run(&args))
}

fn run(args: &[OsString]) -> Result<(), Exit> {
    let mut settings = SshareSettings::default();
    if let Some(operand) = command().parse(&mut settings, args)?.first() {
        return Err(Exit::error(format_args!("Unrecognized option: {}", operand.display())));
    }
    if settings.users.is_empty() && !settings.all_users {
        settings.users.extend(users::user_name(users::current_uid()));
    }
    // An unknown field is refused before the cluster is asked.
    settings.columns(true)?;
    let mut client = BlockingClient::connect()?;
    let answer = queries::load(&mut client, "sshare:", query())?;
    let table = ShareTable::new(&answer);
    let columns = settings.columns(table.has_fair_tree)?;
    let mut site_tres = Vec::new();
    if columns.has("GrpTRESRaw") || columns.has("TRESRunMins") {
        let query = Subject::Cluster(ClusterQuery::default());
        site_tres = site_tres_names(&queries::load(&mut client, "sshare:", query)?);
    }
    let cluster = &answer.cluster_name;
    queries::check_clusters(&settings.clusters, cluster)?;
    let ShareTable { directory, shares, .. } = &table;
    let mut listed = tree(directory);
    listed
        .retain(|association| settings.shows(association) && shares.contains_key(&association.id));
    if settings.json {
        let nodes =
            queries::load(&mut client, "sshare:", Subject::Cluster(ClusterQuery::default()))?;
        let records = DirectoryRecords { directory, cluster, ids: &TresIds::of(&nodes) };
        return json::print(&answer, records.shares(&listed, &answer.shares));
    }
    output::print(&output::style(NAME), answer.now_ms, |page| {
        if !settings.column_options.no_header {
            columns.headings(page)?;
        }
        let rows = listed.iter().filter_map(|association| table.row(association));
        rows.zip(depths(&listed)).try_for_each(|(row, indent)| {
            let row = SshareRow { site_tres: &site_tres, indent, ..row };
            columns.row(page, |get| get(&row))
        })
    })
}
