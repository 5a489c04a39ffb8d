//! Which job this thread is working on, so that another can name it if this one hangs or panics.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use muster_slurm::units::JobId;

#[derive(Clone, Default)]
pub struct Focus(Arc<AtomicU64>);

thread_local!(static CURRENT: RefCell<Option<Focus>> = const { RefCell::new(None) });

impl Focus {
    /// Has this thread report here from now on.
    pub fn begin(&self) {
        self.0.store(0, Relaxed);
        CURRENT.set(Some(self.clone()));
    }

    pub fn end() {
        CURRENT.set(None);
    }

    pub fn job(&self) -> Option<JobId> {
        Some(JobId(self.0.load(Relaxed))).filter(|job| job.0 != 0)
    }
}

/// Holds the job that was in focus before.
pub(crate) struct Outer(JobId);

/// The job is in focus until the result is dropped. A panic leaves it there.
pub(crate) fn on(job: JobId) -> Outer {
    Outer(swap(job))
}

fn swap(job: JobId) -> JobId {
    let swap = |focus: &Focus| JobId(focus.0.swap(job.0, Relaxed));
    CURRENT.with_borrow(|focus| focus.as_ref().map(swap).unwrap_or_default())
}

impl Drop for Outer {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            swap(self.0);
        }
    }
}
