//! The columns of `sreport`, and how a report is printed.

use std::io;

use muster_client::console::Exit;
use muster_proto::v1::{ReservationUse, UsageView};
use muster_slurm::syntax::{duration, moment};
use muster_slurm::units::Time;
use muster_slurm::usage::{Amounts, BILLING, CPU, Period};

use super::request::{SizeRows, SreportRequest, UsageReportKind, UsageScale, look_up};
use super::rows::UsageRow;
use crate::accounting::columns::DelimiterMode;
use crate::host::users;
use crate::table::{CellOverflow, CellValue, FormatTooLarge, MOST_WIDTH, TableWriter, TimeStyle};

/// One resource of one row.
struct UsageLine<'a> {
    usage_report: &'a UsageReport<'a>,
    row: &'a UsageRow,
    tres: &'a str,
    style: &'a TimeStyle,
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
    ("Name", 2, field("Name", 9, |line| line.of_reservation(|it| it.name.clone()))),
    ("Planned", 4, field("Planned", 0, |line| line.figure(line.planned()))),
    ("PlannedDown", 2, field("PLND Down", 0, |line| line.figure(line.planned_down()))),
    ("Proper", 2, field("Proper Name", 15, |line| users::proper_name(&line.row.user))),
    ("Reported", 3, field("Reported", 0, |line| line.reported_figure())),
    ("Reserved", 3, field("Planned", 0, |line| line.figure(line.planned()))),
    ("Start", 2, field("Start", 19, |line| line.of_reservation(|it| line.time(it.start_ms)))),
    ("End", 3, field("End", 19, |line| line.of_reservation(|it| line.time(it.end_ms)))),
    (
        "TotalTime",
        2,
        field("TotalTime", 9, |line| {
            line.of_reservation(|it| {
                duration::padded(Time(it.end_ms).since(Time(it.start_ms)).as_secs())
            })
        }),
    ),
    ("TresTime", 5, field("TRES Time", 0, |line| line.figure(line.reported()))),
    ("WCKey", 1, field("WCKey", 15, |line| line.row.wckey.clone())),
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

    fn of_reservation(&self, get: impl Fn(&ReservationUse) -> String) -> String {
        self.row.reservation.as_ref().map(get).unwrap_or_default()
    }

    fn time(&self, ms: i64) -> String {
        moment::format(Time(ms), &self.style.zone)
    }

    fn idle(&self) -> u64 {
        match self.row.reservation {
            Some(_) => self.reported().saturating_sub(self.used()),
            None => self.reported().saturating_sub(self.taken()) - self.planned(),
        }
    }

    fn overcommitted(&self) -> u64 {
        let beyond = self.taken().saturating_sub(self.reported());
        beyond.saturating_add(self.of(&self.usage_report.usage.excess))
    }

    fn reported(&self) -> u64 {
        self.of(self
            .row
            .reservation
            .as_ref()
            .map_or(&self.usage_report.usage.reported, |it| &it.reserved))
    }

    fn size(&self) -> String {
        let size =
            self.row.reservation.as_ref().map_or(&self.usage_report.usage.size, |it| &it.size);
        (self.of(size) / per_unit(self.tres)).to_string()
    }

    fn account(&self) -> String {
        let indent = if self.usage_report.request.tree { self.row.depth } else { 0 };
        " ".repeat(indent) + &self.row.account
    }

    fn figure(&self, amount: u64) -> String {
        self.usage_report.figure(amount, self.reported() as f64, self.tres)
    }

    /// The reported time. Its percentage is relative to the cluster's last size over the whole
    /// period.
    fn reported_figure(&self) -> String {
        let whole =
            self.of(&self.usage_report.usage.size) as f64 * self.usage_report.seconds() as f64;
        self.usage_report.figure(self.reported(), whole, self.tres)
    }
}

fn per_unit(tres: &str) -> u64 {
    if tres == BILLING { 1_000_000 } else { 1 }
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
                "Cluster,Allocated,Down,PlannedDown,Idle,Planned,Reported"
            }
            (UsageReportKind::Utilization, false) => {
                "Cluster,TresName,Allocated,Down,PlannedDown,Idle,Planned,Reported"
            }
            (UsageReportKind::AccountsByUser, true) => "Cluster,Account,Login,Proper,Used,Energy",
            (UsageReportKind::AccountsByUser, false) => {
                "Cluster,Account,Login,Proper,TresName,Used"
            }
            (UsageReportKind::Reservations, _) => {
                "Cluster,Name,Start,End,TresName,Allocated%20,Idle%20"
            }
            (UsageReportKind::WckeysByUser, true) => "Cluster,WCKey,Login,Proper,Used",
            (UsageReportKind::WckeysByUser, false) => "Cluster,WCKey,Login,Proper,TresName,Used",
            (UsageReportKind::UsersByWckey, true) => "Cluster,Login,Proper,WCKey,Used",
            (UsageReportKind::UsersByWckey, false) => "Cluster,Login,Proper,WCKey,TresName,Used",
            (UsageReportKind::Sizes(_), _) if !request.format.is_empty() => {
                return Err(Exit::error(
                    "a job-size report takes no Format; Grouping sets its columns",
                ));
            }
            (_, true) => "Cluster,Login,Proper,Account,Used,Energy",
            (_, false) => "Cluster,Login,Proper,Account,TresName,Used",
        };
        let columns = request.fields(usual)?.into_iter().map(|entry| column(request, entry));
        columns.collect::<Result<_, _>>().map(Self)
    }
}

fn column(request: &SreportRequest, entry: &str) -> Result<UsageField, Exit> {
    let (field, width) = field_of(FIELDS, entry)?;
    let usual = if request.tree && field.heading == "Account" { -20 } else { field.width };
    Ok(UsageField { width: width.unwrap_or(usual), ..field })
}

/// Looks up an entry of `Format=`, which is a field and perhaps a width.
pub fn field_of<T: Copy>(
    table: &[(&str, usize, T)],
    entry: &str,
) -> Result<(T, Option<i64>), Exit> {
    let (name, width) = entry.split_once('%').unwrap_or((entry, ""));
    let unknown = || Exit::silent(1).and_bare(format_args!(" Unknown field '{entry}'"));
    let field = look_up(table, name).ok_or_else(unknown)?;
    let width =
        (!width.is_empty()).then(|| width.parse::<i64>().map_err(|_| unknown())).transpose()?;
    if width.is_some_and(|width| width.unsigned_abs() > MOST_WIDTH as u64) {
        return Err(Exit::error(FormatTooLarge::Width));
    }
    Ok((field, width))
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

    /// An amount of a resource in the unit that was asked for, or as its part of `whole`.
    pub fn figure(&self, amount: u64, whole: f64, tres: &str) -> String {
        let scale = self.request.scale();
        let unit = scale.unit.map_or(1, |(_, seconds)| seconds) * per_unit(tres);
        scale.figure(amount.saturating_add(unit / 2) / unit, amount, whole)
    }

    /// The width of a column of figures.
    pub fn fitted_width(&self, cells: &[Vec<String>], column: usize) -> i64 {
        let scale = self.request.scale();
        let least = if scale.percent && scale.unit.is_some() { 17 } else { 8 };
        cells.iter().map(|line| line[column].len() as i64).fold(least, i64::max)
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
            resources.iter().map(move |tres| UsageLine { usage_report: self, row, tres, style })
        });
        let cells: Vec<Vec<_>> =
            lines.map(|line| fields.iter().map(|field| (field.get)(&line)).collect()).collect();
        let width = |(index, field): (usize, &UsageField)| match field.width {
            0 => self.fitted_width(&cells, index),
            width => width,
        };
        let headings = fields.iter().map(|field| field.heading);
        let columns = Vec::from_iter(headings.zip(fields.iter().enumerate().map(width)));
        self.table(&columns, cells, style, page)
    }

    /// Prints the title and the lines. Each column has a heading and a width.
    pub fn table(
        &self,
        columns: &[(&str, i64)],
        cells: Vec<Vec<String>>,
        style: &TimeStyle,
        page: &mut TableWriter,
    ) -> io::Result<()> {
        let widths = Vec::from_iter(columns.iter().map(|(_, width)| *width));
        if !self.request.no_header {
            self.title(style, page)?;
            self.line(
                page,
                &widths,
                columns.iter().map(|(heading, _)| (*heading).into()),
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
            UsageReportKind::Goodput => format!("Cluster Goodput {first} - {last}"),
            UsageReportKind::AccountsByUser => format!("Cluster/Account/User Utilization {span}"),
            UsageReportKind::UsersByAccount => format!("Cluster/User/Account Utilization {span}"),
            UsageReportKind::Top => format!("Top {} Users {span}", self.request.top()),
            UsageReportKind::WckeysByUser => format!("Cluster/WCKey/User Utilization {span}"),
            UsageReportKind::UsersByWckey => format!("Cluster/User/WCKey Utilization {span}"),
            UsageReportKind::Reservations => format!("Reservation Utilization {first} - {last}"),
            UsageReportKind::Sizes(SizeRows::Wckeys) => format!("Job Sizes by Wckey {span}"),
            UsageReportKind::Sizes(_) => format!("Job Sizes {span}"),
        };
        let names_tres = !self.request.tres.is_empty()
            || matches!(
                self.request.report,
                UsageReportKind::Reservations | UsageReportKind::Goodput
            );
        let what = if names_tres { "TRES" } else { "CPU" };
        let unit = match self.request.scale() {
            UsageScale { unit: None, .. } => "Percentage of Total".into(),
            UsageScale { unit: Some((unit, _)), percent: false } => format!("{what} {unit}"),
            UsageScale { unit: Some((unit, _)), .. } => {
                format!("{what} {unit}/Percentage of Total")
            }
        };
        let unit = match self.request.report {
            UsageReportKind::Sizes(_) if self.request.counts_jobs => {
                "Units are in number of jobs ran".into()
            }
            UsageReportKind::Sizes(_) => {
                format!("Time reported in {}", unit.trim_start_matches(what).trim_start())
            }
            _ => format!("Usage reported in {unit}"),
        };
        page.literal(&format!("{rule}\n{title}\n{unit}\n{rule}\n"))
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
