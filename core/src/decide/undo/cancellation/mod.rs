//! Undoes a cancellation: the jobs that waited come back, with the dependents that their end killed.

mod order;
pub(super) mod restore;
pub(super) mod trace;
