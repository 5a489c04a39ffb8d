//! The supervisor's ends of its tasks' pipes, terminals and PMI sockets. None of them blocks.

use std::collections::VecDeque;
use std::io;
use std::io::Read;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;
use std::os::unix::net::UnixStream;

use bytes::{Buf, Bytes};
use muster_proto::step_stream::CHUNK_BYTES;
use muster_proto::v1::item::Kind;
use muster_proto::v1::{Chunk, TerminalSize};
use muster_slurm::limits::FENCE_BYTES;
use muster_slurm::pmi::VALUES_RANK;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::unistd::{geteuid, write};

use super::clients::StepClients;
use super::local_step::LocalStep;
use super::pmi_values::NodeValues;
use super::task::TaskDescriptors;
use super::terminal;
use super::terminal::PseudoTerminal;
use crate::supervisor::sys;
use crate::supervisor::sys::{PollSet, ReadyFds};

/// This exceeds what a terminal or a socket can buffer.
const BUFFERED_BYTES: usize = 1 << 20;
/// PMI answers each request, so a task with this much unread has stopped using PMI.
const UNREAD_PMI_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, PartialEq)]
enum StreamKind {
    Stdout,
    Stderr,
    Pmi,
}

/// The supervisor's end of a stream that a task writes to.
struct TaskOutput {
    fd: OwnedFd,
    rank: u32,
    stream: StreamKind,
}

impl TaskOutput {
    fn is_wanted(&self, clients: &StepClients) -> bool {
        if self.stream == StreamKind::Pmi { clients.has_room_for_pmi() } else { clients.has_room() }
    }

    /// Passes on up to about `most` bytes. Returns whether more may come. PMI's bytes are not passed
    /// on if `answers` returns true.
    fn pass(
        &self,
        most: usize,
        clients: &mut StepClients,
        mut answers: impl FnMut(&[u8]) -> bool,
    ) -> bool {
        let mut passed = 0;
        while passed < most {
            let mut data = Vec::with_capacity(CHUNK_BYTES);
            if sys::read_appending(&self.fd, &mut data) == Err(Errno::EAGAIN) {
                break;
            }
            data.shrink_to_fit();
            let length = data.len();
            let chunk = Chunk { rank: self.rank, data: data.into() };
            match self.stream {
                StreamKind::Pmi if answers(&chunk.data) => {}
                StreamKind::Pmi => clients.push_pmi(chunk),
                StreamKind::Stdout if length > 0 => clients.push(Kind::Stdout(chunk)),
                StreamKind::Stderr if length > 0 => clients.push(Kind::Stderr(chunk)),
                StreamKind::Stdout | StreamKind::Stderr => {}
            }
            if length == 0 {
                return false;
            }
            passed += length;
        }
        true
    }
}

/// The supervisor's end of a stream that a task reads from. Empty data closes the stream.
struct TaskInput {
    fd: OwnedFd,
    unwritten: VecDeque<Bytes>,
}

impl TaskInput {
    fn new(fd: OwnedFd) -> Option<Self> {
        Some(Self { fd, unwritten: VecDeque::new() })
    }

    /// Writes what the stream will take. Returns whether the stream is still open.
    fn flush(&mut self) -> bool {
        while let Some(data) = self.unwritten.front_mut() {
            match write(&self.fd, data) {
                Ok(0) => return false,
                Ok(length) if length < data.len() => data.advance(length),
                Ok(_) => drop(self.unwritten.pop_front()),
                Err(error) => return error == Errno::EAGAIN,
            }
        }
        true
    }
}

#[derive(Default)]
struct TaskPipes {
    rank: u32,
    sources: Vec<TaskOutput>,
    stdin: Option<TaskInput>,
    pmi: Option<TaskInput>,
}

impl TaskPipes {
    fn pass_pmi(&mut self, data: Bytes, most_unread: usize) {
        let Some(pmi) = &mut self.pmi else { return };
        pmi.unwritten.push_back(data);
        let unread = || pmi.unwritten.iter().map(|data| data.len() + size_of::<Bytes>());
        if unread().sum::<usize>() > most_unread || !pmi.flush() {
            self.close_pmi();
        }
    }

    fn close_pmi(&mut self) {
        self.pmi = None;
        self.sources.retain(|source| source.stream != StreamKind::Pmi);
    }
}

#[derive(Default)]
pub struct TaskStreams {
    tasks: Vec<TaskPipes>,
    /// The socket of the PMIx server, under the rank that stands for it.
    pmix: Option<TaskPipes>,
    pmi_values: NodeValues,
    terminal: Option<PseudoTerminal>,
    /// A socket whose other end is open for as long as any labeller runs.
    labellers: Option<UnixStream>,
    are_labellers_finishing: bool,
}

impl TaskStreams {
    /// Makes the streams of the next task.
    pub fn connect(&mut self, local_step: &LocalStep, index: usize) -> io::Result<TaskDescriptors> {
        let options = &local_step.options;
        let rank = local_step.ranks[index];
        let mut task = TaskPipes { rank, ..TaskPipes::default() };
        let mut ends = TaskDescriptors::default();
        let mut read_from = |fd, stream| task.sources.push(TaskOutput { fd, rank, stream });
        // The job's owner must own the task's ends, in order to open `/dev/stdout` and the like.
        let share = |ours: OwnedFd, theirs: OwnedFd| {
            sys::set_nonblocking(&ours)?;
            fchown(&theirs, geteuid().is_root().then_some(local_step.job.owner.uid), None)?;
            io::Result::Ok((ours, Some(theirs)))
        };
        let output_pipe =
            || io::pipe().and_then(|(ours, theirs)| share(ours.into(), theirs.into()));
        let mut ours;
        if local_step.has_terminal(index) {
            let terminal = self.terminal.insert(PseudoTerminal::open(options.terminal_size)?);
            (ours, ends.stdin) = share(terminal.master.try_clone()?, terminal.slave.try_clone()?)?;
            ends.stdout = Some(terminal.slave.try_clone()?);
            ends.stderr = Some(terminal.slave.try_clone()?);
            task.stdin = TaskInput::new(ours.try_clone()?);
            read_from(ours, StreamKind::Stdout);
        }
        if local_step.is_piped(&options.stdin, index) {
            let (reader, writer) = io::pipe()?;
            (ours, ends.stdin) = share(writer.into(), reader.into())?;
            task.stdin = TaskInput::new(ours);
        }
        if local_step.is_piped(&options.stdout, index) {
            (ours, ends.stdout) = match options.unbuffered {
                true => terminal::transparent().and_then(|(ours, theirs)| share(ours, theirs))?,
                false => output_pipe()?,
            };
            read_from(ours, StreamKind::Stdout);
        }
        if local_step.is_piped(&options.stderr, index) {
            (ours, ends.stderr) = output_pipe()?;
            read_from(ours, StreamKind::Stderr);
        }
        if options.pmi {
            let (near, far) = UnixStream::pair()?;
            (ours, ends.pmi) = share(near.into(), far.into())?;
            task.pmi = TaskInput::new(ours.try_clone()?);
            read_from(ours, StreamKind::Pmi);
        }
        self.tasks.push(task);
        Ok(ends)
    }

    /// Creates the socket of the PMIx server, and returns the server's end.
    pub fn pmix_socket(&mut self, rank: u32) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let source = TaskOutput { fd: ours.try_clone()?.into(), rank, stream: StreamKind::Pmi };
        let pmi = TaskInput::new(ours.into());
        self.pmix = Some(TaskPipes { rank, sources: vec![source], stdin: None, pmi });
        Ok(theirs)
    }

    /// Creates the labellers' socket, and returns the end that they hold.
    pub fn labeller_socket(&mut self) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        self.labellers.insert(ours).set_nonblocking(true).map(|()| theirs)
    }

    /// Tells the labellers that the tasks have ended. Returns whether all labellers have finished.
    pub fn finish_labellers(&mut self) -> bool {
        self.are_labellers_finishing = true;
        self.labellers.take_if(|labellers| {
            labellers.shutdown(Shutdown::Write).is_err()
                || matches!(labellers.read(&mut [0]), Ok(0))
        });
        self.labellers.is_none()
    }

    pub fn register<'a>(&'a self, wait: &mut PollSet<'a>, clients: &StepClients) {
        for task in self.tasks.iter().chain(&self.pmix) {
            let sources = task.sources.iter().filter(|source| source.is_wanted(clients));
            sources.for_each(|source| wait.readable(&source.fd));
            let sinks = task.stdin.iter().chain(&task.pmi).filter(|it| !it.unwritten.is_empty());
            sinks.for_each(|sink| wait.writable(&sink.fd));
        }
        self.labellers
            .iter()
            .filter(|_| self.are_labellers_finishing)
            .for_each(|it| wait.readable(it));
        wait.until(self.terminal.as_ref().and_then(PseudoTerminal::deadline));
    }

    /// Reads once from every ready output, even beyond the window, so that no task is starved.
    pub fn pass(&mut self, ready: &ReadyFds, clients: &mut StepClients) {
        self.terminal.iter_mut().for_each(PseudoTerminal::handle_events);
        for task in self.tasks.iter_mut().chain(&mut self.pmix) {
            let mut answer = None;
            task.sources.retain(|source| {
                let answers = |data: &[u8]| {
                    answer = self.pmi_values.answer(data);
                    answer.is_some()
                };
                !ready.has(&source.fd) || source.pass(1, clients, answers)
            });
            answer.into_iter().for_each(|answer| task.pass_pmi(answer, UNREAD_PMI_BYTES));
            if task.pmi.as_mut().is_some_and(|pmi| !pmi.flush()) {
                task.close_pmi();
            }
        }
        self.feed(clients);
    }

    /// Takes the next chunk of input once every task that still reads input has been given the
    /// previous chunk.
    fn feed(&mut self, clients: &mut StepClients) {
        loop {
            self.tasks.iter_mut().for_each(|task| drop(task.stdin.take_if(|sink| !sink.flush())));
            let mut sinks = self.tasks.iter().flat_map(|task| &task.stdin);
            let is_free = sinks.all(|sink| sink.unwritten.is_empty());
            let Some(mut data) = is_free.then(|| clients.take_stdin()).flatten() else { return };
            if let Some(terminal) = self.terminal.as_ref().filter(|_| data.is_empty()) {
                data = terminal.end_of_file();
            }
            let sinks = self.tasks.iter_mut().flat_map(|task| &mut task.stdin);
            sinks.for_each(|sink| sink.unwritten.push_back(data.clone()));
        }
    }

    pub fn pass_pmi(&mut self, Chunk { rank, data }: Chunk) {
        if rank == VALUES_RANK {
            self.pmi_values.add(data);
        } else if let Some(server) = &mut self.pmix {
            server.pass_pmi(data, FENCE_BYTES + UNREAD_PMI_BYTES);
        } else if let Some(task) = self.tasks.iter_mut().find(|task| task.rank == rank) {
            task.pass_pmi(data, UNREAD_PMI_BYTES);
        }
    }

    /// Takes all that a task has written, whether or not the window has room, and gives it no more input.
    pub fn drain(&mut self, index: usize, clients: &mut StepClients) {
        let task = &mut self.tasks[index];
        task.sources.retain(|source| {
            let capacity = fcntl(&source.fd, FcntlArg::F_GETPIPE_SZ);
            source.pass(capacity.map_or(BUFFERED_BYTES, |bytes| bytes as usize), clients, |_| false)
        });
        task.stdin = None;
        self.feed(clients);
    }

    pub fn resize(&mut self, size: TerminalSize) {
        self.terminal.iter_mut().for_each(|terminal| terminal.resize(size));
    }

    pub fn prompt_redraw(&mut self) {
        self.terminal.iter_mut().for_each(PseudoTerminal::prompt_redraw);
    }
}
