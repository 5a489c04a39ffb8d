//! Connects `srun` or `sattach` to a running step: its streams, its signals and its tasks' exits.
//!
//! One [`StepStream`] for each node keeps a call open. Threads do the blocking reads and writes,
//! and bounded channels join them, so a slow reader stalls the tasks and nothing else.

mod exits;
mod input;
mod layout;
mod lines;

mod output;

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::time::Duration;

use muster_client::console::Exit;
use muster_client::{ClusterConnection, JobWatch, StepStream, StepStreamEvent, console};
use muster_proto::v1::item::Kind;
use muster_proto::v1::{Chunk, JobState, JobView, Open, StepView, Target, TaskEnd, stop};
use muster_slurm::pmi::VALUES_RANK;
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinSet, spawn_local};

pub use self::exits::TaskExits;
#[cfg(test)]
pub use self::layout::NodeRanks;
pub use self::layout::TaskLayout;
pub use self::lines::LineMerger;
pub use self::output::OutputSink;
use crate::host::signals::Signal;
use crate::host::terminal::{self, RawTerminal};

/// How many streams share one connection to the agent.
pub const STREAMS_PER_CONNECTION: usize = 64;
/// How many items can wait between a stream and a thread.
const QUEUE: usize = 8;
/// How long the command waits for the log to record the end of a step whose tasks have ended.
const LOGGING_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub enum StepEvent {
    /// A task has ended, and all of its output has been written. The event may come twice.
    Ended(TaskEnd),
    Pmi(Chunk),
    /// The component at this index as the controllers know it, whenever that changes.
    Step(usize, Box<StepView>),
    /// A node will not let this command attach, or its input cannot be read.
    Failed(String),
    /// This command fell behind, and missed some output.
    Lagged,
    /// The output cannot be written, and from now on is dropped.
    Unwritable(io::Error),
    /// The terminal is gone.
    HungUp,
    /// Every node's stream has ended, and all output is written.
    Drained,
}

impl From<StepStreamEvent> for StepEvent {
    fn from(event: StepStreamEvent) -> Self {
        match event {
            StepStreamEvent::Pmi(chunk) => Self::Pmi(chunk),
            StepStreamEvent::Failed(cause) => Self::Failed(cause),
            StepStreamEvent::Lagged => Self::Lagged,
        }
    }
}

/// Where the step's streams lead on this host.
pub struct LocalStreams {
    pub input: Option<File>,
    /// The only rank that reads the input. With `None`, every rank reads it.
    pub input_rank: Option<u32>,
    pub stdout: OutputSink,
    pub stderr: OutputSink,
    /// Whether the input is a terminal that is joined to the first task's pseudo-terminal.
    pub terminal: bool,
}

/// A running step, or a component of one. `watch` is focused on it.
pub struct WatchedStep {
    pub watch: JobWatch,
    pub layout: TaskLayout,
    pub step: StepView,
}

/// Joins this command's standard streams and signals to a running step on all of its nodes.
///
/// Call [`Self::open`], then [`Self::next`] until it gives [`StepEvent::Drained`], then
/// [`Self::wait_until_logged`]. Signals and PMI answers may be sent at any time in between.
/// Dropping the connection restores the terminal.
pub struct StepConnection {
    command: &'static str,
    events: mpsc::Receiver<StepEvent>,
    /// For each node, the channel for signals, resizes and PMI answers.
    urgent: Vec<mpsc::UnboundedSender<Kind>>,
    pub layout: TaskLayout,
    /// The step when it was last seen, with all its components taken as one.
    pub step: StepView,
    components: Vec<StepView>,
    terminal: Option<RawTerminal>,
    /// The messages that wait until the terminal leaves raw mode.
    deferred_messages: Vec<Exit>,
    _node_streams: JoinSet<()>,
}

impl StepConnection {
    /// Opens a stream to each node of each component, of which there is at least one. `launcher` is
    /// true for the `srun` that started the step.
    pub fn open(
        command: &'static str,
        connection: &ClusterConnection,
        watched: Vec<WatchedStep>,
        streams: LocalStreams,
        launcher: bool,
    ) -> Result<Self, Exit> {
        let LocalStreams { input, input_rank, stdout, stderr, terminal } = streams;
        let terminal = terminal.then(RawTerminal::raw).transpose()?;
        let (reports, events) = mpsc::channel(QUEUE);
        let output = output::start(stdout, stderr, reports.clone())?;
        let nodes = watched.iter().flat_map(|component| component.layout.nodes.clone());
        let layout = TaskLayout::new(watched[0].layout.unit, nodes.collect());
        let mut components = Vec::new();
        let mut overs = Vec::new();
        for (index, WatchedStep { watch, layout, step }) in watched.into_iter().enumerate() {
            let mut is_over = Vec::new();
            for node in &layout.nodes {
                let (sender, over) = watch::channel(false);
                is_over.push((node.name.clone(), sender));
                overs.push(over);
            }
            components.push(step.clone());
            spawn_local(follow(
                watch,
                (index, layout.unit.attempt),
                step,
                is_over,
                reports.clone(),
            ));
        }
        let mut overs = overs.into_iter();
        let client = fastrand::u64(1..);
        let mut node_streams = JoinSet::new();
        let mut urgent = Vec::new();
        let mut readers = Vec::new();
        for nodes in layout.nodes.chunks(STREAMS_PER_CONNECTION) {
            let stub = connection.reconnecting_stub();
            for node in nodes {
                let target =
                    Some(Target { node: node.name.clone(), unit: Some(node.unit), uid: 0 });
                let Some(over) = overs.next() else { continue };
                let (urgent_sender, urgent_items) = mpsc::unbounded_channel();
                let (reader, input) = mpsc::channel(1);
                urgent.push(urgent_sender);
                readers.extend(
                    input_rank.is_none_or(|rank| node.ranks.contains(&rank)).then_some(reader),
                );
                node_streams.spawn_local(
                    StepStream {
                        stub: stub.clone(),
                        open: Open { target, client, launcher, x11: None },
                        input,
                        urgent: urgent_items,
                        output: output.clone(),
                        events: reports.clone(),
                        over,
                    }
                    .run(),
                );
            }
        }
        if let Some(file) = input {
            let end = match (terminal.is_some(), launcher) {
                (true, _) => input::OnEndOfInput::HangUp,
                (false, true) => input::OnEndOfInput::Forward,
                (false, false) => input::OnEndOfInput::Ignore,
            };
            input::start(file, readers, end, reports.clone())?;
        }
        Ok(Self {
            command,
            events,
            urgent,
            layout,
            step: as_one(&components),
            components,
            terminal,
            deferred_messages: Vec::new(),
            _node_streams: node_streams,
        })
    }

    /// Gives the next event. The future is safe to cancel.
    pub async fn next(&mut self) -> StepEvent {
        let event = self.events.recv().await.unwrap_or(StepEvent::Drained);
        if let StepEvent::Step(index, step) = &event {
            self.components[*index].clone_from(step);
            self.step = as_one(&self.components);
        }
        event
    }

    /// Restores the terminal, and waits briefly for the controllers to record the step's end, so
    /// that the next command finds the step's resources free. The wait is bounded, so an outage
    /// does not hold up a finished command.
    pub async fn wait_until_logged(&mut self) {
        self.terminal = None;
        let ended = async {
            while self.step.state() == JobState::Running {
                self.next().await;
            }
        };
        tokio::time::timeout(LOGGING_TIMEOUT, ended).await.ok();
    }

    /// Sends a signal straight to the nodes, without a controller.
    pub fn signal(&self, signal: Signal) {
        (0..self.urgent.len()).for_each(|node| self.send(node, Kind::Signal(signal as u32)));
    }

    pub fn answer_pmi(&self, chunk: Chunk) {
        if chunk.rank == VALUES_RANK {
            (0..self.urgent.len()).for_each(|node| self.send(node, Kind::Pmi(chunk.clone())));
        } else if let Some(node) = self.layout.node_of(chunk.rank) {
            self.send(node, Kind::Pmi(chunk));
        }
    }

    pub fn has_terminal(&self) -> bool {
        self.terminal.is_some()
    }

    /// Sets raw mode again and sends the terminal's size. Call this after SIGWINCH or SIGCONT,
    /// since a shell that had the terminal meanwhile has set its own modes.
    pub fn refresh_terminal(&self) {
        if let (Some(terminal), Some(node)) = (&self.terminal, self.layout.node_of(0)) {
            terminal.reapply();
            terminal::size().into_iter().for_each(|size| self.send(node, Kind::Resize(size)));
        }
    }

    /// Prints the lines at once, or when the terminal is restored if it is raw.
    pub fn say(&mut self, lines: Exit) {
        self.deferred_messages.push(lines);
        if self.terminal.is_none() {
            self.deferred_messages
                .drain(..)
                .for_each(|lines| console::complain(self.command, &lines));
        }
    }

    fn send(&self, node: usize, item: Kind) {
        // The send fails only if the node's stream has ended, and then the item is not needed.
        self.urgent[node].send(item).ok();
    }
}

impl Drop for StepConnection {
    fn drop(&mut self) {
        self.terminal = None;
        self.say(Exit::default());
    }
}

/// The components run while one of them does, and have then ended as the first that failed.
fn as_one(components: &[StepView]) -> StepView {
    let rank =
        |step: &&StepView| (step.state() != JobState::Running, step.state() == JobState::Completed);
    let mut whole = components.iter().min_by_key(rank).cloned().unwrap_or_default();
    let stops = components.iter().filter_map(|step| step.stop.clone());
    whole.stop = stops.min_by_key(|stop| stop.cause() == stop::Cause::Finished);
    let tasks = components.iter().flat_map(|step| step.allocated).map(|totals| totals.tasks);
    whole.allocated.get_or_insert_default().tasks = tasks.sum();
    whole.lost_nodes = components.iter().flat_map(|step| step.lost_nodes.clone()).collect();
    whole
}

/// Reports the step's changes. The task goes on after the step's end, since its watch may also be
/// keeping the job alive. `is_over` tells the stream of each node that the step has ended or has lost the
/// node.
async fn follow(
    mut watch: JobWatch,
    (index, attempt): (usize, u32),
    mut known: StepView,
    is_over: Vec<(String, watch::Sender<bool>)>,
    events: mpsc::Sender<StepEvent>,
) {
    loop {
        let lost = BTreeSet::from_iter(&known.lost_nodes);
        for (node, is_over) in &is_over {
            let now = known.state() != JobState::Running || lost.contains(node);
            is_over.send_if_modified(|over| std::mem::replace(over, now) != now);
        }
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
            events.send(StepEvent::Step(index, known.clone().into())).await.ok();
        } else if is_lost {
            // `is_over` must outlive the streams that read it.
            for (_, is_over) in &is_over {
                is_over.closed().await;
            }
            return;
        }
    }
}
