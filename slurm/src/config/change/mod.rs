//! Changes to the configuration of a running cluster.

mod amend;
mod compare;
mod keep;

pub use amend::amend;
pub use compare::differences;
pub use keep::keep_partitions;
