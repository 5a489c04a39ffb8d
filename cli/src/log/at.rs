//! `muster at`: one of the usual commands, as of a past moment.

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Args;
use muster_audit::{LogSource, log_time};
use muster_client::block_on;
use muster_client::console::Exit;
use muster_commands::COMMANDS;
use muster_proto::v1::Moment;

/// The Slurm commands that can read the past.
const SLURM_COMMANDS: [&str; 9] =
    ["sacct", "sacctmgr", "scontrol", "seff", "sinfo", "sprio", "squeue", "sreport", "sshare"];
/// The `muster` commands that can read the past.
const MUSTER_COMMANDS: [&str; 2] = ["suspects", "why"];

#[derive(Args)]
pub struct AtArgs {
    #[command(flatten)]
    source: LogSource,
    /// A time as sacct takes it, '#INDEX' (in quotes, for the shell's sake), or end
    #[arg(value_parser = log_time::moment)]
    when: Moment,
    /// squeue, sinfo, sacct, sshare, sprio, sreport, seff, scontrol show, sacctmgr show, suspects or why, with its arguments
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<OsString>,
}

impl AtArgs {
    /// `run_muster` is the dispatcher of `muster`, and is called for its own commands.
    pub fn run(self, run_muster: fn(Vec<OsString>) -> ExitCode) -> Result<ExitCode, Exit> {
        let name = &self.command[0];
        let slurm_command = COMMANDS
            .iter()
            .find(|command| name == command.name && SLURM_COMMANDS.contains(&command.name));
        if slurm_command.is_none() && !MUSTER_COMMANDS.iter().any(|own| name == *own) {
            let name = name.display();
            let known = SLURM_COMMANDS.join(", ");
            return Err(Exit::error(format_args!(
                "{name} cannot be run in the past; these can: {known}, {}",
                MUSTER_COMMANDS.join(" and ")
            )));
        }
        block_on(self.source.read_as_of(self.when))?;
        Ok(match slurm_command {
            Some(found) => (found.main)(self.command),
            None => run_muster(
                [muster_audit::PROGRAM_NAME.into()].into_iter().chain(self.command).collect(),
            ),
        })
    }
}
