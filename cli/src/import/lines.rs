//! Reads an imported file as numbered lines, with one line of look-ahead.

use std::io::{BufRead, Read};

use anyhow::{Result, ensure};

/// The limit on a line, and also on a row that spans several lines.
pub const LINE_BYTES: usize = 4 << 20;

pub struct NumberedLine {
    pub number: u64,
    /// How many blank lines came just before this line.
    pub blanks: usize,
    pub text: String,
}

pub struct LineReader<R> {
    input: R,
    ahead: Option<NumberedLine>,
    count: u64,
    pub bytes_read: u64,
}

impl<R: BufRead> LineReader<R> {
    pub fn new(input: R) -> Self {
        Self { input, ahead: None, count: 0, bytes_read: 0 }
    }

    /// Returns the next line that is not blank.
    pub fn next(&mut self) -> Result<Option<NumberedLine>> {
        self.next_if(|_| true)
    }

    pub fn next_if(
        &mut self,
        is_wanted: impl FnOnce(&str) -> bool,
    ) -> Result<Option<NumberedLine>> {
        if self.ahead.is_none() {
            self.ahead = self.read()?;
        }
        Ok(self.ahead.take_if(|line| is_wanted(&line.text)))
    }

    /// Files get joined with `cat`, so any line may have a byte-order mark.
    fn read(&mut self) -> Result<Option<NumberedLine>> {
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
                return Ok(Some(NumberedLine { number: self.count, blanks, text: text.into() }));
            }
            blanks += 1;
        }
    }
}
