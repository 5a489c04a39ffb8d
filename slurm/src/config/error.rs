//! Errors in configuration files, and the file and line that an error or a note refers to.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

/// A line of a configuration file, counted from 1. Line 0 stands for the whole file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileLine {
    pub file: Arc<Path>,
    pub line: usize,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {cause}")]
pub struct ConfigError {
    pub place: FileLine,
    pub cause: String,
}

impl FileLine {
    pub fn whole(file: &Path) -> Self {
        Self { file: file.into(), line: 0 }
    }

    pub(super) fn error(&self, cause: impl fmt::Display) -> ConfigError {
        ConfigError { place: self.clone(), cause: cause.to_string() }
    }
}

impl fmt::Display for FileLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            0 => write!(f, "{}", self.file.display()),
            line => write!(f, "{}:{line}", self.file.display()),
        }
    }
}
