//! Changes to the configuration of a running cluster.

mod amend;
mod compare;
pub(super) mod dynamic;
mod keep;
mod record;

pub use amend::amend;
pub use compare::differences;
pub use dynamic::keep_dynamic;
pub use keep::keep_partitions;
pub use record::{changes, partition_change};
