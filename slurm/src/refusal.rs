//! Refusals and their messages. Slurm's wording is used where Slurm has one, because scripts may
//! look for it.

use std::collections::BTreeMap;

pub use muster_proto::v1::refusal::Code;
use muster_proto::v1::{Refusal, Reply, TaskRange, reply};

use crate::limits::NAME_BYTES;

pub fn refuse(code: Code) -> Refusal {
    refuse_with(code, "")
}

pub fn refuse_with(code: Code, detail: impl Into<String>) -> Refusal {
    Refusal { code: code.into(), detail: detail.into(), ..Refusal::default() }
}

/// Returns the shortened reply that is logged and remembered, whose size does not depend on the
/// request.
pub fn abridged(reply: &Reply) -> Reply {
    const OF_EACH_CODE: usize = 4;
    const RANGES: usize = 8;
    let mut reply = reply.clone();
    match &mut reply.result {
        Some(reply::Result::Refused(refusal)) => abridge(refusal),
        Some(reply::Result::Submitted(submitted)) => cut(&mut submitted.filter_message),
        Some(reply::Result::JobsChanged(changed)) => {
            let mut counts = BTreeMap::<i32, usize>::new();
            changed.refusals.retain(|refusal| {
                let count = counts.entry(refusal.code).or_default();
                *count += 1;
                *count <= OF_EACH_CODE
            });
            changed.refusals.shrink_to_fit();
            changed.refusals.iter_mut().for_each(|refusal| span(&mut refusal.tasks, RANGES));
            changed.refusals.iter_mut().for_each(|refusal| cut(&mut refusal.filter_message));
            changed.filter_messages.truncate(OF_EACH_CODE);
            for message in &mut changed.filter_messages {
                span(&mut message.tasks, RANGES);
                cut(&mut message.text);
            }
        }
        _ => {}
    }
    reply
}

pub fn abridge(refusal: &mut Refusal) {
    const LINES: usize = 8;
    refusal.advice.truncate(LINES);
    refusal.advice.iter_mut().chain([&mut refusal.detail]).for_each(cut);
}

fn cut(text: &mut String) {
    text.truncate(text.floor_char_boundary(NAME_BYTES));
    text.shrink_to_fit();
}

/// The message of a refusal's code, or of the error number that `job_submit.lua` returned.
pub fn cause(refusal: &Refusal) -> String {
    crate::error_numbers::message(refusal.slurm_error)
        .unwrap_or_else(|| message(refusal.code()).into())
}

/// If there are more than `most` ranges, replaces them by one range from the first task to the
/// last. The ranges must ascend.
pub fn span(ranges: &mut Vec<TaskRange>, most: usize) {
    if let [TaskRange { first, .. }, .., TaskRange { last, .. }] = ranges[..]
        && ranges.len() > most
    {
        *ranges = vec![TaskRange { first, last, step: 1 }];
    }
}

pub fn message(code: Code) -> &'static str {
    match code {
        Code::Unspecified => "Unspecified error",
        Code::AccessDenied => "Access/permission denied",
        Code::Malformed => "Malformed request",
        Code::TooLarge => "Request is larger than the limit",
        Code::NotConfigured => "The cluster has no configuration yet",
        Code::QueueFull => "The queue holds MaxJobCount jobs already",
        Code::Busy => "Too many requests are waiting; try again later",
        Code::InvalidPartition => "Invalid partition name specified",
        Code::NoDefaultPartition => "No partition specified or system default partition",
        Code::PartitionClosed => "Required partition not available (inactive or drain)",
        Code::InvalidAccount => "Invalid account or account/partition combination specified",
        Code::InvalidUser => "Invalid user id",
        Code::InvalidTaskCount => "Task count specification invalid",
        Code::OverQuota => "Storage quota on the controllers exceeded",
        Code::InvalidTimeMin => {
            "Invalid time-min specification (exceeds job's time or other limits)"
        }
        Code::InvalidPreference => "Invalid preferred feature specification",
        Code::InvalidWckey => "Invalid wckey specification",
        Code::Unauthenticated => "Authentication failure",
        Code::DiskFull => "No space left on the controllers",
        Code::InvalidQos => "Invalid qos specification",
        Code::InvalidNodeName => "Invalid node name specified",
        Code::InvalidNodeCount => "Node count specification invalid",
        Code::InvalidTimeLimit => "Requested time limit is invalid (missing or exceeds some limit)",
        Code::InvalidMemory => "Memory required by task is not available",
        Code::InvalidGres => "Invalid generic resource (gres) specification",
        Code::TooManyCpus => "More processors requested than permitted",
        Code::NoSuchNodes => "Requested node configuration is not available",
        Code::InvalidJobId => "Invalid job id specified",
        Code::AlreadyEnded => "Job/step already completing or completed",
        Code::NotPending => "Job is no longer pending execution",
        Code::NotRunning => "Job is pending execution",
        Code::InvalidNodeState => "Invalid node state specified",
        Code::NodeExists => "Node already exists in the node table",
        Code::NodeTableFull => "Unable to add node, node table is full",
        Code::CronJob => "Cannot cancel scrontab jobs without --cron flag.",
        Code::NodesBusy => "Requested nodes are busy",
        Code::StepLimit => "Step limit reached for this job",
        Code::InvalidArray => "Invalid job array specification",
        Code::InvalidDependency => "Job dependency problem",
        Code::CircularDependency => "Circular job dependency",
        Code::InvalidFeature => "Invalid feature specification",
        Code::InvalidLicense => "Invalid license specification",
        Code::Disabled => "Requested operation is presently disabled",
        Code::NotSuspended => "Job is not suspended",
        Code::OnlyBatch => "Only batch jobs are accepted or processed",
        Code::InvalidTime => "Invalid time specified",
        Code::InvalidReservation => "Requested reservation is invalid",
        Code::ReservationDenied => "Access denied to requested reservation",
        Code::ReservationInUse => "Requested reservation is in use",
        Code::ReservationOverlap => "Requested reservation overlaps with another reservation",
        Code::ReservationNameTaken => "Duplicate reservation name",
        Code::PartitionInUse => "Partition is in use",
        Code::NodesUnavailable => "Required node not available (down, drained or reserved)",
        Code::OverLimit => {
            "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
        }
        Code::GroupNotAllowed => "User's group not permitted to use this partition",
        Code::DirectoryChanged => "The accounts were changed by somebody else meanwhile",
        Code::InvalidEdit => "Invalid change to the accounts",
        Code::InUseByJobs => "Job(s) active, cancel job(s) before remove",
        Code::Erased => "The job's script, environment or mail address has been erased",
        Code::NotEnded => "Job has not ended",
        Code::CannotUndo => "Cannot undo",
        Code::NoSuchMoment => "The log does not reach that moment",
        Code::InvalidToken => "The token is not valid",
        Code::InvalidHost => "Invalid host",
        Code::NeedsUpgrade => "The cluster has not been upgraded",
        Code::InvalidImport => "Invalid job to import",
        Code::Filtered => "Refused by the site's submit filter",
        Code::FilterFailed => "The site's submit filter failed; tell an administrator",
        Code::InvalidMailUser => {
            "Invalid mail address: it must begin with a letter or a digit, and hold only those and @._+-=%':"
        }
        Code::InvalidConfig => "Invalid configuration",
    }
}
