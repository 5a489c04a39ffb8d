//! Prints listings. A command has one table of [`FormatField`]s. It parses the user's format into a
//! [`TableLayout`], sorts its rows with a [`SortOrder`], and writes them with a [`TableWriter`].
//!
//! Each command decides how a field gets its [`CellValue`] from a row, so the types here are
//! generic over that getter, `G`. Nothing here reads the clock.

mod layout;
pub(crate) mod listing;
mod page;
mod sort;
mod sorted_lines;
mod style;
#[cfg(test)]
mod tests;
mod value;

pub use layout::{FormatTooLarge, MOST_COLUMNS, MOST_WIDTH, TableLayout};
pub use page::{CellOverflow, TableWriter};
pub use sort::SortOrder;
pub(crate) use sorted_lines::SortedLines;
pub use style::{MemoryUnits, TimeStyle};
pub use value::{BLANK, CellValue, NA, NULL};

pub struct FormatField<G> {
    /// The field's letter in `-o` and `-S`.
    pub letter: Option<char>,
    /// The field's names in `-O`, separated by spaces.
    pub names: &'static str,
    pub heading: &'static str,
    pub get: G,
}

fn by_letter<G>(fields: &[FormatField<G>], letter: char) -> Option<&FormatField<G>> {
    fields.iter().find(|field| field.letter == Some(letter))
}

fn by_name<'a, G>(fields: &'a [FormatField<G>], name: &str) -> Option<&'a FormatField<G>> {
    fields.iter().find(|field| field.names.split(' ').any(|known| known.eq_ignore_ascii_case(name)))
}
