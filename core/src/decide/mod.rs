//! All policy: what a command or a node's report leads to. Only the leader decides, and a decision
//! changes nothing until its events are applied. The time is the state's.

mod admit;
mod advice;
mod associate;
mod budget;
mod configure;
mod control;
mod depend;
mod directory;
mod due;
mod ending;
mod erase;
mod fork;
mod format;
mod hosts;
mod import;
mod nodes;
mod owners;
mod past;
mod requeue;
mod reserve;
mod select;
mod sizes;
mod steps;
mod submit;
mod update;
mod verdict;

pub use budget::overspent;
pub(crate) use control::signal_job;
pub use due::due;
pub use ending::ended;
pub use erase::{expire, in_use};
pub use fork::{FORK_GAP, Fork, fork};
pub use format::{fit, require};
pub use hosts::{host_names, join, proof};
use muster_proto::v1::command::Action;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{Done, Payload, Refusal, User, reply};
use muster_slurm::refusal::{Code, refuse};
pub use nodes::{fitness, register, restore, silence, thawed, trouble};
pub use past::{Holder, Past, Recall};
use select::Asking;
pub use steps::{abandon, step_must_wait};
pub use update::change;

use crate::access::{Act, permit};
use crate::state::{PayloadNames, State};

pub struct Decision {
    pub events: Vec<Kind>,
    pub result: reply::Result,
}

impl Decision {
    fn done(events: Vec<Kind>) -> Self {
        Self { events, result: reply::Result::Done(Done {}) }
    }
}

/// Decides a user's command. If a job or a step is accepted, `attach` stores its payload and gives the names.
///
/// It is refused as `Busy` if `past` is not what this state would [recall](Recall): read that, and try again.
pub fn command(
    state: &State,
    past: &Past,
    user: &User,
    action: Action,
    attach: impl FnOnce(Payload) -> PayloadNames,
) -> Result<Decision, Refusal> {
    permit(state, user, Act::of_command(&action), None)?;
    if Recall::new(state, &action) != past.recall {
        return Err(refuse(Code::Busy));
    }
    let asking = Asking { state, past, user };
    let decision = match action {
        Action::Configure(mut config) => {
            // A file that the earlier release took is still taken. Its newer settings wait.
            muster_proto::format::lower(&mut config, state.format());
            let outages = nodes::declare(state, user, &config);
            let mut decision = configure::configure(state, config)?;
            decision.events.extend(outages);
            Ok(decision)
        }
        Action::Invite(request) => hosts::invite(state, request),
        Action::Revoke(list) => hosts::revoke(state, user, &list),
        Action::RaiseFormat(format) => format::raise(state, format),
        _ if !state.is_configured() => Err(refuse(Code::NotConfigured)),
        Action::Submit(request) => submit::submit(asking, request, attach),
        Action::StartStep(request) => steps::start(state, user, request, attach),
        Action::Release(request) => steps::release(state, user, request),
        Action::Cancel(request) => control::cancel(asking, request),
        Action::SetHold(request) => control::set_hold(asking, request),
        Action::Suspend(request) => control::suspend(asking, request),
        Action::Requeue(request) => requeue::requeue(asking, request),
        Action::UpdateJobs(request) => update::update(asking, request),
        Action::EditDirectory(edits) => directory::edit(asking, edits),
        Action::Erase(request) => erase::erase(asking, request),
        Action::Amend(request) => configure::amend(state, &request),
        Action::Reserve(request) => reserve::reserve(state, request),
        Action::Unreserve(name) => reserve::unreserve(state, name),
        Action::UpdateNodes(request) => nodes::update(state, user, &request),
        Action::Import(request) => import::import(asking, request),
    }?;
    format::check(state, &decision.events).and(Ok(decision))
}
