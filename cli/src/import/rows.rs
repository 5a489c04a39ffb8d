//! Splits what `sacct --parsable2` prints into rows, and reads the values that it has in them.

use std::collections::BTreeMap;
use std::io::{BufRead, Read};
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use muster_core::syntax::{duration, number};

const LINE_BYTES: u64 = 4 << 20;
/// Like a job's name, these may hold the `|` that parts the fields.
const FREE_TEXT: [&str; 5] =
    ["admincomment", "comment", "constraints", "submitline", "systemcomment"];
const NO_TIME: [&str; 2] = ["Unknown", "None"];

pub struct Rows<R> {
    input: R,
    /// In lower case.
    columns: Rc<[String]>,
    zone: TimeZone,
    line: u64,
    pub bytes_read: u64,
}

pub struct Row {
    pub line: u64,
    columns: Rc<[String]>,
    values: Vec<String>,
    zone: TimeZone,
}

impl<R: BufRead> Rows<R> {
    pub fn new(input: R, zone: TimeZone) -> Result<Self> {
        let mut rows = Self { input, columns: Rc::default(), zone, line: 0, bytes_read: 0 };
        let heading = rows.line()?.context("the file is empty")?;
        ensure!(
            !heading.contains(['\0', '\r']),
            "save it as UTF-8, with lines that end in LF or CRLF"
        );
        rows.columns = heading.split('|').map(|name| name.trim().to_ascii_lowercase()).collect();
        for names in
            [&["JobID", "JobIDRaw"][..], &["User", "UID"], &["State"], &["Start"], &["End"]]
        {
            let has = |name: &&str| rows.columns.iter().any(|it| it.eq_ignore_ascii_case(name));
            ensure!(
                names.iter().any(has),
                "line 1 has no heading {}; see `muster import --help`",
                names[0]
            );
        }
        Ok(rows)
    }

    /// Without blank ones. Files get joined with `cat`, so any may have a byte-order mark.
    fn line(&mut self) -> Result<Option<String>> {
        loop {
            let mut bytes = Vec::new();
            let length = (&mut self.input).take(LINE_BYTES).read_until(b'\n', &mut bytes)? as u64;
            (self.line, self.bytes_read) = (self.line + 1, self.bytes_read + length);
            ensure!(length < LINE_BYTES, "line {} is longer than {LINE_BYTES} bytes", self.line);
            let text = String::from_utf8_lossy(&bytes);
            let text = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
            if length == 0 || !text.trim().is_empty() {
                return Ok((length > 0).then(|| text.to_owned()));
            }
        }
    }

    pub fn next(&mut self) -> Result<Option<Row>> {
        let Some(text) = self.line()? else { return Ok(None) };
        let (columns, line) = (self.columns.clone(), self.line);
        let mut values = Vec::from_iter(text.split('|').map(String::from));
        if values.iter().zip(&*columns).all(|(value, name)| value.eq_ignore_ascii_case(name)) {
            return self.next();
        }
        let is_plain = !columns.iter().any(|name| FREE_TEXT.contains(&&**name));
        let name = columns.iter().position(|name| name == "jobname").filter(|_| is_plain);
        match (values.len().checked_sub(columns.len()), name) {
            (Some(0), _) => {}
            (Some(surplus), Some(name)) => {
                let whole = Vec::from_iter(values.drain(name..=name + surplus)).join("|");
                values.insert(name, whole);
            }
            _ => bail!(
                "line {line} has {} fields, and the heading has {}",
                values.len(),
                columns.len()
            ),
        }
        Ok(Some(Row { line, columns, values, zone: self.zone.clone() }))
    }
}

impl Row {
    /// Empty if the file has no such column.
    pub fn text(&self, column: &str) -> &str {
        let place = self.columns.iter().position(|it| it.eq_ignore_ascii_case(column));
        place.map_or("", |place| &self.values[place])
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
        let parse = |text: &str| match number::<u32>(text) {
            _ if NO_TIME.contains(&text) => Some(None),
            Some(seconds) => Some(Some(i64::from(seconds) * 1000)),
            None => {
                let civil = text.parse::<DateTime>().ok()?;
                Some(Some(self.zone.to_timestamp(civil).ok()?.as_millisecond()))
            }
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
