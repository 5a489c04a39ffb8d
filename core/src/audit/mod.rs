//! The log as its readers get it: each event with whom it concerns, a choice among those, the refusals
//! that are logged, and the heads that prove a history.

mod annotate;
mod choice;
mod head;
mod refusals;
mod retention;

pub use annotate::{Annotated, Brief, annotate};
pub use choice::Choice;
pub use head::{check_signature, statement};
pub use refusals::Refusals;
pub use retention::{Parts, Retention};
