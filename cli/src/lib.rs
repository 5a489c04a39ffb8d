//! A batch scheduler that answers to Slurm's commands and survives the loss of a controller.

pub mod admin;
pub mod import;
pub mod local;
