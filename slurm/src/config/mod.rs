//! Reads `slurm.conf`. Each kind of line has one table of keys, which says what Muster does with each.

mod address;
mod amend;
mod check;
mod cluster;
mod compare;
mod database;
mod draft;
mod enforcement;
mod gres;
mod keep;
mod key;
mod losses;
mod members;
mod node;
mod notes;
mod partition;
mod plugstack;
mod programs;
mod reader;
mod sharing;
mod source;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod tests_losses;
mod unbuilt;
mod value;

use std::ffi::OsStr;
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

pub use address::{node_addr, node_hostname};
pub use amend::amend;
pub(crate) use check::ensure;
pub use check::{check, name};
pub use cluster::describe;
pub use compare::differences;
pub use enforcement::{describe as describe_cgroups, enforced, turned_off};
pub use keep::keep_partitions;
use muster_proto::v1;
pub use node::{available_features, threads};
pub use notes::{Note, NoteKind};
pub use programs::named_programs;
pub use source::socket;

/// A file and all that it includes, together.
pub const FILE_BYTES: usize = 16 << 20;
pub const INCLUDE_DEPTH: usize = 10;
pub const INCLUDES: usize = 10_000;
/// After so many errors, no more is read.
pub const ERRORS: usize = 100;
/// The nodes of all partitions and node sets, added up.
pub const MEMBERSHIPS: usize = 500_000;
/// Of `Prolog`, and of `Epilog`.
pub const HOOK_LINES: usize = 64;
pub const NODE_FEATURES: usize = 64;
pub const NODE_GPU_MODELS: usize = 8;
/// Unless the configuration says otherwise.
pub const CERTIFICATE_LIFETIME: Duration = Duration::from_hours(90 * 24);
const CERTIFICATE_LIFETIMES_S: RangeInclusive<u64> = 60..=3650 * 86_400;

#[derive(Debug, PartialEq)]
pub struct Parsed {
    pub config: v1::Config,
    /// From `MusterSocket`.
    pub socket: Option<PathBuf>,
    /// In the order of the files. If there are any, `config` is incomplete.
    pub errors: Vec<ConfigError>,
    /// Worst first. What would be said twice is said once.
    pub notes: Vec<Note>,
    /// Which of the settings decide what is enforced.
    pub enforced_by: &'static str,
    /// Each key that acts, where it first comes.
    pub supported: Vec<(Place, String)>,
}

/// A line of a file, counted from 1, or with 0 the file as a whole.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    pub file: Arc<Path>,
    pub line: usize,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {cause}")]
pub struct ConfigError {
    pub place: Place,
    pub cause: String,
}

/// How the files are reached.
pub struct Files<'a> {
    pub read: &'a mut dyn FnMut(&Path) -> io::Result<Vec<u8>>,
    /// The paths that match a pattern.
    pub glob: &'a dyn Fn(&Path) -> Vec<PathBuf>,
}

/// How long the certificates last that are issued under this configuration, which may be an empty one.
pub fn certificate_lifetime(config: &v1::Config) -> Duration {
    Some(config.certificate_lifetime_s)
        .filter(|seconds| *seconds > 0)
        .map_or(CERTIFICATE_LIFETIME, Duration::from_secs)
}

/// The file that this configuration was read from, on the host where it was applied.
pub fn source(config: &v1::Config) -> Option<&Path> {
    (!config.source.is_empty()).then(|| Path::new(OsStr::from_bytes(&config.source)))
}

/// Records that the configuration was read from the file at `path`, which is absolute, and finds each
/// `Prolog` and `Epilog` that has a relative path beside it.
pub fn set_source(config: &mut v1::Config, path: &Path) {
    config.source = path.as_os_str().as_bytes().to_vec().into();
    config.ignored.get_or_insert_default();
    let Some(hooks) = &mut config.hooks else { return };
    let first = [&mut hooks.prolog, &mut hooks.epilog].into_iter();
    let all = first.chain(&mut hooks.more_prologs).chain(&mut hooks.more_epilogs);
    for hook in all.filter(|hook| !hook.is_empty()) {
        *hook = source::beside(path, hook.as_bytes()).to_string_lossy().into_owned();
    }
}

/// Reads the file at `path`, the `gres.conf`, `cgroup.conf`, `slurmdbd.conf` and `plugstack.conf` beside it,
/// and those that they include. The result has all that is wrong with them.
pub fn inspect<'a>(path: &'a Path, files: Files<'a>) -> Parsed {
    reader::Reader::new(path, files).finish()
}

/// As [`inspect`], but a configuration that would be refused gives its worst fault.
pub fn parse(
    path: &Path,
    read: &mut dyn FnMut(&Path) -> io::Result<Vec<u8>>,
) -> Result<Parsed, ConfigError> {
    let mut parsed = inspect(path, Files { read, glob: &|_| Vec::new() });
    if !parsed.errors.is_empty() {
        return Err(parsed.errors.swap_remove(0));
    }
    let refusal = parsed.refused().next().map(|note| note.place.error(note.verdict()));
    refusal.map_or(Ok(parsed), Err)
}

/// Reads a configuration that has no other file beside it.
pub fn parse_alone(name: &str, text: &str) -> Result<Parsed, ConfigError> {
    parse(Path::new(name), &mut |path| {
        (path == Path::new(name)).then(|| text.into()).ok_or(io::ErrorKind::NotFound.into())
    })
}

impl Parsed {
    /// The settings that refuse the file, until `MusterIgnore` names them.
    pub fn refused(&self) -> impl Iterator<Item = &Note> {
        self.notes.iter().filter(|note| note.kind == NoteKind::Refused)
    }
}

impl Place {
    pub fn whole(file: &Path) -> Self {
        Self { file: file.into(), line: 0 }
    }

    fn error(&self, cause: impl fmt::Display) -> ConfigError {
        ConfigError { place: self.clone(), cause: cause.to_string() }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            0 => write!(f, "{}", self.file.display()),
            line => write!(f, "{}:{line}", self.file.display()),
        }
    }
}
