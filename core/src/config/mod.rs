//! Reads `slurm.conf`. Each kind of line has one table of keys, which says what Muster does with each.

mod amend;
mod check;
mod cluster;
mod compare;
mod draft;
mod enforcement;
mod gres;
mod key;
mod node;
mod partition;
mod programs;
mod reader;
mod sharing;
mod source;
#[cfg(test)]
mod tests;
mod value;

use std::ffi::OsStr;
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use muster_proto::v1;

pub use amend::amend;
pub(crate) use check::ensure;
pub use check::{check, name};
pub use cluster::describe;
pub use compare::differences;
pub use enforcement::describe as describe_cgroups;
pub use node::threads;
pub use source::socket;

/// A file and all that it includes, together.
pub const FILE_BYTES: usize = 16 << 20;
pub const INCLUDE_DEPTH: usize = 10;
pub const INCLUDES: usize = 10_000;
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
    /// In the order of the file. What would be said twice is said once.
    pub notes: Vec<Note>,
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

/// A setting that was read and has no effect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Note {
    pub place: Place,
    pub kind: NoteKind,
    /// A key, or a key with the value that is meant.
    pub subject: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NoteKind {
    /// It concerns only Slurm's plumbing.
    NotNeeded,
    /// It would change what the cluster does.
    Unsupported,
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

/// Reads the file at `path`, the `gres.conf` and `cgroup.conf` beside it, and those that they include, through `read`.
pub fn parse(
    path: &Path,
    read: &mut dyn FnMut(&Path) -> io::Result<Vec<u8>>,
) -> Result<Parsed, ConfigError> {
    reader::Reader::new(path, read).finish()
}

/// Reads a configuration that has no other file beside it.
pub fn parse_alone(name: &str, text: &str) -> Result<Parsed, ConfigError> {
    parse(Path::new(name), &mut |path| {
        (path == Path::new(name)).then(|| text.into()).ok_or(io::ErrorKind::NotFound.into())
    })
}

impl Place {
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

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = match self.kind {
            NoteKind::NotNeeded => "is not needed",
            NoteKind::Unsupported if self.subject == "JobSubmitPlugins" => {
                "is not supported, and has no effect: name a program as SubmitFilter instead"
            }
            NoteKind::Unsupported => "is not supported yet, and has no effect",
        };
        write!(f, "{}: {} {verdict}", self.place, self.subject.escape_debug())
    }
}
