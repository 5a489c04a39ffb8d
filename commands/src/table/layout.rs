//! The format strings of `squeue` and `sinfo`: `-o '%.18i %j'` and `-O jobid:.18,name`.
//!
//! As in Slurm, an unknown field is reported and does not stop the listing.

use super::{FormatField, by_letter, by_name};

pub const MOST_COLUMNS: usize = 1024;
pub const MOST_WIDTH: usize = 65_536;
/// The width of an `-O` field that has no colon.
const NAMED_WIDTH: usize = 20;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormatTooLarge {
    #[error("a format may have at most {MOST_COLUMNS} fields")]
    Columns,
    #[error("a field may be at most {MOST_WIDTH} characters wide")]
    Width,
}

/// The columns that a format string chose, in order.
pub struct TableLayout<G: 'static> {
    pub(super) prefix: String,
    pub columns: Vec<TableColumn<G>>,
    /// The letters or names that match no field.
    pub unknown: Vec<String>,
}

pub struct TableColumn<G: 'static> {
    pub field: &'static FormatField<G>,
    /// A width of 0 fits the value.
    pub width: usize,
    pub right: bool,
    pub suffix: String,
}

impl<G> TableLayout<G> {
    /// Parses a sequence of `%[[.]size]type[suffix]`.
    pub(crate) fn from_letters(
        format: &str,
        fields: &'static [FormatField<G>],
    ) -> Result<Self, FormatTooLarge> {
        let mut tokens = format.split('%');
        let mut layout = Self::new(tokens.next().unwrap_or_default());
        for token in tokens.filter(|token| !token.is_empty()) {
            if token.eq_ignore_ascii_case("all") {
                layout.push_all(fields)?;
                continue;
            }
            let (right, width, rest) = size(token)?;
            let mut rest = rest.chars();
            let letter = rest.next();
            if let Some(field) = letter.and_then(|letter| by_letter(fields, letter)) {
                layout.push(TableColumn { field, width, right, suffix: rest.as_str().into() })?;
            } else {
                layout.unknown.push(letter.map(String::from).unwrap_or_default());
                let text = layout.columns.last_mut().map_or(&mut layout.prefix, |c| &mut c.suffix);
                text.extend(["%", token]);
            }
        }
        Ok(layout)
    }

    /// Reads a list of `type[:[.][size][suffix]]`.
    pub(crate) fn from_names(
        format: &str,
        fields: &'static [FormatField<G>],
    ) -> Result<Self, FormatTooLarge> {
        let mut layout = Self::new("");
        for token in format.split(',').filter(|token| !token.is_empty()) {
            let (name, (right, width, suffix)) = match token.split_once(':') {
                Some((name, rest)) => (name, size(rest)?),
                None => (token, (false, NAMED_WIDTH, "")),
            };
            match by_name(fields, name) {
                Some(field) => {
                    layout.push(TableColumn { field, width, right, suffix: suffix.into() })?
                }
                None if name.eq_ignore_ascii_case("all") => layout.push_all(fields)?,
                None => layout.unknown.push(name.into()),
            }
        }
        Ok(layout)
    }

    pub(crate) fn getters(&self) -> impl Iterator<Item = &'static G> {
        self.columns.iter().map(|column| &column.field.get)
    }

    /// Widens the columns of one field to at least `width`, except those that have no fixed width.
    pub(crate) fn widen(&mut self, letter: char, width: usize) {
        for column in &mut self.columns {
            if column.field.letter == Some(letter) && column.width > 0 {
                column.width = column.width.max(width);
            }
        }
    }

    fn new(prefix: &str) -> Self {
        Self { prefix: prefix.into(), columns: Vec::new(), unknown: Vec::new() }
    }

    fn push(&mut self, column: TableColumn<G>) -> Result<(), FormatTooLarge> {
        debug_assert!(self.columns.len() <= MOST_COLUMNS);
        if self.columns.len() == MOST_COLUMNS {
            return Err(FormatTooLarge::Columns);
        }
        self.columns.push(column);
        Ok(())
    }

    /// Adds every field that has a letter, with bars between them.
    fn push_all(&mut self, fields: &'static [FormatField<G>]) -> Result<(), FormatTooLarge> {
        let letters = ('a'..='z').chain('A'..='Z');
        let mut lettered = letters.filter_map(|letter| by_letter(fields, letter)).peekable();
        while let Some(field) = lettered.next() {
            let suffix = if lettered.peek().is_some() { "|" } else { "" };
            self.push(TableColumn { field, width: 0, right: false, suffix: suffix.into() })?;
        }
        Ok(())
    }
}

/// Splits `[.][size]` off the front of `text`.
fn size(text: &str) -> Result<(bool, usize, &str), FormatTooLarge> {
    let (right, text) = text.strip_prefix('.').map_or((false, text), |rest| (true, rest));
    let (digits, rest) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    let width = if digits.is_empty() { Some(0) } else { digits.parse().ok() };
    Ok((right, width.filter(|&width| width <= MOST_WIDTH).ok_or(FormatTooLarge::Width)?, rest))
}
