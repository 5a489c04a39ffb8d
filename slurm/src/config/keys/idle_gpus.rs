//! The keys with which a partition warns of idle GPUs and cancels their jobs.

use super::partition::PartitionLine;
use crate::config::table::key::{ConfigKey, put, shown_key};
use crate::config::table::value::is_any;
use crate::syntax::{ExpectedSyntax, duration};

pub const PARTITION_KEYS: &[ConfigKey<PartitionLine>] = &[
    shown_key(
        "IdleGpuCancelTime",
        |p, v| put(&mut p.config.idle_gpu_cancel_s, seconds(v)),
        |p| show(p.config.idle_gpu_cancel_s),
    ),
    shown_key(
        "IdleGpuWarnTime",
        |p, v| put(&mut p.config.idle_gpu_warn_s, seconds(v)),
        |p| show(p.config.idle_gpu_warn_s),
    ),
];

fn seconds(text: &str) -> Result<u32, ExpectedSyntax> {
    if is_any(text, &["NONE", "UNLIMITED", "INFINITE"]) {
        return Ok(0);
    }
    let seconds = duration::parse_seconds(text).ok().and_then(|seconds| seconds.try_into().ok());
    seconds.ok_or(ExpectedSyntax("a time such as 30 (minutes), 1:30:00 or 2-0, or NONE"))
}

fn show(seconds: u32) -> Option<String> {
    (seconds > 0).then(|| duration::padded(seconds.into()))
}
