//! The core as a whole: commands and reports go in, and the state that results is looked at.

mod admission;
mod advice;
mod arrays;
mod backfill;
mod control;
mod deleted;
mod dependencies;
mod directory;
mod endings;
mod explanations;
mod import;
mod limits;
mod log;
mod mail;
mod model;
mod partitions;
mod placement;
mod preemption;
mod priority;
mod privacy;
mod reservations;
mod rights;
mod scheduling;
mod sessions;
mod steps;
mod world;
