//! Checks that nodes change their power only in the ways that power saving and reboots allow.

use std::collections::BTreeMap;

use muster_proto::v1::node_power::{Phase, Wish};
use muster_proto::v1::{JobSetup, NodePower, NodesPowered};

use super::model::LogModel;
use crate::check::{RuleResult, require};

#[derive(Default)]
pub struct LoggedPower(BTreeMap<String, NodePower>);

impl LoggedPower {
    pub fn phase(&self, node: &str) -> Phase {
        self.0.get(node).map_or(Phase::On, NodePower::phase)
    }

    pub fn has_wish(&self, node: &str) -> bool {
        self.0.get(node).is_some_and(|power| power.wish() != Wish::None)
    }

    /// A node that is on its way to another phase.
    pub fn unsettled(&self) -> Option<&String> {
        let is_settled = |node| {
            matches!(self.phase(node), Phase::On | Phase::PoweredDown) && !self.has_wish(node)
        };
        self.0.keys().find(|node| !is_settled(node))
    }

    pub(super) fn check_start(&self, job: u64, node: &str, setup: Option<JobSetup>) -> RuleResult {
        let phase = self.phase(node);
        let waits = setup.is_some_and(|setup| setup.boots);
        let is_usable =
            phase == Phase::On || waits && matches!(phase, Phase::PoweredDown | Phase::PoweringUp);
        require!(Power, is_usable, "job {job} starts on {node}, which is {phase:?}");
        Ok(())
    }
}

impl LogModel {
    pub(super) fn power_nodes(&mut self, powered: &NodesPowered) -> RuleResult {
        use Phase::*;
        let power = powered.power.clone().unwrap_or_default();
        for node in &powered.nodes {
            let (from, to) = (self.power.phase(node), power.phase());
            let is_on_it = |attempt: &super::LoggedAttempt| {
                attempt.end.is_none() && attempt.nodes().any(|it| it == node)
            };
            let is_empty = !self.jobs.values().any(|job| is_on_it(job.last()));
            let is_legal = match (from, to) {
                _ if from == to => true,
                (On, Rebooting) | (On | PoweredDown | PoweringUp, PoweringDown) => is_empty,
                (PoweringDown | PoweringUp, PoweredDown) | (PoweredDown, PoweringUp) => true,
                (PoweredDown | PoweringUp | Rebooting, On) => true,
                _ => false,
            };
            require!(Power, is_legal, "{node} goes from {from:?} to {to:?}");
            self.power.0.insert(node.clone(), power.clone());
        }
        Ok(())
    }
}
