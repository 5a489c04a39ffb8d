//! The inputs of the leader's loop, and the channels that carry them.

use std::collections::BTreeSet;

use muster_core::decide::EndedJobs;
use muster_core::policy::retention::AttachmentRetention;
use muster_core::sessions::NodeOrder;
use muster_core::view::SoftState;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{
    Amendment, Caller, Command, Hello, HostJoined, JoinRequest, MailHandled, ProgramEnded, Refusal,
    Reply, report,
};
use muster_slurm::units::{AttachmentName, Time};
use tokio::sync::{mpsc, oneshot};

use super::stats::LeaderStats;

/// How the rest of the controller reaches the leader's loop. The channels close when the loop ends.
#[derive(Clone)]
pub struct LeaderHandle {
    pub term: u64,
    pub users: mpsc::Sender<UserCommand>,
    pub nodes: mpsc::Sender<NodeMessage>,
    pub requests: mpsc::Sender<LeaderRequest>,
    pub soft_state: SoftState,
    pub stats: LeaderStats,
}

/// A user's command, with all that was looked up for it outside the loop.
pub struct UserCommand {
    pub caller: Caller,
    pub command: Box<Command>,
    pub past: EndedJobs,
    /// The outcome of the checks and the submit filter.
    pub filtered: FilterOutcome,
    pub answer: oneshot::Sender<Reply>,
}

/// What arrives from an agent's session. A report of `None` ends the session.
pub enum NodeMessage {
    Hello { node: String, admitted: Time, session: SessionId, hello: Hello, orders: OrderSender },
    Report { node: String, session: SessionId, report: Option<report::Kind> },
}

/// What the rest of the controller asks the leader's loop to record. A request with a sender for a
/// [`Reply`] is answered once its round is committed.
pub enum LeaderRequest {
    Mailed(MailHandled),
    Ran(Vec<ProgramEnded>),
    /// A query was denied. The string is the query's name.
    Denied(Caller, &'static str),
    Read(Caller, Box<Kind>, oneshot::Sender<Reply>),
    /// Erase these attachments, which fall under this retention and had not been used since this
    /// time.
    Expire(BTreeSet<AttachmentName>, AttachmentRetention, Time, oneshot::Sender<Reply>),
    /// The suspects in the state of this time, worst first.
    Suspects(Vec<muster_proto::v1::Suspect>, Time),
    /// A host asks to join. The outcome is sent at once, and holds only once the round is
    /// committed.
    Join(JoinRequest, oneshot::Sender<Result<HostJoined, Refusal>>, oneshot::Sender<Reply>),
}

/// The channel for a session's orders. The session lasts until either side drops its end.
pub type OrderSender = mpsc::UnboundedSender<NodeOrder>;

/// Tells a node's sessions apart, so that late reports from a replaced session are ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionId(pub u64);

/// What the submit filter changed, or why the command is refused.
pub type FilterOutcome = Result<Vec<Amendment>, Refusal>;
