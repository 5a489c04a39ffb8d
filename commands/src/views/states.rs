//! The names of job states. Filters take all of Slurm's, including those that no job here is in.

use muster_proto::v1::JobState;

#[derive(Debug, PartialEq, Eq)]
pub struct JobStateName {
    pub long: &'static str,
    pub short: &'static str,
    pub state: Option<JobState>,
}

const fn name(long: &'static str, short: &'static str, state: Option<JobState>) -> JobStateName {
    JobStateName { long, short, state }
}

/// Accounting's state for an attempt that was followed by another.
pub(crate) const REQUEUED: JobStateName = name("REQUEUED", "RQ", Some(JobState::Requeued));

/// The states of a job that has not ended.
pub const LIVE: [JobState; 6] = {
    use JobState::*;
    [Pending, Configuring, Running, Completing, Suspended, SpecialExit]
};

pub(crate) static NAMES: &[JobStateName] = &[
    name("PENDING", "PD", Some(JobState::Pending)),
    name("RUNNING", "R", Some(JobState::Running)),
    name("SUSPENDED", "S", Some(JobState::Suspended)),
    name("COMPLETED", "CD", Some(JobState::Completed)),
    name("CANCELLED", "CA", Some(JobState::Cancelled)),
    name("FAILED", "F", Some(JobState::Failed)),
    name("TIMEOUT", "TO", Some(JobState::Timeout)),
    name("NODE_FAIL", "NF", Some(JobState::NodeFail)),
    name("PREEMPTED", "PR", Some(JobState::Preempted)),
    name("BOOT_FAIL", "BF", None),
    name("DEADLINE", "DL", Some(JobState::Deadline)),
    name("OUT_OF_MEMORY", "OOM", Some(JobState::OutOfMemory)),
    name("COMPLETING", "CG", Some(JobState::Completing)),
    name("CONFIGURING", "CF", Some(JobState::Configuring)),
    name("RESIZING", "RS", Some(JobState::Resizing)),
    name("RESV_DEL_HOLD", "RD", None),
    REQUEUED,
    name("REQUEUE_FED", "RF", None),
    name("REQUEUE_HOLD", "RH", None),
    name("REVOKED", "RV", None),
    name("SIGNALING", "SI", None),
    name("SPECIAL_EXIT", "SE", Some(JobState::SpecialExit)),
    name("STAGE_OUT", "SO", None),
    name("STOPPED", "ST", None),
];

pub fn of(state: JobState) -> &'static JobStateName {
    const UNKNOWN: &JobStateName = &name("UNKNOWN", "?", None);
    NAMES.iter().find(|name| name.state == Some(state)).unwrap_or(UNKNOWN)
}

/// Finds a state by its long or short name, in any letter case.
pub fn parse(text: &str) -> Option<&'static JobStateName> {
    NAMES.iter().find(|name| [name.long, name.short].iter().any(|n| n.eq_ignore_ascii_case(text)))
}
