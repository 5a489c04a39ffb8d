//! The files that jobs write, which the command reads by itself and with its caller's rights.

mod file;
mod logs;
mod paths;
mod printer;
mod tail;

pub use file::OutputFile;
pub use logs::LogsArgs;
pub use paths::{Stream, name_at_launch, script_file, task_file};
pub use tail::last_lines;
