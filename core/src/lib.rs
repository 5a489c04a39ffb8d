//! The cluster as pure code: no I/O, clock, thread or randomness.
//!
//! The inputs are users' commands, nodes' reports and the time. The outputs are events, replies and orders for
//! nodes. The leader calls [`decide`] or [`schedule`] on a [`state::State`] to get events, applies them to that
//! state, and asks [`sessions`] for the orders that follow. Other controllers only apply the events. Reads go
//! through [`view`].
//!
//! Each layer uses only those listed before it:
//!
//! | Layer | Job |
//! |---|---|
//! | [`facts`] | what the events established; the only part that is stored and compared |
//! | [`index`] | what is derived from the facts, and can be dropped and rebuilt |
//! | [`state`] | the facts paired with their indexes |
//! | [`policy`] | rights, limits, billing, priority and preemption |
//! | [`schedule`] | which job starts next, and where |
//! | [`decide`] | the events that a command, a report or a timer leads to |
//! | [`view`] | what readers are shown |
//! | [`suspects`] | the nodes and GPUs on which jobs fail more than chance allows |
//! | [`sessions`] | the leader's record of nodes and clients, and the orders for nodes |
//! | [`whatif`] | a recorded workload, run through the scheduler again |
//! | [`fairness`] | the log's starts and overrides, judged against the policy |

pub mod decide;
pub mod facts;
pub mod fairness;
pub mod index;
pub mod policy;
pub mod schedule;
pub mod sessions;
pub mod state;
pub mod suspects;
pub mod view;
pub mod whatif;
