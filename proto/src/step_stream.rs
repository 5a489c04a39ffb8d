//! The step stream protocol, which carries a step's input, output and signals between its
//! supervisor and its clients. Nothing is lost or repeated when a gRPC call breaks.
//!
//! Items are numbered by their position in a lane. A sender keeps each item until the receiver has
//! taken it, and sends it again on a new call. A receiver drops the items that it has already seen.
//! A client needs only [`DuplexLanes`]. A supervisor has one [`LaneOutbox`] for all its clients, and
//! a [`LaneCursor`] for each client.

use std::collections::VecDeque;

use crate::v1::item::Kind;
use crate::v1::x11_message::Kind::{Data, Opened};
use crate::v1::{Frame, Item, X11Message};

/// How far a sender may be ahead of what the receiver has taken. The last item may reach past the
/// window.
pub const WINDOW: u64 = 1 << 20;
/// The most data in one item.
pub const CHUNK_BYTES: usize = 64 << 10;
/// A frame takes no more items from a lane once the items weigh this much.
const FRAME_WEIGHT: u64 = 128 << 10;
/// What an item weighs without its data, so that the window bounds small items too.
const ITEM_WEIGHT: u64 = 64;

/// How many positions of its lane an item takes.
pub fn weight(item: &Item) -> u64 {
    let data = match &item.kind {
        Some(Kind::Stdin(data)) => data.len(),
        Some(Kind::Stdout(chunk) | Kind::Stderr(chunk) | Kind::Pmi(chunk)) => chunk.data.len(),
        Some(Kind::X11(X11Message { kind: Some(Data(data) | Opened(data)), .. })) => data.len(),
        _ => 0,
    };
    ITEM_WEIGHT + data as u64
}

fn end_of(item: &Item) -> u64 {
    item.position.saturating_add(weight(item))
}

/// The items of a lane that may still have to be sent, or sent again.
#[derive(Debug, Default)]
pub struct LaneOutbox {
    items: VecDeque<Item>,
    end: u64,
}

impl LaneOutbox {
    pub fn push(&mut self, kind: Kind) {
        let item = Item { position: self.end, kind: Some(kind) };
        self.end = end_of(&item);
        self.items.push_back(item);
    }

    /// The position of the oldest item that is kept.
    pub fn start(&self) -> u64 {
        self.items.front().map_or(self.end, |item| item.position)
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    /// Drops the items that end at `position` or before.
    pub fn release(&mut self, position: u64) {
        while self.items.pop_front_if(|item| end_of(item) <= position).is_some() {}
    }

    fn since(&self, position: u64) -> impl Iterator<Item = &Item> {
        self.items.range(self.items.partition_point(|item| item.position < position)..)
    }

    /// A cursor at the first item that begins at `position` or later.
    pub fn cursor(&self, position: u64) -> LaneCursor {
        let at = self.since(position).next().map_or(self.end, |item| item.position);
        LaneCursor { sent: at, taken: at }
    }
}

/// How much of an outbox has been sent to one reader, and how much that reader has taken.
#[derive(Clone, Copy, Debug, Default)]
pub struct LaneCursor {
    sent: u64,
    taken: u64,
}

impl LaneCursor {
    pub fn taken(&self) -> u64 {
        self.taken
    }

    pub fn acknowledge(&mut self, outbox: &LaneOutbox, position: u64) {
        self.taken = self.taken.max(position.min(outbox.end));
        self.sent = self.sent.max(self.taken);
    }

    /// Goes back to the first item that was not taken, because a broken call may have lost it.
    pub fn rewind(&mut self) {
        self.sent = self.taken;
    }

    /// Returns the items for the next frame. If the reader's next items have been released, the
    /// cursor skips them, but only once the reader has taken all that it was sent.
    pub fn advance(&mut self, outbox: &LaneOutbox) -> Vec<Item> {
        if self.sent < outbox.start() {
            if self.taken < self.sent {
                return Vec::new();
            }
            *self = outbox.cursor(0);
        }
        let limit = (self.taken + WINDOW).min(self.sent + FRAME_WEIGHT);
        let items = Vec::from_iter(
            outbox.since(self.sent).take_while(|item| item.position < limit).cloned(),
        );
        debug_assert!(self.taken <= self.sent, "a reader takes only what it was sent");
        self.sent = items.last().map_or(self.sent, end_of);
        items
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the other end sent more than its window")]
pub struct WindowOverrun;

/// The items of a lane that have arrived and have not been taken yet.
#[derive(Debug, Default)]
pub struct LaneInbox {
    items: VecDeque<Item>,
    held: u64,
    received: u64,
    taken: u64,
    missed: u64,
}

impl LaneInbox {
    pub fn receive(&mut self, items: Vec<Item>) -> Result<(), WindowOverrun> {
        for item in items {
            if item.position < self.received {
                continue;
            } else if item.position > self.received {
                // The sender skipped ahead and counts its window afresh, so the items held here
                // count as skipped too.
                self.missed += item.position - self.received + std::mem::take(&mut self.held);
                self.items.clear();
            }
            if self.held >= WINDOW || weight(&item) > ITEM_WEIGHT + CHUNK_BYTES as u64 {
                return Err(WindowOverrun);
            }
            self.received = end_of(&item);
            self.held += weight(&item);
            self.items.push_back(item);
        }
        Ok(())
    }

    /// Takes the next item. That makes room for the sender, so call this only when the item can be
    /// handled. Items of an unknown kind are skipped.
    pub fn take(&mut self) -> Option<Kind> {
        loop {
            let item = self.items.pop_front()?;
            self.held -= weight(&item);
            self.taken = end_of(&item);
            if item.kind.is_some() {
                return item.kind;
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub fn taken(&self) -> u64 {
        self.taken
    }

    /// The weight of the items that the sender skipped. For a late client, that includes all items
    /// before its start.
    pub fn missed(&self) -> u64 {
        self.missed
    }
}

/// Both directions of one lane, at a client.
#[derive(Debug, Default)]
pub struct Lane {
    pub inbox: LaneInbox,
    outbox: LaneOutbox,
    cursor: LaneCursor,
}

impl Lane {
    /// Queues an item with at most `CHUNK_BYTES` of data. Memory stays bounded if the caller waits
    /// for `has_room`.
    pub fn push(&mut self, kind: Kind) {
        self.outbox.push(kind);
    }

    pub fn has_room(&self) -> bool {
        self.outbox.end() - self.outbox.start() < WINDOW
    }

    /// Whether the other end has taken everything.
    pub fn is_delivered(&self) -> bool {
        self.outbox.items.is_empty()
    }

    fn receive(&mut self, items: Vec<Item>, taken: u64) -> Result<(), WindowOverrun> {
        self.cursor.acknowledge(&self.outbox, taken);
        self.outbox.release(self.cursor.taken());
        self.inbox.receive(items)
    }
}

/// A client's end of the stream to one node, across any number of gRPC calls.
///
/// Push to and take from the two lanes. Pass each arriving frame to [`receive`](Self::receive),
/// send what [`next_frame`](Self::next_frame) returns, and call [`reconnect`](Self::reconnect) for
/// each new call.
#[derive(Debug, Default)]
pub struct DuplexLanes {
    pub bulk: Lane,
    pub urgent: Lane,
    /// The acknowledgements last sent on this call.
    told: (u64, u64),
}

impl DuplexLanes {
    /// Call this for each new call, after the frame with `open`.
    pub fn reconnect(&mut self) {
        self.bulk.cursor.rewind();
        self.urgent.cursor.rewind();
        self.told = (0, 0);
    }

    pub fn receive(&mut self, frame: Frame) -> Result<(), WindowOverrun> {
        self.bulk.receive(frame.bulk, frame.bulk_taken)?;
        self.urgent.receive(frame.urgent, frame.urgent_taken)
    }

    /// Returns the next frame to send. After any push, take or receipt, call this until it returns
    /// `None`.
    pub fn next_frame(&mut self) -> Option<Frame> {
        let [bulk, urgent] =
            [&mut self.bulk, &mut self.urgent].map(|lane| lane.cursor.advance(&lane.outbox));
        let taken = (self.bulk.inbox.taken(), self.urgent.inbox.taken());
        let is_news = std::mem::replace(&mut self.told, taken) != taken;
        (is_news || !bulk.is_empty() || !urgent.is_empty()).then(|| Frame {
            bulk,
            urgent,
            bulk_taken: taken.0,
            urgent_taken: taken.1,
            ..Frame::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn data(length: usize) -> Kind {
        Kind::Stdin(vec![0; length].into())
    }

    fn exchange(from: &mut DuplexLanes, to: &mut DuplexLanes) {
        while let Some(frame) = from.next_frame() {
            to.receive(frame).unwrap();
        }
    }

    #[test]
    fn a_stalled_lane_is_bounded_and_holds_up_no_signal() {
        let mut near = DuplexLanes::default();
        let mut far = DuplexLanes::default();
        (0..100).for_each(|_| near.bulk.push(data(CHUNK_BYTES)));
        near.urgent.push(Kind::Signal(2));
        exchange(&mut near, &mut far);
        assert_eq!(far.bulk.inbox.items.len(), 16);
        assert_eq!(far.urgent.inbox.take(), Some(Kind::Signal(2)));
        exchange(&mut far, &mut near);
        assert!(near.urgent.is_delivered() && !near.bulk.has_room());
    }

    #[test]
    fn a_reader_that_was_left_behind_skips_and_knows_it() {
        let (mut outbox, mut cursor, mut inbox) = <(LaneOutbox, LaneCursor, LaneInbox)>::default();
        outbox.push(Kind::Signal(1));
        inbox.receive(cursor.advance(&outbox)).unwrap();
        (2..=4).for_each(|number| outbox.push(Kind::Signal(number)));
        outbox.release(3 * ITEM_WEIGHT);
        assert_eq!(cursor.advance(&outbox), []);
        assert_eq!(inbox.take(), Some(Kind::Signal(1)));
        cursor.acknowledge(&outbox, inbox.taken());
        inbox.receive(cursor.advance(&outbox)).unwrap();
        assert_eq!((inbox.take(), inbox.missed()), (Some(Kind::Signal(4)), 2 * ITEM_WEIGHT));
    }

    #[test]
    fn a_sender_that_ignores_the_window_is_refused() {
        let mut outbox = LaneOutbox::default();
        (0..17).for_each(|_| outbox.push(data(CHUNK_BYTES)));
        assert_eq!(LaneInbox::default().receive(outbox.items.into()), Err(WindowOverrun));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn broken_calls_lose_and_repeat_nothing(
            moves in prop::collection::vec((0..9, 0..=CHUNK_BYTES), 0..400),
        ) {
            let mut near = DuplexLanes::default();
            let mut far = DuplexLanes::default();
            let mut pushed = Vec::new();
            let mut taken = Vec::new();
            for (choice, length) in moves {
                match choice {
                    0..4 => {
                        pushed.push(data(length));
                        near.bulk.push(data(length));
                    }
                    4 => near.next_frame().into_iter().for_each(|it| far.receive(it).unwrap()),
                    5 => exchange(&mut near, &mut far),
                    6 => exchange(&mut far, &mut near),
                    7 => taken.extend(far.bulk.inbox.take()),
                    _ => for end in [&mut near, &mut far] {
                        drop(end.next_frame());
                        end.reconnect();
                    },
                }
            }
            while !near.bulk.is_delivered() {
                exchange(&mut near, &mut far);
                taken.extend(far.bulk.inbox.take());
                exchange(&mut far, &mut near);
            }
            prop_assert!(taken == pushed && far.bulk.inbox.missed() == 0);
        }
    }
}
