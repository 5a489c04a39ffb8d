//! A folder in the spool that holds only Muster's commands. Hooks and jobs that get no `PATH` from their
//! submitter search it first, so that they do not reach a Slurm that is installed too.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::process::DEFAULT_PATH;

#[derive(Clone, Debug, Default)]
pub struct Commands(PathBuf);

impl Commands {
    pub fn in_spool(spool: &Path) -> Self {
        Self(spool.join("bin"))
    }

    /// A `PATH` of this folder and then `rest`, or the system's folders.
    pub fn before(&self, rest: Option<&[u8]>) -> Vec<u8> {
        let rest = rest.filter(|rest| !rest.is_empty()).unwrap_or(DEFAULT_PATH.as_bytes());
        [self.0.as_os_str().as_bytes(), b":", rest].concat()
    }
}
