//! Jobs from submission to their end.

mod admission;
mod advice;
mod arrays;
mod control;
mod cron;
mod dependencies;
mod endings;
mod gpus;
mod mail;
mod postmortem;
mod programs;
pub mod steps;
