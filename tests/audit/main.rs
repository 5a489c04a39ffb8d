//! The log as auditors and users read it: on real processes, and from stored samples.

mod changes;
mod erasure;
mod events;
mod fairness;
mod forgery;
mod past;
mod private_texts;
mod receipts;
mod samples;
#[path = "../support/mod.rs"]
mod support;
mod tampering;
mod why;
mod witness;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use support::{CommandOutput, MUSTER, source};

fn main() -> ExitCode {
    support::trials::run(&[
        changes::TESTS,
        erasure::TESTS,
        events::TESTS,
        fairness::TESTS,
        past::TESTS,
        receipts::TESTS,
        private_texts::TESTS,
        samples::TESTS,
        tampering::TESTS,
        why::TESTS,
        witness::TESTS,
    ])
}

fn sample(format: u32) -> PathBuf {
    source(&format!("tests/logs/format-{format}"))
}

/// Runs a shell line in `folder` with no cluster, where `muster` is the binary and `cache` its cache.
fn offline(folder: &Path, line: &str) -> CommandOutput {
    let mut shell = Command::new("bash");
    shell
        .args(["-c", &format!("set -o pipefail; muster() {{ '{MUSTER}' \"$@\"; }}; {line}")])
        .current_dir(folder);
    CommandOutput::of(
        shell
            .env("SLURM_CONF", "/nonexistent")
            .env("TZ", "UTC")
            .env("XDG_CACHE_HOME", folder.join("cache")),
    )
}
