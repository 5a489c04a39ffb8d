//! The commands that found a cluster, admit hosts to it and remove them.

pub mod init;
pub mod join;
pub mod token;
