//! Writes to standard output and to files.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};

/// Unlike `print!`, returns an error if standard output is closed.
pub(crate) fn print(text: impl AsRef<str>) -> Result<()> {
    Ok(io::stdout().write_all(text.as_ref().as_bytes())?)
}

/// Replaces a file atomically: readers see the old file or the whole new one, even after a power cut.
pub(crate) fn replace_file(path: &Path, write: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    let new = path.with_extension("new");
    write(&new)
        .and_then(|()| File::open(&new)?.sync_all())
        .and_then(|()| fs::rename(&new, path))
        .with_context(|| format!("cannot write {}", path.display()))
}
