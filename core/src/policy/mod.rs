//! The rules for sharing the cluster: who may do and see what, what a job costs, whether it is
//! within its limits, its priority, and which jobs it may preempt.
//!
//! These functions only read the state. All arithmetic is in integers, so every controller and
//! every replay agrees.

pub mod access;
pub mod accrual;
pub mod billing;
pub mod classic_share;
pub mod decay;
pub mod entitlement;
pub mod fair_tree;
pub mod limits;
pub mod mail_address;
pub mod overrun;
pub mod preemption;
pub mod priority;
pub mod privacy;
pub mod quota;
pub mod refusals;
pub mod retention;
pub(crate) mod signal;
pub mod sizing;
pub mod trust;
