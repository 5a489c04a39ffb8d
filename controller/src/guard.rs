//! Lets a panic cost only the work that met it, where that work has changed nothing that outlives it.
//! Any other panic ends the process.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};

use muster_proto::v1::Refusal;
use muster_slurm::refusal::{Code, refuse_with};

thread_local!(static IS_GUARDED: Cell<bool> = const { Cell::new(false) });

pub struct Panicked;

/// Without this, a daemon would go on without the task or thread that panicked.
pub fn abort_on_panic() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        if !IS_GUARDED.get() {
            std::process::abort();
        }
    }));
}

/// After a panic, the caller must drop all that `work` could change.
pub(crate) fn contain<T>(work: impl FnOnce() -> T) -> Result<T, Panicked> {
    let was_guarded = IS_GUARDED.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    IS_GUARDED.set(was_guarded);
    result.or(Err(Panicked))
}

impl From<Panicked> for Refusal {
    fn from(Panicked: Panicked) -> Self {
        refuse_with(
            Code::Unspecified,
            "the leader met a bug with this request; its log has the place",
        )
    }
}
