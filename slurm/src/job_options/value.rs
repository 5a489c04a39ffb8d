//! What the parser of a job option receives, and the error that it may return.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::fmt::Display;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use jiff::ZonedDateTime;

/// The exit status with which Slurm's commands refuse most bad options.
pub const MISUSE: u8 = 255;

/// What a parser may ask of the command that runs it. The table itself does no I/O.
pub struct CommandEnvironment {
    pub now: fn() -> ZonedDateTime,
    /// Resolves a path against the current directory.
    pub absolute: fn(&Path) -> io::Result<PathBuf>,
    /// A variable's value, which is empty if it is not set.
    pub variable: fn(&str) -> String,
}

/// The argument of an option, or the value of a key of `scontrol update`.
#[derive(Clone, Copy)]
pub struct OptionInput<'a> {
    /// The option's long name, or the key.
    pub option: &'static str,
    /// An argument that was not given reads as empty.
    pub given: Option<&'a OsStr>,
    pub environment: &'a CommandEnvironment,
}

impl<'a> OptionInput<'a> {
    pub fn os(self) -> &'a OsStr {
        self.given.unwrap_or_default()
    }

    pub fn bytes(self) -> &'a [u8] {
        self.os().as_bytes()
    }

    /// Bytes that are not UTF-8 become U+FFFD.
    pub fn text(self) -> Cow<'a, str> {
        self.os().to_string_lossy()
    }

    /// Slurm's usual refusal of a bad value.
    pub fn invalid(self, advice: impl Display) -> OptionError {
        OptionError::misuse(format_args!("Invalid --{} specification", self.option)).advise(advice)
    }
}

/// The refusal of an option's value, with Slurm's message and exit status.
#[derive(Debug, PartialEq, Eq)]
pub struct OptionError {
    pub message: String,
    /// A hint that is shown only on a terminal.
    pub advice: Option<String>,
    pub status: u8,
}

impl OptionError {
    /// An error with exit status 1.
    pub fn new(message: impl Display) -> Self {
        Self { message: message.to_string(), advice: None, status: 1 }
    }

    pub fn misuse(message: impl Display) -> Self {
        Self { status: MISUSE, ..Self::new(message) }
    }

    pub fn advise(self, advice: impl Display) -> Self {
        Self { advice: Some(advice.to_string()), ..self }
    }
}
