//! What administrators set up: hosts, configuration, accounts and the site's programs.

pub mod accounts;
pub mod administration;
pub mod backup;
pub mod configuration;
pub mod dry_run;
pub mod failover;
pub mod filter;
pub mod goodput;
pub mod hooks;
pub mod hosts;
pub mod identity;
pub mod import;
pub mod local;
pub mod lua;
pub mod mail;
pub mod monitoring;
pub mod names;
pub mod periods;
pub mod power;
pub mod priorities;
pub mod programs;
pub mod shadow;
pub mod suspects;
pub mod trust;
pub mod undo;
