//! Takes the [private texts](muster_slurm::private_texts) out of a transaction before it is logged.

use std::collections::{BTreeMap, BTreeSet};

use muster_core::state::State;
use muster_proto::v1::event::Kind;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{Caller, Request, TextsAttached, Transaction, User};
use muster_slurm::private_texts::{self, HasPrivateTexts};
use muster_slurm::units::{JobId, Uid};

use super::state::LeaderState;

impl LeaderState {
    /// Does nothing in format 1, whose readers expect the texts in place. What nobody asked for brings
    /// no new text.
    pub(super) fn withhold_texts(&mut self, Transaction { origin, events }: &mut Transaction) {
        let (caller, mut request) = match origin {
            _ if self.state.format() == 1 => return,
            Some(Origin::Request(request)) => (uid(request.caller.as_ref()), Some(request)),
            Some(Origin::Caller(caller)) => (uid(Some(caller)), None),
            Some(Origin::Node(_)) | None => return,
        };
        let kinds = events.iter().flat_map(|event| &event.kind);
        let split_from = BTreeMap::from_iter(kinds.clone().filter_map(|event| match event {
            Kind::TasksSplit(split) => Some((split.job, split.from)),
            _ => None,
        }));
        let owners =
            BTreeSet::from_iter(kinds.filter_map(|it| job_owner(&self.state, it, &split_from)));
        let mut attached = BTreeMap::new();
        let mut withhold = |owner: Uid, message: &mut dyn HasPrivateTexts| {
            let name = private_texts::withhold(message, |texts| {
                self.attachment_store.store_texts(self.state.now(), owner, texts, &mut self.round)
            })?;
            attached.insert(name, owner);
            Some(name)
        };

        // What a submit filter says to a request with an address may quote that address. So it
        // belongs to the jobs' owner, if they have only one.
        let subject = owners.first().copied().filter(|_| owners.len() == 1).unwrap_or(caller);
        let mut of_request = Vec::new();
        if let Some(Request { reply, amendments, .. }) = request.as_deref_mut() {
            // With no event, every job was refused or unchanged, and amendments quote what was typed.
            if events.is_empty() {
                amendments.clear();
            }
            of_request.extend(amendments.iter_mut().filter_map(|it| withhold(subject, it)));
            let reply = reply.as_mut().and_then(private_texts::of_reply);
            of_request.extend(reply.and_then(|reply| withhold(subject, reply)));
        }
        for event in events.iter_mut().flat_map(|event| &mut event.kind) {
            let owner = job_owner(&self.state, event, &split_from).unwrap_or(caller);
            if private_texts::of_event(event).and_then(|texts| withhold(owner, texts)).is_some()
                && let Some(spec) = private_texts::spec_of(event)
            {
                private_texts::add_former(spec, of_request.iter().copied());
            }
        }
        if let Some(request) = request {
            let listed = attached.into_iter();
            request.texts = listed
                .map(|(name, owner)| TextsAttached { name: name.into(), uid: owner.0 })
                .collect();
        }
    }
}

fn uid(caller: Option<&Caller>) -> Uid {
    Uid(caller.and_then(|caller| caller.user.as_ref()).map_or(0, |user| user.uid))
}

/// The owner of the job whose specification is in the event. `split_from` has the jobs that the same
/// transaction makes of an array's tasks.
fn job_owner(state: &State, event: &Kind, split_from: &BTreeMap<u64, u64>) -> Option<Uid> {
    let named = |owner: &Option<User>| owner.as_ref().map(|owner| Uid(owner.uid));
    match event {
        Kind::JobSubmitted(it) => named(&it.owner),
        Kind::JobRevived(it) => named(&it.owner),
        Kind::JobImported(it) => named(&it.owner),
        Kind::JobUpdated(it) => {
            Some(state.job(JobId(*split_from.get(&it.job).unwrap_or(&it.job)))?.uid())
        }
        _ => None,
    }
}
