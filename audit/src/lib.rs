//! The commands that read the log itself, on a live cluster or from a copy.

pub mod describe;
pub mod erase;
pub mod progress;
pub mod show;
pub mod source;
pub mod verify;
pub mod wait;
pub mod whatif;
pub mod when;
pub mod why;

pub use self::source::Source;

pub const NAME: &str = "muster";
