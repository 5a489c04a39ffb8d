//! The supervisor's ends of its tasks' pipes, terminals and PMI sockets. None of them blocks.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;
use std::os::unix::net::UnixStream;

use bytes::{Buf, Bytes};
use muster_proto::lane::CHUNK_BYTES;
use muster_proto::v1::item::Kind;
use muster_proto::v1::{Chunk, TerminalSize};
use nix::unistd::geteuid;
use rustix::buffer::spare_capacity;
use rustix::io::{Errno, ioctl_fionbio};
use rustix::pipe::fcntl_getpipe_size;

use super::audience::Audience;
use super::plan::Plan;
use super::task::Ends;
use super::terminal::{self, Terminal};
use crate::supervisor::sys::{Ready, Wait};

/// More than a terminal or a socket holds.
const BUFFERED_BYTES: usize = 1 << 20;
/// PMI answers each request, so a task with this much unread has stopped speaking it.
const UNREAD_PMI_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Stream {
    Stdout,
    Stderr,
    Pmi,
}

/// What a task writes to.
struct Source {
    fd: OwnedFd,
    rank: u32,
    stream: Stream,
}

impl Source {
    fn is_wanted(&self, audience: &Audience) -> bool {
        if self.stream == Stream::Pmi { audience.has_room_for_pmi() } else { audience.has_room() }
    }

    /// Passes on up to about `most` bytes. Returns whether more may come.
    fn pass(&self, most: usize, audience: &mut Audience) -> bool {
        let mut passed = 0;
        while passed < most {
            let mut data = Vec::with_capacity(CHUNK_BYTES);
            if rustix::io::read(&self.fd, spare_capacity(&mut data)) == Err(Errno::AGAIN) {
                break;
            }
            data.shrink_to_fit();
            let (length, chunk) = (data.len(), Chunk { rank: self.rank, data: data.into() });
            match self.stream {
                Stream::Pmi => audience.push_pmi(chunk),
                Stream::Stdout if length > 0 => audience.push(Kind::Stdout(chunk)),
                Stream::Stderr if length > 0 => audience.push(Kind::Stderr(chunk)),
                Stream::Stdout | Stream::Stderr => {}
            }
            if length == 0 {
                return false;
            }
            passed += length;
        }
        true
    }
}

/// What a task reads from. Empty data closes it.
struct Sink {
    fd: OwnedFd,
    unwritten: VecDeque<Bytes>,
}

impl Sink {
    fn new(fd: OwnedFd) -> Option<Self> {
        Some(Self { fd, unwritten: VecDeque::new() })
    }

    /// Returns whether it is still open.
    fn flush(&mut self) -> bool {
        while let Some(data) = self.unwritten.front_mut() {
            match rustix::io::write(&self.fd, data) {
                Ok(0) => return false,
                Ok(length) if length < data.len() => data.advance(length),
                Ok(_) => drop(self.unwritten.pop_front()),
                Err(error) => return error == Errno::AGAIN,
            }
        }
        true
    }
}

#[derive(Default)]
struct Task {
    rank: u32,
    sources: Vec<Source>,
    stdin: Option<Sink>,
    pmi: Option<Sink>,
}

impl Task {
    fn close_pmi(&mut self) {
        self.pmi = None;
        self.sources.retain(|source| source.stream != Stream::Pmi);
    }
}

#[derive(Default)]
pub struct Streams {
    tasks: Vec<Task>,
    terminal: Option<Terminal>,
    /// Open at the other end for as long as any scribe runs.
    scribes: Option<UnixStream>,
    are_scribes_dismissed: bool,
}

impl Streams {
    /// Makes the streams of the next task.
    pub fn connect(&mut self, plan: &Plan, index: usize) -> io::Result<Ends> {
        let (options, rank) = (&plan.options, plan.ranks[index]);
        let (mut task, mut ends) = (Task { rank, ..Task::default() }, Ends::default());
        let mut read_from = |fd, stream| task.sources.push(Source { fd, rank, stream });
        // The owner must own them to open `/dev/stdout` and the like.
        let share = |ours: OwnedFd, theirs: OwnedFd| {
            ioctl_fionbio(&ours, true)?;
            fchown(&theirs, geteuid().is_root().then_some(plan.job.owner.uid), None)?;
            io::Result::Ok((ours, Some(theirs)))
        };
        let output_pipe =
            || io::pipe().and_then(|(ours, theirs)| share(ours.into(), theirs.into()));
        let mut ours;
        if plan.has_terminal(index) {
            let terminal = self.terminal.insert(Terminal::open(options.terminal_size)?);
            (ours, ends.stdin) = share(terminal.master.try_clone()?, terminal.slave.try_clone()?)?;
            (ends.stdout, ends.stderr) =
                (Some(terminal.slave.try_clone()?), Some(terminal.slave.try_clone()?));
            task.stdin = Sink::new(ours.try_clone()?);
            read_from(ours, Stream::Stdout);
        }
        if plan.is_piped(&options.stdin, index) {
            let (reader, writer) = io::pipe()?;
            (ours, ends.stdin) = share(writer.into(), reader.into())?;
            task.stdin = Sink::new(ours);
        }
        if plan.is_piped(&options.stdout, index) {
            (ours, ends.stdout) = match options.unbuffered {
                true => terminal::transparent().and_then(|(ours, theirs)| share(ours, theirs))?,
                false => output_pipe()?,
            };
            read_from(ours, Stream::Stdout);
        }
        if plan.is_piped(&options.stderr, index) {
            (ours, ends.stderr) = output_pipe()?;
            read_from(ours, Stream::Stderr);
        }
        if options.pmi {
            let (near, far) = UnixStream::pair()?;
            (ours, ends.pmi) = share(near.into(), far.into())?;
            task.pmi = Sink::new(ours.try_clone()?);
            read_from(ours, Stream::Pmi);
        }
        self.tasks.push(task);
        Ok(ends)
    }

    /// Returns the end that scribes hold.
    pub fn expect_scribes(&mut self) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        self.scribes.insert(ours).set_nonblocking(true).map(|()| theirs)
    }

    /// Tells the scribes that the tasks have ended. Returns whether they have all finished.
    pub fn dismiss_scribes(&mut self) -> bool {
        self.are_scribes_dismissed = true;
        self.scribes.take_if(|scribes| {
            scribes.shutdown(Shutdown::Write).is_err() || matches!(scribes.read(&mut [0]), Ok(0))
        });
        self.scribes.is_none()
    }

    pub fn interests<'a>(&'a self, wait: &mut Wait<'a>, audience: &Audience) {
        for task in &self.tasks {
            let sources = task.sources.iter().filter(|source| source.is_wanted(audience));
            sources.for_each(|source| wait.readable(&source.fd));
            let sinks = task.stdin.iter().chain(&task.pmi).filter(|it| !it.unwritten.is_empty());
            sinks.for_each(|sink| wait.writable(&sink.fd));
        }
        self.scribes.iter().filter(|_| self.are_scribes_dismissed).for_each(|it| wait.readable(it));
        wait.until(self.terminal.as_ref().and_then(Terminal::deadline));
    }

    /// Every source that is ready gets a turn, even past the window, so that none is starved.
    pub fn pass(&mut self, ready: &Ready, audience: &mut Audience) {
        self.terminal.iter_mut().for_each(Terminal::attend);
        for task in &mut self.tasks {
            task.sources.retain(|source| !ready.has(&source.fd) || source.pass(1, audience));
            if task.pmi.as_mut().is_some_and(|pmi| !pmi.flush()) {
                task.close_pmi();
            }
        }
        self.feed(audience);
    }

    /// Input moves on once every task that still reads it has been given it.
    fn feed(&mut self, audience: &mut Audience) {
        loop {
            self.tasks.iter_mut().for_each(|task| drop(task.stdin.take_if(|sink| !sink.flush())));
            let mut sinks = self.tasks.iter().flat_map(|task| &task.stdin);
            let is_free = sinks.all(|sink| sink.unwritten.is_empty());
            let Some(mut data) = is_free.then(|| audience.take_stdin()).flatten() else { return };
            if let Some(terminal) = self.terminal.as_ref().filter(|_| data.is_empty()) {
                data = terminal.end_of_file();
            }
            let sinks = self.tasks.iter_mut().flat_map(|task| &mut task.stdin);
            sinks.for_each(|sink| sink.unwritten.push_back(data.clone()));
        }
    }

    pub fn pass_pmi(&mut self, Chunk { rank, data }: Chunk) {
        let Some(task) = self.tasks.iter_mut().find(|task| task.rank == rank) else { return };
        let Some(pmi) = &mut task.pmi else { return };
        pmi.unwritten.push_back(data);
        let unread = || pmi.unwritten.iter().map(|data| data.len() + size_of::<Bytes>());
        if unread().sum::<usize>() > UNREAD_PMI_BYTES || !pmi.flush() {
            task.close_pmi();
        }
    }

    /// Takes all that a task has written, whether or not the window has room, and gives it no more input.
    pub fn drain(&mut self, index: usize, audience: &mut Audience) {
        let task = &mut self.tasks[index];
        task.sources.retain(|source| {
            source.pass(fcntl_getpipe_size(&source.fd).unwrap_or(BUFFERED_BYTES), audience)
        });
        task.stdin = None;
        self.feed(audience);
    }

    pub fn resize(&mut self, size: TerminalSize) {
        self.terminal.iter_mut().for_each(|terminal| terminal.resize(size));
    }

    pub fn prompt_redraw(&mut self) {
        self.terminal.iter_mut().for_each(Terminal::prompt_redraw);
    }
}
