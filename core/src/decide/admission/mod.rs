//! Accepts or refuses a job, when it is submitted and again when it is updated or requeued.

pub(super) mod admit;
pub(super) mod advice;
pub(super) mod associate;
mod components;
pub(super) mod depend;
pub(super) mod submit;
