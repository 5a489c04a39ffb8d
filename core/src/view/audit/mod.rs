//! The log as its readers get it: annotated events, what each changed, a filter over them, who may
//! see each, and signed heads.

mod annotate;
mod changes;
mod head;
mod matcher;
mod replaced;
mod visibility;

pub use annotate::{AnnotatedEvent, AttemptSummary, add_replaced, annotate};
pub use changes::changes;
pub use head::{check_signature, statement};
pub use matcher::EventMatcher;
pub use replaced::{apply_and_note, replaced_by};
