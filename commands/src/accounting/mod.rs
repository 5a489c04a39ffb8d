//! What the accounting commands share: rows and fields of jobs and steps, columns, the tree of
//! associations, and the ids of QOS.

pub(crate) mod association_tree;
pub(crate) mod columns;
pub mod fields;
pub mod memory;
pub(crate) mod peaks;
pub(crate) mod qos_ids;
pub mod row;
