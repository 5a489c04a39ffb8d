//! Carries X connections, as *channels*, over the bulk lane of a step stream.
//!
//! The lane makes them outlast a broken call. Each channel has a window of its own, so the lane's
//! items can always be taken, and a client that does not read holds up no other.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read, Write};

use bytes::Bytes;

use super::setup::Greeting;
use crate::step_stream::{CHUNK_BYTES, DuplexLanes, Lane, WindowOverrun};
use crate::v1::x11_message::Kind;
use crate::v1::{X11Message, item};

/// The most channels of one tunnel. An X server takes 256 clients in all, by default.
pub const CHANNELS: usize = 128;
/// How many bytes of one channel may be on their way in each direction.
const CHANNEL_WINDOW: usize = 256 << 10;

/// One end of a tunnel, with a non-blocking socket `S` for each channel.
///
/// Exchange the frames of `lanes` with the other end. After a frame has come, call
/// [`Self::next_opened`] until it returns `None`. Call [`Self::pump`] after that, and whenever a
/// socket of [`Self::awaited`] is ready.
pub struct X11Tunnel<S> {
    pub lanes: DuplexLanes,
    channels: BTreeMap<u64, Channel<S>>,
    opened: u64,
}

struct Channel<S> {
    socket: S,
    /// How many more bytes may be sent to the other end.
    credit: usize,
    unwritten: Vec<u8>,
    /// How many bytes have been written that the other end has not been told of.
    passed: usize,
    /// Whether the other end's socket has ended. This one is closed once `unwritten` is empty.
    is_closing: bool,
}

/// What a socket is awaited for.
#[derive(Clone, Copy)]
pub struct SocketInterest {
    pub reads: bool,
    pub writes: bool,
}

impl<S> Default for X11Tunnel<S> {
    fn default() -> Self {
        Self { lanes: DuplexLanes::default(), channels: BTreeMap::new(), opened: 0 }
    }
}

fn send(lane: &mut Lane, channel: u64, kind: Kind) {
    lane.push(item::Kind::X11(X11Message { channel, kind: Some(kind) }));
}

impl<S: Read + Write> X11Tunnel<S> {
    pub fn is_full(&self) -> bool {
        self.channels.len() >= CHANNELS
    }

    /// At the node: makes a channel for an X client that has been admitted.
    pub fn open(&mut self, socket: S, greeting: Greeting) {
        self.opened += 1;
        send(&mut self.lanes.bulk, self.opened, Kind::Opened(greeting.0.to_vec().into()));
        self.accept(self.opened, socket);
    }

    /// At the forwarder: joins a channel that the node has opened to the X server.
    pub fn accept(&mut self, id: u64, socket: S) {
        let (credit, unwritten) = (CHANNEL_WINDOW, Vec::new());
        let channel = Channel { socket, credit, unwritten, passed: 0, is_closing: false };
        self.channels.insert(id, channel);
    }

    /// At the forwarder: ends a channel that the node has opened, with this reply to its client.
    pub fn refuse(&mut self, id: u64, reply: Vec<u8>) {
        send(&mut self.lanes.bulk, id, Kind::Data(reply.into()));
        send(&mut self.lanes.bulk, id, Kind::Closed(true));
    }

    pub fn close_all(&mut self) {
        for id in std::mem::take(&mut self.channels).into_keys() {
            send(&mut self.lanes.bulk, id, Kind::Closed(true));
        }
    }

    /// Takes the items that have arrived, up to the next one that opens a channel. The caller must
    /// accept or refuse that channel before the next call.
    pub fn next_opened(&mut self) -> Result<Option<(u64, Greeting)>, WindowOverrun> {
        while let Some(item) = self.lanes.bulk.inbox.take() {
            let item::Kind::X11(X11Message { channel: id, kind: Some(kind) }) = item else {
                continue;
            };
            match (kind, self.channels.get_mut(&id)) {
                (Kind::Opened(bytes), _) => {
                    let greeting = bytes.first_chunk().copied().map_or(Greeting::USUAL, Greeting);
                    return Ok(Some((id, greeting)));
                }
                // This end has closed the channel, and the other has yet to hear of it.
                (_, None) => {}
                (Kind::Data(data), Some(channel)) => {
                    if channel.passed + channel.unwritten.len() + data.len() > CHANNEL_WINDOW {
                        return Err(WindowOverrun);
                    }
                    channel.unwritten.extend_from_slice(&data);
                }
                (Kind::Passed(count), Some(channel)) => {
                    channel.credit = CHANNEL_WINDOW.min(channel.credit + count as usize);
                }
                (Kind::Closed(_), Some(channel)) => channel.is_closing = true,
            }
        }
        Ok(None)
    }

    pub fn awaited(&self) -> impl Iterator<Item = (&S, SocketInterest)> {
        let has_room = self.lanes.bulk.has_room();
        self.channels.values().map(move |channel| (&channel.socket, channel.interest(has_room)))
    }

    /// Writes to and reads from each socket at most once.
    pub fn pump(&mut self) {
        let lane = &mut self.lanes.bulk;
        // The room is checked once, so that the first channels cannot starve the others.
        let has_room = lane.has_room();
        let mut buffer = [0; CHUNK_BYTES];
        self.channels.retain(|&id, channel| {
            let SocketInterest { reads, writes } = channel.interest(has_room);
            if writes {
                channel.write();
            }
            if channel.passed >= CHANNEL_WINDOW / 4 {
                send(lane, id, Kind::Passed(std::mem::take(&mut channel.passed) as u32));
            }
            if !reads {
                return !(channel.is_closing && channel.unwritten.is_empty());
            }
            match channel.socket.read(&mut buffer[..channel.credit.min(CHUNK_BYTES)]) {
                Ok(length @ 1..) => {
                    channel.credit -= length;
                    send(lane, id, Kind::Data(Bytes::copy_from_slice(&buffer[..length])));
                    true
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => true,
                Ok(0) | Err(_) => {
                    send(lane, id, Kind::Closed(true));
                    false
                }
            }
        });
    }
}

impl<S: Write> Channel<S> {
    fn interest(&self, has_room: bool) -> SocketInterest {
        let reads = has_room && self.credit > 0 && !self.is_closing;
        SocketInterest { reads, writes: !self.unwritten.is_empty() }
    }

    /// What a broken socket refuses is dropped. Its end shows when it is read, after its last data.
    fn write(&mut self) {
        let length = match self.socket.write(&self.unwritten) {
            Ok(length) => length,
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            Err(_) => self.unwritten.len(),
        };
        self.unwritten.drain(..length);
        self.passed += length;
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    #[derive(Default)]
    struct BothEnds {
        node: X11Tunnel<UnixStream>,
        forwarder: X11Tunnel<UnixStream>,
    }

    fn sockets() -> (UnixStream, UnixStream) {
        let (one, other) = UnixStream::pair().unwrap();
        [&one, &other].iter().for_each(|end| end.set_nonblocking(true).unwrap());
        (one, other)
    }

    fn carry(from: &mut X11Tunnel<UnixStream>, to: &mut X11Tunnel<UnixStream>) {
        while let Some(frame) = from.lanes.next_frame() {
            to.lanes.receive(frame).unwrap();
        }
    }

    impl BothEnds {
        /// Returns the sockets of an X client and of its server.
        fn connect(&mut self) -> (UnixStream, UnixStream) {
            let ((client, at_node), (at_forwarder, server)) = (sockets(), sockets());
            self.node.open(at_node, Greeting::USUAL);
            carry(&mut self.node, &mut self.forwarder);
            let (id, _) = self.forwarder.next_opened().unwrap().unwrap();
            self.forwarder.accept(id, at_forwarder);
            (client, server)
        }

        fn turn(&mut self) {
            for _ in 0..2 {
                self.node.pump();
                carry(&mut self.node, &mut self.forwarder);
                assert_eq!(self.forwarder.next_opened(), Ok(None));
                self.forwarder.pump();
                carry(&mut self.forwarder, &mut self.node);
                assert_eq!(self.node.next_opened(), Ok(None));
            }
        }
    }

    #[test]
    fn a_client_that_does_not_read_holds_up_no_other_and_loses_nothing() {
        let mut ends = BothEnds::default();
        let (mut slow, mut slow_server) = ends.connect();
        let (mut quick, mut quick_server) = ends.connect();
        let all = Vec::from_iter((0..4 << 20).map(|at: u32| (at % 251) as u8));
        let mut sent = 0;
        while let Ok(length @ 1..) = slow_server.write(&all[sent..]) {
            sent += length;
            (0..8).for_each(|_| ends.turn());
        }
        assert!(sent < all.len(), "the window does not bound the channel");

        quick_server.write_all(b"event").unwrap();
        ends.turn();
        assert_eq!(quick.read(&mut [0; 9]).unwrap(), 5);

        drop(slow_server);
        let mut received = Vec::new();
        while slow.read_to_end(&mut received).is_err() {
            ends.turn();
        }
        assert!(received == all[..sent]);
        assert_eq!((ends.node.channels.len(), ends.forwarder.channels.len()), (1, 1));
    }

    #[test]
    fn an_end_that_ignores_a_channels_window_is_refused() {
        let mut ends = BothEnds::default();
        let _sockets = ends.connect();
        for _ in 0..=CHANNEL_WINDOW / CHUNK_BYTES {
            send(&mut ends.node.lanes.bulk, 1, Kind::Data(vec![0; CHUNK_BYTES].into()));
        }
        carry(&mut ends.node, &mut ends.forwarder);
        assert_eq!(ends.forwarder.next_opened(), Err(WindowOverrun));
    }
}
