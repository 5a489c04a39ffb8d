//! A spool folder that holds only links to Muster's commands. It comes first in the `PATH` of
//! hooks, and of jobs that inherit no `PATH`, so that they do not reach an installed Slurm.

use std::fs::Permissions;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::machine::process::DEFAULT_PATH;

/// LBNL's node health check sets a `PATH` of its own, and takes its commands from these variables.
const NAMED_COMMANDS: [(&str, &str); 3] =
    [("SLURM_SCONTROL", "scontrol"), ("SLURM_SINFO", "sinfo"), ("SQUEUE_CMD", "squeue")];

#[derive(Clone, Debug, Default)]
pub struct CommandSymlinks(PathBuf);

impl CommandSymlinks {
    pub fn in_spool(spool: &Path) -> Self {
        Self(spool.join("bin"))
    }

    /// Links each name to the running binary. A link is replaced atomically, so running jobs never
    /// find it missing.
    pub fn link(&self, names: &[&str]) -> io::Result<()> {
        let program = std::env::current_exe()?;
        fs::create_dir_all(&self.0)?;
        fs::set_permissions(&self.0, Permissions::from_mode(0o755))?;
        let draft = self.0.join(".new");
        for link in names.iter().map(|name| self.0.join(name)) {
            if fs::read_link(&link).ok().as_ref() != Some(&program) {
                // A crash may have left the draft link behind.
                let _ = fs::remove_file(&draft);
                symlink(&program, &draft)?;
                fs::rename(&draft, link)?;
            }
        }
        Ok(())
    }

    /// Returns the variables with which a Prolog, an Epilog or a health check finds these commands.
    pub fn hook_variables(&self) -> impl Iterator<Item = (Vec<u8>, Vec<u8>)> {
        let path = |command| self.0.join(command).into_os_string().into_vec();
        let named = NAMED_COMMANDS.map(|(variable, command)| (variable.into(), path(command)));
        named.into_iter().chain([("PATH".into(), self.before(None))])
    }

    /// Returns a `PATH` of this folder followed by `rest`, or by the system's folders if `rest` is
    /// empty.
    pub fn before(&self, rest: Option<&[u8]>) -> Vec<u8> {
        let rest = rest.filter(|rest| !rest.is_empty()).unwrap_or(DEFAULT_PATH.as_bytes());
        [self.0.as_os_str().as_bytes(), b":", rest].concat()
    }
}
