//! Writes a statement as text, CSV or JSON, and reads back what such a file says that it is of.

use std::collections::BTreeMap;

use clap::ValueEnum;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use muster_client::visible::{visible, visible_json, without_formulas};
use muster_proto::json::Json;
use muster_proto::v1::statement_line::Kind;
use muster_proto::v1::{BillingPeriod, Head, Statement, StatementLine};

use crate::log_time::with_offset;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub(super) enum Format {
    #[default]
    Text,
    Csv,
    Json,
}

/// The columns of the figures, as text and CSV name them.
const FIGURES: [(&str, &str); 6] = [
    ("Starts", "starts"),
    ("CPU-s", "cpu_seconds"),
    ("GPU-s", "gpu_seconds"),
    ("MiB-s", "mib_seconds"),
    ("Node-s", "node_seconds"),
    ("Cost", "cost"),
];
/// The columns of CSV before the figures.
const LABELS: [&str; 7] = ["kind", "account", "user", "imported", "job", "start", "end"];
/// The columns of CSV after the figures, which only the total's row fills.
const CITATION: [&str; 6] = ["status", "corrections", "cluster", "epoch", "head", "time"];

fn figures(line: &StatementLine) -> impl Iterator<Item = String> {
    let counts =
        [line.starts, line.cpu_seconds, line.gpu_seconds, line.mib_seconds, line.node_seconds];
    counts.map(|count| count.to_string()).into_iter().chain([line.cost.clone()])
}

fn kind(line: &StatementLine) -> String {
    line.kind().as_str_name().to_lowercase()
}

/// The values of [`CITATION`].
fn citation(statement: &Statement, zone: &TimeZone) -> [String; 6] {
    let head = statement.head.clone().unwrap_or_default();
    [
        if statement.closed { "closed" } else { "open" }.into(),
        if statement.summed { "summed" } else { "itemised" }.into(),
        head.cluster,
        head.epoch.to_string(),
        format!("#{} {}", head.index, head.hash),
        with_offset(head.time_ms, zone),
    ]
}

impl Format {
    pub fn write(self, statement: &Statement, zone: &TimeZone) -> String {
        match self {
            Self::Text => text(statement, zone),
            Self::Csv => csv(statement, zone),
            Self::Json => visible_json(statement.to_json()) + "\n",
        }
    }

    pub fn of(document: &str) -> Self {
        match document.trim_start().trim_start_matches('"') {
            json if json.starts_with('{') => Self::Json,
            csv if csv.starts_with(LABELS[0]) => Self::Csv,
            _ => Self::Text,
        }
    }

    /// Reads the statement in a document. From text and CSV, it has no lines.
    pub fn read(self, document: &str) -> Result<Statement, String> {
        let mut rows = document.lines().map(|line| self.cells(line)).filter(|row| !row.is_empty());
        let values: BTreeMap<_, _> = match self {
            Self::Json => {
                let all = Statement::all_from_json(document).map_err(|cause| cause.to_string())?;
                let [statement] = all.try_into().or(Err("it must hold exactly one"))?;
                return statement
                    .head
                    .is_some()
                    .then_some(statement)
                    .ok_or("it has no head".into());
            }
            Self::Csv => {
                let names = rows.next().unwrap_or_default();
                names.into_iter().zip(rows.next_back().unwrap_or_default()).collect()
            }
            Self::Text => {
                let heading =
                    document.trim_start().lines().map_while(|it| it.trim().split_once(' '));
                heading.map(|(name, value)| (name.to_owned(), value.trim().to_owned())).collect()
            }
        };
        let value = |name: &str| {
            values.get(name).cloned().ok_or_else(|| format!("its {name} is not where it was printed; check the file as it was, not as another program saved it"))
        };
        let unreadable = |name: &str| format!("its {name} cannot be read");
        let time = |name| match value(name)?.parse::<Timestamp>() {
            Ok(time) => Ok(time.as_millisecond()),
            Err(_) => Err(unreadable(name)),
        };
        let cited = value("head")?;
        let (index, hash) = cited.split_once(' ').ok_or_else(|| unreadable("head"))?;
        let head = Head {
            cluster: value("cluster")?,
            epoch: value("epoch")?.parse().map_err(|_| unreadable("epoch"))?,
            index: crate::log_time::index(index).map_err(|_| unreadable("head"))?,
            hash: hash.into(),
            time_ms: time("time")?,
            ..Head::default()
        };
        Ok(Statement {
            head: Some(head),
            account: value("account")?,
            user: value("user").unwrap_or_default(),
            start_ms: time("start")?,
            end_ms: time("end")?,
            summed: value("corrections")? == "summed",
            ..Statement::default()
        })
    }

    /// Splits a line of CSV into its cells, and any other line into its words. A blank line has none.
    pub fn cells(self, line: &str) -> Vec<String> {
        if self != Self::Csv || line.trim().is_empty() {
            return line.split_whitespace().map(String::from).collect();
        }
        let mut is_quoted = false;
        let cells = line.trim().split(|character| {
            is_quoted ^= character == '"';
            character == ',' && !is_quoted
        });
        let unquoted = |cell: &str| match cell.strip_prefix('"').and_then(|it| it.strip_suffix('"'))
        {
            Some(inner) => inner.replace("\"\"", "\""),
            None => cell.to_owned(),
        };
        // The apostrophe is the guard against formulas.
        cells.map(|cell| unquoted(cell.trim()).trim_start_matches('\'').to_owned()).collect()
    }
}

fn text(statement: &Statement, zone: &TimeZone) -> String {
    let time = |time_ms| with_offset(time_ms, zone);
    let subject = [
        ("account", statement.account.clone()),
        ("user", statement.user.clone()),
        ("start", time(statement.start_ms)),
        ("end", time(statement.end_ms)),
    ];
    let heading = subject.into_iter().chain(CITATION.into_iter().zip(citation(statement, zone)));
    let heading = heading.filter(|(_, value)| !value.is_empty());
    let mut text = String::from_iter(
        heading.map(|(name, value)| format!("{name:11} {}\n", visible(value.as_bytes()))),
    );

    let labels = ["Kind", "Account", "User", "Imported", "Job", "Corrects"];
    let lines = statement.usage.iter().chain(&statement.corrections).chain(&statement.total);
    let rows = lines.map(|line| {
        let imported = if line.imported { "yes" } else { "" };
        let corrects = line.corrects.map(|period| time(period.start_ms)).unwrap_or_default();
        let labels = [&*kind(line), &line.account, &line.user, imported, &line.job, &corrects].map(
            |label| if label.is_empty() { "-".into() } else { visible(label.as_bytes()).into() },
        );
        Vec::from_iter(labels.into_iter().chain(figures(line)))
    });
    let names = labels.into_iter().chain(FIGURES.map(|(name, _)| name)).map(String::from).collect();
    text += "\n";
    text += &table(Vec::from_iter([names].into_iter().chain(rows)), labels.len());
    text += "\nCost is in billing-seconds.\n";
    if let Some(time_ms) = statement.corrections_at_ms {
        text += &format!("Any corrections are in the statement from {}\n", time(time_ms));
    }
    text
}

/// Aligns the first `labels` columns to the left and the others to the right. A column of labels that
/// no row has is left out.
fn table(rows: Vec<Vec<String>>, labels: usize) -> String {
    let widths = Vec::from_iter((0..rows[0].len()).filter_map(|column| {
        let cells = || rows.iter().map(|row| &row[column]);
        let width = cells().map(|cell| cell.chars().count()).max()?;
        cells().skip(1).any(|cell| cell != "-").then_some((column, width))
    }));
    let line = |row: &Vec<String>| {
        let cells = widths.iter().map(|&(column, width)| match column < labels {
            true => format!("{:<width$}", row[column]),
            false => format!("{:>width$}", row[column]),
        });
        Vec::from_iter(cells).join("  ") + "\n"
    };
    rows.iter().map(line).collect()
}

fn csv(statement: &Statement, zone: &TimeZone) -> String {
    let own = BillingPeriod { start_ms: statement.start_ms, end_ms: statement.end_ms };
    let row = |line: &StatementLine| {
        let period = line.corrects.unwrap_or(own);
        let [start, end] = [period.start_ms, period.end_ms].map(|it| with_offset(it, zone));
        let (account, user, cited) = match line.kind() {
            Kind::Total => (&statement.account, &statement.user, citation(statement, zone)),
            _ => (&line.account, &line.user, <_>::default()),
        };
        let imported = if line.imported { "yes" } else { "no" };
        let imported = if line.kind() == Kind::Total { "" } else { imported };
        let labels = [&*kind(line), account, user, imported, &line.job, &start, &end].map(csv_cell);
        let cells = labels.into_iter().chain(figures(line)).chain(cited.map(|it| csv_cell(&it)));
        Vec::from_iter(cells).join(",") + "\n"
    };
    let names = [&LABELS[..], &FIGURES.map(|(_, name)| name), &CITATION].concat().join(",") + "\n";
    let lines = statement.usage.iter().chain(&statement.corrections).chain(&statement.total);
    names + &String::from_iter(lines.map(row))
}

/// In some locales a spreadsheet splits at semicolons, so no formula may follow one either.
fn csv_cell(text: &str) -> String {
    let text = visible(text.as_bytes());
    let text = without_formulas(&text, ";");
    if text.contains([',', '"']) {
        format!("\"{}\"", text.replace('"', "\"\""))
    } else {
        text.into()
    }
}

#[cfg(test)]
mod tests {
    use jiff::tz::offset;

    use super::*;

    fn sample() -> Statement {
        let head = Head {
            cluster: "lab".into(),
            epoch: 7,
            index: 12,
            hash: "ab12".into(),
            time_ms: 1_800_000_100_042,
            ..Head::default()
        };
        let line = |kind: Kind, user: &str| StatementLine {
            kind: kind.into(),
            account: "-a,\"b\"".into(),
            user: user.into(),
            cpu_seconds: -30,
            cost: "-0.5".into(),
            ..StatementLine::default()
        };
        Statement {
            head: Some(head),
            account: "-a,\"b\"".into(),
            user: "ann".into(),
            start_ms: 1_800_000_000_000,
            end_ms: 1_800_000_060_000,
            summed: true,
            usage: vec![line(Kind::Usage, "=1+1;@x\x1b[2J\nforged")],
            total: Some(line(Kind::Total, "")),
            ..Statement::default()
        }
    }

    #[test]
    fn each_format_gives_back_what_the_statement_is_of() {
        let heading = Statement { usage: Vec::new(), total: None, ..sample() };
        for (format, expected) in
            [(Format::Text, &heading), (Format::Csv, &heading), (Format::Json, &sample())]
        {
            let document = format.write(&sample(), &TimeZone::fixed(offset(-7)));
            assert_eq!(Format::of(&document), format);
            assert_eq!(format.read(&document.replace('\n', "\r\n")).as_ref(), Ok(expected));
            assert!(!document.contains('\x1b') && !document.contains("\nforged"), "{document}");
        }
    }

    #[test]
    fn names_are_no_formulas_and_negative_figures_stay_numbers() {
        let document = Format::Csv.write(&sample(), &TimeZone::UTC);
        let row = document.lines().nth(1).unwrap();
        assert!(row.starts_with(r#"usage,"'-a,""b""",'=1+1;'@x\u{1b}[2J\nforged,no,,"#), "{row}");
        assert!(row.contains(",0,-30,0,0,0,-0.5,"), "{row}");
    }
}
