//! The values that ranks exchange through PMI, within fixed limits.

use std::collections::BTreeMap;

pub const KEY_BYTES: usize = 256;
pub const VALUE_BYTES: usize = 1024;
/// The limit on all entries together.
const STORE_BYTES: usize = 256 << 20;
/// The memory that an entry takes beyond its key and value.
const ENTRY_BYTES: usize = 96;
pub const MAPPING: &[u8] = b"PMI_process_mapping";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PmiNamespace {
    /// The key-value space of all ranks.
    Shared,
    /// The attributes of the job, which ranks only read.
    Job,
    /// The attributes of the node with this index.
    Node(usize),
    /// Published services.
    Names,
}

#[derive(Debug, Default)]
pub struct PmiStore {
    entries: BTreeMap<(PmiNamespace, Vec<u8>), Vec<u8>>,
    bytes: usize,
}

impl PmiStore {
    /// `node_of_rank` has the index of each rank's node.
    pub fn new(node_of_rank: &[usize]) -> Self {
        let mut entries = BTreeMap::new();
        entries.insert(
            (PmiNamespace::Job, b"universeSize".into()),
            node_of_rank.len().to_string().into(),
        );
        if let Some(mapping) = mapping(node_of_rank) {
            entries.extend(
                [PmiNamespace::Shared, PmiNamespace::Job]
                    .map(|space| ((space, MAPPING.into()), mapping.clone().into())),
            );
        }
        Self { entries, bytes: 0 }
    }

    /// Stores a value. An error is one word, as the protocol needs.
    pub fn put(
        &mut self,
        space: PmiNamespace,
        key: &[u8],
        value: &[u8],
    ) -> Result<(), &'static str> {
        let size = |value: &[u8]| ENTRY_BYTES + key.len() + value.len();
        let bytes = (self.bytes + size(value)).saturating_sub(self.get(space, key).map_or(0, size));
        match () {
            () if key.is_empty() || key.len() > KEY_BYTES => return Err("invalid_key_length"),
            () if value.len() > VALUE_BYTES => return Err("value_too_long"),
            () if bytes > STORE_BYTES => return Err("store_is_full"),
            () => self.bytes = bytes,
        }
        self.entries.insert((space, key.into()), value.into());
        Ok(())
    }

    pub fn get(&self, space: PmiNamespace, key: &[u8]) -> Option<&[u8]> {
        self.entries.get(&(space, key.into())).map(Vec::as_slice)
    }

    pub fn remove(&mut self, space: PmiNamespace, key: &[u8]) -> Result<(), &'static str> {
        let value = self.entries.remove(&(space, key.into())).ok_or("not_found")?;
        self.bytes = self.bytes.saturating_sub(ENTRY_BYTES + key.len() + value.len());
        Ok(())
    }
}

/// The value of `PMI_process_mapping`, which tells ranks which of them share a node. A reader
/// starts over when the blocks run out, so one round of a long cyclic layout is enough. Without a
/// mapping, libraries compare host names.
pub fn mapping(node_of_rank: &[usize]) -> Option<String> {
    let fits = |text: &String| text.len() < VALUE_BYTES;
    Some(vector(node_of_rank)).filter(fits).or_else(|| {
        let round = node_of_rank.windows(2).position(|pair| pair[1] < pair[0])? + 1;
        let repeats =
            node_of_rank.iter().zip(&node_of_rank[round..]).all(|(early, late)| early == late);
        Some(vector(&node_of_rank[..round])).filter(|text| repeats && fits(text))
    })
}

/// Writes the mapping as blocks of (first node, number of nodes, ranks on each).
fn vector(node_of_rank: &[usize]) -> String {
    let runs = Vec::from_iter(node_of_rank.chunk_by(usize::eq).map(|run| (run[0], run.len())));
    let blocks = runs.chunk_by(|a, b| (a.0 + 1, a.1) == *b);
    let blocks = blocks.map(|block| format!(",({},{},{})", block[0].0, block.len(), block[0].1));
    format!("(vector{})", String::from_iter(blocks))
}
