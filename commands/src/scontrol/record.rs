//! The `Key=value` records that `scontrol show` prints.

use std::io;

use crate::table::{BLANK, Page, Value};

#[derive(Default)]
pub struct Record<'a> {
    lines: Vec<Vec<(&'static str, Value<'a>)>>,
}

/// Adds a line of pairs to a record: `pairs!(record, "Key" => value, ...)`.
macro_rules! pairs {
    ($record:expr, $($key:expr => $value:expr),+ $(,)?) => {
        $record.line(vec![$(($key, $crate::table::Value::from($value))),+])
    };
}

pub(super) use pairs;

impl<'a> Record<'a> {
    pub fn line(&mut self, pairs: Vec<(&'static str, Value<'a>)>) {
        self.lines.push(pairs);
    }

    /// Adds a line of one pair, unless its value is blank.
    pub fn optional(&mut self, key: &'static str, value: impl Into<Value<'a>>) {
        let value = value.into();
        if value != BLANK {
            self.line(vec![(key, value)]);
        }
    }

    pub fn write(&self, page: &mut Page, one_line: bool) -> io::Result<()> {
        let between_lines = if one_line { " " } else { "\n   " };
        for (number, line) in self.lines.iter().enumerate() {
            page.literal(if number == 0 { "" } else { between_lines })?;
            for (place, (key, value)) in line.iter().enumerate() {
                let gap = if place == 0 { "" } else { " " };
                // A key may bring its own indent, which one line has no use for.
                let key = if one_line { key.trim_start() } else { key };
                [gap, key, "="].into_iter().try_for_each(|text| page.literal(text))?;
                page.value(value)?;
            }
        }
        page.literal(if one_line { "\n" } else { "\n\n" })
    }
}
