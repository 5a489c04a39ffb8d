//! The format of the log, which rises only when every controller knows the new one.

use muster_proto::v1::Refusal;
use muster_proto::v1::event::Kind;

use super::Decision;
use crate::refusal::{Code, refuse_with};
use crate::state::{FORMAT_VERSION, State};

/// The format that brought this kind of event, or the latest of the fields and values that it uses.
fn needs(event: &Kind) -> u32 {
    use Kind::*;
    match event {
        Founded(_) | Forked(_) | FormatRaised(_) | Configured(_) | OwnerKeyMade(_) => 1,
        HostsInvited(_) | HostJoined(_) | HostRevoked(_) | NodeRegistered(_) | NodeChanged(_) => 1,
        JobSubmitted(_) | JobHeld(_) | JobUpdated(_) | JobStarted(_) | JobSuspended(_) => 1,
        JobWarned(_) | JobPreempted(_) | JobEnded(_) | JobRevived(_) => 1,
        JobImported(_) | JobIdsTaken(_) | TasksSplit(_) | ArrayThrottled(_) => 1,
        Signalled(_) | Stopping(_) | StepStarted(_) | StepEnded(_) | ShareEnded(_) => 1,
        Reserved(_) | Unreserved(_) | DirectoryEdited(_) | UsageDecayed(_) => 1,
        RequestRefused(_) | PayloadRead(_) | Erased(_) => 1,
        MilestonePassed(_) | MailDue(_) | MailHandled(_) => 1,
    }
}

/// Refuses events that a controller of an earlier release could not follow.
pub(super) fn check(state: &State, events: &[Kind]) -> Result<(), Refusal> {
    match events.iter().map(needs).max().filter(|needed| *needed > state.format()) {
        Some(needed) => Err(refuse_with(
            Code::NeedsUpgrade,
            format!("this needs format {needed}; an administrator can run `muster upgrade`"),
        )),
        None => Ok(()),
    }
}

/// That the other controllers know it has been seen to.
pub(super) fn raise(state: &State, format: u32) -> Result<Decision, Refusal> {
    if format > FORMAT_VERSION {
        let detail = format!("the leader knows formats up to {FORMAT_VERSION}");
        return Err(refuse_with(Code::NeedsUpgrade, detail));
    }
    let raised = (format > state.format()).then_some(Kind::FormatRaised(format));
    Ok(Decision::done(Vec::from_iter(raised)))
}
