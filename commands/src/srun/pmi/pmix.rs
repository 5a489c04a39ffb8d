//! Joins the PMIx servers of a step's nodes: it tells each about the others, and completes their fences.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::{Buf, Bytes, BytesMut};
use muster_proto::step_stream::CHUNK_BYTES;
use muster_proto::v1::pmix_request::Kind;
use muster_proto::v1::{Chunk, PmixFence, PmixReply, PmixRequest, PmixWorld};
use muster_slurm::limits::FENCE_BYTES;
use prost::Message;

use super::PmiFailure;
use crate::step_io::TaskLayout;

/// For each node that has entered a fence, the ids and data of its entries, oldest first.
type FenceEntries = BTreeMap<usize, VecDeque<(u64, Bytes)>>;

pub struct PmixHub {
    node_of_rank: Vec<usize>,
    /// For each node, its first rank, which stands for its server.
    servers: Vec<u32>,
    unread: Vec<BytesMut>,
    /// The ranks that have connected, each with whether it has yet to finalize.
    joined: BTreeMap<u32, bool>,
    ended: BTreeSet<u32>,
    /// A rank that ended without having connected.
    absent: Option<u32>,
    /// By their ranks. An empty list stands for all.
    fences: BTreeMap<Vec<u32>, FenceEntries>,
    fenced_bytes: usize,
    answers: Vec<Chunk>,
}

impl PmixHub {
    /// A server believes the uid that a client states, so the namespace has a `secret` in its name.
    pub fn new(layout: &TaskLayout, secret: u128) -> Self {
        let mut seen = BTreeSet::new();
        // Two components may be on one node, each with a server of its own.
        let names =
            layout.nodes.iter().enumerate().map(|(index, node)| match seen.insert(&node.name) {
                true => node.name.clone(),
                false => format!("{}x{index}", node.name),
            });
        let world = PmixWorld {
            namespace: format!("muster.{}.{secret:032x}", layout.id()),
            nodes: names.collect(),
            node_of_rank: layout.node_of_rank().iter().map(|node| *node as u32).collect(),
        };
        let mut hub = Self {
            node_of_rank: layout.node_of_rank().into(),
            servers: layout
                .nodes
                .iter()
                .map(|node| node.ranks.first().copied().unwrap_or(0))
                .collect(),
            unread: vec![BytesMut::new(); layout.nodes.len()],
            joined: BTreeMap::new(),
            ended: BTreeSet::new(),
            absent: None,
            fences: BTreeMap::new(),
            fenced_bytes: 0,
            answers: Vec::new(),
        };
        let world = Bytes::from(world.encode_to_vec());
        (0..layout.nodes.len()).for_each(|node| hub.send(node, &[], &world));
        hub
    }

    /// Takes bytes from the server that `rank` stands for. They need not be whole messages.
    pub fn receive(&mut self, rank: u32, data: &[u8]) -> Result<(), PmiFailure> {
        let Some(&node) = self.node_of_rank.get(rank as usize) else { return Ok(()) };
        if data.is_empty() {
            let is_active = |(rank, is_active): (&u32, &bool)| {
                *is_active
                    && self.node_of_rank[*rank as usize] == node
                    && !self.ended.contains(rank)
            };
            return self
                .joined
                .iter()
                .any(is_active)
                .then_some(PmiFailure::ServerFailed(rank))
                .map_or(Ok(()), Err);
        }
        self.unread[node].extend_from_slice(data);
        while let Some(length) =
            self.unread[node].first_chunk().map(|it| u32::from_le_bytes(*it) as usize)
        {
            if self.fenced_bytes + length > FENCE_BYTES {
                return Err(PmiFailure::TooMuchData);
            }
            if self.unread[node].len() < 4 + length {
                break;
            }
            self.unread[node].advance(4);
            let request = PmixRequest::decode(self.unread[node].split_to(length).freeze());
            self.serve(node, request.or(Err(PmiFailure::ServerFailed(rank)))?)?;
        }
        Ok(())
    }

    /// Notes a rank's exit. The step fails if other ranks would wait for this one.
    pub fn end(&mut self, rank: u32, failed: bool) -> Result<(), PmiFailure> {
        self.ended.insert(rank);
        let is_awaited = match self.joined.get(&rank) {
            Some(is_active) => failed && *is_active,
            None => {
                self.absent.get_or_insert(rank);
                self.joined.values().any(|is_active| *is_active)
            }
        };
        let is_fenced = self.fences.keys().any(|ranks| ranks.is_empty() || ranks.contains(&rank));
        if is_awaited || is_fenced { Err(PmiFailure::ExitedEarly(rank)) } else { Ok(()) }
    }

    pub fn answers(&mut self) -> Vec<Chunk> {
        std::mem::take(&mut self.answers)
    }

    fn serve(
        &mut self,
        node: usize,
        PmixRequest { id, kind }: PmixRequest,
    ) -> Result<(), PmiFailure> {
        let is_known = |rank: &u32| (*rank as usize) < self.node_of_rank.len();
        match kind {
            Some(Kind::Joined(rank)) if is_known(&rank) => {
                self.joined.insert(rank, true);
                self.absent.map_or(Ok(()), |absent| Err(PmiFailure::ExitedEarly(absent)))
            }
            Some(Kind::Left(rank)) if is_known(&rank) => {
                self.joined.insert(rank, false);
                self.reply(node, id, &Bytes::new());
                Ok(())
            }
            Some(Kind::Fence(fence)) if fence.ranks.iter().all(is_known) => {
                self.enter(node, id, fence)
            }
            Some(Kind::Abort(abort)) => Err(PmiFailure::Aborted {
                rank: abort.rank,
                code: abort.status as u8,
                message: abort.message,
            }),
            _ => Err(PmiFailure::ServerFailed(self.servers[node])),
        }
    }

    fn enter(
        &mut self,
        node: usize,
        id: u64,
        PmixFence { ranks, data }: PmixFence,
    ) -> Result<(), PmiFailure> {
        if let Some(ended) = self.ended.iter().find(|rank| ranks.is_empty() || ranks.contains(rank))
        {
            return Err(PmiFailure::ExitedEarly(*ended));
        }
        let nodes = BTreeSet::from_iter(ranks.iter().map(|rank| self.node_of_rank[*rank as usize]));
        let wanted = if ranks.is_empty() { self.servers.len() } else { nodes.len() };
        self.fenced_bytes += data.len();
        let mut entries = self.fences.remove(&ranks).unwrap_or_default();
        entries.entry(node).or_default().push_back((id, data));
        if entries.len() >= wanted {
            let firsts =
                entries.iter_mut().filter_map(|(node, queue)| Some((*node, queue.pop_front()?)));
            let firsts = Vec::from_iter(firsts);
            let data = Vec::from_iter(firsts.iter().map(|(_, (_, data))| &data[..])).concat();
            self.fenced_bytes -= data.len();
            let data = Bytes::from(PmixReply { id: 0, data: data.into() }.encode_to_vec());
            firsts.into_iter().for_each(|(node, (id, _))| self.reply(node, id, &data));
            entries.retain(|_, queue| !queue.is_empty());
        }
        self.fences.extend((!entries.is_empty()).then_some((ranks, entries)));
        Ok(())
    }

    /// `rest` is an encoded reply without an id. Encoded fields may follow each other, so all nodes
    /// share its memory.
    fn reply(&mut self, node: usize, id: u64, rest: &Bytes) {
        self.send(node, &PmixReply { id, data: Bytes::new() }.encode_to_vec(), rest);
    }

    fn send(&mut self, node: usize, head: &[u8], rest: &Bytes) {
        let length = ((head.len() + rest.len()) as u32).to_le_bytes();
        let pieces = rest.chunks(CHUNK_BYTES).map(|piece| rest.slice_ref(piece));
        let pieces = [Bytes::from([&length, head].concat())].into_iter().chain(pieces);
        self.answers.extend(pieces.map(|data| Chunk { rank: self.servers[node], data }));
    }
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::UnitId;

    use super::*;
    use crate::step_io::NodeRanks;

    /// Ranks 0 and 1 on one node, and rank 2 on another.
    fn hub() -> PmixHub {
        let unit = UnitId::default();
        let node = |ranks: &[u32]| NodeRanks { name: "n".into(), unit, ranks: ranks.into() };
        let mut hub = PmixHub::new(&TaskLayout::new(unit, vec![node(&[0, 1]), node(&[2])]), 7);
        let world = PmixWorld::decode(&sent(&mut hub)[&2][4..]).unwrap();
        assert_eq!(
            (world.nodes, world.node_of_rank),
            (vec!["n".into(), "nx1".into()], vec![0, 0, 1])
        );
        hub
    }

    fn sent(hub: &mut PmixHub) -> BTreeMap<u32, Vec<u8>> {
        let mut sent = BTreeMap::<_, Vec<_>>::new();
        hub.answers()
            .into_iter()
            .for_each(|chunk| sent.entry(chunk.rank).or_default().extend(chunk.data));
        sent
    }

    fn say(hub: &mut PmixHub, server: u32, id: u64, kind: Kind) -> Result<(), PmiFailure> {
        let message = PmixRequest { id, kind: Some(kind) }.encode_to_vec();
        let framed = [&(message.len() as u32).to_le_bytes()[..], &message].concat();
        framed.chunks(3).try_for_each(|piece| hub.receive(server, piece))
    }

    fn fence(data: &'static str) -> Kind {
        Kind::Fence(PmixFence { ranks: Vec::new(), data: data.into() })
    }

    #[test]
    fn a_fence_gives_each_node_the_data_of_all() {
        let mut hub = hub();
        say(&mut hub, 2, 5, fence("b")).unwrap();
        say(&mut hub, 2, 6, fence("later")).unwrap();
        assert!(sent(&mut hub).is_empty());
        say(&mut hub, 0, 9, fence("a")).unwrap();
        let replies = sent(&mut hub).into_values().map(|it| PmixReply::decode(&it[4..]).unwrap());
        assert_eq!(Vec::from_iter(replies), [9, 5].map(|id| PmixReply { id, data: "ab".into() }));
    }

    #[test]
    fn a_rank_that_others_would_wait_for_ends_the_step() {
        let early = |rank| Err(PmiFailure::ExitedEarly(rank));
        let mut never_joined = hub();
        assert_eq!(never_joined.end(1, true), Ok(()));
        assert_eq!(say(&mut never_joined, 0, 1, Kind::Joined(0)), early(1));

        let mut hub = hub();
        (0..3).for_each(|rank| say(&mut hub, rank / 2 * 2, 1, Kind::Joined(rank)).unwrap());
        say(&mut hub, 0, 2, Kind::Left(0)).unwrap();
        assert_eq!((hub.end(0, true), hub.end(1, true)), (Ok(()), early(1)));
        assert_eq!(say(&mut hub, 2, 2, fence("")), early(0));
    }

    #[test]
    fn too_much_data_is_refused_before_it_is_read() {
        assert_eq!(hub().receive(0, &u32::MAX.to_le_bytes()), Err(PmiFailure::TooMuchData));
    }
}
