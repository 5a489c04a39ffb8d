//! All policy: what a command or a node's report leads to. Only the leader decides, and a decision
//! changes nothing until its events are applied. The time is the state's.

mod admit;
mod configure;
mod control;
mod ending;
mod nodes;
mod sizes;
mod steps;
mod submit;
mod verdict;

pub use ending::ended;
pub use nodes::{register, restore, silence};
pub use steps::abandon;

use muster_proto::v1::command::Action;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{Done, Payload, Refusal, User, reply};

use crate::access::{Act, permit};
use crate::refusal::{Code, refuse};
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
pub fn command(
    state: &State,
    user: &User,
    action: Action,
    attach: impl FnOnce(Payload) -> PayloadNames,
) -> Result<Decision, Refusal> {
    permit(state, user, Act::of_command(&action), None)?;
    match action {
        Action::Configure(config) => configure::configure(state, config),
        _ if !state.is_configured() => Err(refuse(Code::NotConfigured)),
        Action::Submit(request) => submit::submit(state, user, request, attach),
        Action::StartStep(request) => steps::start(state, user, request, attach),
        Action::Release(request) => steps::release(state, user, request),
        Action::Cancel(request) => control::cancel(state, user, request),
        Action::SetHold(request) => control::set_hold(state, user, request),
        Action::UpdateNodes(request) => nodes::update(state, user, &request),
    }
}
