//! The core as a whole: commands and reports go in, and the state that results is looked at.

mod admission;
mod endings;
mod log;
mod scheduling;
mod sessions;
mod steps;
mod world;
