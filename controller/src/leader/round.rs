//! One round of decisions: what goes into the log, and what waits until it is there.

use muster_core::attendance::Directive;
use muster_proto::v1::{Reply, Transaction};
use muster_raft::Attachment;
use prost::Message;
use tokio::sync::oneshot;

use super::desk::Orders;

/// A round takes no more once it has this much. What it took last may be as large as a transaction or
/// a payload can be, and the sum must still fit in one record.
const FULL_BYTES: usize = 1 << 20;
pub const MAX_TRANSACTION_BYTES: usize = 6 << 20;

#[derive(Default)]
pub struct Round {
    pub(super) transactions: Vec<Transaction>,
    /// Whether to propose a batch even if it has no transaction.
    pub(super) must_propose: bool,
    pub attachments: Vec<Attachment>,
    pub effects: Effects,
    bytes: usize,
}

impl Round {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= FULL_BYTES
    }

    pub(super) fn add(&mut self, transaction: Transaction) {
        self.bytes += transaction.encoded_len();
        self.transactions.push(transaction);
    }

    pub(super) fn attach(&mut self, attachment: Attachment) {
        self.bytes += attachment.bytes.len();
        self.attachments.push(attachment);
    }
}

/// Dropped without being released, these tell each caller to try again.
#[derive(Default)]
pub struct Effects {
    replies: Vec<(oneshot::Sender<Reply>, Reply)>,
    orders: Vec<(Orders, Directive)>,
}

impl Effects {
    pub fn is_empty(&self) -> bool {
        self.replies.is_empty() && self.orders.is_empty()
    }

    pub(super) fn reply(&mut self, to: oneshot::Sender<Reply>, reply: Reply) {
        self.replies.push((to, reply));
    }

    pub(super) fn order(&mut self, to: &Orders, directive: Directive) {
        self.orders.push((to.clone(), directive));
    }

    /// Whoever has hung up will ask again.
    pub fn release(self) {
        for (to, directive) in self.orders {
            let _ = to.send(directive);
        }
        for (to, reply) in self.replies {
            let _ = to.send(reply);
        }
    }
}
