//! Runs a site's `job_submit.lua`, in a process that the leading controller starts and keeps.
//!
//! [`serve`] is that process, and `lua.proto` has what it reads and writes. [`check`] serves
//! `muster config check`. A module imports only from the rows below its own:
//!
//! | Modules | Job |
//! |---|---|
//! | `process`, `check` | the process's input and output; what can be said of a script without running it |
//! | `script` | the Lua state, with `prelude.lua`, and one call of the script |
//! | `submission`, `update` | a request as `job_desc`, and the script's writes as changes to it |
//! | `job_desc`, `records` | the values that a script reads and writes; `job_rec` and partitions |
//! | `fields`, `tres` | one row for each field of `job_desc`; the texts for GPUs and other resources |
//! | `value` | a field's value, and Slurm's numbers for "not set" |

mod check;
mod fields;
mod job_desc;
mod process;
mod records;
mod script;
mod submission;
#[cfg(test)]
mod tests;
mod tres;
mod update;
mod value;

pub use check::{ScriptFindings, check};
pub use process::serve;
