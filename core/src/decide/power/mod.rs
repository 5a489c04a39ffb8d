//! Power saving and reboots.
//!
//! ```text
//!       ON ──idle, or asked──▶ POWERING_DOWN ──SuspendTimeout──▶ POWERED_DOWN
//!      │ ▲                                                          │     ▲
//!      │ └──a new agent greets── POWERING_UP ◀──a job, or asked─────┘     │
//!      ▼                              └────ResumeTimeout: the node is down┘
//!   REBOOTING ──a new boot greets, or ResumeTimeout──▶ ON
//! ```
//!
//! A command only records a wish (`wishes`). The leader's [`PowerManager`] moves the nodes on at each
//! tick (`manager`), and a node's greeting ends its boot (`greeting`). Phases and wishes are in the log,
//! and so is each program that is due, so a failover loses none.

mod changes;
pub(super) mod greeting;
mod kept_up;
mod manager;
pub(super) mod wishes;

pub use kept_up::NodeKnowledge;
pub use manager::PowerManager;
pub use wishes::follow_starts;
