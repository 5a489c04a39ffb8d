//! The process manager's side of PMI-1 and PMI-2, through which an MPI program's ranks find each other.
//!
//! It does no I/O: bytes from a rank go in, and bytes for ranks come out.

mod store;
#[cfg(test)]
mod tests;
pub mod wire;

use std::collections::BTreeMap;

use self::store::{Space, Store, VALUE_BYTES};
use self::wire::{Malformed, Message, Version};

/// Why the step cannot go on.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("task {rank} aborted the MPI program with code {code}{}{message}", if message.is_empty() { "" } else { ": " })]
    Aborted { rank: u32, code: u8, message: String },
    #[error("task {0} broke the PMI protocol: {1}")]
    Malformed(u32, Malformed),
    #[error("task {0} sent a PMI command that is not supported: {1}")]
    Unsupported(u32, String),
    #[error("task {0} ended without MPI_Finalize, so the others would wait for it for ever")]
    Deserted(u32),
}

#[derive(Debug, Default)]
struct Peer {
    version: Version,
    unread: Vec<u8>,
    /// From `init` to `finalize`.
    active: bool,
}

pub struct Server {
    /// Of the key-value space, and of the job.
    name: String,
    /// Each rank's node.
    places: Vec<usize>,
    peers: Vec<Peer>,
    store: Store,
    /// The ranks in the barrier, each with the answer that it will get.
    barrier: BTreeMap<u32, Message>,
    /// The ranks that wait for an attribute of their node, each with its request.
    waiting: BTreeMap<u32, Message>,
    first_ended: Option<u32>,
    answers: Vec<(u32, Vec<u8>)>,
}

impl Server {
    pub fn new(name: String, places: &[usize]) -> Self {
        Self {
            name,
            places: places.into(),
            peers: places.iter().map(|_| Peer::default()).collect(),
            store: Store::new(places),
            barrier: BTreeMap::new(),
            waiting: BTreeMap::new(),
            first_ended: None,
            answers: Vec::new(),
        }
    }

    /// Takes what a rank wrote, cut anywhere.
    pub fn receive(&mut self, rank: u32, data: &[u8]) -> Result<(), Failure> {
        let Some(peer) = self.peers.get_mut(rank as usize) else { return Ok(()) };
        let bytes = [&std::mem::take(&mut peer.unread), data].concat();
        let mut rest = bytes.as_slice();
        while let version = self.peer(rank).version
            && let Some((request, length)) =
                Message::decode(rest, version).map_err(|error| Failure::Malformed(rank, error))?
        {
            rest = &rest[length..];
            match version {
                Version::One => self.serve_first(rank, &request)?,
                Version::Two => self.serve_second(rank, request)?,
            }
        }
        self.peer(rank).unread = rest.into();
        Ok(())
    }

    /// A rank that simply exits with 0 is let go, unless others wait for it.
    pub fn end(&mut self, rank: u32, failed: bool) -> Result<(), Failure> {
        self.first_ended.get_or_insert(rank);
        let active = self.peers.get(rank as usize).is_some_and(|peer| peer.active);
        if failed && active || !self.barrier.is_empty() {
            Err(Failure::Deserted(rank))
        } else {
            Ok(())
        }
    }

    /// What is to be written to each rank, in order.
    pub fn answers(&mut self) -> Vec<(u32, Vec<u8>)> {
        std::mem::take(&mut self.answers)
    }

    fn peer(&mut self, rank: u32) -> &mut Peer {
        &mut self.peers[rank as usize]
    }

    fn answer(&mut self, rank: u32, message: &Message) {
        let bytes = message.encode(self.peer(rank).version);
        self.answers.push((rank, bytes));
    }

    fn serve_first(&mut self, rank: u32, request: &Message) -> Result<(), Failure> {
        let outcome = |command, result: Result<(), &str>| match result {
            Ok(()) => Message::new(command).with("rc", "0"),
            Err(cause) => Message::new(command).with("rc", "-1").with("msg", cause),
        };
        let done = |command| outcome(command, Ok(()));
        let found = |command, key, value: Option<&[u8]>| match value {
            Some(value) => done(command).with(key, value),
            None => outcome(command, Err("not_found")),
        };
        let (key, service) = (request.get("key"), request.get("service"));
        let answer = match request.get("cmd") {
            b"init" => {
                let second = request.get("pmi_version") == b"2";
                let (major, minor) = if second { ("2", "0") } else { ("1", "1") };
                let answer = done("response_to_init").with("pmi_version", major);
                self.answer(rank, &answer.with("pmi_subversion", minor));
                let peer = self.peer(rank);
                (peer.active, peer.version) =
                    (true, if second { Version::Two } else { Version::One });
                return Ok(());
            }
            b"get_maxes" => done("maxes")
                .with("kvsname_max", "256")
                .with("keylen_max", "64")
                .with("vallen_max", VALUE_BYTES.to_string()),
            b"get_appnum" => done("appnum").with("appnum", "0"),
            b"get_universe_size" => {
                done("universe_size").with("size", self.peers.len().to_string())
            }
            b"get_my_kvsname" => done("my_kvsname").with("kvsname", &self.name),
            b"put" => {
                outcome("put_result", self.store.put(Space::Shared, key, request.get("value")))
            }
            b"get" => found("get_result", "value", self.store.get(Space::Shared, key)),
            b"publish_name" => outcome(
                "publish_result",
                self.store.put(Space::Names, service, request.get("port")),
            ),
            b"unpublish_name" => {
                outcome("unpublish_result", self.store.remove(Space::Names, service))
            }
            b"lookup_name" => found("lookup_result", "port", self.store.get(Space::Names, service)),
            b"barrier_in" => return self.enter_barrier(rank, done("barrier_out")),
            b"finalize" => {
                self.peer(rank).active = false;
                done("finalize_ack")
            }
            b"abort" => return Err(aborted(rank, request)),
            b"" => return Err(unsupported(rank, request.get("mcmd"))),
            command => return Err(unsupported(rank, command)),
        };
        self.answer(rank, &answer);
        Ok(())
    }

    fn serve_second(&mut self, rank: u32, request: Message) -> Result<(), Failure> {
        let (key, value, name) = (request.get("key"), request.get("value"), request.get("name"));
        let node = Space::Node(self.places[rank as usize]);
        let done = response(&request, Ok(()));
        let found = |done: Message, value: Option<&[u8]>| match value {
            Some(value) => done.with("found", "TRUE").with("value", value),
            None => done.with("found", "FALSE"),
        };
        let answer = match request.get("cmd") {
            b"fullinit" => done
                .with("pmi-version", "2")
                .with("pmi-subversion", "0")
                .with("rank", rank.to_string())
                .with("size", self.peers.len().to_string())
                .with("appnum", "0")
                .with("debugged", "FALSE")
                .with("pmiverbose", "FALSE"),
            b"job-getid" => done.with("jobid", &self.name),
            b"kvs-put" => response(&request, self.store.put(Space::Shared, key, value)),
            b"kvs-get" => found(done, self.store.get(Space::Shared, key)),
            b"kvs-fence" => return self.enter_barrier(rank, done),
            b"info-getjobattr" => found(done, self.store.get(Space::Job, key)),
            b"info-putnodeattr" => {
                let result = self.store.put(node, key, value);
                self.wake(node, key)?;
                response(&request, result)
            }
            b"info-getnodeattr" => match self.store.get(node, key) {
                None if request.get("wait").eq_ignore_ascii_case(b"TRUE") => {
                    self.waiting.insert(rank, request);
                    return Ok(());
                }
                value => found(done, value),
            },
            b"name-publish" => {
                response(&request, self.store.put(Space::Names, name, request.get("port")))
            }
            b"name-unpublish" => response(&request, self.store.remove(Space::Names, name)),
            b"name-lookup" => match self.store.get(Space::Names, name) {
                Some(port) => found(done, Some(port)).with("port", port),
                None => response(&request, Err("not_found")),
            },
            b"finalize" => {
                self.answer(rank, &done);
                // The task may go on to run another program.
                *self.peer(rank) = Peer::default();
                return Ok(());
            }
            b"abort" => return Err(aborted(rank, &request)),
            command => return Err(unsupported(rank, command)),
        };
        self.answer(rank, &answer);
        Ok(())
    }

    fn enter_barrier(&mut self, rank: u32, answer: Message) -> Result<(), Failure> {
        if let Some(ended) = self.first_ended {
            return Err(Failure::Deserted(ended));
        }
        self.barrier.insert(rank, answer);
        if self.barrier.len() == self.peers.len() {
            for (rank, answer) in std::mem::take(&mut self.barrier) {
                self.answer(rank, &answer);
            }
        }
        Ok(())
    }

    /// Asks again for those that wait for this attribute.
    fn wake(&mut self, node: Space, key: &[u8]) -> Result<(), Failure> {
        let waits = |&rank: &u32, request: &mut Message| {
            Space::Node(self.places[rank as usize]) == node && request.get("key") == key
        };
        let woken = Vec::from_iter(self.waiting.extract_if(.., waits));
        woken.into_iter().try_for_each(|(rank, request)| self.serve_second(rank, request))
    }
}

/// In version 2. A request from one of several threads is answered under that thread's id.
fn response(request: &Message, result: Result<(), &str>) -> Message {
    let answer = Message::new([request.get("cmd"), b"-response"].concat());
    let answer = match request.get("thrid") {
        [] => answer,
        thread => answer.with("thrid", thread),
    };
    match result {
        Ok(()) => answer.with("rc", "0"),
        Err(cause) => answer.with("rc", "-1").with("errmsg", cause),
    }
}

fn aborted(rank: u32, request: &Message) -> Failure {
    let code = str::from_utf8(request.get("exitcode")).ok().and_then(|it| it.parse::<i64>().ok());
    let message = String::from_utf8_lossy(request.get("msg")).into();
    Failure::Aborted { rank, code: code.map_or(1, |code| code as u8), message }
}

fn unsupported(rank: u32, command: &[u8]) -> Failure {
    Failure::Unsupported(rank, String::from_utf8_lossy(command).into())
}
