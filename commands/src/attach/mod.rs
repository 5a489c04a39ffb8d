//! A command's connection to a running step: its streams, its signals and the ends of its tasks.
//!
//! One [`link`] for each node keeps a call open. Threads do the blocking reads and writes, and bounded
//! channels join them, so a slow reader stalls the tasks and nothing else.

mod input;
mod layout;
mod lines;
mod link;
mod output;
mod tally;
mod terminal;

use std::fs::File;
use std::io;
use std::time::Duration;

use muster_client::console::Exit;
use muster_client::{Connection, Watch, console};
use muster_proto::v1::item::Kind;
use muster_proto::v1::{Chunk, JobState, JobView, Open, StepView, Target, TaskEnd};
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinSet, spawn_local};

pub use self::layout::Layout;
pub use self::lines::Lines;
use self::link::Link;
pub use self::output::Sink;
pub use self::tally::Tally;
use self::terminal::Terminal;
pub use self::terminal::size as terminal_size;
use crate::signals::Signal;

/// The calls that share one connection to the agent.
const LINKS_PER_CONNECTION: usize = 64;
/// The items that wait between a link and a thread.
const QUEUE: usize = 8;
/// How long a step whose tasks have ended is waited for in the log.
const RECORDING: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub enum Event {
    /// All that the task wrote has been passed on. It may come twice.
    Ended(TaskEnd),
    Pmi(Chunk),
    /// The step as the controllers know it, whenever that changes.
    Step(Box<StepView>),
    /// A node will not let this command attach, or its input cannot be read.
    Failed(String),
    /// This command fell behind, and missed some output.
    Lagged,
    /// The output cannot be written, and from now on is dropped.
    Unwritable(io::Error),
    /// The terminal is gone.
    HungUp,
    /// No node has more to say, and all output is written.
    Drained,
}

/// Where the step's streams lead on this host.
pub struct Streams {
    pub input: Option<File>,
    /// The one rank that reads the input, if not all do.
    pub input_rank: Option<u32>,
    pub stdout: Sink,
    pub stderr: Sink,
    /// Whether the input is a terminal that stands for the first task's.
    pub terminal: bool,
}

pub struct Attachment {
    command: &'static str,
    events: mpsc::Receiver<Event>,
    /// By node.
    urgent: Vec<mpsc::UnboundedSender<Kind>>,
    pub layout: Layout,
    /// The step when it was last seen.
    pub step: StepView,
    terminal: Option<Terminal>,
    /// What cannot be said while the terminal is raw.
    unsaid: Vec<Exit>,
    _links: JoinSet<()>,
}

impl Attachment {
    /// `watch` is focused on the step. The `launcher` is the `srun` that made it.
    pub fn open(
        command: &'static str,
        connection: &Connection,
        (watch, layout, step): (Watch, Layout, StepView),
        streams: Streams,
        launcher: bool,
    ) -> Result<Self, Exit> {
        let Streams { input, input_rank, stdout, stderr, terminal } = streams;
        let terminal = terminal.then(Terminal::raw).transpose()?;
        let (reports, events) = mpsc::channel(QUEUE);
        let output = output::start(stdout, stderr, reports.clone())?;
        let (is_over, over) = watch::channel(false);
        let client = fastrand::u64(1..);
        let (mut links, mut urgent, mut readers) = (JoinSet::new(), Vec::new(), Vec::new());
        for nodes in layout.nodes.chunks(LINKS_PER_CONNECTION) {
            let stub = connection.lasting_stub();
            for node in nodes {
                let target =
                    Some(Target { node: node.name.clone(), unit: Some(layout.unit), uid: 0 });
                let (urgent_sender, urgent_items) = mpsc::unbounded_channel();
                let (reader, input) = mpsc::channel(1);
                urgent.push(urgent_sender);
                readers.extend(
                    input_rank.is_none_or(|rank| node.ranks.contains(&rank)).then_some(reader),
                );
                links.spawn_local(
                    Link {
                        stub: stub.clone(),
                        open: Open { target, client, launcher },
                        input,
                        urgent: urgent_items,
                        output: output.clone(),
                        events: reports.clone(),
                        over: over.clone(),
                    }
                    .run(),
                );
            }
        }
        if let Some(file) = input {
            let end = match (terminal.is_some(), launcher) {
                (true, _) => input::End::HangUp,
                (false, true) => input::End::Forward,
                (false, false) => input::End::Ignore,
            };
            input::start(file, readers, end, reports.clone())?;
        }
        spawn_local(follow(watch, layout.unit.attempt, step.clone(), is_over, reports));
        Ok(Self {
            command,
            events,
            urgent,
            layout,
            step,
            terminal,
            unsaid: Vec::new(),
            _links: links,
        })
    }

    /// Safe to drop.
    pub async fn next(&mut self) -> Event {
        let event = self.events.recv().await.unwrap_or(Event::Drained);
        if let Event::Step(step) = &event {
            self.step.clone_from(step);
        }
        event
    }

    /// Restores the terminal, and waits a little for the controllers to learn of the end, so that what
    /// follows finds the step's resources free. An outage does not hold up a command whose work is done.
    pub async fn recorded(&mut self) {
        self.terminal = None;
        let ended = async {
            while self.step.state() == JobState::Running {
                self.next().await;
            }
        };
        tokio::time::timeout(RECORDING, ended).await.ok();
    }

    /// Goes straight to the nodes, so it needs no controller.
    pub fn signal(&self, signal: Signal) {
        (0..self.urgent.len()).for_each(|node| self.send(node, Kind::Signal(signal as u32)));
    }

    pub fn answer_pmi(&self, chunk: Chunk) {
        if let Some(node) = self.layout.node_of(chunk.rank) {
            self.send(node, Kind::Pmi(chunk));
        }
    }

    pub fn has_terminal(&self) -> bool {
        self.terminal.is_some()
    }

    /// After SIGWINCH or SIGCONT, since a shell that had the terminal meanwhile has set its own modes.
    pub fn refresh_terminal(&self) {
        if let (Some(terminal), Some(node)) = (&self.terminal, self.layout.node_of(0)) {
            terminal.reapply();
            terminal_size().into_iter().for_each(|size| self.send(node, Kind::Resize(size)));
        }
    }

    /// Prints at once, or when the terminal is restored.
    pub fn say(&mut self, lines: Exit) {
        self.unsaid.push(lines);
        if self.terminal.is_none() {
            self.unsaid.drain(..).for_each(|lines| console::complain(self.command, &lines));
        }
    }

    fn send(&self, node: usize, item: Kind) {
        // A node whose part is over has no use for it.
        self.urgent[node].send(item).ok();
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.terminal = None;
        self.say(Exit::default());
    }
}

/// Reports the step's changes. It goes on after the step's end, since it may also be attending the job.
async fn follow(
    mut watch: Watch,
    attempt: u32,
    mut known: StepView,
    is_over: watch::Sender<bool>,
    events: mpsc::Sender<Event>,
) {
    loop {
        is_over.send_if_modified(|over| {
            let now = known.state() != JobState::Running;
            std::mem::replace(over, now) != now
        });
        let job = watch.next().await.ok().filter(|job| job.attempt == attempt);
        let is_lost = job.is_none();
        let step = job.and_then(|JobView { mut steps, stop, .. }| {
            steps.pop().map(|step| StepView { stop: step.stop.clone().or(stop), ..step })
        });
        let step = step.unwrap_or_else(|| match known.state() {
            JobState::Running => StepView { state: JobState::NodeFail.into(), ..known.clone() },
            _ => known.clone(),
        });
        if step != known {
            known = step;
            events.send(Event::Step(known.clone().into())).await.ok();
        } else if is_lost {
            // The sender must outlive the links.
            return is_over.closed().await;
        }
    }
}
