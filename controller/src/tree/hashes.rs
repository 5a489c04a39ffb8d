//! The tree's hashes, in the order in which they arise, and the proofs that are made of them.
//!
//! The root comes from the frontier in memory alone. Stored hashes only go into proofs, and each proof
//! is checked against that root. So no stored hash can change what is signed.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_tlog::TreeCheckpoint;
use muster_tlog::tree::{self, EMPTY_HASH, HASH_SIZE, Hash, HashReader, node_hash};

use super::TreeError;
use crate::replica::{HistoryStore, StoreRow};

/// A row of this many hashes fits one page of the store.
const ROW_HASHES: u64 = 120;
const HASHES: u8 = b'h';

pub struct TreeHashes {
    store: Arc<dyn HistoryStore>,
    size: u64,
    /// The roots of the complete subtrees that make up the tree, the largest first.
    frontier: Vec<Hash>,
    /// The rows that have changed since the last write, and always the last row, by their numbers.
    rows: BTreeMap<u64, Vec<u8>>,
}

fn row_key(number: u64) -> Vec<u8> {
    [&[HASHES][..], &number.to_be_bytes()].concat()
}

fn split(bytes: &[u8]) -> impl Iterator<Item = Hash> {
    bytes.as_chunks::<HASH_SIZE>().0.iter().copied().map(Hash)
}

impl TreeHashes {
    pub fn new(store: Arc<dyn HistoryStore>) -> Self {
        Self { store, size: 0, frontier: Vec::new(), rows: BTreeMap::new() }
    }

    pub fn resume(
        store: Arc<dyn HistoryStore>,
        size: u64,
        frontier: &[u8],
    ) -> Result<Self, TreeError> {
        let stored = tree::stored_hash_count(size);
        let number = stored / ROW_HASHES;
        let last = store.get(&row_key(number)).map_err(TreeError::of_store)?.unwrap_or_default();
        let is_whole = split(&last).count() as u64 == stored % ROW_HASHES;
        let frontier = split(frontier).collect();
        let hashes = Self { store, size, frontier, rows: [(number, last)].into() };
        match is_whole && hashes.root_at(size)? == hashes.root() {
            true => Ok(hashes),
            false => Err(TreeError::damaged("its hashes do not lead to its root")),
        }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn root(&self) -> Hash {
        let subtrees = self.frontier.iter().rev().copied();
        subtrees.reduce(|right, left| node_hash(left, right)).unwrap_or(EMPTY_HASH)
    }

    pub fn root_at(&self, size: u64) -> Result<Hash, TreeError> {
        tree::tree_hash(size, self).map_err(TreeError::damaged)
    }

    pub fn leaf(&self, index: u64) -> Result<Hash, TreeError> {
        let stored = self.read_hashes(&[tree::stored_hash_index(0, index)]);
        Ok(stored.map_err(TreeError::damaged)?[0])
    }

    /// Adds a leaf's hash, and the root of each subtree that the leaf completes.
    pub fn push(&mut self, leaf: Hash) {
        let first = tree::stored_hash_count(self.size);
        let completed = self.frontier.len() - self.size.trailing_ones() as usize;
        let mut hash = leaf;
        let mut put = |index: u64, hash: Hash| {
            self.rows.entry(index / ROW_HASHES).or_default().extend_from_slice(&hash.0);
        };
        put(first, hash);
        for (index, left) in (first + 1..).zip(self.frontier.drain(completed..).rev()) {
            hash = node_hash(left, hash);
            put(index, hash);
        }
        self.frontier.push(hash);
        self.size += 1;
    }

    pub fn frontier(&self) -> Vec<u8> {
        self.frontier.iter().flat_map(|hash| hash.0).collect()
    }

    pub fn unsaved_rows(&self) -> impl Iterator<Item = StoreRow> {
        self.rows.iter().map(|(number, row)| (row_key(*number), row.clone()))
    }

    pub fn forget_saved(&mut self) {
        self.rows = self.rows.pop_last().into_iter().collect();
    }

    /// Proves a leaf under `top`, which is this tree or an earlier one.
    pub fn prove_leaf(
        &self,
        index: u64,
        leaf: Hash,
        top: &TreeCheckpoint,
    ) -> Result<Vec<Hash>, TreeError> {
        let proof = tree::prove_record(top.size, index, self).map_err(TreeError::damaged)?;
        let checked = tree::check_record(&proof, top.size, top.root, index, leaf);
        checked.map(|()| proof).map_err(TreeError::damaged)
    }

    /// Proves that `top` begins with the tree of `size` leaves.
    pub fn prove_prefix(&self, size: u64, top: &TreeCheckpoint) -> Result<Vec<Hash>, TreeError> {
        let proof = tree::prove_tree(top.size, size, self).map_err(TreeError::damaged)?;
        let checked = tree::check_tree(&proof, top.size, top.root, size, self.root_at(size)?);
        checked.map(|()| proof).map_err(TreeError::damaged)
    }
}

impl HashReader for TreeHashes {
    fn read_hashes(&self, indexes: &[u64]) -> Result<Vec<Hash>, tree::Error> {
        let read = |index: &u64| {
            let number = index / ROW_HASHES;
            let pick = |row: &[u8]| split(row).nth((index % ROW_HASHES) as usize);
            match self.rows.get(&number) {
                Some(row) => pick(row),
                None => pick(&self.store.get(&row_key(number)).ok()??),
            }
        };
        indexes.iter().map(read).collect::<Option<_>>().ok_or(tree::Error::IndexesNotInTree)
    }
}
