//! The thread that writes the tasks' output, and tells of each task's end once its output is out.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;

use muster_client::console::Exit;
use muster_proto::v1::item::Kind;
use muster_proto::v1::{Chunk, TaskEnd};
use rustix::event::{PollFd, PollFlags, poll};
use tokio::sync::mpsc::{self, Sender};

use super::{Event, Lines, QUEUE};

/// Where one of the two streams goes.
pub struct Sink {
    /// `None` once it has failed.
    file: Option<File>,
    lines: Lines,
    /// The one rank that is shown, if not all are.
    pub only: Option<u32>,
}

impl Sink {
    pub fn new(file: File, lines: Lines) -> Self {
        Self { file: Some(file), lines, only: None }
    }

    /// One of this command's own streams, without the buffer that the standard library puts before it.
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

/// Waits even if whoever shares the file has made it non-blocking.
fn write_all(file: &mut File, mut text: &[u8]) -> io::Result<()> {
    while !text.is_empty() {
        match file.write(text) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(length) => text = &text[length..],
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                poll(&mut [PollFd::new(file, PollFlags::OUT)], None).ok();
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

struct Writer {
    stdout: Sink,
    stderr: Sink,
    events: Sender<Event>,
}

/// The thread ends with `Event::Drained`, when every copy of the sender is gone.
pub fn start(stdout: Sink, stderr: Sink, events: Sender<Event>) -> Result<Sender<Kind>, Exit> {
    let (sender, mut items) = mpsc::channel(QUEUE);
    let mut writer = Writer { stdout, stderr, events };
    let thread = std::thread::Builder::new().spawn(move || {
        while let Some(item) = items.blocking_recv() {
            writer.take(item);
        }
        writer.flush(None);
        writer.tell(Event::Drained);
    });
    thread.map_err(|error| Exit::error(format_args!("cannot start a thread: {error}")))?;
    Ok(sender)
}

impl Writer {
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
        self.tell(Event::Ended(end));
    }

    fn flush(&mut self, rank: Option<u32>) {
        for written in [self.stdout.end(rank), self.stderr.end(rank)] {
            self.check(written);
        }
    }

    fn check(&self, written: io::Result<()>) {
        if let Err(error) = written {
            self.tell(Event::Unwritable(error));
        }
    }

    fn tell(&self, event: Event) {
        // The command may be ending without waiting for this.
        self.events.blocking_send(event).ok();
    }
}
