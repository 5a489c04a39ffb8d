//! Checks steps: each lies within its job's allocation, and shares no CPU with another unless it may
//! overlap.

use muster_proto::v1::{Outcome, Share, StepStarted};

use super::job::{LoggedAttempt, LoggedStep, attachment_names};
use crate::check::{Rule, RuleResult, require};

impl LoggedStep {
    /// Returns the resources that the step has to itself on a node.
    fn holds(&self, node: &str) -> Option<&Share> {
        let overlaps = self.spec.resources.as_ref().is_some_and(|asked| asked.overlap);
        let is_gone = self.end.is_some() || self.parts.contains_key(node);
        self.shares.iter().find(|share| share.node == node).filter(|_| !overlaps && !is_gone)
    }
}

impl LoggedAttempt {
    pub(super) fn start_step(&mut self, started: &StepStarted) -> RuleResult {
        let id = started.unit.unwrap_or_default();
        let name = format!("step {:?} of job {}", id.step, id.job);
        require!(
            LegalTransitions,
            id.step == Some(self.steps.len() as u32),
            "{name} is out of turn"
        );
        let shares: Vec<_> = started.shares.iter().filter_map(|part| part.share.clone()).collect();
        let step = LoggedStep {
            spec: started.spec.clone().unwrap_or_default(),
            shares,
            attachments: attachment_names(started.payload.as_ref()),
            ..LoggedStep::default()
        };

        let mut ranks: Vec<_> = started.shares.iter().flat_map(|part| part.ranks.clone()).collect();
        ranks.sort();
        let tasks = step.shares.iter().map(|share| share.tasks).sum();
        require!(
            Resources,
            tasks > 0 && ranks.iter().copied().eq(0..tasks),
            "{name} has the ranks {ranks:?}"
        );
        for share in &step.shares {
            let within = |own: &Share| {
                own.node == share.node
                    && share.cpus.iter().all(|cpu| own.cpus.contains(cpu))
                    && share.gpus.iter().all(|gpu| own.gpus.contains(gpu))
                    && share.memory_mib <= own.memory_mib
            };
            let is_within =
                self.allocation.iter().flat_map(|allocation| &allocation.shares).any(within);
            require!(Resources, is_within, "{name} has {share:?}, which its job has not");
            let mut others = self.steps.iter().filter_map(|other| other.holds(&share.node));
            let clashes = step.holds(&share.node).is_some()
                && others.any(|other| other.cpus.iter().any(|cpu| share.cpus.contains(cpu)));
            require!(
                Resources,
                !clashes,
                "{name} has a CPU of {} that another step holds",
                share.node
            );
        }
        self.steps.push(step);
        Ok(())
    }

    pub(super) fn running_step(&mut self, id: u32) -> RuleResult<&mut LoggedStep> {
        let step = self.steps.get_mut(id as usize).filter(|step| step.end.is_none());
        step.ok_or_else(|| {
            Rule::LegalTransitions.broken(format!("step {id} changes, and is not running"))
        })
    }

    /// Records the end of one node's part of the attempt, or of one of its steps.
    pub(super) fn end_part(
        &mut self,
        step: Option<u32>,
        node: &str,
        outcome: Outcome,
    ) -> RuleResult {
        let (is_there, parts) = match step {
            Some(id) => {
                let step = self.running_step(id)?;
                (step.shares.iter().any(|share| share.node == node), &mut step.parts)
            }
            None => {
                let is_there = self.nodes().any(|own| own == node);
                (is_there, &mut self.parts)
            }
        };
        let is_first = parts.insert(node.to_owned(), outcome).is_none();
        require!(LegalTransitions, is_there && is_first, "a part ends on {node}, where none runs");
        Ok(())
    }
}
