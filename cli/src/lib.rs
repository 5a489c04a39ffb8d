//! The `muster` binary's own commands: the daemons' entry points, and the commands that run a cluster.
//!
//! `main.rs` looks for the name of one of Slurm's commands, which live in `muster-commands`, and passes
//! every other command line to [`main`]. That parses it into one of the `...Args` types, and calls its `run`.
//!
//! | Module | Commands |
//! |---|---|
//! | `daemon` | `controller`, `agent`, `confine`, `adopt` |
//! | `membership` | `init`, `token`, `join`, `revoke` |
//! | `health` | `status`, `leader`, `doctor` |
//! | `recovery` | `backup`, `restore`, `rebuild`, `repair` |
//! | `log` | `log`, `at`, `why`, `wait`, `whatif`, `web` |
//! | [`local`] | `up`, `down` |
//! | `shadow` | `shadow` |
//! | `config`, [`import`], `manuals`, `upgrade` | the command of that name |
//!
//! `host`, `output` and `request` hold what several commands share.

mod config;
mod daemon;
mod dispatch;
mod health;
mod host;
pub mod import;
pub mod local;
mod log;
mod manuals;
mod membership;
mod output;
mod recovery;
mod request;
mod shadow;
mod upgrade;

pub use dispatch::main;
