//! Applies decided events to the leader's state, and works out the orders, mail and scheduling that
//! follow from them.

use std::collections::BTreeSet;

use muster_core::decide;
use muster_core::decide::mail;
use muster_core::facts::event_traits::{AttachmentUse, EventTraits, LeaderEffect, OrderScope};
use muster_core::policy::priority::FairShares;
use muster_core::state::State;
use muster_proto::v1::event::Kind;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{Event, Request, Transaction};
use muster_slurm::units::{JobId, Unit};

use super::refusal_log::AttributedEvent;
use super::state::LeaderState;

impl LeaderState {
    pub(super) fn record_each(&mut self, events: impl IntoIterator<Item = AttributedEvent>) {
        events.into_iter().for_each(|(origin, event)| self.record(Some(origin), vec![event]));
    }

    pub(super) fn record_for(&mut self, node: &str, events: Vec<Kind>) {
        self.record(Some(Origin::Node(node.to_owned())), events);
    }

    /// Applies events, adds them to the round as one transaction, and queues the orders that they
    /// call for. A request is recorded even if it changed nothing, so that a retry gets the same
    /// reply and is not decided again.
    pub(super) fn record(&mut self, origin: Option<Origin>, events: Vec<Kind>) {
        let events = events.into_iter().map(|kind| Event { kind: Some(kind) }).collect();
        let mut transaction = Transaction { origin, events };
        decide::fit_to_format(&self.state, &mut transaction);
        self.withhold_texts(&mut transaction);
        match &mut transaction.origin {
            Some(
                Origin::Request(Request { caller: Some(caller), .. }) | Origin::Caller(caller),
            ) => caller.user.iter_mut().for_each(|user| {
                user.groups.clear();
                user.limit = None;
            }),
            _ if transaction.events.is_empty() => return,
            _ => {}
        }
        let ended = self.state.transact(&transaction);
        let ended = ended.expect("a decision fits the state that it was made on");
        self.stats.count(&transaction.events, &ended);
        let may_mail = self.has_mailer || !self.state.config().mail_program.is_empty();
        let mail = may_mail.then(|| mail::called_for(&self.state, &transaction.events, &ended));
        let followed = decide::follow_components(&self.state, &transaction.events, &ended);
        let mut asked = decide::programs::called_for(&self.state, &transaction.events, &ended);
        asked.extend(decide::follow_starts(&self.state, &transaction.events));
        asked.extend(decide::credit_node_failures(&self.state, &ended));
        let mut changed = BTreeSet::new();
        for event in transaction.events.iter().filter_map(|event| event.kind.as_ref()) {
            let traits = EventTraits::of(event);
            if let Kind::JobSubmitted(submitted) = event
                && self.state.is_behind_in_group(JobId(submitted.job))
            {
                self.should_plan = true;
            } else if traits.bears_on_schedule {
                self.request_schedule();
            }
            for (node, unit) in affected_units(&self.state, traits.orders) {
                let node_orders = self.node_sessions.reconcile(&self.state, &node, unit);
                self.send(&node, node_orders);
            }
            match traits.leader_effect {
                Some(LeaderEffect::Reconfigure) => {
                    self.reconfigure();
                    changed.extend(self.state.config().nodes.iter().map(|node| node.name.clone()));
                }
                Some(LeaderEffect::CheckNode(node)) => _ = changed.insert(node.to_owned()),
                Some(LeaderEffect::ResetPriorities) => {
                    self.fair_shares = FairShares::default();
                    self.forget_order();
                }
                Some(LeaderEffect::CloseHost(host)) => self.close_host(host),
                None => {}
            }
            if let Some(AttachmentUse::Erasure(erased)) = traits.attachments {
                self.attachment_store.forget(&erased.attachments);
            }
        }
        self.round.add(transaction);
        self.unshared += 1;
        // Mail and programs are queued in the same batch as their event, so that no failover can come
        // between them.
        self.record(None, mail.unwrap_or_default());
        self.record(None, asked);
        self.record(None, followed);
        self.record(
            None,
            changed.iter().flat_map(|node| decide::drain_if_unfit(&self.state, node)).collect(),
        );
    }
}

/// Returns the nodes that may need orders after an event. Each comes with the affected unit, or
/// with `None` for all of its units.
fn affected_units(state: &State, scope: OrderScope) -> Vec<(String, Option<Unit>)> {
    let unit = match scope {
        OrderScope::Nothing => None,
        OrderScope::Nodes(nodes) => return nodes.iter().map(|node| (node.clone(), None)).collect(),
        OrderScope::Job(id) => state.job(id).map(|job| job.attempt.into()),
        OrderScope::Unit(unit) => Some(unit),
    };
    let units = match unit {
        Some(Unit { attempt, step: None }) => state.live_units(attempt).collect(),
        step => Vec::from_iter(step.and_then(|step| state.live(step))),
    };
    units
        .into_iter()
        .flat_map(|live| {
            live.nodes().into_iter().map(move |node| (node.to_owned(), Some(live.unit)))
        })
        .collect()
}
