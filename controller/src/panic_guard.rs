//! Contains a panic in work whose changes can be thrown away. Any other panic ends the process.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};

use muster_proto::v1::Refusal;
use muster_slurm::refusal::{Code, refuse_with};

thread_local!(static IS_GUARDED: Cell<bool> = const { Cell::new(false) });

pub struct Panicked;

/// Makes a panic outside `contain` abort the process. Otherwise a daemon would go on without the
/// task or thread that panicked.
pub fn abort_on_panic() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        if !IS_GUARDED.get() {
            std::process::abort();
        }
    }));
}

/// Runs `work` and catches its panic. After a panic, the caller must drop everything that `work`
/// could have changed.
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
