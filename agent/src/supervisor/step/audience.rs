//! A step's clients, and which of them its output waits for.
//!
//! Output never runs more than a window ahead of the furthest client, nor of any that it waits for. It
//! waits for `srun`, connected or not, and for other clients while they are connected. But a client that
//! keeps another waiting for too long is passed over until it has caught up. A connected `srun` never
//! is, unless the step has a terminal, which belongs to whoever is at it.

use std::time::{Duration, Instant};

use bytes::Bytes;
use muster_proto::lane::{Cursor, Inbox, Outbox, Overrun, WINDOW};
use muster_proto::v1::item::Kind;
use muster_proto::v1::{Chunk, Finished, Frame, Open, Opened};
use tonic::Code;

use crate::supervisor::sys::Wait;
use crate::supervisor::wire::{Answer, Ask, Request, Wire};

const MOST_CLIENTS: usize = 16;
/// How much of what others have seen a new client is shown.
const REPLAY_WEIGHT: u64 = 16 << 10;
/// How long a client may keep another waiting, and how long an `srun` that is not connected may.
const SLOW_PATIENCE: Duration = Duration::from_secs(2);
const LOST_PATIENCE: Duration = Duration::from_secs(10);

struct Client {
    /// `None` until `srun` has called.
    id: Option<u64>,
    is_launcher: bool,
    wire: Option<Wire>,
    left_at: Instant,
    output: Cursor,
    pmi: Cursor,
    stdin: Inbox,
    urgent: Inbox,
    /// The acknowledgements last sent on this connection.
    told: (u64, u64),
    /// When it first kept another client waiting, since it was last level with them.
    hindering_since: Option<Instant>,
    is_passed_over: bool,
}

pub struct Audience {
    opened: Opened,
    has_terminal: bool,
    /// `srun` is the first.
    clients: Vec<Client>,
    output: Outbox,
    pmi: Outbox,
    is_finished: bool,
}

impl Audience {
    pub fn new(opened: Opened, has_terminal: bool) -> Self {
        let clients = vec![Client::new(None, Cursor::default())];
        let (output, pmi) = Default::default();
        Self { opened, has_terminal, clients, output, pmi, is_finished: false }
    }

    /// Returns whether this is a client that joins, and not `srun` or one that calls again.
    pub fn admit(&mut self, open: &Open, mut wire: Wire) -> bool {
        if open.launcher {
            self.clients[0].id.get_or_insert(open.client);
        }
        let known = self.clients.iter().position(|client| client.id == Some(open.client));
        let Some(index) = known.or_else(|| self.seat(open.client)) else {
            let text = format!("a step takes {MOST_CLIENTS} clients at once");
            wire.answer(Answer::refused(Code::ResourceExhausted, text));
            return false;
        };
        wire.answer(Answer::Frame(Frame { opened: Some(self.opened.clone()), ..Frame::default() }));
        self.clients[index].connect(wire);
        known.is_none()
    }

    fn seat(&mut self, id: u64) -> Option<usize> {
        let start = self.furthest().min(self.output.end().saturating_sub(REPLAY_WEIGHT));
        if self.clients.len() == MOST_CLIENTS {
            let is_gone = |client: &Client| !client.is_launcher && client.wire.is_none();
            self.clients.remove(self.clients.iter().position(is_gone)?);
        }
        // Whoever takes over from an `srun` that is long gone need not wait for it again.
        let launcher = &mut self.clients[0];
        launcher.is_passed_over |=
            launcher.wire.is_none() && launcher.left_at.elapsed() >= LOST_PATIENCE;
        self.clients.push(Client::new(Some(id), self.output.cursor(start)));
        Some(self.clients.len() - 1)
    }

    pub fn interests<'a>(&'a self, wait: &mut Wait<'a>) {
        for client in &self.clients {
            client.wire.iter().for_each(|wire| wire.interests(wait));
            wait.until(client.passed_over_at());
        }
    }

    pub fn listen(&mut self) {
        for client in &mut self.clients {
            if !client.listen(&self.output, &self.pmi).unwrap_or(false) {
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
        self.output.end() - self.floor() < WINDOW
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

    /// Sends what can be sent, and lets go of what need not be kept.
    pub fn speak(&mut self) {
        self.judge();
        // A window's worth stays for those who are not waited for.
        self.output.release(self.floor().min(self.output.end().saturating_sub(WINDOW)));
        self.pmi.release(self.clients[0].pmi.taken());
        for client in &mut self.clients {
            client.speak(&self.output, &self.pmi);
            if self.is_finished && client.output.taken() == self.output.end() {
                client.dismiss();
            }
        }
    }

    fn judge(&mut self) {
        let (furthest, end) = (self.furthest(), self.output.end());
        for client in &mut self.clients {
            let is_always_awaited = client.is_launcher && !self.has_terminal;
            let taken = client.output.taken();
            if client.wire.is_some() && (is_always_awaited || taken == furthest) {
                (client.hindering_since, client.is_passed_over) = (None, false);
            } else if taken < furthest && (self.is_finished || end - taken >= WINDOW) {
                client.hindering_since.get_or_insert_with(Instant::now);
            }
            client.is_passed_over |= client.passed_over_at().is_some_and(|at| at <= Instant::now());
        }
    }

    fn furthest(&self) -> u64 {
        self.clients.iter().map(|client| client.output.taken()).max().unwrap_or(0)
    }

    /// Where the output waits.
    fn floor(&self) -> u64 {
        let awaited = self.clients.iter().filter(|client| client.is_awaited());
        awaited.map(|client| client.output.taken()).min().unwrap_or_else(|| self.furthest())
    }

    pub fn is_served(&self) -> bool {
        self.is_finished && self.floor() == self.output.end()
    }

    /// `None` while any client is connected.
    pub fn deserted_since(&self) -> Option<Instant> {
        let is_deserted = self.clients.iter().all(|client| client.wire.is_none());
        self.clients.iter().map(|client| client.left_at).max().filter(|_| is_deserted)
    }

    pub fn dismiss(&mut self) {
        self.clients.iter_mut().for_each(Client::dismiss);
    }
}

impl Client {
    fn new(id: Option<u64>, output: Cursor) -> Self {
        Self {
            id,
            is_launcher: id.is_none(),
            wire: None,
            left_at: Instant::now(),
            output,
            pmi: Cursor::default(),
            stdin: Inbox::default(),
            urgent: Inbox::default(),
            told: (0, 0),
            hindering_since: None,
            is_passed_over: false,
        }
    }

    fn connect(&mut self, wire: Wire) {
        (self.wire, self.told, self.hindering_since) = (Some(wire), (0, 0), None);
        self.output.rewind();
        self.pmi.rewind();
    }

    fn disconnect(&mut self) {
        if self.wire.take().is_some() {
            self.left_at = Instant::now();
        }
    }

    fn dismiss(&mut self) {
        self.wire.iter_mut().for_each(|wire| wire.answer(Answer::Over(())));
        self.disconnect();
    }

    fn is_awaited(&self) -> bool {
        !self.is_passed_over && (self.is_launcher || self.wire.is_some())
    }

    fn passed_over_at(&self) -> Option<Instant> {
        let patience = if self.wire.is_some() { SLOW_PATIENCE } else { LOST_PATIENCE };
        Some(self.hindering_since.filter(|_| self.is_awaited())? + patience)
    }

    /// Returns whether it is still connected.
    fn listen(&mut self, output: &Outbox, pmi: &Outbox) -> Result<bool, Overrun> {
        let Some(wire) = &mut self.wire else { return Ok(false) };
        wire.fill();
        while let Some(Request { ask }) = wire.next() {
            let Some(Ask::Frame(frame)) = ask else { continue };
            self.output.acknowledge(output, frame.bulk_taken);
            self.pmi.acknowledge(pmi, frame.urgent_taken);
            let received = self.stdin.receive(frame.bulk).and(self.urgent.receive(frame.urgent));
            received.inspect_err(|it| wire.answer(Answer::refused(Code::InvalidArgument, it)))?;
        }
        Ok(!wire.is_closed())
    }

    fn speak(&mut self, output: &Outbox, pmi: &Outbox) {
        let Some(wire) = &mut self.wire else { return };
        while wire.flush() {
            let bulk = self.output.advance(output);
            let urgent = if self.is_launcher { self.pmi.advance(pmi) } else { Vec::new() };
            let taken = (self.stdin.taken(), self.urgent.taken());
            if std::mem::replace(&mut self.told, taken) == taken
                && bulk.is_empty()
                && urgent.is_empty()
            {
                break;
            }
            let (bulk_taken, urgent_taken) = taken;
            wire.answer(Answer::Frame(Frame {
                bulk,
                urgent,
                bulk_taken,
                urgent_taken,
                ..Frame::default()
            }));
        }
    }
}
