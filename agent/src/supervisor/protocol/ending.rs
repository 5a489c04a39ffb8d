//! Why a unit is ended before its processes end by themselves.

use muster_proto::v1::stop::Cause;

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub enum EndReason {
    Cancelled = 0,
    TimeLimit = 1,
    /// A step ends because its job has reached the job's time limit.
    JobTimeLimit = 2,
    NodeLost = 3,
    Superseded = 4,
    Shutdown = 5,
    Finished = 6,
    Abandoned = 7,
    Requeued = 8,
    Preempted = 9,
    /// The machine is going down in order. Unlike `Shutdown`, this leaves time to save work.
    Reboot = 10,
    IdleGpus = 11,
}

impl From<Cause> for EndReason {
    fn from(cause: Cause) -> Self {
        match cause {
            Cause::Cancelled | Cause::Unspecified | Cause::DependencyFailed | Cause::Deadline => {
                Self::Cancelled
            }
            Cause::Requeued => Self::Requeued,
            Cause::Preempted => Self::Preempted,
            Cause::ReservationEnded | Cause::BudgetSpent => Self::TimeLimit,
            Cause::NodeLost => Self::NodeLost,
            Cause::Superseded => Self::Superseded,
            Cause::Finished => Self::Finished,
            Cause::Abandoned => Self::Abandoned,
            Cause::IdleGpus => Self::IdleGpus,
        }
    }
}

impl EndReason {
    /// Returns the end of the `CANCELLED AT` line, or `None` if no such line is written.
    pub fn reason(self) -> Option<&'static str> {
        match self {
            Self::Cancelled => Some(""),
            Self::TimeLimit | Self::JobTimeLimit => Some(" DUE TO TIME LIMIT"),
            Self::NodeLost | Self::Superseded => Some(" DUE TO NODE FAILURE"),
            Self::Shutdown | Self::Reboot => Some(" DUE TO NODE SHUTDOWN"),
            Self::Abandoned => Some(" DUE TO INACTIVITY"),
            Self::Requeued => Some(" DUE TO JOB REQUEUE"),
            Self::Preempted => Some(" DUE TO PREEMPTION"),
            Self::IdleGpus => Some(" DUE TO IDLE GPUS"),
            Self::Finished => None,
        }
    }

    /// Whether the unit is killed with no grace period. A superseded attempt gets none, because it
    /// may be running beside its successor.
    pub fn is_immediate(self) -> bool {
        matches!(self, Self::Shutdown | Self::Superseded)
    }

    /// Converts a job's reason to the reason that its steps are given.
    pub fn for_steps(self) -> Self {
        if self == Self::TimeLimit { Self::JobTimeLimit } else { self }
    }
}
