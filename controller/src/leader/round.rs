//! One round of decisions: what goes into the log, and the replies and orders that wait for its
//! commit.

use muster_core::sessions::NodeOrder;
use muster_proto::v1::{Refusal, Reply, Transaction};
use muster_raft::Attachment;
use muster_slurm::refusal::{Code, refuse_with};
use prost::Message;
use tokio::sync::oneshot;

use super::handle::OrderSender;

/// A round takes no more inputs once it is this large. Its last input may add the largest
/// transaction or payload, and the sum must still fit in one record.
const FULL_BYTES: usize = 1 << 20;
/// The last input may add an address for each of its jobs, and a record takes 16,384 attachments.
const FULL_ATTACHMENTS: usize = 6000;
const MAX_TRANSACTION_BYTES: usize = 6 << 20;

/// Refuses a command whose events take so many bytes, if that is more than a transaction holds.
pub fn check_size(event_bytes: usize) -> Result<(), Refusal> {
    if event_bytes > MAX_TRANSACTION_BYTES {
        let detail = format!("one command may log {MAX_TRANSACTION_BYTES} bytes");
        return Err(refuse_with(Code::TooLarge, detail));
    }
    Ok(())
}

#[derive(Default)]
pub struct LeaderRound {
    pub(super) transactions: Vec<Transaction>,
    /// Whether to propose a batch even if it has no transaction.
    pub(super) must_propose: bool,
    pub attachments: Vec<Attachment>,
    pub effects: RoundEffects,
    bytes: usize,
}

impl LeaderRound {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= FULL_BYTES || self.attachments.len() >= FULL_ATTACHMENTS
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

/// The replies and orders of a round. If they are dropped without being released, each caller is
/// told to try again.
#[derive(Default)]
pub struct RoundEffects {
    replies: Vec<(oneshot::Sender<Reply>, Reply)>,
    orders: Vec<(OrderSender, NodeOrder)>,
}

impl RoundEffects {
    pub fn is_empty(&self) -> bool {
        self.replies.is_empty() && self.orders.is_empty()
    }

    pub(super) fn reply(&mut self, to: oneshot::Sender<Reply>, reply: Reply) {
        self.replies.push((to, reply));
    }

    pub(super) fn order(&mut self, to: &OrderSender, node_order: NodeOrder) {
        self.orders.push((to.clone(), node_order));
    }

    /// Sends the orders and the replies. A caller that has hung up will ask again.
    pub fn release(self) {
        for (to, node_order) in self.orders {
            let _ = to.send(node_order);
        }
        for (to, reply) in self.replies {
            let _ = to.send(reply);
        }
    }
}
