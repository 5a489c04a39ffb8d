//! Jobs from submission to their end.

mod admission;
mod advice;
mod arrays;
mod control;
mod dependencies;
mod endings;
mod mail;
pub mod steps;
