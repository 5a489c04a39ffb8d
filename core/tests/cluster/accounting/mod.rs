//! Associations, limits, rights and privacy.

mod credits;
mod deleted;
pub mod directory;
mod goodput;
mod import;
mod limits;
mod privacy;
mod quota;
mod rights;
