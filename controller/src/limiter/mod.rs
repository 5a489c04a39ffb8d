//! Limits on what callers may use at once, so that no user can hold up the others.

pub mod per_user;
pub mod read_pool;
