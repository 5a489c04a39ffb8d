//! `muster at`: one of the usual commands, as of a past moment.

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Args;
use muster_audit::source::Source;
use muster_audit::when;
use muster_client::block_on;
use muster_client::console::Exit;
use muster_commands::COMMANDS;
use muster_proto::v1::Moment;

use crate::admin;

/// Slurm's commands that have something to show, and Muster's own.
const SLURMS: [&str; 9] =
    ["sacct", "sacctmgr", "scontrol", "seff", "sinfo", "sprio", "squeue", "sreport", "sshare"];
const OWN: &str = "why";

#[derive(Args)]
pub struct At {
    #[command(flatten)]
    source: Source,
    /// A time as sacct takes it, '#INDEX' (in quotes, for the shell's sake), or end
    #[arg(value_parser = when::moment)]
    when: Moment,
    /// squeue, sinfo, sacct, sshare, sprio, sreport, seff, scontrol show, sacctmgr show or why, with its arguments
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<OsString>,
}

impl At {
    pub fn run(self) -> Result<ExitCode, Exit> {
        let name = &self.command[0];
        let slurms = COMMANDS.iter().find(|it| name == it.name && SLURMS.contains(&it.name));
        if slurms.is_none() && name != OWN {
            let (name, known) = (name.display(), SLURMS.join(", "));
            return Err(Exit::error(format_args!(
                "{name} cannot be run in the past; these can: {known} and {OWN}"
            )));
        }
        block_on(self.source.travel(self.when))?;
        Ok(match slurms {
            Some(found) => (found.main)(self.command),
            None => {
                admin::main([muster_audit::NAME.into()].into_iter().chain(self.command).collect())
            }
        })
    }
}
