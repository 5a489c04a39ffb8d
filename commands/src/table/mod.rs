//! The engine behind every listing: a table of fields, a layout chosen from it, a sort and a page.
//!
//! A command has one table of [`Field`]s. How a field gets its [`Value`] from a row is the command's
//! own affair, so everything here is generic over that getter, `G`. Nothing here reads the clock.

mod layout;
mod page;
mod sort;
mod style;
#[cfg(test)]
mod tests;
mod value;

pub use layout::{Layout, MOST_COLUMNS, MOST_WIDTH, TooLarge};
pub use page::{Overflow, Page};
pub use sort::Order;
pub use style::{Style, Units};
pub use value::{BLANK, NA, NULL, Value};

pub struct Field<G> {
    /// Its type in `-o` and `-S`.
    pub letter: Option<char>,
    /// Its names in `-O`, with spaces between.
    pub names: &'static str,
    pub heading: &'static str,
    pub get: G,
}

fn by_letter<G>(fields: &[Field<G>], letter: char) -> Option<&Field<G>> {
    fields.iter().find(|field| field.letter == Some(letter))
}

fn by_name<'a, G>(fields: &'a [Field<G>], name: &str) -> Option<&'a Field<G>> {
    fields.iter().find(|field| field.names.split(' ').any(|known| known.eq_ignore_ascii_case(name)))
}
