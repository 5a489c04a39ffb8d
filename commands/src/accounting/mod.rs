//! What the accounting commands share: rows and fields of jobs and steps, columns, and the tree of
//! associations.

pub(crate) mod association_tree;
pub(crate) mod columns;
pub(crate) mod fields;
pub mod memory;
pub(crate) mod peaks;
pub(crate) mod row;
