//! What a command needs from the host that it runs on: signals, the terminal, the user database and
//! the time zone.

pub(crate) mod signals;
pub(crate) mod terminal;
pub mod users;
pub(crate) mod zone;
