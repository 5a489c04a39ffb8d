//! The programs that a site gives its controllers: one that filters jobs, one that sends mail, and one
//! that takes heads. The leader runs them, off its loop.

mod fields;
mod filter;
mod postman;
mod program;

pub(crate) use filter::{Filtering, Verdict};
pub use program::{CANNOT_RUN, Call};
pub(crate) use program::{run, system_mailer};
