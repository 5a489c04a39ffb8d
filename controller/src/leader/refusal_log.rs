//! Decides which refusals the leader logs.
//!
//! A late copy of a refused command must be refused too, even if it would now succeed. So a refusal
//! is logged as the request's reply. Refusals that are too many to log are remembered here instead.

use std::collections::{BTreeMap, VecDeque};

use muster_core::policy::quota::ControllerDiskSpace;
use muster_core::policy::refusals::RefusalLimiter;
use muster_proto::v1::event::Kind;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{Caller, Reply, Request, RequestRefused, reply};
use muster_slurm::refusal::{Code, abridged, refuse};
use muster_slurm::units::{RequestId, Time, Uid};

/// These refusals only tell a client to ask again, and are neither logged nor remembered.
const TRANSIENT: [Code; 4] = [Code::Busy, Code::DiskFull, Code::NodesBusy, Code::DirectoryChanged];
const UNLOGGED: usize = 16_384;

pub type AttributedEvent = (Origin, Kind);

#[derive(Default)]
pub struct RefusalLog {
    refusals: RefusalLimiter,
    unlogged: BTreeMap<(Uid, RequestId), Reply>,
    /// The keys of `unlogged`, oldest first.
    order: VecDeque<(Uid, RequestId)>,
}

impl RefusalLog {
    pub fn unlogged(&self, request: (Uid, RequestId)) -> Option<&Reply> {
        self.unlogged.get(&request)
    }

    /// Returns the event to log for a reply, if the reply refuses the whole call or some of its
    /// jobs.
    pub fn answered(
        &mut self,
        caller: Caller,
        request: Option<(Uid, RequestId)>,
        call: &str,
        reply: &Reply,
        room: &ControllerDiskSpace,
    ) -> Option<AttributedEvent> {
        let (refusal, job) = match &reply.result {
            Some(reply::Result::Refused(refusal)) if !TRANSIENT.contains(&refusal.code()) => {
                (refusal.clone(), None)
            }
            Some(reply::Result::JobsChanged(changed)) => {
                changed.refusals.first().map(|first| (refuse(first.code()), Some(first.job)))?
            }
            _ => return None,
        };
        let refused = RequestRefused { call: call.into(), refusal: Some(refusal), job, omitted: 0 };
        let admitted = (!room.is_full()).then(|| self.refusals.admit(caller, refused)).flatten();
        match (admitted, request.filter(|_| job.is_none())) {
            (Some((caller, refused)), Some((_, id))) => {
                let id = id.0.to_vec().into();
                let reply = Some(abridged(reply));
                let request = Request { caller: Some(caller), id, reply, ..Request::default() };
                Some((Origin::Request(request), Kind::RequestRefused(refused)))
            }
            (None, Some(request)) => {
                self.keep(request, reply);
                None
            }
            (admitted, None) => admitted.map(without_request),
        }
    }

    pub fn tick(&mut self, now: Time) -> impl Iterator<Item = AttributedEvent> + use<> {
        self.refusals.turn(now).into_iter().map(without_request)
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

fn without_request((caller, refused): (Caller, RequestRefused)) -> AttributedEvent {
    (Origin::Caller(caller), Kind::RequestRefused(refused))
}
