//! The thread that writes the tasks' output, and reports each task's end after that task's output.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;

use muster_client::console::Exit;
use muster_proto::v1::item::Kind;
use muster_proto::v1::{Chunk, TaskEnd};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::sync::mpsc::{self, Sender};

use super::{LineMerger, QUEUE, StepEvent};

/// The destination of standard output or standard error.
pub struct OutputSink {
    /// The file is `None` after a write has failed.
    file: Option<File>,
    lines: LineMerger,
    /// The only rank whose output is shown. With `None`, every rank's is shown.
    pub only: Option<u32>,
}

impl OutputSink {
    pub fn new(file: File, lines: LineMerger) -> Self {
        Self { file: Some(file), lines, only: None }
    }

    /// Duplicates one of this command's standard streams, which bypasses the standard library's
    /// buffer.
    pub fn own(stream: impl AsFd) -> Result<File, Exit> {
        let copy = stream.as_fd().try_clone_to_owned();
        copy.map(File::from)
            .map_err(|error| Exit::error(format_args!("cannot use a standard stream: {error}")))
    }

    fn add(&mut self, chunk: &Chunk) -> io::Result<()> {
        if self.only.is_some_and(|rank| rank != chunk.rank) {
            return Ok(());
        }
        let text = self.lines.add(chunk.rank, &chunk.data);
        self.write(&text)
    }

    fn end(&mut self, rank: Option<u32>) -> io::Result<()> {
        let text = self.lines.end(rank);
        self.write(&text)
    }

    fn write(&mut self, text: &[u8]) -> io::Result<()> {
        let Some(file) = &mut self.file else { return Ok(()) };
        write_all(file, text).inspect_err(|_| self.file = None)
    }
}

/// Writes all of `text`, even if another process has made the shared file non-blocking.
fn write_all(file: &mut File, mut text: &[u8]) -> io::Result<()> {
    while !text.is_empty() {
        match file.write(text) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(length) => text = &text[length..],
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLOUT)], PollTimeout::NONE).ok();
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

struct OutputWriter {
    stdout: OutputSink,
    stderr: OutputSink,
    events: Sender<StepEvent>,
}

/// Starts the thread. It sends `StepEvent::Drained` and ends when every copy of the returned sender
/// is dropped.
pub fn start(
    stdout: OutputSink,
    stderr: OutputSink,
    events: Sender<StepEvent>,
) -> Result<Sender<Kind>, Exit> {
    let (sender, mut items) = mpsc::channel(QUEUE);
    let mut writer = OutputWriter { stdout, stderr, events };
    let thread = std::thread::Builder::new().spawn(move || {
        while let Some(item) = items.blocking_recv() {
            writer.take(item);
        }
        writer.flush(None);
        writer.tell(StepEvent::Drained);
    });
    thread.map_err(|error| Exit::error(format_args!("cannot start a thread: {error}")))?;
    Ok(sender)
}

impl OutputWriter {
    fn take(&mut self, item: Kind) {
        let written = match item {
            Kind::Stdout(chunk) => self.stdout.add(&chunk),
            Kind::Stderr(chunk) => self.stderr.add(&chunk),
            Kind::Ended(end) => return self.end(end),
            Kind::Finished(all) => return all.tasks.into_iter().for_each(|end| self.end(end)),
            _ => return,
        };
        self.check(written);
    }

    fn end(&mut self, end: TaskEnd) {
        self.flush(Some(end.rank));
        self.tell(StepEvent::Ended(end));
    }

    fn flush(&mut self, rank: Option<u32>) {
        for written in [self.stdout.end(rank), self.stderr.end(rank)] {
            self.check(written);
        }
    }

    fn check(&self, written: io::Result<()>) {
        if let Err(error) = written {
            self.tell(StepEvent::Unwritable(error));
        }
    }

    fn tell(&self, event: StepEvent) {
        // The send fails if the command is already ending.
        self.events.blocking_send(event).ok();
    }
}
