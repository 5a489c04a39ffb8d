//! The columns of `sreport`, and how a report is printed.

use std::io;

use muster_client::console::Exit;
use muster_proto::v1::UsageView;
use muster_slurm::syntax::moment;
use muster_slurm::units::Time;
use muster_slurm::usage::{Amounts, BILLING, CPU, Period};

use super::request::{Report, Request, Scale, look_up};
use super::rows::Row;
use crate::sacct::columns::Mode;
use crate::table::{MOST_COLUMNS, MOST_WIDTH, Overflow, Page, Style, TooLarge, Value};
use crate::users;

/// One resource of one row.
struct Line<'a> {
    sheet: &'a Sheet<'a>,
    row: &'a Row,
    tres: &'a str,
}

#[derive(Clone, Copy)]
struct Field {
    heading: &'static str,
    /// 0 for a figure, which is as wide as the largest needs.
    width: i64,
    get: fn(&Line) -> String,
}

const fn field(heading: &'static str, width: i64, get: fn(&Line) -> String) -> Field {
    Field { heading, width, get }
}

/// Muster does not measure energy.
const UNCOUNTED: fn(&Line) -> String = |line| line.figure(0);
const PLANNED: Field = field("Planned", 0, |line| line.figure(line.planned()));
const PLANNED_DOWN: Field = field("PLND Down", 0, |line| line.figure(line.planned_down()));

const FIELDS: &[(&str, usize, Field)] = &[
    ("Accounts", 2, field("Account", 15, |line| line.account())),
    ("Allocated", 2, field("Allocated", 0, |line| line.figure(line.used()))),
    ("Clusters", 2, field("Cluster", 9, |line| line.sheet.cluster.into())),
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

impl Line<'_> {
    fn of(&self, amounts: &Amounts) -> u64 {
        amounts.get(self.tres).copied().unwrap_or(0)
    }

    fn used(&self) -> u64 {
        self.of(&self.row.used)
    }

    fn down(&self) -> u64 {
        self.of(&self.sheet.usage.down)
    }

    fn planned_down(&self) -> u64 {
        self.of(&self.sheet.usage.planned_down)
    }

    fn taken(&self) -> u64 {
        self.used().saturating_add(self.down()).saturating_add(self.planned_down())
    }

    fn planned(&self) -> u64 {
        self.of(&self.sheet.usage.planned).min(self.reported().saturating_sub(self.taken()))
    }

    fn idle(&self) -> u64 {
        self.reported().saturating_sub(self.taken()) - self.planned()
    }

    fn overcommitted(&self) -> u64 {
        let beyond = self.taken().saturating_sub(self.reported());
        beyond.saturating_add(self.of(&self.sheet.usage.excess))
    }

    fn reported(&self) -> u64 {
        self.of(&self.sheet.usage.reported)
    }

    fn size(&self) -> String {
        (self.of(&self.sheet.usage.size) / self.per_unit()).to_string()
    }

    fn per_unit(&self) -> u64 {
        if self.tres == BILLING { 1_000_000 } else { 1 }
    }

    fn account(&self) -> String {
        let indent = if self.sheet.request.tree { self.row.depth } else { 0 };
        " ".repeat(indent) + &self.row.account
    }

    fn figure(&self, amount: u64) -> String {
        self.part_of(amount, self.reported() as f64)
    }

    /// Its percentage is of the cluster's last size, over the whole period.
    fn reported_figure(&self) -> String {
        let whole = self.of(&self.sheet.usage.size) as f64 * self.sheet.seconds() as f64;
        self.part_of(self.reported(), whole)
    }

    fn part_of(&self, amount: u64, whole: f64) -> String {
        let percent = if whole > 0.0 { 100.0 * amount as f64 / whole } else { 0.0 };
        let scale = self.sheet.request.scale();
        let Some((_, seconds)) = scale.unit else { return format!("{percent:.2}%") };
        let unit = seconds * self.per_unit();
        let count = amount.saturating_add(unit / 2) / unit;
        if scale.percent { format!("{count}({percent:.2}%)") } else { count.to_string() }
    }
}

pub struct Sheet<'a> {
    pub request: &'a Request,
    pub period: Period,
    pub cluster: &'a str,
    pub usage: &'a UsageView,
}

/// A report's fields. A negative width justifies to the left.
pub struct Columns(Vec<Field>);

impl Columns {
    pub fn new(request: &Request) -> Result<Self, Exit> {
        let usual = match (request.report, request.tres.is_empty()) {
            (Report::Utilization, true) => {
                "Cluster,Allocated,Down,PlannedDown,Idle,Reserved,Reported"
            }
            (Report::Utilization, false) => {
                "Cluster,TresName,Allocated,Down,PlannedDown,Idle,Reserved,Reported"
            }
            (Report::AccountsByUser, true) => "Cluster,Account,Login,Proper,Used,Energy",
            (Report::AccountsByUser, false) => "Cluster,Account,Login,Proper,TresName,Used",
            (_, true) => "Cluster,Login,Proper,Account,Used,Energy",
            (_, false) => "Cluster,Login,Proper,Account,TresName,Used",
        };
        let given = request.format.join(",");
        let list = if given.is_empty() { usual } else { &given };
        if request.format.len() > MOST_COLUMNS {
            return Err(Exit::error(TooLarge::Columns));
        }
        list.split(',').map(|entry| column(request, entry)).collect::<Result<_, _>>().map(Self)
    }
}

fn column(request: &Request, entry: &str) -> Result<Field, Exit> {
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
        return Err(Exit::error(TooLarge::Width));
    }
    Ok(Field { width, ..field })
}

impl Sheet<'_> {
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
        Columns(fields): &Columns,
        rows: &[Row],
        resources: &[String],
        style: &Style,
        page: &mut Page,
    ) -> io::Result<()> {
        let lines = rows
            .iter()
            .flat_map(|row| resources.iter().map(move |tres| Line { sheet: self, row, tres }));
        let cells: Vec<Vec<_>> =
            lines.map(|line| fields.iter().map(|field| (field.get)(&line)).collect()).collect();
        let least = if self.request.scale().percent && self.request.scale().unit.is_some() {
            17
        } else {
            8
        };
        let width = |(index, field): (usize, &Field)| match field.width {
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
                Overflow::Cut,
            )?;
            if self.request.mode == Mode::Aligned {
                let rules = widths.iter().map(|width| "-".repeat(width.unsigned_abs() as usize));
                self.line(page, &widths, rules, Overflow::Cut)?;
            }
        }
        cells
            .into_iter()
            .try_for_each(|line| self.line(page, &widths, line.into_iter(), Overflow::Mark))
    }

    fn title(&self, style: &Style, page: &mut Page) -> io::Result<()> {
        let Period { since, until } = self.period;
        let [first, last] =
            [since, Time(until.0 - 1000)].map(|time| moment::format(time, &style.zone));
        let span = format!("{first} - {last} ({} secs)", self.seconds());
        let rule = "-".repeat(80);
        let title = match self.request.report {
            Report::Utilization => format!("Cluster Utilization {first} - {last}"),
            Report::AccountsByUser => format!("Cluster/Account/User Utilization {span}"),
            Report::UsersByAccount => format!("Cluster/User/Account Utilization {span}"),
            Report::Top => format!("Top {} Users {span}", self.request.top()),
        };
        let what = if self.request.tres.is_empty() { "CPU" } else { "TRES" };
        let unit = match self.request.scale() {
            Scale { unit: None, .. } => "Percentage of Total".into(),
            Scale { unit: Some((unit, _)), percent: false } => format!("{what} {unit}"),
            Scale { unit: Some((unit, _)), .. } => format!("{what} {unit}/Percentage of Total"),
        };
        page.literal(&format!("{rule}\n{title}\nUsage reported in {unit}\n{rule}\n"))
    }

    fn line(
        &self,
        page: &mut Page,
        widths: &[i64],
        cells: impl Iterator<Item = String>,
        overflow: Overflow,
    ) -> io::Result<()> {
        for ((cell, width), count) in cells.zip(widths).zip(1..) {
            let (value, mode) = (Value::from(cell), self.request.mode);
            match mode {
                Mode::Aligned => {
                    page.cell(&value, width.unsigned_abs() as usize, *width > 0, overflow)?
                }
                _ => page.delimited(&value, "|")?,
            }
            page.literal(mode.after("|", count == widths.len()))?;
        }
        page.literal("\n")
    }
}
