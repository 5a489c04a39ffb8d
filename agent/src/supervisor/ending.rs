//! Why a unit is ended before its processes end by themselves.

use muster_proto::v1::stop::Cause;

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub enum Ending {
    Cancelled = 0,
    TimeLimit = 1,
    /// For a step, its job's and not its own.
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
}

impl From<Cause> for Ending {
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
        }
    }
}

impl Ending {
    /// The end of the line that announces it, or `None` if there is no such line.
    pub fn reason(self) -> Option<&'static str> {
        match self {
            Self::Cancelled => Some(""),
            Self::TimeLimit | Self::JobTimeLimit => Some(" DUE TO TIME LIMIT"),
            Self::NodeLost | Self::Superseded => Some(" DUE TO NODE FAILURE"),
            Self::Shutdown | Self::Reboot => Some(" DUE TO NODE SHUTDOWN"),
            Self::Abandoned => Some(" DUE TO INACTIVITY"),
            Self::Requeued => Some(" DUE TO JOB REQUEUE"),
            Self::Preempted => Some(" DUE TO PREEMPTION"),
            Self::Finished => None,
        }
    }

    /// A superseded attempt may be running beside its successor, so it gets no time to clean up.
    pub fn is_immediate(self) -> bool {
        matches!(self, Self::Shutdown | Self::Superseded)
    }

    /// What a job's ending is to its steps.
    pub fn for_steps(self) -> Self {
        if self == Self::TimeLimit { Self::JobTimeLimit } else { self }
    }
}
