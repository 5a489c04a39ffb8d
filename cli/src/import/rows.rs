//! Splits the output of `sacct --parsable` into rows, and parses the values in them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::BufRead;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use muster_slurm::syntax::{duration, number};

use super::heading::SacctHeading;
use super::lines::{LINE_BYTES, LineReader, NumberedLine};

const NO_TIME: [&str; 2] = ["Unknown", "None"];
const WORK_DIR: &str = "WorkDir";

/// Reads the text of each row, joining the lines of a row that spans several.
struct RowTexts<R> {
    lines: LineReader<R>,
    heading: Rc<SacctHeading>,
}

impl<R: BufRead> RowTexts<R> {
    fn new(input: R) -> Result<Self> {
        let mut lines = LineReader::new(input);
        let first = lines.next()?.context("the file is empty")?;
        Ok(Self { heading: Rc::new(SacctHeading::parse(&first.text, first.number)?), lines })
    }

    fn next(&mut self) -> Result<Option<NumberedLine>> {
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

/// Working directories that are known to be complete paths. They show where the path ends and the job's
/// name begins in a row such as `/srv/work|a|b`.
#[derive(Default)]
pub struct KnownWorkDirs(BTreeSet<String>);

impl KnownWorkDirs {
    /// Collects the possible directories of ambiguous rows, and keeps those that exist on this host or
    /// appear in an unambiguous row.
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

    /// Calls `visit` for each row, with the working directories of its readings.
    fn visit(input: impl BufRead, mut visit: impl FnMut(BTreeSet<String>)) -> Result<()> {
        let mut records = RowTexts::new(input)?;
        let Some(position) = records.heading.position_of(WORK_DIR) else { return Ok(()) };
        while let Some(row) = records.next()? {
            let readings = records.heading.readings(&row.text).unwrap_or_default();
            visit(readings.into_iter().map(|mut values| values.swap_remove(position)).collect());
        }
        Ok(())
    }
}

pub struct SacctRows<'a, R> {
    records: RowTexts<R>,
    zone: TimeZone,
    directories: &'a KnownWorkDirs,
}

pub struct SacctRow {
    pub line: u64,
    heading: Rc<SacctHeading>,
    values: Vec<String>,
    zone: TimeZone,
}

impl<'a, R: BufRead> SacctRows<'a, R> {
    pub fn new(input: R, zone: TimeZone, directories: &'a KnownWorkDirs) -> Result<Self> {
        Ok(Self { records: RowTexts::new(input)?, zone, directories })
    }

    pub fn bytes_read(&self) -> u64 {
        self.records.lines.bytes_read
    }

    pub fn read_next(&mut self) -> Result<Option<SacctRow>> {
        let Some(NumberedLine { number: line, text, .. }) = self.records.next()? else {
            return Ok(None);
        };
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
        if readings.len() > 1
            && let Some(position) = heading.position_of(WORK_DIR)
        {
            readings.retain(|values| self.directories.0.contains(&values[position]));
        }
        let [values] = readings.try_into().map_err(|_| ambiguous())?;
        Ok(Some(SacctRow { line, heading, values, zone: self.zone.clone() }))
    }
}

impl SacctRow {
    /// Returns the empty string if the file has no such column.
    pub fn text(&self, column: &str) -> &str {
        self.heading.position_of(column).map_or("", |position| &self.values[position])
    }

    /// Empties each value for which `is_unset` holds. It is given the column and the value.
    pub fn clear(&mut self, is_unset: impl Fn(&str, &str) -> bool) {
        let values = self.heading.columns.iter().zip(&mut self.values);
        values.filter(|(column, value)| is_unset(column, value)).for_each(|(_, it)| it.clear());
    }

    pub fn has(&self, column: &str) -> bool {
        self.heading.position_of(column).is_some()
    }

    /// Parses a column's value. Returns `None` if the value is empty.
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

    /// Parses seconds since 1970, or a time in this host's zone, into milliseconds.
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

    /// Parses `[DAYS-][HOURS:]MINUTES:SECONDS[.FRACTION]` into microseconds.
    pub fn span(&self, column: &str) -> Result<u64> {
        let parse = |text: &str| {
            let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
            let fraction: u64 = number(&format!("{fraction:0<6.6}"))?;
            duration::parse_seconds(whole).ok()?.checked_mul(1_000_000)?.checked_add(fraction)
        };
        Ok(self.read(column, parse)?.unwrap_or(0))
    }

    /// Parses a list such as `cpu=4,mem=2G`. Memory is returned in mebibytes.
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

/// Parses an amount such as `1640K` or `62.50G`. A number without a suffix is multiplied by `unit`.
pub fn scaled(text: &str, unit: u64) -> Option<u64> {
    let (digits, unit) = match "KMGTP".find(text.chars().next_back()?) {
        Some(nth) => (&text[..text.len() - 1], 1 << (10 * (nth + 1))),
        None => (text, unit),
    };
    let amount =
        digits.parse::<f64>().ok().filter(|amount| amount.is_finite() && *amount >= 0.0)?;
    Some((amount * unit as f64).round() as u64)
}
