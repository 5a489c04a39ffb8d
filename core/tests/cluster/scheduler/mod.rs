//! Which job starts, when and where.

mod backfill;
mod explanations;
mod model;
mod partitions;
mod placement;
mod preemption;
mod priority;
mod reservations;
mod scheduling;
