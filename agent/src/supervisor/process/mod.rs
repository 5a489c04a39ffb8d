//! A unit's processes: how they are started as the job's owner, signalled, reaped and measured.

pub mod account;
mod libpam;
mod pam;
mod resident;
pub mod start;
pub mod tree;
