//! Arrays and dependencies: what a job waits for, and how that has fared.

pub(super) mod array_outcome;
pub(super) mod array_parts;
pub(super) mod dependency;
pub(super) mod dependents;
