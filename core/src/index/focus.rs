//! Records which job this thread is working on, so that another thread can name the job after a
//! hang or a panic.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use muster_slurm::units::JobId;

#[derive(Clone, Default)]
pub struct CurrentJob(Arc<AtomicU64>);

thread_local!(static CURRENT: RefCell<Option<CurrentJob>> = const { RefCell::new(None) });

impl CurrentJob {
    /// Makes the calling thread record its current job here from now on.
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

/// Restores the previous current job when it is dropped.
pub(crate) struct FocusGuard(JobId);

/// Makes `job` the current job until the result is dropped. A panic leaves the job recorded.
pub(crate) fn on(job: JobId) -> FocusGuard {
    FocusGuard(swap(job))
}

fn swap(job: JobId) -> JobId {
    let swap = |focus: &CurrentJob| JobId(focus.0.swap(job.0, Relaxed));
    CURRENT.with_borrow(|focus| focus.as_ref().map(swap).unwrap_or_default())
}

impl Drop for FocusGuard {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            swap(self.0);
        }
    }
}
