//! Prints files as they grow, each byte once, and starts a file again if it was truncated.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use muster_client::console::{self, Exit};
use muster_client::visible::visible;

use super::file::OutputFile;
use crate::PROGRAM_NAME;

const CHUNK_BYTES: u64 = 64 << 10;
/// A file counts as rewritten once this many bytes before the offset differ from those printed.
const SEAM_BYTES: usize = 256;

#[derive(Default)]
pub struct FilePrinter {
    /// Whether a file's text is preceded by its path, as `tail` does for several files.
    pub names_files: bool,
    positions: BTreeMap<PathBuf, Position>,
    last_printed: Option<PathBuf>,
    is_within_line: bool,
}

#[derive(Default)]
struct Position {
    offset: u64,
    /// The bytes just before `offset`.
    seam: Vec<u8>,
}

impl Position {
    fn holds_in(&self, file: &File) -> bool {
        let mut found = vec![0; self.seam.len()];
        let start = self.offset - self.seam.len() as u64;
        file.read_exact_at(&mut found, start).is_ok() && found == self.seam
    }

    fn read_on(&mut self, file: &File, length: u64) -> io::Result<Vec<u8>> {
        let mut chunk = vec![0; length.saturating_sub(self.offset).min(CHUNK_BYTES) as usize];
        let count = file.read_at(&mut chunk, self.offset)?;
        chunk.truncate(count);
        self.offset += count as u64;
        self.seam.extend(&chunk[count.saturating_sub(SEAM_BYTES)..]);
        self.seam.drain(..self.seam.len().saturating_sub(SEAM_BYTES));
        Ok(chunk)
    }
}

impl FilePrinter {
    /// Prints what is new in the file. The outer error is one of printing, the inner one of reading.
    pub fn print(&mut self, file: &OutputFile) -> Result<io::Result<()>, Exit> {
        let (opened, metadata) = match file.open() {
            Ok(found) => found,
            Err(error) => return Ok(Err(error)),
        };
        let mut position = self.positions.remove(&file.path).unwrap_or_default();
        if !position.holds_in(&opened) {
            let path = file.path.display();
            console::notice(PROGRAM_NAME, format_args!("{path} was truncated, and starts again"));
            position = Position::default();
        }
        let result = loop {
            match position.read_on(&opened, metadata.len()) {
                Ok(chunk) if !chunk.is_empty() => self.write(file, &chunk)?,
                result => break result.map(drop),
            }
        };
        self.positions.insert(file.path.clone(), position);
        Ok(result)
    }

    fn write(&mut self, file: &OutputFile, chunk: &[u8]) -> Result<(), Exit> {
        if self.last_printed.as_ref() != Some(&file.path) {
            if self.names_files {
                let gap = if self.is_within_line { "\n" } else { "" };
                let path = visible(file.path.as_os_str().as_encoded_bytes());
                console::print(format!("{gap}==> {path} <==\n"))?;
            }
            self.last_printed = Some(file.path.clone());
        }
        self.is_within_line = !chunk.ends_with(b"\n");
        // Another user's output must not drive the caller's terminal.
        match file.is_callers() || !io::stdout().is_terminal() {
            true => console::print(chunk),
            false => console::print(harmless(chunk)),
        }
    }
}

fn harmless(chunk: &[u8]) -> String {
    let is_layout = |byte: &u8| b"\n\t".contains(byte);
    let pieces = chunk.split_inclusive(is_layout).map(|piece| match piece.split_last() {
        Some((last, text)) if is_layout(last) => format!("{}{}", visible(text), char::from(*last)),
        _ => visible(piece).into(),
    });
    pieces.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_newlines_and_tabs_reach_the_terminal() {
        assert_eq!(harmless(b"a\tb\r\n\x1b[2J"), "a\tb\\r\n\\u{1b}[2J");
    }

    #[test]
    fn a_file_that_was_rewritten_to_a_greater_length_is_noticed() {
        let file = tempfile::tempfile().unwrap();
        let mut position = Position::default();
        file.write_all_at(b"first\n", 0).unwrap();
        assert_eq!(position.read_on(&file, 6).unwrap(), b"first\n");
        file.write_all_at(b"more\n", 6).unwrap();
        assert!(position.holds_in(&file));
        file.write_all_at(b"second", 0).unwrap();
        assert!(!position.holds_in(&file));
    }
}
