//! A unit's processes: how they are started as the job's owner, signalled, reaped and measured.

pub mod account;
pub mod curves;
mod libpam;
mod pam;
mod resident;
pub mod start;
pub mod tree;
