//! The lines of a file that is imported, numbered, with a look at the next.

use std::io::{BufRead, Read};

use anyhow::{Result, ensure};

/// Also the most for a row of several lines.
pub const LINE_BYTES: usize = 4 << 20;

pub struct Line {
    pub number: u64,
    /// How many blank lines came before it.
    pub blanks: usize,
    pub text: String,
}

pub struct Lines<R> {
    input: R,
    ahead: Option<Line>,
    count: u64,
    pub bytes_read: u64,
}

impl<R: BufRead> Lines<R> {
    pub fn new(input: R) -> Self {
        Self { input, ahead: None, count: 0, bytes_read: 0 }
    }

    /// The next that is not blank.
    pub fn next(&mut self) -> Result<Option<Line>> {
        self.next_if(|_| true)
    }

    pub fn next_if(&mut self, is_wanted: impl FnOnce(&str) -> bool) -> Result<Option<Line>> {
        if self.ahead.is_none() {
            self.ahead = self.read()?;
        }
        Ok(self.ahead.take_if(|line| is_wanted(&line.text)))
    }

    /// Files get joined with `cat`, so any line may have a byte-order mark.
    fn read(&mut self) -> Result<Option<Line>> {
        let mut blanks = 0;
        loop {
            let mut bytes = Vec::new();
            let length = (&mut self.input).take(LINE_BYTES as u64).read_until(b'\n', &mut bytes)?;
            if length == 0 {
                return Ok(None);
            }
            self.count += 1;
            self.bytes_read += length as u64;
            ensure!(length < LINE_BYTES, "line {} is longer than {LINE_BYTES} bytes", self.count);
            let text = String::from_utf8_lossy(&bytes);
            let text = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
            ensure!(
                self.count > 1 || !text.contains(['\0', '\r']),
                "save it as UTF-8, with lines that end in LF or CRLF"
            );
            if !text.trim().is_empty() {
                return Ok(Some(Line { number: self.count, blanks, text: text.into() }));
            }
            blanks += 1;
        }
    }
}
