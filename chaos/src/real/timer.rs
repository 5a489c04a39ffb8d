//! The end of a chaos run's fault phase, which all its threads watch.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;

/// Tells users and faults when to stop: at the end, or when one of them has failed.
pub struct RunTimer {
    pub began: Instant,
    pub span: Duration,
    failed: AtomicBool,
}

impl RunTimer {
    pub fn start(span: Duration) -> Self {
        Self { began: Instant::now(), span, failed: false.into() }
    }

    pub fn is_running(&self) -> bool {
        self.began.elapsed() < self.span && !self.failed.load(Ordering::Relaxed)
    }

    /// Passes a thread's result on. The first error is printed, and stops the other threads.
    pub fn watch<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| {
            if !self.failed.swap(true, Ordering::Relaxed) {
                eprintln!("stopping at {}: {error:#}", jiff::Timestamp::now());
            }
        })
    }
}
