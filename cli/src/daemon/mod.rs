//! The two daemons, and the helper commands that a controller or the PAM module starts.

pub mod adopt;
pub mod confine;
pub mod run;
