//! The two programs that a site gives its controllers: one that filters jobs, and one that sends mail.
//! The leader runs both, off its loop.

mod fields;
mod filter;
mod postman;
mod program;

pub(crate) use filter::{Filtering, Verdict};
pub use program::Call;
pub(crate) use program::{run, system_mailer};
