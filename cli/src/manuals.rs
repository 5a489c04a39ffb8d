//! `muster manuals`: man pages and shell completions, from the tables that parse the options.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use clap_complete::Shell;

const SHELLS: [(Shell, &str, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "", ""),
    (Shell::Zsh, "zsh/vendor-completions", "_", ""),
    (Shell::Fish, "fish/vendor_completions.d", "", ".fish"),
];

#[derive(Args)]
pub struct ManualsArgs {
    /// A folder such as /usr/local/share
    share: PathBuf,
}

impl ManualsArgs {
    /// `muster` is the command line of `muster` itself, whose pages are written after Slurm's.
    pub fn run(self, muster: clap::Command) -> Result<()> {
        let slurm_commands = muster_commands::COMMANDS.iter().map(|command| (command.interface)());
        let mut all = slurm_commands.chain([muster]);
        let written = all.try_for_each(|command| write(&self.share, command));
        written.with_context(|| format!("cannot write to {}", self.share.display()))
    }
}

fn write(share: &Path, mut command: clap::Command) -> Result<()> {
    let name = command.get_name().to_owned();
    let pages = share.join("man/man1");
    fs::create_dir_all(&pages)?;
    clap_mangen::generate_to(command.clone(), pages)?;
    for (shell, folder, before, after) in SHELLS {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command, &name, &mut script);
        fs::create_dir_all(share.join(folder))?;
        fs::write(share.join(format!("{folder}/{before}{name}{after}")), script)?;
    }
    Ok(())
}
