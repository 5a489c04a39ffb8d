//! The core as a whole: commands and reports go in, and the state that results is looked at.

mod accounting;
mod costs;
mod fairness;
mod jobs;
mod log;
mod nodes;
mod power;
mod rehearsal;
mod scheduler;
mod sessions;
mod suspects;
mod trust;
mod undo;
mod world;
