//! Parses the options of `sreport`, and the words that name a report and its conditions.

use std::ffi::OsString;

use jiff::ZonedDateTime;
use muster_client::console::Exit;
use muster_slurm::syntax::moment::Direction;
use muster_slurm::syntax::{moment, number};
use muster_slurm::units::Time;
use muster_slurm::usage::Period;

use super::sizes::SizeGrouping;
use crate::accounting::columns::DelimiterMode;
use crate::options::{CommandSyntax, OperandOrder, Opt, set};
use crate::table::{FormatTooLarge, MOST_COLUMNS};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum UsageReportKind {
    #[default]
    Utilization,
    Goodput,
    AccountsByUser,
    UsersByAccount,
    Top,
    WckeysByUser,
    UsersByWckey,
    Reservations,
    Sizes(SizeRows),
}

/// What each row of a job-size report stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SizeRows {
    Accounts,
    Wckeys,
    Both,
}

impl UsageReportKind {
    pub fn has_wckeys(self) -> bool {
        matches!(
            self,
            Self::WckeysByUser
                | Self::UsersByWckey
                | Self::Sizes(SizeRows::Wckeys | SizeRows::Both)
        )
    }
}

/// The unit of time, by its name and its seconds, and whether percentages are shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UsageScale {
    pub unit: Option<(&'static str, u64)>,
    pub percent: bool,
}

impl UsageScale {
    /// Writes an amount, which is `count` in this unit, or its part of `whole`.
    pub fn figure(self, count: u64, amount: u64, whole: f64) -> String {
        let percent = if whole > 0.0 { 100.0 * amount as f64 / whole } else { 0.0 };
        match self {
            Self { unit: None, .. } => format!("{percent:.2}%"),
            Self { percent: true, .. } => format!("{count}({percent:.2}%)"),
            Self { percent: false, .. } => count.to_string(),
        }
    }
}

const SECONDS: Option<(&str, u64)> = Some(("Seconds", 1));
const MINUTES: Option<(&str, u64)> = Some(("Minutes", 60));
const HOURS: Option<(&str, u64)> = Some(("Hours", 3600));

/// In this table and the following ones, the number is the length of a word's shortest
/// abbreviation.
const SCALES: &[(&str, usize, UsageScale)] = &[
    ("SecPer", 6, UsageScale { unit: SECONDS, percent: true }),
    ("MinPer", 6, UsageScale { unit: MINUTES, percent: true }),
    ("HourPer", 6, UsageScale { unit: HOURS, percent: true }),
    ("Seconds", 1, UsageScale { unit: SECONDS, percent: false }),
    ("Minutes", 1, UsageScale { unit: MINUTES, percent: false }),
    ("Hours", 1, UsageScale { unit: HOURS, percent: false }),
    ("Percent", 1, UsageScale { unit: None, percent: true }),
];

type ReportNames = &'static [(&'static str, usize, UsageReportKind)];

const FAMILIES: &[(&str, usize, ReportNames)] = &[
    (
        "cluster",
        2,
        &[
            ("AccountUtilizationByUser", 1, UsageReportKind::AccountsByUser),
            ("Goodput", 1, UsageReportKind::Goodput),
            ("UserUtilizationByWckey", 18, UsageReportKind::UsersByWckey),
            ("UserUtilizationByAccount", 2, UsageReportKind::UsersByAccount),
            ("Utilization", 2, UsageReportKind::Utilization),
            ("WCKeyUtilizationByUser", 1, UsageReportKind::WckeysByUser),
        ],
    ),
    ("user", 1, &[("TopUsage", 1, UsageReportKind::Top)]),
    (
        "job",
        1,
        &[
            ("SizesByAccount", 1, UsageReportKind::Sizes(SizeRows::Accounts)),
            ("SizesByAccountAndWckey", 15, UsageReportKind::Sizes(SizeRows::Both)),
            ("SizesByWckey", 8, UsageReportKind::Sizes(SizeRows::Wckeys)),
        ],
    ),
    ("reservation", 3, &[("Utilization", 1, UsageReportKind::Reservations)]),
];

type ConditionSetter = fn(&mut SreportRequest, &str) -> Option<()>;

const CONDITIONS: &[(&str, usize, ConditionSetter)] = &[
    ("Accounts", 1, |request, list| extend(&mut request.accounts, &list.to_ascii_lowercase())),
    ("AcctAsParent", 5, |request, _| set(&mut request.accounts_as_parents, true).ok()),
    ("All_Clusters", 2, |_, _| Some(())),
    ("Clusters", 1, |request, list| extend(&mut request.clusters, list)),
    ("End", 1, |request, time| set(&mut request.end, Some(time.into())).ok()),
    ("Format", 1, |request, list| extend(&mut request.format, list)),
    ("FlatView", 2, |request, _| set(&mut request.is_flat, true).ok()),
    ("Group", 1, |request, _| set(&mut request.group, true).ok()),
    ("Grouping", 6, |request, list| set(&mut request.grouping, SizeGrouping::parse(list)?).ok()),
    ("Names", 1, |request, list| extend(&mut request.names, list)),
    ("PrintJobCount", 2, |request, _| set(&mut request.counts_jobs, true).ok()),
    ("Start", 1, |request, time| set(&mut request.start, Some(time.into())).ok()),
    ("TopCount", 2, |request, count| set(&mut request.top, Some(number(count)?)).ok()),
    ("Tree", 1, |request, _| set(&mut request.tree, true).ok()),
    ("Users", 1, |request, list| extend(&mut request.users, list)),
    ("Wckeys", 1, |request, list| extend(&mut request.wckeys, list)),
];

#[derive(Default)]
pub struct SreportRequest {
    pub report: UsageReportKind,
    scale: Option<UsageScale>,
    /// The resources to report. If the list is empty, CPUs are reported without a TRES column.
    pub tres: Vec<String>,
    pub mode: DelimiterMode,
    pub no_header: bool,
    pub format: Vec<String>,
    pub clusters: Vec<String>,
    pub accounts: Vec<String>,
    pub users: Vec<String>,
    pub wckeys: Vec<String>,
    /// Of reservations.
    pub names: Vec<String>,
    pub grouping: SizeGrouping,
    pub counts_jobs: bool,
    pub is_flat: bool,
    pub accounts_as_parents: bool,
    pub tree: bool,
    pub group: bool,
    top: Option<usize>,
    start: Option<String>,
    end: Option<String>,
}

pub(crate) fn command() -> CommandSyntax<SreportRequest> {
    type O = Opt<SreportRequest>;
    let options = vec![
        O::value("time", "UNIT").short('t').does(
            "Seconds, Minutes, Hours, Percent, SecPer, MinPer or HourPer",
            |s, v| {
                let unknown = || Exit::error(format_args!("unknown time format {}", v.text()));
                set(&mut s.scale, Some(look_up(SCALES, &v.text()).ok_or_else(unknown)?))
            },
        ),
        O::value("tres", "LIST")
            .short('T')
            .env(&["SREPORT_TRES"])
            .does("Resources such as cpu,mem,billing,gres/gpu, or ALL", |s, v| {
                set(&mut s.tres, v.list())
            }),
        O::flag("noheader")
            .short('n')
            .does("Leave out the headings", |s, _| set(&mut s.no_header, true)),
        O::flag("parsable")
            .short('p')
            .does("A | after each field", |s, _| set(&mut s.mode, DelimiterMode::Terminated)),
        O::flag("parsable2")
            .short('P')
            .does("A | between fields", |s, _| set(&mut s.mode, DelimiterMode::Separated)),
        O::value("cluster", "NAME")
            .short('M')
            .does("This cluster, which is the only one", |s, v| set(&mut s.clusters, v.list())),
        O::flag("all_clusters").short('a').satisfied("There is one cluster"),
        O::flag("local").satisfied("There is one cluster"),
        O::flag("quiet").short('Q').satisfied("Only errors are reported"),
        O::flag("federation"),
        O::flag("verbose").short('v').ignored(),
        O::help().short('h'),
        O::usage(),
        O::version(),
    ];
    CommandSyntax {
        name: super::NAME,
        operands: "REPORT [CONDITION...]",
        summary: "Show how the cluster was used. The reports are `cluster Utilization`, `Goodput`, \
                  `AccountUtilizationByUser`, `UserUtilizationByAccount`, `WCKeyUtilizationByUser` and \
                  `UserUtilizationByWckey`; `job SizesByAccount`, `SizesByWckey` and `SizesByAccountAndWckey`; \
                  `reservation Utilization`; and `user TopUsage`. The conditions are Start=, End=, Accounts=, \
                  Users=, Wckeys=, Names=, Format=, Tree, Group, TopCount=, Grouping=, FlatView, AcctAsParent \
                  and PrintJobCount.",
        order: OperandOrder::Permute,
        misuse_status: 1,
        options,
    }
}

impl SreportRequest {
    pub fn parse(args: &[OsString]) -> Result<Self, Exit> {
        let mut request = Self::default();
        let words = command().parse(&mut request, args)?;
        let words = Vec::from_iter(words.iter().map(|word| word.to_string_lossy()));
        let [family, name, conditions @ ..] = &words[..] else {
            return Err(Exit::error("name a report, such as `cluster utilization` or `user top`"));
        };
        let bare = |line: String| Exit::silent(1).and_bare(line);
        let reports =
            look_up(FAMILIES, family).ok_or_else(|| bare(format!("invalid keyword: {family}")))?;
        request.report =
            look_up(reports, name).ok_or_else(|| bare(format!("Not valid report {name}")))?;
        for condition in conditions {
            let (key, value) = condition.split_once('=').unwrap_or((condition, ""));
            let taken = look_up(CONDITIONS, key).and_then(|take| take(&mut request, value));
            taken.ok_or_else(|| bare(format!(" Unknown condition: {condition}")))?;
        }
        Ok(request)
    }

    pub fn scale(&self) -> UsageScale {
        self.scale.unwrap_or(UsageScale { unit: MINUTES, percent: false })
    }

    /// The entries of `Format=`, or else those of the list `usual`.
    pub fn fields<'a>(&'a self, usual: &'a str) -> Result<Vec<&'a str>, Exit> {
        match self.format.len() {
            0 => Ok(usual.split(',').collect()),
            1..=MOST_COLUMNS => Ok(self.format.iter().map(String::as_str).collect()),
            _ => Err(Exit::error(FormatTooLarge::Columns)),
        }
    }

    pub fn top(&self) -> usize {
        self.top.unwrap_or(10)
    }

    /// The period to report, which is yesterday by default. A start of today or later without an
    /// end runs until now.
    pub fn period(&self, now: &ZonedDateTime) -> Result<Period, Exit> {
        let parse = |text: &str| {
            moment::parse(text, now, Direction::Past).map_err(|expected| {
                let line = format!("Invalid time specification (pos=0): {text}");
                Exit::silent(1).and_bare(line).and_advice(expected)
            })
        };
        let day_of = |time: &ZonedDateTime| {
            Time(time.start_of_day().map_or(0, |day| day.timestamp().as_millisecond()))
        };
        let yesterday = day_of(&now.yesterday().unwrap_or_else(|_| now.clone()));
        let since = self.start.as_deref().map_or(Ok(yesterday), parse)?;
        let until = match self.end.as_deref() {
            Some(end) => parse(end)?,
            None if since < day_of(now) => day_of(now),
            None => parse("now+1")?,
        };
        if since >= until {
            return Err(Exit::error("the period must start before it ends"));
        }
        Ok(Period { since, until })
    }
}

pub fn look_up<T: Copy>(table: &[(&str, usize, T)], word: &str) -> Option<T> {
    let begins =
        |name: &str| name.get(..word.len()).is_some_and(|it| it.eq_ignore_ascii_case(word));
    table.iter().find(|(name, least, _)| word.len() >= *least && begins(name)).map(|row| row.2)
}

fn extend(names: &mut Vec<String>, list: &str) -> Option<()> {
    names.extend(list.split(',').filter(|name| !name.is_empty()).map(String::from));
    Some(())
}
