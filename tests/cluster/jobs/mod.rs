//! What users run: jobs, arrays, steps, and what they get.

pub mod arrays;
pub mod batch;
pub mod components;
pub mod containers;
pub mod enforcement;
pub mod gpu_use;
pub mod gpus;
pub mod json;
pub mod kindness;
pub mod launch;
pub mod postmortem;
pub mod private_dirs;
pub mod steps;
pub mod steps_files;
pub mod steps_login;
pub mod steps_mpi;
pub mod steps_terminal;
pub mod survival;
pub mod topology;
pub mod variables;
pub mod x11;
