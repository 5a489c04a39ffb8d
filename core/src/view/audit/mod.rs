//! The log as its readers get it: annotated events, a filter over them, who may see each, and
//! signed heads.

mod annotate;
mod head;
mod matcher;
mod visibility;

pub use annotate::{AnnotatedEvent, AttemptSummary, annotate};
pub use head::{check_signature, statement};
pub use matcher::EventMatcher;
