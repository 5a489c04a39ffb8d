//! What the end-to-end tests share: a real cluster in a temporary folder, and a way to list tests.
// Each test binary uses its own part of this.
#![allow(dead_code, unused_imports)]

mod cluster;
mod daemon;
pub mod trials;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use cluster::{Cluster, CommandOutput, MUSTER};
pub use daemon::{BackgroundProcess, free_address};

/// A file of the repository.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `look` gives what is expected.
#[track_caller]
pub fn wait_for<T, U>(expected: U, mut look: impl FnMut() -> T)
where
    T: PartialEq<U> + std::fmt::Debug,
    U: std::fmt::Debug,
{
    let deadline = Instant::now() + PATIENCE;
    loop {
        let seen = look();
        if seen == expected {
            return;
        }
        assert!(Instant::now() < deadline, "waited for {expected:?}, and last saw {seen:?}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
