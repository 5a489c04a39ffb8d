//! What `muster why` says of a job that failed: what failed first, the evidence, and what to change.

mod advice;
mod failure;
mod report;
mod survey;

pub use report::{PostMortem, earlier_attempts};
pub use survey::Survey;
