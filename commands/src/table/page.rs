//! Writes values as text. Every value passes through [`visible`] on its way out.

use std::borrow::Cow;
use std::io::{self, Write};

use muster_client::visible::{inert, visible};
use muster_slurm::syntax::duration;

use super::{Layout, Style, Value};

/// What becomes of a value that is wider than its column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overflow {
    Cut,
    /// It is cut, and ends in `+`.
    Mark,
    Spill,
}

pub struct Page<'a> {
    out: &'a mut dyn Write,
    style: &'a Style,
    now_ms: i64,
}

impl<'a> Page<'a> {
    pub fn new(out: &'a mut dyn Write, style: &'a Style, now_ms: i64) -> Self {
        Self { out, style, now_ms }
    }

    /// Writes the command's own text, or the caller's, as it is.
    pub fn literal(&mut self, text: &str) -> io::Result<()> {
        self.out.write_all(text.as_bytes())
    }

    pub fn value(&mut self, value: &Value) -> io::Result<()> {
        self.literal(&self.text(value))
    }

    pub fn line<'v>(&mut self, value: impl Into<Value<'v>>) -> io::Result<()> {
        self.value(&value.into())?;
        self.literal("\n")
    }

    /// The line that dates a listing.
    pub fn date(&mut self) -> io::Result<()> {
        self.line(self.style.date(self.now_ms))
    }

    pub fn headings<G>(&mut self, layout: &Layout<G>) -> io::Result<()> {
        self.cells(layout, layout.columns.iter().map(|column| column.field.heading.into()))
    }

    pub fn row<'v, G>(
        &mut self,
        layout: &Layout<G>,
        value: impl Fn(&'static G) -> Value<'v>,
    ) -> io::Result<()> {
        self.cells(layout, layout.getters().map(value))
    }

    /// A width of 0 is that of the value.
    pub fn cell(
        &mut self,
        value: &Value,
        width: usize,
        right: bool,
        overflow: Overflow,
    ) -> io::Result<()> {
        let text = self.text(value);
        let length = text.chars().count();
        if length > width && width > 0 && overflow != Overflow::Spill {
            let mark = if overflow == Overflow::Mark { "+" } else { "" };
            self.literal(&text.chars().take(width - mark.len()).collect::<String>())?;
            return self.literal(mark);
        }
        let padding = width.saturating_sub(length);
        self.spaces(if right { padding } else { 0 })?;
        self.literal(&text)?;
        self.spaces(if right { 0 } else { padding })
    }

    /// A value between delimiters, which may be on its way to a spreadsheet.
    pub fn delimited(&mut self, value: &Value, delimiter: &str) -> io::Result<()> {
        match value {
            Value::Text(text) => self.literal(&inert(&visible(text), delimiter)),
            _ => self.value(value),
        }
    }

    pub fn text<'v>(&self, value: &'v Value) -> Cow<'v, str> {
        match value {
            Value::Number(number) => number.to_string().into(),
            Value::Fraction(share) => {
                format!("{:.14}", f64::from(*share) / f64::from(u32::MAX)).into()
            }
            Value::Ranked(_, text) => visible(text.as_bytes()),
            Value::Id(.., text) => text.into(),
            Value::Time(time_ms) => self.style.time(*time_ms, self.now_ms).into(),
            Value::Compact(seconds) => duration::compact(*seconds).into(),
            Value::Padded(seconds) => duration::padded(*seconds).into(),
            Value::Hosts(hosts) => visible(hosts.0.as_bytes()),
            Value::Text(text) => visible(text),
        }
    }

    fn cells<'v, G>(
        &mut self,
        layout: &Layout<G>,
        values: impl Iterator<Item = Value<'v>>,
    ) -> io::Result<()> {
        self.literal(&layout.prefix)?;
        for (column, value) in layout.columns.iter().zip(values) {
            self.cell(&value, column.width, column.right, Overflow::Cut)?;
            self.literal(&column.suffix)?;
        }
        self.literal("\n")
    }

    fn spaces(&mut self, count: usize) -> io::Result<()> {
        const RUN: &[u8] = &[b' '; 64];
        (0..count)
            .step_by(RUN.len())
            .try_for_each(|done| self.out.write_all(&RUN[..RUN.len().min(count - done)]))
    }
}
