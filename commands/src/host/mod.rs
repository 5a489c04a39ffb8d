//! What a command needs from the host that it runs on: signals, the terminal and the user database.

pub(crate) mod signals;
pub(crate) mod terminal;
pub mod users;
