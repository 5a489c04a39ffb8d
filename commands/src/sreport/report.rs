//! The columns of `sreport`, and how a report is printed.

use std::io;

use muster_client::console::Exit;
use muster_proto::v1::UsageView;
use muster_slurm::syntax::moment;
use muster_slurm::units::Time;
use muster_slurm::usage::{Amounts, BILLING, CPU, Period};

use super::request::{SreportRequest, UsageReportKind, UsageScale, look_up};
use super::rows::UsageRow;
use crate::accounting::columns::DelimiterMode;
use crate::host::users;
use crate::table::{
    CellOverflow, CellValue, FormatTooLarge, MOST_COLUMNS, MOST_WIDTH, TableWriter, TimeStyle,
};

/// One resource of one row.
struct UsageLine<'a> {
    usage_report: &'a UsageReport<'a>,
    row: &'a UsageRow,
    tres: &'a str,
}

#[derive(Clone, Copy)]
struct UsageField {
    heading: &'static str,
    /// The width is 0 for a figure, whose column fits its largest value.
    width: i64,
    get: fn(&UsageLine) -> String,
}

const fn field(heading: &'static str, width: i64, get: fn(&UsageLine) -> String) -> UsageField {
    UsageField { heading, width, get }
}

/// Muster does not measure energy.
const UNCOUNTED: fn(&UsageLine) -> String = |line| line.figure(0);
const PLANNED: UsageField = field("Planned", 0, |line| line.figure(line.planned()));
const PLANNED_DOWN: UsageField = field("PLND Down", 0, |line| line.figure(line.planned_down()));

const FIELDS: &[(&str, usize, UsageField)] = &[
    ("Accounts", 2, field("Account", 15, |line| line.account())),
    ("Allocated", 2, field("Allocated", 0, |line| line.figure(line.used()))),
    ("Clusters", 2, field("Cluster", 9, |line| line.usage_report.cluster.into())),
    ("CPUCount", 2, field("TRES Count", 10, |line| line.size())),
    ("Down", 1, field("Down", 0, |line| line.figure(line.down()))),
    ("Energy", 1, field("Energy", 0, UNCOUNTED)),
    ("Idle", 1, field("Idle", 0, |line| line.figure(line.idle()))),
    ("Login", 1, field("Login", 9, |line| line.row.user.clone())),
    ("OverCommitted", 1, field("Over Comm", 0, |line| line.figure(line.overcommitted()))),
    ("PlannedDown", 2, PLANNED_DOWN),
    ("Proper", 2, field("Proper Name", 15, |line| users::proper_name(&line.row.user))),
    ("Reported", 3, field("Reported", 0, |line| line.reported_figure())),
    ("Reserved", 3, PLANNED),
    ("TresCount", 5, field("TRES Count", 10, |line| line.size())),
    ("TresName", 5, field("TRES Name", 14, |line| line.tres.into())),
    ("Used", 1, field("Used", 0, |line| line.figure(line.used()))),
];

impl UsageLine<'_> {
    fn of(&self, amounts: &Amounts) -> u64 {
        amounts.get(self.tres).copied().unwrap_or(0)
    }

    fn used(&self) -> u64 {
        self.of(&self.row.used)
    }

    fn down(&self) -> u64 {
        self.of(&self.usage_report.usage.down)
    }

    fn planned_down(&self) -> u64 {
        self.of(&self.usage_report.usage.planned_down)
    }

    fn taken(&self) -> u64 {
        self.used().saturating_add(self.down()).saturating_add(self.planned_down())
    }

    fn planned(&self) -> u64 {
        self.of(&self.usage_report.usage.planned).min(self.reported().saturating_sub(self.taken()))
    }

    fn idle(&self) -> u64 {
        self.reported().saturating_sub(self.taken()) - self.planned()
    }

    fn overcommitted(&self) -> u64 {
        let beyond = self.taken().saturating_sub(self.reported());
        beyond.saturating_add(self.of(&self.usage_report.usage.excess))
    }

    fn reported(&self) -> u64 {
        self.of(&self.usage_report.usage.reported)
    }

    fn size(&self) -> String {
        (self.of(&self.usage_report.usage.size) / self.per_unit()).to_string()
    }

    fn per_unit(&self) -> u64 {
        if self.tres == BILLING { 1_000_000 } else { 1 }
    }

    fn account(&self) -> String {
        let indent = if self.usage_report.request.tree { self.row.depth } else { 0 };
        " ".repeat(indent) + &self.row.account
    }

    fn figure(&self, amount: u64) -> String {
        self.part_of(amount, self.reported() as f64)
    }

    /// The reported time. Its percentage is relative to the cluster's last size over the whole
    /// period.
    fn reported_figure(&self) -> String {
        let whole =
            self.of(&self.usage_report.usage.size) as f64 * self.usage_report.seconds() as f64;
        self.part_of(self.reported(), whole)
    }

    fn part_of(&self, amount: u64, whole: f64) -> String {
        let percent = if whole > 0.0 { 100.0 * amount as f64 / whole } else { 0.0 };
        let scale = self.usage_report.request.scale();
        let Some((_, seconds)) = scale.unit else { return format!("{percent:.2}%") };
        let unit = seconds * self.per_unit();
        let count = amount.saturating_add(unit / 2) / unit;
        if scale.percent { format!("{count}({percent:.2}%)") } else { count.to_string() }
    }
}

pub struct UsageReport<'a> {
    pub request: &'a SreportRequest,
    pub period: Period,
    pub cluster: &'a str,
    pub usage: &'a UsageView,
}

/// A report's fields. A negative width justifies to the left.
pub struct UsageColumns(Vec<UsageField>);

impl UsageColumns {
    pub fn new(request: &SreportRequest) -> Result<Self, Exit> {
        let usual = match (request.report, request.tres.is_empty()) {
            (UsageReportKind::Utilization, true) => {
                "Cluster,Allocated,Down,PlannedDown,Idle,Reserved,Reported"
            }
            (UsageReportKind::Utilization, false) => {
                "Cluster,TresName,Allocated,Down,PlannedDown,Idle,Reserved,Reported"
            }
            (UsageReportKind::AccountsByUser, true) => "Cluster,Account,Login,Proper,Used,Energy",
            (UsageReportKind::AccountsByUser, false) => {
                "Cluster,Account,Login,Proper,TresName,Used"
            }
            (_, true) => "Cluster,Login,Proper,Account,Used,Energy",
            (_, false) => "Cluster,Login,Proper,Account,TresName,Used",
        };
        let given = request.format.join(",");
        let list = if given.is_empty() { usual } else { &given };
        if request.format.len() > MOST_COLUMNS {
            return Err(Exit::error(FormatTooLarge::Columns));
        }
        list.split(',').map(|entry| column(request, entry)).collect::<Result<_, _>>().map(Self)
    }
}

fn column(request: &SreportRequest, entry: &str) -> Result<UsageField, Exit> {
    let (name, width) = entry.split_once('%').unwrap_or((entry, ""));
    let unknown = || Exit::silent(1).and_bare(format_args!(" Unknown field '{entry}'"));
    let planned = name.eq_ignore_ascii_case(PLANNED.heading).then_some(PLANNED);
    let field = planned.or(look_up(FIELDS, name)).ok_or_else(unknown)?;
    let width = match width {
        "" if request.tree && field.heading == "Account" => -20,
        "" => field.width,
        given => given.parse().map_err(|_| unknown())?,
    };
    if width.unsigned_abs() > MOST_WIDTH as u64 {
        return Err(Exit::error(FormatTooLarge::Width));
    }
    Ok(UsageField { width, ..field })
}

impl UsageReport<'_> {
    /// The resources that were asked for.
    pub fn resources(&self) -> Result<Vec<String>, Exit> {
        const FIRST: [&str; 4] = [CPU, "mem", "node", BILLING];
        let mut known =
            Vec::from_iter(self.usage.size.keys().chain(self.usage.allocated.keys()).cloned());
        known.retain(|name| !FIRST.contains(&name.as_str()));
        known.sort();
        known.dedup();
        let asked = Vec::from_iter(self.request.tres.iter().map(|name| name.to_ascii_lowercase()));
        let is_valid = |name: &String| {
            FIRST.contains(&name.as_str())
                || name.starts_with("gres/")
                || name.starts_with("license/")
        };
        match asked.iter().find(|name| !is_valid(name)).map(String::as_str) {
            None if asked.is_empty() => Ok(vec![CPU.into()]),
            None => {
                let as_known = |name: String| {
                    known.iter().find(|it| it.eq_ignore_ascii_case(&name)).cloned().unwrap_or(name)
                };
                Ok(asked.into_iter().map(as_known).collect())
            }
            Some("all") => Ok(FIRST.map(String::from).into_iter().chain(known).collect()),
            Some(name) => {
                Err(Exit::silent(1).and_named(format!("fatal: No valid TRES given: {name}")))
            }
        }
    }

    fn seconds(&self) -> u64 {
        self.period.until.since(self.period.since).as_secs()
    }

    pub fn print(
        &self,
        UsageColumns(fields): &UsageColumns,
        rows: &[UsageRow],
        resources: &[String],
        style: &TimeStyle,
        page: &mut TableWriter,
    ) -> io::Result<()> {
        let lines = rows.iter().flat_map(|row| {
            resources.iter().map(move |tres| UsageLine { usage_report: self, row, tres })
        });
        let cells: Vec<Vec<_>> =
            lines.map(|line| fields.iter().map(|field| (field.get)(&line)).collect()).collect();
        let least = if self.request.scale().percent && self.request.scale().unit.is_some() {
            17
        } else {
            8
        };
        let width = |(index, field): (usize, &UsageField)| match field.width {
            0 => cells.iter().map(|line| line[index].len() as i64).fold(least, i64::max),
            width => width,
        };
        let widths = Vec::from_iter(fields.iter().enumerate().map(width));
        if !self.request.no_header {
            self.title(style, page)?;
            self.line(
                page,
                &widths,
                fields.iter().map(|field| field.heading.into()),
                CellOverflow::Cut,
            )?;
            if self.request.mode == DelimiterMode::Aligned {
                let rules = widths.iter().map(|width| "-".repeat(width.unsigned_abs() as usize));
                self.line(page, &widths, rules, CellOverflow::Cut)?;
            }
        }
        cells
            .into_iter()
            .try_for_each(|line| self.line(page, &widths, line.into_iter(), CellOverflow::Mark))
    }

    fn title(&self, style: &TimeStyle, page: &mut TableWriter) -> io::Result<()> {
        let Period { since, until } = self.period;
        let [first, last] =
            [since, Time(until.0 - 1000)].map(|time| moment::format(time, &style.zone));
        let span = format!("{first} - {last} ({} secs)", self.seconds());
        let rule = "-".repeat(80);
        let title = match self.request.report {
            UsageReportKind::Utilization => format!("Cluster Utilization {first} - {last}"),
            UsageReportKind::AccountsByUser => format!("Cluster/Account/User Utilization {span}"),
            UsageReportKind::UsersByAccount => format!("Cluster/User/Account Utilization {span}"),
            UsageReportKind::Top => format!("Top {} Users {span}", self.request.top()),
        };
        let what = if self.request.tres.is_empty() { "CPU" } else { "TRES" };
        let unit = match self.request.scale() {
            UsageScale { unit: None, .. } => "Percentage of Total".into(),
            UsageScale { unit: Some((unit, _)), percent: false } => format!("{what} {unit}"),
            UsageScale { unit: Some((unit, _)), .. } => {
                format!("{what} {unit}/Percentage of Total")
            }
        };
        page.literal(&format!("{rule}\n{title}\nUsage reported in {unit}\n{rule}\n"))
    }

    fn line(
        &self,
        page: &mut TableWriter,
        widths: &[i64],
        cells: impl Iterator<Item = String>,
        overflow: CellOverflow,
    ) -> io::Result<()> {
        for ((cell, width), count) in cells.zip(widths).zip(1..) {
            let value = CellValue::from(cell);
            let mode = self.request.mode;
            match mode {
                DelimiterMode::Aligned => {
                    page.cell(&value, width.unsigned_abs() as usize, *width > 0, overflow)?
                }
                _ => page.delimited(&value, "|")?,
            }
            page.literal(mode.after("|", count == widths.len()))?;
        }
        page.literal("\n")
    }
}
