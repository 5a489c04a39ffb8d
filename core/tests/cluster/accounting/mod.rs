//! Associations, limits, rights and privacy.

mod deleted;
pub mod directory;
mod import;
mod limits;
mod privacy;
mod quota;
mod rights;
