//! The versions of this build: its release, and the format of its events.

use muster_proto::v1::Software;

/// The newest format of events that this build reads, and the one that it founds a log with.
pub const FORMAT_VERSION: u32 = muster_proto::format::NEWEST;

/// The version and format of this release.
pub fn software() -> Software {
    Software { version: env!("CARGO_PKG_VERSION").into(), format: FORMAT_VERSION }
}
