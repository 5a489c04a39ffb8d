//! What the leader logs of calls that are refused.
//!
//! A late copy of a refused command must be refused too, though what it lacked may have come meanwhile.
//! So a refusal is logged as the request's reply, and one that is too many to log is kept here.

use std::collections::{BTreeMap, VecDeque};

use muster_core::audit::Refusals;
use muster_core::quota::Room;
use muster_proto::v1::event::Kind;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{Caller, Reply, Request, RequestRefused, reply};
use muster_slurm::refusal::{Code, abridged, refuse};
use muster_slurm::units::{RequestId, Time, Uid};

/// These only tell a client to ask again.
const PASSING: [Code; 4] = [Code::Busy, Code::DiskFull, Code::NodesBusy, Code::DirectoryChanged];
const UNLOGGED: usize = 16_384;

pub type Note = (Origin, Kind);

#[derive(Default)]
pub struct Notes {
    refusals: Refusals,
    unlogged: BTreeMap<(Uid, RequestId), Reply>,
    /// Their keys, the oldest first.
    order: VecDeque<(Uid, RequestId)>,
}

impl Notes {
    pub fn unlogged(&self, request: (Uid, RequestId)) -> Option<&Reply> {
        self.unlogged.get(&request)
    }

    /// What to log of a reply, if it is a refusal in whole or for some jobs.
    pub fn answered(
        &mut self,
        caller: Caller,
        request: Option<(Uid, RequestId)>,
        call: &str,
        reply: &Reply,
        room: &Room,
    ) -> Option<Note> {
        let (refusal, job) = match &reply.result {
            Some(reply::Result::Refused(it)) if !PASSING.contains(&it.code()) => (it.clone(), None),
            Some(reply::Result::JobsChanged(changed)) => {
                changed.refusals.first().map(|first| (refuse(first.code()), Some(first.job)))?
            }
            _ => return None,
        };
        let refused = RequestRefused { call: call.into(), refusal: Some(refusal), job, omitted: 0 };
        let admitted = (!room.is_full()).then(|| self.refusals.admit(caller, refused)).flatten();
        match (admitted, request.filter(|_| job.is_none())) {
            (Some((caller, refused)), Some((_, id))) => {
                let (id, reply) = (id.0.to_vec().into(), Some(abridged(reply)));
                let request = Request { caller: Some(caller), id, reply, ..Request::default() };
                Some((Origin::Request(request), Kind::RequestRefused(refused)))
            }
            (None, Some(request)) => {
                self.keep(request, reply);
                None
            }
            (admitted, None) => admitted.map(note),
        }
    }

    pub fn tick(&mut self, now: Time) -> impl Iterator<Item = Note> + use<> {
        self.refusals.turn(now).into_iter().map(note)
    }

    /// Remembers a reply that the log will not have.
    pub fn keep(&mut self, request: (Uid, RequestId), reply: &Reply) {
        self.unlogged.insert(request, abridged(reply));
        self.order.push_back(request);
        if self.order.len() > UNLOGGED {
            self.order.pop_front().and_then(|oldest| self.unlogged.remove(&oldest));
        }
    }
}

fn note((caller, refused): (Caller, RequestRefused)) -> Note {
    (Origin::Caller(caller), Kind::RequestRefused(refused))
}
