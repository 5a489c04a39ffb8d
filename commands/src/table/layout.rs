//! The format strings of `squeue` and `sinfo`: `-o '%.18i %j'` and `-O jobid:.18,name`.
//!
//! As in Slurm, an unknown field is reported and does not stop the listing.

use super::{Field, by_letter, by_name};

pub const MOST_COLUMNS: usize = 1024;
pub const MOST_WIDTH: usize = 65_536;
/// Of an `-O` field without a colon.
const NAMED_WIDTH: usize = 20;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TooLarge {
    #[error("a format may have at most {MOST_COLUMNS} fields")]
    Columns,
    #[error("a field may be at most {MOST_WIDTH} characters wide")]
    Width,
}

pub struct Layout<G: 'static> {
    pub(super) prefix: String,
    pub columns: Vec<Column<G>>,
    /// The letters or names that are no field.
    pub unknown: Vec<String>,
}

pub struct Column<G: 'static> {
    pub field: &'static Field<G>,
    /// 0 is as wide as the value.
    pub width: usize,
    pub right: bool,
    pub suffix: String,
}

impl<G> Layout<G> {
    /// Reads `%[[.]size]type[suffix]`, over and over.
    pub fn from_letters(format: &str, fields: &'static [Field<G>]) -> Result<Self, TooLarge> {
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
                layout.push(Column { field, width, right, suffix: rest.as_str().into() })?;
            } else {
                layout.unknown.push(letter.map(String::from).unwrap_or_default());
                let text = layout.columns.last_mut().map_or(&mut layout.prefix, |c| &mut c.suffix);
                text.extend(["%", token]);
            }
        }
        Ok(layout)
    }

    /// Reads a list of `type[:[.][size][suffix]]`.
    pub fn from_names(format: &str, fields: &'static [Field<G>]) -> Result<Self, TooLarge> {
        let mut layout = Self::new("");
        for token in format.split(',').filter(|token| !token.is_empty()) {
            let (name, (right, width, suffix)) = match token.split_once(':') {
                Some((name, rest)) => (name, size(rest)?),
                None => (token, (false, NAMED_WIDTH, "")),
            };
            match by_name(fields, name) {
                Some(field) => {
                    layout.push(Column { field, width, right, suffix: suffix.into() })?
                }
                None if name.eq_ignore_ascii_case("all") => layout.push_all(fields)?,
                None => layout.unknown.push(name.into()),
            }
        }
        Ok(layout)
    }

    pub fn getters(&self) -> impl Iterator<Item = &'static G> {
        self.columns.iter().map(|column| &column.field.get)
    }

    /// Makes the columns of one field at least so wide, unless they have no width.
    pub fn widen(&mut self, letter: char, width: usize) {
        for column in &mut self.columns {
            if column.field.letter == Some(letter) && column.width > 0 {
                column.width = column.width.max(width);
            }
        }
    }

    fn new(prefix: &str) -> Self {
        Self { prefix: prefix.into(), columns: Vec::new(), unknown: Vec::new() }
    }

    fn push(&mut self, column: Column<G>) -> Result<(), TooLarge> {
        if self.columns.len() == MOST_COLUMNS {
            return Err(TooLarge::Columns);
        }
        self.columns.push(column);
        Ok(())
    }

    /// Every field that has a letter, with bars between.
    fn push_all(&mut self, fields: &'static [Field<G>]) -> Result<(), TooLarge> {
        let letters = ('a'..='z').chain('A'..='Z');
        let mut lettered = letters.filter_map(|letter| by_letter(fields, letter)).peekable();
        while let Some(field) = lettered.next() {
            let suffix = if lettered.peek().is_some() { "|" } else { "" };
            self.push(Column { field, width: 0, right: false, suffix: suffix.into() })?;
        }
        Ok(())
    }
}

/// Splits `[.][size]` off the front of `text`.
fn size(text: &str) -> Result<(bool, usize, &str), TooLarge> {
    let (right, text) = text.strip_prefix('.').map_or((false, text), |rest| (true, rest));
    let (digits, rest) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    let width = if digits.is_empty() { Some(0) } else { digits.parse().ok() };
    Ok((right, width.filter(|&width| width <= MOST_WIDTH).ok_or(TooLarge::Width)?, rest))
}
