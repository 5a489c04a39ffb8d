//! Which job starts, when and where.

mod backfill;
mod choices;
mod components;
mod explanations;
mod factors;
mod model;
mod overrun;
mod parameters;
mod partitions;
mod placement;
mod preemption;
mod priority;
mod reservations;
mod scheduling;
mod topology;
