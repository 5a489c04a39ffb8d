//! `muster manuals`: man pages and shell completions, from the tables that parse the options.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Args, CommandFactory};
use clap_complete::Shell;

const SHELLS: [(Shell, &str, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "", ""),
    (Shell::Zsh, "zsh/vendor-completions", "_", ""),
    (Shell::Fish, "fish/vendor_completions.d", "", ".fish"),
];

#[derive(Args)]
pub struct Manuals {
    /// A folder such as /usr/local/share
    share: PathBuf,
}

impl Manuals {
    pub fn run(self) -> Result<()> {
        let slurms = muster_commands::COMMANDS.iter().map(|command| (command.interface)());
        let mut all = slurms.chain([super::Command::command()]);
        let written = all.try_for_each(|command| write(&self.share, command));
        written.with_context(|| format!("cannot write to {}", self.share.display()))
    }
}

fn write(share: &Path, mut command: clap::Command) -> Result<()> {
    let (name, pages) = (command.get_name().to_owned(), share.join("man/man1"));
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
