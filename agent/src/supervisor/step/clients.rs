//! A step's clients, `srun` and `sattach`, and the flow control of its output.
//!
//! Output runs at most one window ahead of the furthest client, and of every awaited client. `srun`
//! is awaited even while disconnected, and other clients while they are connected. A client that
//! blocks another for too long is skipped until it has caught up. A connected `srun` is never
//! skipped, unless the step has a terminal, which any client may take over.

use std::time::{Duration, Instant};

use bytes::Bytes;
use muster_proto::step_stream::{LaneCursor, LaneInbox, LaneOutbox, WINDOW, WindowOverrun};
use muster_proto::v1::item::Kind;
use muster_proto::v1::{Chunk, Finished, Frame, Open, Opened};
use tonic::Code;

use crate::supervisor::protocol::socket::{
    RequestEnvelope, SupervisorConnection, SupervisorReply, SupervisorRequest,
};
use crate::supervisor::sys::PollSet;

const MOST_CLIENTS: usize = 16;
/// How much earlier output is replayed to a new client.
const REPLAY_WEIGHT: u64 = 16 << 10;
/// How long a connected client may block another. `LOST_PATIENCE` is the same for a disconnected
/// `srun`.
const SLOW_PATIENCE: Duration = Duration::from_secs(2);
const LOST_PATIENCE: Duration = Duration::from_secs(10);

struct StepClient {
    /// This is `None` until `srun` has connected.
    id: Option<u64>,
    is_launcher: bool,
    connection: Option<SupervisorConnection>,
    left_at: Instant,
    output: LaneCursor,
    pmi: LaneCursor,
    stdin: LaneInbox,
    urgent: LaneInbox,
    /// The acknowledgements last sent on this connection.
    sent_acks: (u64, u64),
    /// When this client began to block another client. It is cleared when the client catches up.
    blocking_since: Option<Instant>,
    is_skipped: bool,
}

/// Buffers a step's output and passes its clients' input on. In each iteration, call `receive`,
/// take the input, `push` new output, and call `send_output`.
pub struct StepClients {
    opened: Opened,
    has_terminal: bool,
    /// The first client is always `srun`.
    clients: Vec<StepClient>,
    output: LaneOutbox,
    pmi: LaneOutbox,
    is_finished: bool,
}

impl StepClients {
    pub fn new(opened: Opened, has_terminal: bool) -> Self {
        let clients = vec![StepClient::new(None, LaneCursor::default())];
        Self {
            opened,
            has_terminal,
            clients,
            output: LaneOutbox::default(),
            pmi: LaneOutbox::default(),
            is_finished: false,
        }
    }

    /// Returns whether the client is new, rather than `srun` or a client that reconnects.
    pub fn admit(&mut self, open: &Open, mut connection: SupervisorConnection) -> bool {
        if open.launcher {
            self.clients[0].id.get_or_insert(open.client);
        }
        let known = self.clients.iter().position(|client| client.id == Some(open.client));
        let Some(index) = known.or_else(|| self.add_client(open.client)) else {
            let text = format!("a step takes {MOST_CLIENTS} clients at once");
            connection.answer(SupervisorReply::refused(Code::ResourceExhausted, text));
            return false;
        };
        connection.answer(SupervisorReply::Frame(Frame {
            opened: Some(self.opened.clone()),
            ..Frame::default()
        }));
        self.clients[index].connect(connection);
        known.is_none()
    }

    fn add_client(&mut self, id: u64) -> Option<usize> {
        let start = self.furthest().min(self.output.end().saturating_sub(REPLAY_WEIGHT));
        if self.clients.len() == MOST_CLIENTS {
            let is_gone = |client: &StepClient| !client.is_launcher && client.connection.is_none();
            self.clients.remove(self.clients.iter().position(is_gone)?);
        }
        // A client that takes over from an `srun` that is long gone does not wait for that `srun`
        // again.
        let launcher = &mut self.clients[0];
        launcher.is_skipped |=
            launcher.connection.is_none() && launcher.left_at.elapsed() >= LOST_PATIENCE;
        self.clients.push(StepClient::new(Some(id), self.output.cursor(start)));
        Some(self.clients.len() - 1)
    }

    pub fn register<'a>(&'a self, wait: &mut PollSet<'a>) {
        for client in &self.clients {
            client.connection.iter().for_each(|connection| connection.register(wait));
            wait.until(client.skip_at());
        }
    }

    pub fn receive(&mut self) {
        for client in &mut self.clients {
            if !client.receive(&self.output, &self.pmi).unwrap_or(false) {
                client.disconnect();
            }
        }
    }

    pub fn take_urgent(&mut self) -> Option<Kind> {
        self.clients.iter_mut().find_map(|client| {
            let mut kinds = std::iter::from_fn(|| client.urgent.take());
            kinds.find(|kind| client.is_launcher || !matches!(kind, Kind::Pmi(_)))
        })
    }

    pub fn take_stdin(&mut self) -> Option<Bytes> {
        self.clients.iter_mut().find_map(|client| {
            std::iter::from_fn(|| client.stdin.take()).find_map(|kind| match kind {
                Kind::Stdin(data) => Some(data),
                _ => None,
            })
        })
    }

    pub fn has_room(&self) -> bool {
        self.output.end() - self.slowest_awaited() < WINDOW
    }

    pub fn has_room_for_pmi(&self) -> bool {
        self.pmi.end() - self.pmi.start() < WINDOW
    }

    pub fn push(&mut self, kind: Kind) {
        self.output.push(kind);
    }

    pub fn push_pmi(&mut self, chunk: Chunk) {
        self.pmi.push(Kind::Pmi(chunk));
    }

    pub fn finish(&mut self, finished: Finished) {
        self.push(Kind::Finished(finished));
        self.is_finished = true;
    }

    /// Sends what each client can take, and frees the output that is no longer needed.
    pub fn send_output(&mut self) {
        self.skip_slow_clients();
        // One window of output is kept for the clients that are not awaited.
        self.output.release(self.slowest_awaited().min(self.output.end().saturating_sub(WINDOW)));
        self.pmi.release(self.clients[0].pmi.taken());
        for client in &mut self.clients {
            client.send_output(&self.output, &self.pmi);
            if self.is_finished && client.output.taken() == self.output.end() {
                client.close();
            }
        }
    }

    fn skip_slow_clients(&mut self) {
        let furthest = self.furthest();
        let end = self.output.end();
        for client in &mut self.clients {
            let is_always_awaited = client.is_launcher && !self.has_terminal;
            let taken = client.output.taken();
            if client.connection.is_some() && (is_always_awaited || taken == furthest) {
                client.blocking_since = None;
                client.is_skipped = false;
            } else if taken < furthest && (self.is_finished || end - taken >= WINDOW) {
                client.blocking_since.get_or_insert_with(Instant::now);
            }
            client.is_skipped |= client.skip_at().is_some_and(|at| at <= Instant::now());
        }
    }

    fn furthest(&self) -> u64 {
        self.clients.iter().map(|client| client.output.taken()).max().unwrap_or(0)
    }

    /// Returns the position of the slowest awaited client, or of the furthest client if none is
    /// awaited.
    fn slowest_awaited(&self) -> u64 {
        let awaited = self.clients.iter().filter(|client| client.is_awaited());
        awaited.map(|client| client.output.taken()).min().unwrap_or_else(|| self.furthest())
    }

    pub fn is_delivered(&self) -> bool {
        self.is_finished && self.slowest_awaited() == self.output.end()
    }

    /// Returns when the last client left, or `None` while any client is connected.
    pub fn unattached_since(&self) -> Option<Instant> {
        let is_unattached = self.clients.iter().all(|client| client.connection.is_none());
        self.clients.iter().map(|client| client.left_at).max().filter(|_| is_unattached)
    }

    pub fn close(&mut self) {
        self.clients.iter_mut().for_each(StepClient::close);
    }
}

impl StepClient {
    fn new(id: Option<u64>, output: LaneCursor) -> Self {
        Self {
            id,
            is_launcher: id.is_none(),
            connection: None,
            left_at: Instant::now(),
            output,
            pmi: LaneCursor::default(),
            stdin: LaneInbox::default(),
            urgent: LaneInbox::default(),
            sent_acks: (0, 0),
            blocking_since: None,
            is_skipped: false,
        }
    }

    fn connect(&mut self, connection: SupervisorConnection) {
        self.connection = Some(connection);
        self.sent_acks = (0, 0);
        self.blocking_since = None;
        self.output.rewind();
        self.pmi.rewind();
    }

    fn disconnect(&mut self) {
        if self.connection.take().is_some() {
            self.left_at = Instant::now();
        }
    }

    fn close(&mut self) {
        self.connection
            .iter_mut()
            .for_each(|connection| connection.answer(SupervisorReply::Over(())));
        self.disconnect();
    }

    fn is_awaited(&self) -> bool {
        !self.is_skipped && (self.is_launcher || self.connection.is_some())
    }

    fn skip_at(&self) -> Option<Instant> {
        let patience = if self.connection.is_some() { SLOW_PATIENCE } else { LOST_PATIENCE };
        Some(self.blocking_since.filter(|_| self.is_awaited())? + patience)
    }

    /// Reads the client's frames. Returns whether the client is still connected.
    fn receive(&mut self, output: &LaneOutbox, pmi: &LaneOutbox) -> Result<bool, WindowOverrun> {
        let Some(connection) = &mut self.connection else { return Ok(false) };
        connection.fill();
        while let Some(RequestEnvelope { ask }) = connection.next() {
            let Some(SupervisorRequest::Frame(frame)) = ask else { continue };
            self.output.acknowledge(output, frame.bulk_taken);
            self.pmi.acknowledge(pmi, frame.urgent_taken);
            let received = self.stdin.receive(frame.bulk).and(self.urgent.receive(frame.urgent));
            received.inspect_err(|overrun| {
                connection.answer(SupervisorReply::refused(Code::InvalidArgument, overrun))
            })?;
        }
        Ok(!connection.is_closed())
    }

    fn send_output(&mut self, output: &LaneOutbox, pmi: &LaneOutbox) {
        let Some(connection) = &mut self.connection else { return };
        while connection.flush() {
            let bulk = self.output.advance(output);
            let urgent = if self.is_launcher { self.pmi.advance(pmi) } else { Vec::new() };
            let taken = (self.stdin.taken(), self.urgent.taken());
            if std::mem::replace(&mut self.sent_acks, taken) == taken
                && bulk.is_empty()
                && urgent.is_empty()
            {
                break;
            }
            let (bulk_taken, urgent_taken) = taken;
            connection.answer(SupervisorReply::Frame(Frame {
                bulk,
                urgent,
                bulk_taken,
                urgent_taken,
                ..Frame::default()
            }));
        }
    }
}
