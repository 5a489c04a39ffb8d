//! Splits what `sacct --parsable` prints into rows, and reads the values that it has in them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::BufRead;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use muster_slurm::syntax::{duration, number};

use super::heading::Heading;
use super::lines::{LINE_BYTES, Line, Lines};

const NO_TIME: [&str; 2] = ["Unknown", "None"];
const WORK_DIR: &str = "WorkDir";

/// The text of each row, with the lines that belong together joined.
struct Records<R> {
    lines: Lines<R>,
    heading: Rc<Heading>,
}

impl<R: BufRead> Records<R> {
    fn new(input: R) -> Result<Self> {
        let mut lines = Lines::new(input);
        let first = lines.next()?.context("the file is empty")?;
        Ok(Self { heading: Rc::new(Heading::parse(&first.text, first.number)?), lines })
    }

    fn next(&mut self) -> Result<Option<Line>> {
        let heading = &self.heading;
        while self.lines.next_if(|line| heading.is_repeated_by(line))?.is_some() {}
        let Some(mut row) = self.lines.next()? else { return Ok(None) };
        let mut fields = heading.fields_in(&row.text);
        while let Some(more) =
            self.lines.next_if(|line| heading.continues(&row.text, fields, line))?
        {
            fields += heading.fields_in(&more.text) - 1;
            row.text += &"\n".repeat(more.blanks.min(LINE_BYTES) + 1);
            row.text += &more.text;
            ensure!(
                row.text.len() < LINE_BYTES,
                "the row at line {} is longer than {LINE_BYTES} bytes",
                row.number
            );
        }
        Ok(Some(row))
    }
}

/// Working directories that are known to be whole. They tell where the path ends and the name begins in a
/// row such as `/srv/work|a|b`.
#[derive(Default)]
pub struct Directories(BTreeSet<String>);

impl Directories {
    /// Of those that a row may have, the ones that a plain row has too, or that this host has.
    pub fn of<R: BufRead>(open: impl Fn() -> Result<R>) -> Result<Self> {
        let mut doubted = BTreeSet::new();
        Self::visit(open()?, |choices| {
            if choices.len() > 1 {
                doubted.extend(choices);
            }
        })?;
        let mut known: BTreeSet<_> =
            doubted.iter().filter(|path| Path::new(path).is_dir()).cloned().collect();
        if !doubted.is_empty() {
            Self::visit(open()?, |choices| {
                if choices.len() == 1 {
                    known.extend(choices.intersection(&doubted).cloned());
                }
            })?;
        }
        Ok(Self(known))
    }

    /// Visits the directories that each row may have.
    fn visit(input: impl BufRead, mut visit: impl FnMut(BTreeSet<String>)) -> Result<()> {
        let mut records = Records::new(input)?;
        let Some(place) = records.heading.place(WORK_DIR) else { return Ok(()) };
        while let Some(row) = records.next()? {
            let readings = records.heading.readings(&row.text).unwrap_or_default();
            visit(readings.into_iter().map(|mut values| values.swap_remove(place)).collect());
        }
        Ok(())
    }
}

pub struct Rows<'a, R> {
    records: Records<R>,
    zone: TimeZone,
    directories: &'a Directories,
}

pub struct Row {
    pub line: u64,
    heading: Rc<Heading>,
    values: Vec<String>,
    zone: TimeZone,
}

impl<'a, R: BufRead> Rows<'a, R> {
    pub fn new(input: R, zone: TimeZone, directories: &'a Directories) -> Result<Self> {
        Ok(Self { records: Records::new(input)?, zone, directories })
    }

    pub fn bytes_read(&self) -> u64 {
        self.records.lines.bytes_read
    }

    pub fn read_next(&mut self) -> Result<Option<Row>> {
        let Some(Line { number: line, text, .. }) = self.records.next()? else { return Ok(None) };
        let heading = self.records.heading.clone();
        let ambiguous = || {
            anyhow!(
                "line {line} can be read in several ways, since a name or a path holds the delimiter; \
                 make the file again as `muster import --help` says"
            )
        };
        let mut readings = heading.readings(&text).ok_or_else(ambiguous)?;
        if readings.is_empty() {
            if let Some((column, value)) = heading.misfit(&text) {
                bail!("line {line}: {column} cannot be {value:.80?}");
            }
            match (heading.fields_in(&text), heading.columns.len()) {
                (given, wanted) if given == wanted => {
                    bail!("line {line} is followed by a line that is no row")
                }
                (given, wanted) => {
                    bail!("line {line} has {given} fields, and the heading has {wanted}")
                }
            }
        }
        if let (2.., Some(place)) = (readings.len(), heading.place(WORK_DIR)) {
            readings.retain(|values| self.directories.0.contains(&values[place]));
        }
        let [values] = readings.try_into().map_err(|_| ambiguous())?;
        Ok(Some(Row { line, heading, values, zone: self.zone.clone() }))
    }
}

impl Row {
    /// Empty if the file has no such column.
    pub fn text(&self, column: &str) -> &str {
        self.heading.place(column).map_or("", |place| &self.values[place])
    }

    pub fn has(&self, column: &str) -> bool {
        self.heading.place(column).is_some()
    }

    /// `None` if it is empty.
    pub fn read<T>(
        &self,
        column: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let text = Some(self.text(column).trim()).filter(|text| !text.is_empty());
        let read =
            |text: &str| parse(text).ok_or_else(|| anyhow!("{column} cannot be {text:.80?}"));
        text.map(read).transpose()
    }

    /// In milliseconds, from seconds since 1970 or from a time in this host's zone.
    pub fn time(&self, column: &str) -> Result<Option<i64>> {
        let text = self.text(column).trim();
        let civil = text.parse::<DateTime>().ok().filter(|_| number::<u32>(text).is_none());
        ensure!(
            !civil.is_some_and(|civil| self.zone.to_ambiguous_timestamp(civil).is_ambiguous()),
            "{column} is {text}, when the clocks changed; make the file with SLURM_TIME_FORMAT=%s"
        );
        let parse = |text: &str| match number::<u32>(text) {
            _ if NO_TIME.contains(&text) => Some(None),
            Some(seconds) => Some(Some(i64::from(seconds) * 1000)),
            None => Some(Some(self.zone.to_timestamp(civil?).ok()?.as_millisecond())),
        };
        self.read(column, parse).map(Option::flatten)
    }

    /// In microseconds, from `[DAYS-][HOURS:]MINUTES:SECONDS[.FRACTION]`.
    pub fn span(&self, column: &str) -> Result<u64> {
        let parse = |text: &str| {
            let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
            let fraction: u64 = number(&format!("{fraction:0<6.6}"))?;
            duration::parse_seconds(whole).ok()?.checked_mul(1_000_000)?.checked_add(fraction)
        };
        Ok(self.read(column, parse)?.unwrap_or(0))
    }

    /// A list such as `cpu=4,mem=2G`. Memory is in mebibytes.
    pub fn tres(&self, column: &str) -> Result<BTreeMap<String, u64>> {
        let entry = |entry: &str| {
            let (name, amount) = entry.split_once('=')?;
            let amount =
                if name == "mem" { scaled(amount, 1 << 20)? >> 20 } else { scaled(amount, 1)? };
            Some((name.to_owned(), amount))
        };
        Ok(self.read(column, |text| text.split(',').map(entry).collect())?.unwrap_or_default())
    }
}

/// An amount such as `1640K` or `62.50G`. `unit` is what a bare number counts.
pub fn scaled(text: &str, unit: u64) -> Option<u64> {
    let (digits, unit) = match "KMGTP".find(text.chars().next_back()?) {
        Some(nth) => (&text[..text.len() - 1], 1 << (10 * (nth + 1))),
        None => (text, unit),
    };
    let amount =
        digits.parse::<f64>().ok().filter(|amount| amount.is_finite() && *amount >= 0.0)?;
    Some((amount * unit as f64).round() as u64)
}
