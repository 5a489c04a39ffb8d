//! A folder in the spool that holds only Muster's commands. Hooks and jobs that get no `PATH` from their
//! submitter search it first, so that they do not reach a Slurm that is installed too.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use crate::process::DEFAULT_PATH;

/// LBNL's node health check sets a `PATH` of its own, and takes its commands from these variables.
const NAMED_COMMANDS: [(&str, &str); 3] =
    [("SLURM_SCONTROL", "scontrol"), ("SLURM_SINFO", "sinfo"), ("SQUEUE_CMD", "squeue")];

#[derive(Clone, Debug, Default)]
pub struct Commands(PathBuf);

impl Commands {
    pub fn in_spool(spool: &Path) -> Self {
        Self(spool.join("bin"))
    }

    /// Points each name at the running program. Jobs of an earlier agent never find a name missing.
    pub fn link(&self, names: &[&str]) -> io::Result<()> {
        let program = std::env::current_exe()?;
        fs::create_dir_all(&self.0)?;
        fs::set_permissions(&self.0, Permissions::from_mode(0o755))?;
        let draft = self.0.join(".new");
        for link in names.iter().map(|name| self.0.join(name)) {
            if fs::read_link(&link).ok().as_ref() != Some(&program) {
                // A crash may have left it.
                let _ = fs::remove_file(&draft);
                symlink(&program, &draft)?;
                fs::rename(&draft, link)?;
            }
        }
        Ok(())
    }

    /// What a program that the agent's user runs for the site needs to reach these commands.
    pub fn hook_variables(&self) -> impl Iterator<Item = (Vec<u8>, Vec<u8>)> {
        let path = |command| self.0.join(command).into_os_string().into_vec();
        let named = NAMED_COMMANDS.map(|(variable, command)| (variable.into(), path(command)));
        named.into_iter().chain([("PATH".into(), self.before(None))])
    }

    /// A `PATH` of this folder and then `rest`, or the system's folders.
    pub fn before(&self, rest: Option<&[u8]>) -> Vec<u8> {
        let rest = rest.filter(|rest| !rest.is_empty()).unwrap_or(DEFAULT_PATH.as_bytes());
        [self.0.as_os_str().as_bytes(), b":", rest].concat()
    }
}
