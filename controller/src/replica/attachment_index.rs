//! The index of attachments: who owns each, which log entries carry it, and whether it has been
//! erased.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::ControlFlow;

use muster_core::facts::PayloadNames;
use muster_core::facts::event_traits::{AttachmentUse, EventTraits};
use muster_core::policy::retention::PayloadParts;
use muster_proto::v1::event::Kind;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{Batch, Caller, Transaction};
use muster_raft::Erasure;
use muster_slurm::limits::NAMES_PER_ERASURE;
use muster_slurm::private_texts;
use muster_slurm::units::{AttachmentName, Uid};

use super::attachment_entry::AttachmentIndexEntry;
use super::history::{HistoryIndex, scan_rows};
use super::{codec, key};

/// Returns the attachments that were handed in with a batch's requests. Each comes with its owner,
/// and with the part of the payload that it is.
pub fn handed_in(batch: &Batch) -> Vec<(AttachmentName, Uid, PayloadParts)> {
    let mut all = Vec::new();
    for Transaction { origin, events } in &batch.transactions {
        let texts =
            |name: &[u8], uid| Some((private_texts::name(name)?, Uid(uid), PayloadParts::TEXTS));
        if let Some(Origin::Caller(Caller { user: Some(caller), .. })) = origin {
            all.extend(events.iter().filter_map(|event| match &event.kind {
                Some(Kind::RequestRefused(it)) => {
                    texts(&it.refusal.as_ref()?.attachment, caller.uid)
                }
                _ => None,
            }));
        }
        let Some(Origin::Request(request)) = origin else { continue };
        all.extend(request.texts.iter().filter_map(|it| texts(&it.name, it.uid)));
        let Some(caller) = request.caller.as_ref().and_then(|it| it.user.as_ref()) else {
            continue;
        };
        // Each component of a heterogeneous step has a payload of its own.
        let payloads = events.iter().filter_map(|event| {
            match EventTraits::of(event.kind.as_ref()?).attachments? {
                AttachmentUse::Payload(names) => PayloadNames::try_from(names?).ok(),
                AttachmentUse::OwnerKey(_) | AttachmentUse::Erasure(_) => None,
            }
        });
        let parts = payloads.flat_map(|names| names.all().into_iter().zip(PayloadParts::EACH));
        all.extend(parts.map(|(name, part)| (name, Uid(caller.uid), part)));
    }
    all
}

impl HistoryIndex {
    pub fn attachment_entry(&self, name: AttachmentName) -> io::Result<AttachmentIndexEntry> {
        let recent = self.pending_rows.attachments.get(&name).map(|it| (**it).clone());
        Ok(recent.unwrap_or_default().merged(AttachmentIndexEntry::load(&*self.store, name)?))
    }

    /// Returns the attachments that are `wanted` and not erased. The search stops once it has found
    /// more than one erasure can take.
    pub fn kept(
        &self,
        wanted: impl Fn(AttachmentName, &AttachmentIndexEntry) -> bool,
    ) -> io::Result<BTreeSet<AttachmentName>> {
        let mut found = BTreeSet::new();
        let mut offer = |name, indexed: AttachmentIndexEntry| {
            if indexed.is_erasable() && wanted(name, &indexed) {
                found.insert(name);
            }
            if found.len() > NAMES_PER_ERASURE {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        };
        for name in self.pending_rows.attachments.keys() {
            let _ = offer(*name, self.attachment_entry(*name)?);
        }
        scan_rows(&*self.store, &[key::ATTACHMENT], |(name, indexed)| {
            match self.pending_rows.attachments.contains_key(&name) {
                true => ControlFlow::Continue(()),
                false => offer(name, indexed),
            }
        })?;
        Ok(found)
    }

    /// Merges the first erasures that have not been done on this controller's disk into one. A
    /// controller that catches up thus reads a segment once for many erasures.
    pub fn next_erasure(&self) -> io::Result<Option<Erasure>> {
        let written =
            self.store.get(key::SHREDDED)?.map(|bytes| codec::decode(&bytes)).transpose()?;
        let from = self.pending_rows.shredded.max(written).map_or(0, |done: u64| done + 1);
        let mut names = BTreeMap::new();
        let mut last = None;
        let mut take = |index: u64, erased: &[AttachmentName]| {
            if names.len() >= NAMES_PER_ERASURE {
                return ControlFlow::Break(());
            }
            // The store may already have rows that are also pending in this snapshot.
            if last < Some(index) {
                names.extend(erased.iter().map(|name| (name.0, index)));
                last = Some(index);
            }
            ControlFlow::Continue(())
        };
        let first = key::numbered(key::ERASURE, from);
        scan_rows(&*self.store, &first, |(index, erased): (u64, Vec<_>)| take(index, &erased))?;
        let mut recent = self.pending_rows.erasures.range(from..);
        let _ = recent.try_for_each(|(index, erased)| take(*index, erased));
        let mut carriers = BTreeSet::new();
        for (name, before) in &names {
            carriers.extend(self.attachment_entry(AttachmentName(*name))?.copies.range(..before));
        }
        Ok(last.map(|_| Erasure { names, carriers }))
    }
}
