//! Keeps events within the log's format, which rises only when every controller knows the new one.
//! Until then nothing is logged that a controller of the earlier release would misread.

use muster_proto::format;
use muster_proto::format::StoredMessage;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{Event, Refusal, Transaction};
use muster_slurm::refusal::{Code, refuse_with};

use crate::decide::Decision;
use crate::facts::FORMAT_VERSION;
use crate::state::State;

/// Refuses a command whose events would be wrong without something that the log's format lacks.
pub fn check(state: &State, events: &[Kind]) -> Result<(), Refusal> {
    if state.format() == FORMAT_VERSION {
        return Ok(());
    }
    events.iter().try_for_each(|kind| require(&Event { kind: Some(kind.clone()) }, state.format()))
}

/// Refuses a message that would be wrong without something that `format` lacks.
pub fn require(message: &(impl StoredMessage + Clone), format: u32) -> Result<(), Refusal> {
    let Some(addition) = format::obstacle(message, format) else { return Ok(()) };
    let detail = format!(
        "{} needs format {}; an administrator can run `muster upgrade`",
        addition.name, addition.format
    );
    Err(refuse_with(Code::NeedsUpgrade, detail))
}

/// Leaves out the fields, values and events that the log's format lacks. Every transaction passes here
/// before it is applied, whatever caused it.
pub fn fit_to_format(state: &State, transaction: &mut Transaction) {
    format::lower(transaction, state.format());
    transaction.events.retain(|event| event.kind.is_some());
}

/// The caller has already checked that every controller supports this format.
pub(in crate::decide) fn raise(state: &State, format: u32) -> Result<Decision, Refusal> {
    if format > FORMAT_VERSION {
        let detail = format!("the leader knows formats up to {FORMAT_VERSION}");
        return Err(refuse_with(Code::NeedsUpgrade, detail));
    }
    let raised = (format > state.format()).then_some(Kind::FormatRaised(format));
    Ok(Decision::done(Vec::from_iter(raised)))
}
