//! The commands that found a cluster, admit hosts to it, list them and remove them.

pub mod init;
pub mod join;
pub mod listing;
pub mod token;
