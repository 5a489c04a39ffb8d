//! Reads and verifies a log from its files, with no running controller.
//!
//! [`CopiedLog`] names the files. [`EventReader`] yields their events, [`CachedLogCopy`] answers
//! queries about any moment, and [`LogVerifier`] checks every byte.

mod archive;
mod attachments;
mod copied_log;
mod remarked_jobs;
mod verify;

pub use archive::{ArchiveMoment, CachedLogCopy};
pub use copied_log::{CopiedLog, EventReader, ReadProgress};
pub use verify::{LogVerifier, damage};
