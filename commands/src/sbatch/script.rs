//! Reads the batch script, and refuses a script that a node could not run.

use std::borrow::Cow;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use muster_client::console::Exit;
use muster_slurm::limits::SCRIPT_BYTES;

use super::NAME;
use crate::job::read_file;

#[derive(Debug)]
pub struct BatchScript {
    pub origin: ScriptOrigin,
    pub text: Vec<u8>,
    pub arguments: Vec<OsString>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum ScriptOrigin {
    File(PathBuf),
    Stdin,
    Wrap,
}

impl BatchScript {
    pub(crate) fn wrapping(line: &OsStr) -> Self {
        let text = [b"#!/bin/sh\n# Made by sbatch --wrap.\n\n", line.as_bytes(), b"\n"].concat();
        Self { origin: ScriptOrigin::Wrap, text, arguments: Vec::new() }
    }

    pub(crate) fn from_stdin() -> Result<Self, Exit> {
        Self::read(ScriptOrigin::Stdin, io::stdin())
    }

    pub(crate) fn from_file(path: &Path, arguments: &[&OsStr]) -> Result<Self, Exit> {
        let unopened = |error| {
            Exit::error(format_args!("Unable to open file {}", path.display())).and_advice(error)
        };
        let script =
            Self::read(ScriptOrigin::File(path.into()), File::open(path).map_err(unopened)?)?;
        Ok(Self { arguments: arguments.iter().map(OsString::from).collect(), ..script })
    }

    pub fn read(origin: ScriptOrigin, file: impl Read) -> Result<Self, Exit> {
        let text = read_file(file, SCRIPT_BYTES).map_err(|error| {
            Exit::error(format_args!("Unable to read the batch script: {error}"))
        })?;
        match fault(&text) {
            Some(lines) => Err(lines.iter().fold(Exit::silent(1), Exit::and_error)),
            None => Ok(Self { origin, text, arguments: Vec::new() }),
        }
    }

    pub fn path(&self) -> Option<&Path> {
        match &self.origin {
            ScriptOrigin::File(path) => Some(path),
            ScriptOrigin::Stdin | ScriptOrigin::Wrap => None,
        }
    }

    pub(crate) fn job_name(&self) -> Cow<'_, str> {
        match &self.origin {
            ScriptOrigin::File(path) => path.file_name().unwrap_or_default().to_string_lossy(),
            ScriptOrigin::Stdin => NAME.into(),
            ScriptOrigin::Wrap => "wrap".into(),
        }
    }
}

/// The lines of the message that refuses `text`.
fn fault(text: &[u8]) -> Option<&'static [&'static str]> {
    Some(match text {
        [] => &["Batch script is empty!"],
        [0xef, 0xbb, 0xbf, ..] => &[
            "Batch script begins with a byte-order mark, which hides its #! line. Save it as UTF-8 without one.",
        ],
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => &[
            "Batch script begins with the byte-order mark of UTF-16. Save it as UTF-8 without one.",
        ],
        _ if text.trim_ascii().is_empty() => &["Batch script contains only whitespace!"],
        _ if !text.starts_with(b"#!") => &[
            "This does not look like a batch script.  The first",
            "line must start with #! followed by the path to an interpreter.",
            "For instance: #!/bin/sh",
        ],
        _ if text.contains(&0) => {
            &["The Slurm controller does not allow scripts that", "contain a NULL character '\\0'."]
        }
        _ if text.windows(2).any(|pair| pair == b"\r\n") => &[
            "Batch script contains DOS line breaks (\\r\\n)",
            "instead of expected UNIX line breaks (\\n).",
        ],
        _ if text.iter().take_while(|&&byte| byte != b'\n').any(|&byte| byte == b'\r') => &[
            "Batch script contains old Mac line breaks (\\r)",
            "instead of expected UNIX line breaks (\\n).",
        ],
        _ => return None,
    })
}
