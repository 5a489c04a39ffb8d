//! Writes values as text. Every value passes through [`visible`] on its way out.

use std::borrow::Cow;
use std::io::{self, Write};

use muster_client::visible::{visible, without_formulas};
use muster_slurm::syntax::duration;

use super::{CellValue, TableLayout, TimeStyle};

/// What happens to a value that is wider than its column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CellOverflow {
    Cut,
    /// The value is cut, and ends in `+`.
    Mark,
    Spill,
}

/// Writes headings, rows and single values to an output, with times in one style.
pub struct TableWriter<'a> {
    out: &'a mut dyn Write,
    style: &'a TimeStyle,
    now_ms: i64,
}

impl<'a> TableWriter<'a> {
    pub fn new(out: &'a mut dyn Write, style: &'a TimeStyle, now_ms: i64) -> Self {
        Self { out, style, now_ms }
    }

    /// Writes text without escaping it. The text must come from the command or its caller, never
    /// from another user.
    pub(crate) fn literal(&mut self, text: &str) -> io::Result<()> {
        self.printed(text.as_bytes())
    }

    /// Writes what another writer has made.
    pub(super) fn printed(&mut self, text: &[u8]) -> io::Result<()> {
        self.out.write_all(text)
    }

    pub fn value(&mut self, value: &CellValue) -> io::Result<()> {
        self.literal(&self.text(value))
    }

    pub fn line<'v>(&mut self, value: impl Into<CellValue<'v>>) -> io::Result<()> {
        self.value(&value.into())?;
        self.literal("\n")
    }

    /// Writes the line that dates a listing.
    pub(crate) fn date(&mut self) -> io::Result<()> {
        self.line(self.style.date(self.now_ms))
    }

    pub fn headings<G>(&mut self, layout: &TableLayout<G>) -> io::Result<()> {
        self.cells(layout, layout.columns.iter().map(|column| column.field.heading.into()))
    }

    pub fn row<'v, G>(
        &mut self,
        layout: &TableLayout<G>,
        value: impl Fn(&'static G) -> CellValue<'v>,
    ) -> io::Result<()> {
        self.cells(layout, layout.getters().map(value))
    }

    /// Writes a padded value. A width of 0 fits the value.
    pub fn cell(
        &mut self,
        value: &CellValue,
        width: usize,
        right: bool,
        overflow: CellOverflow,
    ) -> io::Result<()> {
        let text = self.text(value);
        let length = text.chars().count();
        if length > width && width > 0 && overflow != CellOverflow::Spill {
            let mark = if overflow == CellOverflow::Mark { "+" } else { "" };
            self.literal(&text.chars().take(width - mark.len()).collect::<String>())?;
            return self.literal(mark);
        }
        let padding = width.saturating_sub(length);
        self.spaces(if right { padding } else { 0 })?;
        self.literal(&text)?;
        self.spaces(if right { 0 } else { padding })
    }

    /// Writes a value of a delimited row, guarded against being read as a spreadsheet formula.
    pub(crate) fn delimited(&mut self, value: &CellValue, delimiter: &str) -> io::Result<()> {
        match value {
            CellValue::Text(text) => self.literal(&without_formulas(&visible(text), delimiter)),
            _ => self.value(value),
        }
    }

    pub fn text<'v>(&self, value: &'v CellValue) -> Cow<'v, str> {
        match value {
            CellValue::Number(number) => number.to_string().into(),
            CellValue::Fraction(share) => {
                format!("{:.14}", f64::from(*share) / f64::from(u32::MAX)).into()
            }
            CellValue::Ranked(_, text) => visible(text.as_bytes()),
            CellValue::Id(.., text) => text.into(),
            CellValue::Time(time_ms) => self.style.time(*time_ms, self.now_ms).into(),
            CellValue::Compact(seconds) => duration::compact(*seconds).into(),
            CellValue::Padded(seconds) => duration::padded(*seconds).into(),
            CellValue::Hosts(hosts) => visible(hosts.0.as_bytes()),
            CellValue::Text(text) => visible(text),
        }
    }

    fn cells<'v, G>(
        &mut self,
        layout: &TableLayout<G>,
        values: impl Iterator<Item = CellValue<'v>>,
    ) -> io::Result<()> {
        self.literal(&layout.prefix)?;
        for (column, value) in layout.columns.iter().zip(values) {
            self.cell(&value, column.width, column.right, CellOverflow::Cut)?;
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
