//! The `Key=value` records that `scontrol show` prints.

use std::io;

use super::ScontrolSettings;
use crate::table::{BLANK, CellValue, TableWriter};

#[derive(Default)]
pub struct ScontrolRecord<'a> {
    lines: Vec<Vec<(&'static str, CellValue<'a>)>>,
}

/// Adds a line of pairs to a record: `pairs!(record, "Key" => value, ...)`.
macro_rules! pairs {
    ($record:expr, $($key:expr => $value:expr),+ $(,)?) => {
        $record.line(vec![$(($key, $crate::table::CellValue::from($value))),+])
    };
}

pub(super) use pairs;

impl<'a> ScontrolRecord<'a> {
    pub fn line(&mut self, pairs: Vec<(&'static str, CellValue<'a>)>) {
        self.lines.push(pairs);
    }

    /// Adds a line of one pair, unless its value is blank.
    pub fn optional(&mut self, key: &'static str, value: impl Into<CellValue<'a>>) {
        let value = value.into();
        if value != BLANK {
            self.line(vec![(key, value)]);
        }
    }

    pub fn write(&self, page: &mut TableWriter, one_line: bool) -> io::Result<()> {
        let between_lines = if one_line { " " } else { "\n   " };
        for (number, line) in self.lines.iter().enumerate() {
            page.literal(if number == 0 { "" } else { between_lines })?;
            for (place, (key, value)) in line.iter().enumerate() {
                let gap = if place == 0 { "" } else { " " };
                // A key may start with an indent, which is dropped in one-line output.
                let key = if one_line { key.trim_start() } else { key };
                [gap, key, "="].into_iter().try_for_each(|text| page.literal(text))?;
                page.value(value)?;
            }
        }
        page.literal(if one_line { "\n" } else { "\n\n" })
    }
}

pub fn not_found(
    kind: &str,
    name: &str,
    switches: &ScontrolSettings,
    page: &mut TableWriter,
) -> io::Result<()> {
    if switches.quiet { Ok(()) } else { page.line(format!("{kind} {name} not found")) }
}
