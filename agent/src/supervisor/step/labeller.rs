//! Labels the lines that a task writes to files. The supervisor touches no user's file, so a
//! labeller process does this as the owner.

use std::fs::File;
use std::io;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use muster_proto::step_stream::CHUNK_BYTES;
use nix::sys::wait::waitpid;

use crate::supervisor::sys;
use crate::supervisor::sys::PollSet;

struct LabelledStream {
    pipe: io::PipeReader,
    file: File,
    lines: LineLabeller,
}

/// Replaces each file with a pipe to a new labeller. The labeller holds `supervisor` open until it
/// has written everything. An end of file on `supervisor` tells it that the tasks have ended.
pub fn interpose(
    files: &mut [Option<File>],
    label: &str,
    supervisor: &UnixStream,
) -> io::Result<()> {
    let mut streams = Vec::new();
    for slot in files.iter_mut().flatten() {
        let (pipe, writer) = io::pipe()?;
        let file = std::mem::replace(slot, OwnedFd::from(writer).into());
        streams.push(LabelledStream { pipe, file, lines: LineLabeller::new(label) });
    }
    if streams.is_empty() {
        return Ok(());
    }
    // The labeller is forked twice, so that the task has no child that it did not start.
    let intermediate =
        sys::fork(None, |_| drop(sys::fork(None, |_| drop(copy(streams, supervisor)))))?;
    Ok(waitpid(intermediate.pid, None).map(drop)?)
}

fn copy(mut streams: Vec<LabelledStream>, supervisor: &UnixStream) -> io::Result<()> {
    let own = streams.iter().flat_map(|stream| [stream.pipe.as_raw_fd(), stream.file.as_raw_fd()]);
    // SAFETY: this process ends in `_exit`, and touches no other descriptor again.
    unsafe { sys::close_others(&Vec::from_iter(own.chain([supervisor.as_raw_fd()]))) }?;
    sys::redirect_to_null(true)?;
    while !streams.is_empty() {
        let mut wait = PollSet::default();
        wait.readable(supervisor);
        streams.iter().for_each(|stream| wait.readable(&stream.pipe));
        let ready = wait.finish();
        let is_last = ready.has(supervisor);
        // If a file cannot be written, its pipe is closed, which is how the task learns of the
        // failure.
        streams.retain_mut(|stream| {
            !(is_last || ready.has(&stream.pipe)) || stream.pass(is_last).unwrap_or(false)
        });
    }
    Ok(())
}

impl LabelledStream {
    /// Copies what the pipe holds to the file. Returns whether more may come.
    fn pass(&mut self, is_last: bool) -> io::Result<bool> {
        let mut data = vec![0; sys::unread_bytes(&self.pipe)?];
        self.pipe.read_exact(&mut data)?;
        let is_over = is_last || data.is_empty();
        self.file.write_all(&self.lines.label(&data, is_over))?;
        Ok(!is_over)
    }
}

/// Holds back an unfinished line, so that lines do not mix when tasks share a file.
struct LineLabeller {
    label: Vec<u8>,
    held: Vec<u8>,
    /// Whether a line was too long to hold, and is partly written.
    is_inside_line: bool,
}

impl LineLabeller {
    fn new(label: &str) -> Self {
        Self { label: label.into(), held: Vec::new(), is_inside_line: false }
    }

    fn label(&mut self, data: &[u8], is_over: bool) -> Vec<u8> {
        self.held.extend(data);
        if is_over && self.held.last().map_or(self.is_inside_line, |&byte| byte != b'\n') {
            self.held.push(b'\n');
        }
        let whole = self.held.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        let length = if self.held.len() - whole >= CHUNK_BYTES { self.held.len() } else { whole };
        let mut labelled = Vec::new();
        for line in self.held[..length].split_inclusive(|&byte| byte == b'\n') {
            if !std::mem::replace(&mut self.is_inside_line, !line.ends_with(b"\n")) {
                labelled.extend(&self.label);
            }
            labelled.extend(line);
        }
        self.held.drain(..length);
        labelled
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_line_has_one_label_however_it_is_cut() {
        let mut lines = LineLabeller::new("7: ");
        assert_eq!(lines.label(b"a\n\nb", false), b"7: a\n7: \n");
        assert_eq!(lines.label(&[b'c'; CHUNK_BYTES], false).len(), 4 + CHUNK_BYTES);
        assert_eq!(lines.label(b"d\ne", true), b"d\n7: e\n");
    }
}
