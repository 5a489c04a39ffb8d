//! `sreport cluster goodput`: its classes, which the dashboard shows too, and its table.

use std::io;

use muster_client::console::Exit;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{GoodputClasses, GoodputQuery, GoodputView};
use muster_slurm::usage::{CPU, GPU, Period, has_goodput};

use super::report::{UsageReport, field_of};
use super::request::SreportRequest;
use crate::table::{TableWriter, TimeStyle};

pub struct GoodputClass {
    /// The name of its field and its column.
    pub name: &'static str,
    pub meaning: &'static str,
    /// In amounts times seconds.
    pub amount: fn(&GoodputClasses) -> u64,
}

/// These add up to the cluster's capacity.
pub const CLASSES: [GoodputClass; 7] = [
    GoodputClass { name: "Used", meaning: "used by jobs", amount: |it| it.used },
    GoodputClass { name: "Idle", meaning: "allocated but idle", amount: |it| it.idle },
    GoodputClass { name: "Fault", meaning: "lost to a fault", amount: |it| it.fault },
    GoodputClass { name: "Preempted", meaning: "lost to preemption", amount: |it| it.preempted },
    GoodputClass { name: "Drained", meaning: "down or drained", amount: |it| it.drained },
    GoodputClass { name: "Held", meaning: "held for a large job", amount: |it| it.held },
    GoodputClass { name: "Free", meaning: "open to jobs", amount: |it| it.free },
];

pub fn query(period: Period) -> Subject {
    Subject::Goodput(GoodputQuery { since_ms: period.since.0, until_ms: period.until.0 })
}

/// The classes in units of `seconds`. Those with the largest remainders are rounded up, so that they
/// add up to the rounded capacity.
pub fn rounded(classes: &GoodputClasses, seconds: u64) -> [u64; CLASSES.len()] {
    let exact = CLASSES.map(|class| (class.amount)(classes));
    let mut counts = exact.map(|amount| amount / seconds);
    let lacking = (exact.iter().sum::<u64>() + seconds / 2) / seconds - counts.iter().sum::<u64>();
    let mut order = Vec::from_iter(0..exact.len());
    order.sort_by_key(|index| std::cmp::Reverse(exact[*index] % seconds));
    order.into_iter().take(lacking as usize).for_each(|index| counts[index] += 1);
    counts
}

/// Sentences on the time of jobs that was not measured, or is in no class.
pub fn caveats(tres: &str, classes: &GoodputClasses) -> impl Iterator<Item = String> {
    let parts = [
        (classes.unmeasured, "count as used without a measurement, as running jobs do"),
        (classes.imported, "of imported jobs are in no class"),
        (
            classes.overcommitted,
            "of suspended or oversubscribed jobs exceed the capacity, and are in no class",
        ),
    ];
    let parts = parts.into_iter().filter(|(amount, _)| *amount > 0);
    parts.map(move |(amount, caveat)| format!("{amount} {tres} seconds {caveat}"))
}

#[derive(Clone, Copy)]
enum GoodputField {
    Cluster,
    TresName,
    /// By its index in [`CLASSES`].
    Class(usize),
    Figure(&'static str, fn(&GoodputClasses) -> u64),
}

/// The fields besides the classes, each with the length of its shortest abbreviation.
const FIELDS: [(&str, usize, GoodputField); 7] = [
    ("Clusters", 2, GoodputField::Cluster),
    ("TresName", 1, GoodputField::TresName),
    ("Reported", 3, GoodputField::Figure("Reported", |it| it.reported)),
    ("Reserved", 3, GoodputField::Figure("Reserved", |it| it.reserved)),
    ("Unmeasured", 2, GoodputField::Figure("Unmeasured", |it| it.unmeasured)),
    ("OverCommitted", 1, GoodputField::Figure("Over Comm", |it| it.overcommitted)),
    ("Imported", 2, GoodputField::Figure("Imported", |it| it.imported)),
];

/// The fields and the resources that were asked for.
pub(super) struct GoodputTable {
    fields: Vec<(GoodputField, Option<i64>)>,
    tres: Vec<String>,
}

impl GoodputTable {
    pub fn new(request: &SreportRequest) -> Result<Self, Exit> {
        let SreportRequest { accounts, users, wckeys, names, .. } = request;
        if [accounts, users, wckeys, names].iter().any(|list| !list.is_empty()) {
            return Err(Exit::error(
                "goodput is of the whole cluster, and takes no Accounts, Users, Wckeys or Names",
            ));
        }
        let tres = Vec::from_iter(request.tres.iter().map(|name| name.to_ascii_lowercase()));
        if let Some(other) = tres.iter().find(|name| *name != "all" && !has_goodput(name)) {
            return Err(Exit::error(format_args!(
                "goodput is counted for cpu, gres/gpu and gres/gpu:MODEL, and not for {other}"
            )));
        }
        let classes = (0..).zip(&CLASSES).map(|(nth, it)| (it.name, 2, GoodputField::Class(nth)));
        let table = Vec::from_iter(classes.chain(FIELDS));
        let usual = ["Cluster", "TresName"].into_iter().chain(CLASSES.map(|class| class.name));
        let usual = Vec::from_iter(usual.chain(["Reported"])).join(",");
        let fields = request.fields(&usual)?.into_iter().map(|entry| field_of(&table, entry));
        Ok(Self { fields: fields.collect::<Result<_, _>>()?, tres })
    }

    /// By default, the CPUs and any GPUs.
    pub fn rows<'a>(&'a self, view: &'a GoodputView) -> Vec<(&'a str, GoodputClasses)> {
        let known = view.by_tres.keys().map(String::as_str);
        let names = match &self.tres[..] {
            [] => Vec::from_iter(known.filter(|tres| [CPU, GPU].contains(tres))),
            asked if asked.iter().any(|tres| tres == "all") => known.collect(),
            asked => asked.iter().map(String::as_str).collect(),
        };
        let row = |tres: &'a str| (tres, view.by_tres.get(tres).copied().unwrap_or_default());
        names.into_iter().map(row).collect()
    }

    pub fn print(
        &self,
        report: &UsageReport,
        view: &GoodputView,
        style: &TimeStyle,
        page: &mut TableWriter,
    ) -> io::Result<()> {
        let scale = report.request.scale();
        let line = |(tres, classes): (&str, GoodputClasses)| {
            let whole = classes.reported as f64;
            let counts = rounded(&classes, scale.unit.map_or(1, |(_, seconds)| seconds));
            let cell = |(field, _): &(GoodputField, _)| match *field {
                GoodputField::Cluster => report.cluster.into(),
                GoodputField::TresName => tres.into(),
                GoodputField::Class(nth) => {
                    scale.figure(counts[nth], (CLASSES[nth].amount)(&classes), whole)
                }
                GoodputField::Figure(_, amount) => report.figure(amount(&classes), whole, tres),
            };
            self.fields.iter().map(cell).collect()
        };
        let cells = Vec::from_iter(self.rows(view).into_iter().map(line));
        let columns = self.fields.iter().enumerate().map(|(index, &(field, width))| {
            let fitted = |heading: &'static str| {
                (heading, report.fitted_width(&cells, index).max(heading.len() as i64))
            };
            let (heading, usual) = match field {
                GoodputField::Cluster => ("Cluster", 9),
                GoodputField::TresName => fitted("TRES Name"),
                GoodputField::Class(nth) => fitted(CLASSES[nth].name),
                GoodputField::Figure(heading, _) => fitted(heading),
            };
            (heading, width.filter(|width| *width != 0).unwrap_or(usual))
        });
        let columns = Vec::from_iter(columns);
        report.table(&columns, cells, style, page)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounded_classes_add_up_to_the_rounded_capacity() {
        let classes = GoodputClasses {
            used: 100,
            idle: 40,
            fault: 35,
            free: 31,
            ..GoodputClasses::default()
        };
        assert_eq!(rounded(&classes, 60), [2, 1, 0, 0, 0, 0, 0]);
        assert_eq!(rounded(&classes, 1), [100, 40, 35, 0, 0, 0, 31]);
    }
}
