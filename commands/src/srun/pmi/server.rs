//! The process manager's side of PMI-1 and PMI-2.

use std::collections::BTreeMap;

use muster_proto::step_stream::CHUNK_BYTES;
use muster_proto::v1::PmiValues;
use muster_slurm::pmi::{NODE_VALUES_BYTES, PmiMessage, PmiVersion};
use prost::Message;

use super::PmiFailure;
use super::store::{PmiNamespace, PmiStore, VALUE_BYTES};

/// How many of the longest keys and values fit in a chunk.
const VALUES_IN_CHUNK: usize = CHUNK_BYTES / (2 * VALUE_BYTES);
/// So many puts are sent to the nodes without waiting for a barrier.
const FRESH_KEYS: usize = 1 << 16;

#[derive(Debug, Default)]
struct PmiRank {
    version: PmiVersion,
    unread: Vec<u8>,
    /// Whether the rank is between `init` and `finalize`.
    active: bool,
}

/// Serves PMI to all ranks of one step. Call [`Self::receive`] with what a rank wrote and
/// [`Self::end`] when a rank exits. After each call, send the [`Self::answers`] to their ranks.
pub struct PmiServer {
    /// The name of the key-value space, which is also the job's id.
    name: String,
    /// For each rank, the index of its node.
    node_of_rank: Vec<usize>,
    peers: Vec<PmiRank>,
    store: PmiStore,
    /// The ranks in the barrier, each with the answer that it will get.
    barrier: BTreeMap<u32, PmiMessage>,
    /// The ranks that wait for an attribute of their node, each with its request.
    waiting: BTreeMap<u32, PmiMessage>,
    first_ended: Option<u32>,
    answers: Vec<(u32, Vec<u8>)>,
    /// The keys that were put since the last barrier.
    fresh_keys: Vec<Vec<u8>>,
    values_for_nodes: Vec<Vec<u8>>,
    bytes_for_nodes: usize,
}

impl PmiServer {
    pub fn new(name: String, node_of_rank: &[usize]) -> Self {
        Self {
            name,
            node_of_rank: node_of_rank.into(),
            peers: node_of_rank.iter().map(|_| PmiRank::default()).collect(),
            store: PmiStore::new(node_of_rank),
            barrier: BTreeMap::new(),
            waiting: BTreeMap::new(),
            first_ended: None,
            answers: Vec::new(),
            fresh_keys: Vec::new(),
            values_for_nodes: Vec::new(),
            bytes_for_nodes: 0,
        }
    }

    /// Takes bytes that a rank wrote, which need not be whole messages.
    pub(crate) fn receive(&mut self, rank: u32, data: &[u8]) -> Result<(), PmiFailure> {
        let Some(peer) = self.peers.get_mut(rank as usize) else { return Ok(()) };
        let bytes = [&std::mem::take(&mut peer.unread), data].concat();
        let mut rest = bytes.as_slice();
        while let version = self.peer(rank).version
            && let Some((request, length)) = PmiMessage::decode(rest, version)
                .map_err(|error| PmiFailure::Malformed(rank, error))?
        {
            rest = &rest[length..];
            match version {
                PmiVersion::One => self.serve_pmi1(rank, &request)?,
                PmiVersion::Two => self.serve_pmi2(rank, request)?,
            }
        }
        self.peer(rank).unread = rest.into();
        Ok(())
    }

    /// Notes a rank's exit. The step fails if the rank failed between `init` and `finalize`, or if
    /// other ranks wait in a barrier.
    pub fn end(&mut self, rank: u32, failed: bool) -> Result<(), PmiFailure> {
        self.first_ended.get_or_insert(rank);
        let active = self.peers.get(rank as usize).is_some_and(|peer| peer.active);
        if failed && active || !self.barrier.is_empty() {
            Err(PmiFailure::ExitedEarly(rank))
        } else {
            Ok(())
        }
    }

    /// Takes the bytes that are to be written to each rank, in order.
    pub fn answers(&mut self) -> Vec<(u32, Vec<u8>)> {
        std::mem::take(&mut self.answers)
    }

    /// Takes the encoded values that every node is to have before the answers.
    pub fn values_for_nodes(&mut self) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.values_for_nodes)
    }

    fn put(&mut self, request: &PmiMessage) -> Result<(), &'static str> {
        let key = request.get("key");
        let is_changed = self.store.get(PmiNamespace::Shared, key) != Some(request.get("value"));
        self.store.put(PmiNamespace::Shared, key, request.get("value"))?;
        self.fresh_keys.extend(is_changed.then(|| key.into()));
        if self.fresh_keys.len() == FRESH_KEYS {
            self.share_values();
        }
        Ok(())
    }

    fn share_values(&mut self) {
        for keys in std::mem::take(&mut self.fresh_keys).chunks(VALUES_IN_CHUNK) {
            let value = |key: &Vec<u8>| {
                self.store.get(PmiNamespace::Shared, key).unwrap_or_default().to_vec()
            };
            let values = keys.iter().map(|key| value(key).into()).collect();
            let chunk =
                PmiValues { keys: keys.iter().map(|key| key.clone().into()).collect(), values };
            if self.bytes_for_nodes <= NODE_VALUES_BYTES {
                self.bytes_for_nodes += chunk.encoded_len();
                self.values_for_nodes.push(chunk.encode_to_vec());
            }
        }
    }

    fn peer(&mut self, rank: u32) -> &mut PmiRank {
        &mut self.peers[rank as usize]
    }

    fn answer(&mut self, rank: u32, message: &PmiMessage) {
        let bytes = message.encode(self.peer(rank).version);
        self.answers.push((rank, bytes));
    }

    fn serve_pmi1(&mut self, rank: u32, request: &PmiMessage) -> Result<(), PmiFailure> {
        let outcome = |command, result: Result<(), &str>| match result {
            Ok(()) => PmiMessage::new(command).with("rc", "0"),
            Err(cause) => PmiMessage::new(command).with("rc", "-1").with("msg", cause),
        };
        let done = |command| outcome(command, Ok(()));
        let found = |command, key, value: Option<&[u8]>| match value {
            Some(value) => done(command).with(key, value),
            None => outcome(command, Err("not_found")),
        };
        let key = request.get("key");
        let service = request.get("service");
        let answer = match request.get("cmd") {
            b"init" => {
                let second = request.get("pmi_version") == b"2";
                let (major, minor) = if second { ("2", "0") } else { ("1", "1") };
                let answer = done("response_to_init").with("pmi_version", major);
                self.answer(rank, &answer.with("pmi_subversion", minor));
                let peer = self.peer(rank);
                peer.active = true;
                peer.version = if second { PmiVersion::Two } else { PmiVersion::One };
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
            b"put" => outcome("put_result", self.put(request)),
            b"get" => found("get_result", "value", self.store.get(PmiNamespace::Shared, key)),
            b"publish_name" => outcome(
                "publish_result",
                self.store.put(PmiNamespace::Names, service, request.get("port")),
            ),
            b"unpublish_name" => {
                outcome("unpublish_result", self.store.remove(PmiNamespace::Names, service))
            }
            b"lookup_name" => {
                found("lookup_result", "port", self.store.get(PmiNamespace::Names, service))
            }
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

    fn serve_pmi2(&mut self, rank: u32, request: PmiMessage) -> Result<(), PmiFailure> {
        let key = request.get("key");
        let value = request.get("value");
        let name = request.get("name");
        let node = PmiNamespace::Node(self.node_of_rank[rank as usize]);
        let done = request.response(Ok(()));
        let found = |done: PmiMessage, value: Option<&[u8]>| match value {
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
            b"kvs-put" => request.response(self.put(&request)),
            b"kvs-get" => found(done, self.store.get(PmiNamespace::Shared, key)),
            b"kvs-fence" => return self.enter_barrier(rank, done),
            b"info-getjobattr" => found(done, self.store.get(PmiNamespace::Job, key)),
            b"info-putnodeattr" => {
                let result = self.store.put(node, key, value);
                self.wake(node, key)?;
                request.response(result)
            }
            b"info-getnodeattr" => match self.store.get(node, key) {
                None if request.get("wait").eq_ignore_ascii_case(b"TRUE") => {
                    self.waiting.insert(rank, request);
                    return Ok(());
                }
                value => found(done, value),
            },
            b"name-publish" => {
                request.response(self.store.put(PmiNamespace::Names, name, request.get("port")))
            }
            b"name-unpublish" => request.response(self.store.remove(PmiNamespace::Names, name)),
            b"name-lookup" => match self.store.get(PmiNamespace::Names, name) {
                Some(port) => found(done, Some(port)).with("port", port),
                None => request.response(Err("not_found")),
            },
            b"finalize" => {
                self.answer(rank, &done);
                // The task may go on to run another program.
                *self.peer(rank) = PmiRank::default();
                return Ok(());
            }
            b"abort" => return Err(aborted(rank, &request)),
            command => return Err(unsupported(rank, command)),
        };
        self.answer(rank, &answer);
        Ok(())
    }

    fn enter_barrier(&mut self, rank: u32, answer: PmiMessage) -> Result<(), PmiFailure> {
        if let Some(ended) = self.first_ended {
            return Err(PmiFailure::ExitedEarly(ended));
        }
        self.barrier.insert(rank, answer);
        if self.barrier.len() == self.peers.len() {
            self.share_values();
            for (rank, answer) in std::mem::take(&mut self.barrier) {
                self.answer(rank, &answer);
            }
        }
        Ok(())
    }

    /// Serves again the requests that wait for this attribute.
    fn wake(&mut self, node: PmiNamespace, key: &[u8]) -> Result<(), PmiFailure> {
        let waits = |&rank: &u32, request: &mut PmiMessage| {
            PmiNamespace::Node(self.node_of_rank[rank as usize]) == node
                && request.get("key") == key
        };
        let woken = Vec::from_iter(self.waiting.extract_if(.., waits));
        woken.into_iter().try_for_each(|(rank, request)| self.serve_pmi2(rank, request))
    }
}

fn aborted(rank: u32, request: &PmiMessage) -> PmiFailure {
    let code = str::from_utf8(request.get("exitcode")).ok().and_then(|it| it.parse::<i64>().ok());
    let message = String::from_utf8_lossy(request.get("msg")).into();
    PmiFailure::Aborted { rank, code: code.map_or(1, |code| code as u8), message }
}

fn unsupported(rank: u32, command: &[u8]) -> PmiFailure {
    PmiFailure::Unsupported(rank, String::from_utf8_lossy(command).into())
}
