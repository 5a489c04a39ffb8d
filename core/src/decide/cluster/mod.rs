//! Decisions about the cluster itself: its configuration, hosts, nodes, reservations, accounts and log.

pub(super) mod associations;
pub(super) mod configure;
pub(super) mod erase;
pub(super) mod fork;
pub(super) mod format;
pub(super) mod gpu_errors;
pub(super) mod hosts;
pub(super) mod import;
pub(super) mod nodes;
pub(super) mod periods;
pub(super) mod reserve;
pub mod suspects;
pub(super) mod usage;
