//! Turns commands, nodes' reports and deadlines into events.
//!
//! Only the leader decides. Each function reads a [`State`] and returns events, and nothing changes
//! until the caller applies them. The current time is the state's time. Start reading at
//! [`command`].

mod admission;
mod cluster;
mod due;
mod filter;
mod history;
mod jobs;
pub mod mail;
mod outage;
mod owners;
mod power;
pub mod programs;
mod select;
mod sizes;
mod undo;
mod update;
mod verdicts;

use admission::submit;
pub use cluster::erase::{expire, in_use};
pub use cluster::fork::{FORK_GAP, ForkRequest, fork};
pub use cluster::format::{check as check_format, fit_to_format, require};
pub use cluster::gpu_errors::gpu_error;
pub use cluster::hosts::{host_names, invitation_id, join, join_address, network, proof};
pub use cluster::import::settle_import;
pub use cluster::nodes::{drain_if_unfit, register, return_to_service, set_down_silent, thawed};
pub use cluster::suspects;
use cluster::{associations, configure, erase, format, hosts, import, nodes, reserve};
pub use due::{due, review};
pub use filter::JobMatcher;
pub(crate) use filter::{allows, set, tasks as tasks_by_array};
pub use history::{AttachmentOwner, EndedJobs, HistoryLookup};
pub use jobs::components::follow_components;
pub use jobs::credit::credit_node_failures;
pub use jobs::ending::ended;
pub(crate) use jobs::expedite::expedited;
pub use jobs::idle_gpus::IdleGpuWatch;
pub(crate) use jobs::leaving::hasten_end;
pub use jobs::setup::launch_if_ready;
pub(crate) use jobs::shrink::shrunk;
pub use jobs::steps::{abandon, step_must_wait};
use jobs::{control, cron, remarks, requeue, steps, top};
use muster_proto::v1::command::Action;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{Done, Payload, Refusal, User, reply};
use muster_slurm::refusal::{Code, refuse};
use muster_slurm::units::JobId;
pub use outage::drain_for_fault;
pub use power::{NodeKnowledge, PowerManager, follow_starts};
use select::CommandContext;
pub use undo::{ChangeTrace, LoggedChange, PreparedUndo, UndoSteps, refuse_as_changed};
pub use update::change;
pub use verdicts::{FilterVerdicts, JobVerdict};

use crate::facts::PayloadNames;
use crate::policy::access::permit_action;
use crate::state::State;

/// The events to log for a command, and the reply to send once they are committed.
pub struct Decision {
    pub events: Vec<Kind>,
    pub result: reply::Result,
}

impl Decision {
    fn done(events: Vec<Kind>) -> Self {
        Self { events, result: reply::Result::Done(Done {}) }
    }
}

/// Decides a user's command. If a job or a step is accepted, `attach` stores its payload and
/// returns the names.
///
/// The command is refused as `Busy` unless `past` answers the [`HistoryLookup`] for this state. The
/// caller then reads the history again and retries.
pub fn command(
    state: &State,
    past: &EndedJobs,
    user: &User,
    action: Action,
    attach: impl FnMut(Payload) -> PayloadNames,
) -> Result<Decision, Refusal> {
    permit_action(state, user, &action)?;
    if HistoryLookup::new(state, &action) != past.lookup {
        return Err(refuse(Code::Busy));
    }
    let context = CommandContext { state, past, user };
    let decision = match action {
        Action::Configure(mut config) => {
            // A file that the earlier release accepted is still accepted. Settings of a newer
            // format are left out.
            muster_proto::format::lower(&mut config, state.format());
            muster_slurm::config::keep_dynamic(state.config(), &mut config);
            let outages = nodes::declare(state, user, &config);
            let mut decision = configure::configure(state, config)?;
            decision.events.extend(outages);
            Ok(decision)
        }
        Action::Invite(request) => hosts::invite(state, request),
        Action::Revoke(list) => hosts::revoke(state, user, &list),
        Action::RevokeInvitation(id) => hosts::revoke_invitation(state, &id),
        Action::RaiseFormat(format) => format::raise(state, format),
        _ if !state.is_configured() => Err(refuse(Code::NotConfigured)),
        Action::Submit(request) => submit::submit(context, request, attach),
        Action::StartStep(request) => steps::start(state, user, request, attach),
        Action::Release(request) => steps::release(state, user, request),
        Action::Cancel(request) => control::cancel(context, request),
        Action::SetHold(request) => control::set_hold(context, request),
        Action::Top(job) => top::top(context, JobId(job)),
        Action::Notify(request) => remarks::notify(context, request),
        Action::Remark(request) => remarks::remark(context, request),
        Action::Suspend(request) => control::suspend(context, request),
        Action::Requeue(request) => requeue::requeue(context, request),
        Action::UpdateJobs(request) => update::update(context, request),
        Action::EditDirectory(edits) => associations::edit(context, edits),
        Action::Erase(request) => erase::erase(context, request),
        Action::Amend(request) => configure::amend(state, user, &request),
        Action::Reserve(request) => reserve::reserve(state, request),
        Action::Unreserve(name) => reserve::unreserve(state, name),
        Action::UpdateNodes(request) => nodes::update(state, user, &request),
        Action::SwitchNodes(request) => power::wishes::switch(state, user, &request),
        Action::SetCrontab(request) => cron::set_crontab(state, user, request, attach),
        Action::Import(request) => import::import(context, request),
        Action::ClosePeriod(period) => cluster::periods::close(state, period),
        Action::Credit(request) => jobs::credit::credit(context, request),
        Action::Undo(request) => undo::undo(context, request),
    };
    let decision = past.filtered.with_message(decision)?;
    format::check(state, &decision.events).and(Ok(decision))
}
