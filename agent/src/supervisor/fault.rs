//! Why a unit did not start, and whether the job or the node is at fault.

use std::fmt::Display;

use muster_proto::v1::{Outcome, outcome};

/// The outcome of a unit that did not start.
#[derive(Debug)]
pub struct StartFault(pub Box<Outcome>);

impl StartFault {
    /// Fails the job alone. Use it also for anything that fails within the job's limits, or that is
    /// needed once for each step or task.
    pub fn job(detail: impl Display) -> Self {
        Self::of(outcome::Kind::JobFault, detail)
    }

    /// Drains the node, so use it only for a failure that no job can cause.
    pub fn node(detail: impl Display) -> Self {
        Self::of(outcome::Kind::NodeFault, detail)
    }

    pub fn prolog(detail: impl Display) -> Self {
        Self::of(outcome::Kind::PrologFailed, detail)
    }

    fn of(kind: outcome::Kind, detail: impl Display) -> Self {
        Self(Box::new(Outcome {
            kind: kind.into(),
            detail: detail.to_string(),
            ..Outcome::default()
        }))
    }
}

/// Turns an error into a fault that says what was being done.
pub trait OrFault<T> {
    fn or_fault(
        self,
        fault: fn(String) -> StartFault,
        doing: impl Display,
    ) -> Result<T, StartFault>;
}

impl<T, E: Into<std::io::Error>> OrFault<T> for Result<T, E> {
    fn or_fault(
        self,
        fault: fn(String) -> StartFault,
        doing: impl Display,
    ) -> Result<T, StartFault> {
        self.map_err(|error| {
            let error = error.into();
            let mut fault = fault(format!("{doing}: {}", describe(&error)));
            if fault.0.kind() == outcome::Kind::NodeFault && is_shortage(&error) {
                fault.0.set_kind(outcome::Kind::Lost);
            }
            fault
        })
    }
}

/// Whether the machine has run out of processes, descriptors or memory. Any job can cause that, and
/// it passes when that job ends, so the job that meets the shortage is tried again.
pub fn is_shortage(error: &std::io::Error) -> bool {
    use std::io::ErrorKind::{OutOfMemory, WouldBlock};
    matches!(error.kind(), OutOfMemory | WouldBlock)
        || matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// Words an error as `strerror` does.
pub fn describe(error: &std::io::Error) -> String {
    let errno = error.raw_os_error().map(nix::errno::Errno::from_raw);
    errno.map_or_else(|| error.to_string(), |errno| errno.desc().into())
}
