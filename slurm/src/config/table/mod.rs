//! What the tables in `keys` are built from: rows, parsers of values, and rules for unbuilt settings.

pub mod key;
pub mod unbuilt;
pub mod value;
