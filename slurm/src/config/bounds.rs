//! The limits on the size of a configuration, and on the lifetime of certificates.

use std::ops::RangeInclusive;
use std::time::Duration;

/// The limit on the main file and all other files together.
pub const FILE_BYTES: usize = 16 << 20;
pub const INCLUDE_DEPTH: usize = 10;
pub const INCLUDES: usize = 10_000;
/// The reader stops after this many errors.
pub const ERRORS: usize = 100;
/// The limit on the nodes of all partitions and node sets, added up.
pub const MEMBERSHIPS: usize = 500_000;
/// The limit on `Prolog` lines, and separately on `Epilog` lines.
pub const HOOK_LINES: usize = 64;
pub const NODE_FEATURES: usize = 64;
pub const NODE_GPU_MODELS: usize = 8;
/// The default of `CertificateLifetime`.
pub const CERTIFICATE_LIFETIME: Duration = Duration::from_hours(90 * 24);
pub(super) const CERTIFICATE_LIFETIMES_S: RangeInclusive<u64> = 60..=3650 * 86_400;
