//! Sharing the cluster: what a job costs, whether it is within its limits, how it ranks, and whom it
//! may displace. All arithmetic is in integers, so every controller and every replay agrees.

pub mod billing;
pub mod entitlement;
pub mod fair_tree;
pub mod limits;
pub mod preemption;
pub mod priority;
pub mod sizing;
