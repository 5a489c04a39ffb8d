//! What the leader logs of calls that change nothing: refusals, and readings of another's script.

use muster_core::audit::Refusals;
use muster_core::refusal::{Code, refuse};
use muster_core::units::Time;
use muster_proto::v1::event::Kind;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{Caller, Event, Reply, RequestRefused, Transaction, reply};

use super::round::Round;

/// These only tell a client to ask again.
const PASSING: [Code; 3] = [Code::Busy, Code::NodesBusy, Code::DirectoryChanged];

#[derive(Default)]
pub struct Notes(Refusals);

impl Notes {
    /// Notes a reply if it is a refusal, in whole or for some jobs.
    pub fn answered(&mut self, caller: Caller, call: &str, reply: &Reply, round: &mut Round) {
        let (refusal, job) = match &reply.result {
            Some(reply::Result::Refused(refusal)) => (refusal.clone(), None),
            Some(reply::Result::JobsChanged(changed))
                if let Some(first) = changed.refusals.first() =>
            {
                (refuse(first.code()), Some(first.job))
            }
            _ => return,
        };
        if !PASSING.contains(&refusal.code()) {
            let refused =
                RequestRefused { call: call.into(), refusal: Some(refusal), job, omitted: 0 };
            let admitted = self.0.admit(caller, refused);
            admitted
                .into_iter()
                .for_each(|(caller, it)| note(caller, Kind::RequestRefused(it), round));
        }
    }

    pub fn tick(&mut self, now: Time, round: &mut Round) {
        self.0
            .turn(now)
            .into_iter()
            .for_each(|(caller, it)| note(caller, Kind::RequestRefused(it), round));
    }
}

pub fn note(mut caller: Caller, event: Kind, round: &mut Round) {
    caller.user.iter_mut().for_each(|user| user.groups.clear());
    round.add(Transaction {
        origin: Some(Origin::Caller(caller)),
        events: vec![Event { kind: Some(event) }],
    });
}
