//! What Muster needs of Linux and `nix` lacks: [`Pidfd`] signals a process without a race, and
//! [`nss`] looks up users and groups and tells an outage from an unknown name.

pub mod nss;
mod pidfd;

pub use pidfd::Pidfd;
