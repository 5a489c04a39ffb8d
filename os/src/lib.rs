//! What Muster needs of Linux and `nix` lacks.

pub mod nss;
mod pidfd;

pub use pidfd::Pidfd;
