//! The running controller's [`EventTree`]. Whoever needs the tree first brings it up to the committed
//! state, and compares it with the peers' trees.

use std::io;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use muster_raft::StateMachine;
use muster_tlog::SignedCheckpoint;
use tracing::warn;

use super::Controller;
use crate::lock::lock;
use crate::platform::Platform;
use crate::tree::{EventTree, TreeError};

/// With less free space, the tree leaves the disk to the log.
const LEAST_FREE_BYTES: u64 = 64 << 20;

/// A tree's size and root, as a controller's status gives them.
pub type TreeTop = (u64, Bytes);

pub struct SharedTree {
    tree: Arc<tokio::sync::Mutex<EventTree>>,
    top: Arc<Mutex<TreeTop>>,
    /// The last checkpoint that witnesses cosigned for this controller, with their signatures.
    cosigned: Arc<Mutex<Option<SignedCheckpoint>>>,
}

impl SharedTree {
    pub fn new(tree: EventTree) -> Self {
        Self { tree: Arc::new(tree.into()), top: Arc::default(), cosigned: Arc::default() }
    }

    pub fn top(&self) -> TreeTop {
        lock(&self.top).clone()
    }

    pub fn cosigned(&self) -> Option<SignedCheckpoint> {
        lock(&self.cosigned).clone()
    }

    pub fn keep_cosigned(&self, checkpoint: SignedCheckpoint) {
        *lock(&self.cosigned) = Some(checkpoint);
    }
}

impl<P: Platform> Controller<P> {
    /// Signs a checkpoint of all that is committed. This takes as long as the tree needs to catch up.
    pub(crate) async fn tree_checkpoint(&self) -> Result<SignedCheckpoint, TreeError> {
        self.log.confirm_lead().await.or(Err(TreeError::NotLeader))?;
        let seed = self.platform.checkpoint_seed();
        self.read_tree(move |tree| Ok(tree.checkpoint(&tree.key(&seed)?))).await
    }

    /// The tops of the trees of the peers that answer.
    pub(crate) fn peers_trees(&self) -> Vec<TreeTop> {
        let peers = lock(&self.peers);
        peers.answering().map(|(status, _)| (status.tree_size, status.tree_root.clone())).collect()
    }

    /// Runs `read` once the tree has every entry that the state has now. A damaged tree is rebuilt.
    ///
    /// Confirm the lead before signing. Until then, a controller that `muster rebuild` has forked may
    /// have applied entries that the earlier epoch never committed, and not yet the fork.
    pub(crate) async fn read_tree<T: Send + 'static>(
        &self,
        read: impl Fn(&EventTree) -> Result<T, TreeError> + Clone + Send + 'static,
    ) -> Result<T, TreeError> {
        let end = self.replica.applied().map_or(0, |position| position.index + 1);
        let mut was_damaged = false;
        loop {
            match self.advance_tree(end, read.clone()).await {
                Ok(Some(found)) => return Ok(found),
                Ok(None) => {}
                Err(TreeError::Damaged(_)) if !was_damaged => was_damaged = true,
                Err(error) => return Err(error),
            }
        }
    }

    /// Takes one step towards the entry before `end`, and runs `read` if that is reached.
    async fn advance_tree<T: Send + 'static>(
        &self,
        end: u64,
        read: impl Fn(&EventTree) -> Result<T, TreeError> + Send + 'static,
    ) -> Result<Option<T>, TreeError> {
        let mut tree = self.tree.tree.clone().lock_owned().await;
        let log = self.log.clone();
        let space = self.platform.space();
        let has_room =
            !space.is_on_reserve && space.free_bytes.is_none_or(|free| free >= LEAST_FREE_BYTES);
        let peers = self.peers_trees();
        let members = self.log.status().members.len();
        let step = move |tree: &mut EventTree| {
            let first = tree.next_index();
            tree.advance(log.entries(first..end.max(first)), has_room)?;
            match tree.next_index() {
                next if next >= end => {
                    compare(tree, &peers, members).and_then(|()| read(tree)).map(Some)
                }
                next if next > first => Ok(None),
                _ => Err(TreeError::Log(io::ErrorKind::UnexpectedEof.into())),
            }
        };
        let top = self.tree.top.clone();
        let cosigned = self.tree.cosigned.clone();
        let work = move || {
            let stepped = step(&mut tree);
            if let Err(error @ TreeError::Damaged(_)) = &stepped {
                warn!("rebuilding, because {error}");
                tree.discard();
                *lock(&cosigned) = None;
            }
            *lock(&top) = (tree.size(), tree.root().0.to_vec().into());
            stepped
        };
        P::background(work).await.map_err(TreeError::Log)?
    }
}

/// A tree that a majority contradicts is damaged. One that some peer contradicts, and none confirms that
/// far, may be. A peer that is ahead is left out, and so is one with no tree.
pub(crate) fn compare(
    tree: &EventTree,
    peers: &[TreeTop],
    members: usize,
) -> Result<(), TreeError> {
    let mut confirmed = 0;
    let mut contradicted = Vec::new();
    for (size, root) in peers.iter().filter(|(size, _)| *size > 0) {
        match tree.root_at(*size)? {
            Some(own) if own.0[..] == root[..] => confirmed = confirmed.max(*size),
            Some(_) => contradicted.push(*size),
            None => {}
        }
    }
    if contradicted.len() > members / 2 {
        return Err(TreeError::Damaged("it differs from that of the other controllers".into()));
    }
    if contradicted.iter().any(|size| *size > confirmed) {
        Err(TreeError::Disputed)
    } else {
        Ok(())
    }
}
