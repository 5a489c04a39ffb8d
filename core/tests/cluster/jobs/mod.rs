//! Jobs from submission to their end.

mod admission;
mod advice;
mod arrays;
mod control;
mod cron;
mod dependencies;
mod endings;
mod expedite;
mod gpus;
mod mail;
mod no_kill;
mod postmortem;
mod programs;
pub mod steps;
