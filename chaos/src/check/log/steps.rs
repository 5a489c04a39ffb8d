//! Checks steps: each lies within its job's allocation, and shares no CPU with another unless it may
//! overlap. Their ids and ranks come in turn.

use std::collections::BTreeMap;

use muster_proto::v1::event::Kind;
use muster_proto::v1::{Outcome, Share, StepStarted, Transaction};

use super::components::events;
use super::job::{LoggedAttempt, LoggedStep, attachment_names};
use super::model::LogModel;
use crate::check::{Rule, RuleResult, require};

impl LogModel {
    /// Checks the steps that a transaction is about to start. The running components of a job take
    /// step ids in turn together, and steps that start together number their ranks as one would.
    pub(super) fn check_numbering(&self, transaction: &Transaction) -> RuleResult {
        let steps = Vec::from_iter(events(transaction).filter_map(|event| match event {
            Kind::StepStarted(started) => Some(started),
            _ => None,
        }));
        let Some(job) = steps.first().map(|step| step.unit.unwrap_or_default().job) else {
            return Ok(());
        };
        let Some(logged_job) = self.jobs.get(&job) else { return Ok(()) };
        let related = self.components(logged_job).chain([logged_job]).filter(|it| !it.has_ended());
        let last = related.filter_map(|it| it.last().steps.keys().next_back()).max();
        let parts = || steps.iter().flat_map(|step| &step.shares);
        let tasks: u32 = parts().flat_map(|part| &part.share).map(|share| share.tasks).sum();
        let mut next_ids = BTreeMap::new();
        let mut first_rank = 0;
        for step in &steps {
            let id = step.unit.unwrap_or_default();
            let name = format!("step {:?} of job {}", id.step, id.job);
            let is_related = id.job == job || logged_job.component_ids().contains(&id.job);
            require!(Together, is_related, "{name} starts with a step of job {job}");
            let next = next_ids.entry(id.job).or_insert(last.map_or(0, |last| last + 1));
            require!(LegalTransitions, id.step == Some(*next), "{name} is out of turn");
            *next += 1;

            let mut ranks = Vec::from_iter(step.shares.iter().flat_map(|part| part.ranks.clone()));
            ranks.sort();
            let own: u32 = step.shares.iter().flat_map(|part| &part.share).map(|it| it.tasks).sum();
            let are_in_turn = own > 0 && ranks.iter().copied().eq(first_rank..first_rank + own);
            require!(Resources, are_in_turn, "{name} has the ranks {ranks:?}");
            first_rank += own;

            let world = step.spec.as_ref().and_then(|spec| spec.world.as_ref());
            let is_whole = world.map(|it| (it.tasks, it.node_count as usize))
                == (steps.len() > 1).then_some((tasks, parts().count()));
            require!(Together, is_whole, "{name} is in the world {world:?}");
            require!(Resources, !self.shares_a_port(step), "{name} has another step's port");
        }
        Ok(())
    }

    fn shares_a_port(&self, started: &StepStarted) -> bool {
        let nodes = || started.shares.iter().flat_map(|part| &part.share).map(|it| &it.node);
        started.spec.iter().flat_map(|spec| &spec.ports).any(|own| {
            let mut attempts =
                self.jobs.values().filter(|job| !job.has_ended()).map(|job| job.last());
            attempts.any(|attempt| {
                attempt.steps.values().filter(|step| step.end.is_none()).any(|step| {
                    let is_on = |node: &String| {
                        step.shares.iter().any(|share| share.node == *node)
                            && !attempt.parts.contains_key(node)
                    };
                    let mut ports = step.spec.ports.iter();
                    nodes().any(is_on)
                        && ports.any(|it| it.first <= own.last && own.first <= it.last)
                })
            })
        })
    }
}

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
        let shares: Vec<_> = started.shares.iter().filter_map(|part| part.share.clone()).collect();
        let step = LoggedStep {
            spec: started.spec.clone().unwrap_or_default(),
            shares,
            attachments: attachment_names(started.payload.as_ref()),
            ..LoggedStep::default()
        };

        for share in &step.shares {
            let within = |own: &Share| {
                own.node == share.node
                    && share.cpus.iter().all(|cpu| own.cpus.contains(cpu))
                    && share.gpus.iter().all(|gpu| own.gpus.contains(gpu))
                    && share.shared_gpu.is_none_or(|gpu| own.shared_gpu == Some(gpu))
                    && share.memory_mib <= own.memory_mib
            };
            let is_within =
                self.allocation.iter().flat_map(|allocation| &allocation.shares).any(within);
            require!(Resources, is_within, "{name} has {share:?}, which its job has not");
            let mut others = self.steps.values().filter_map(|other| other.holds(&share.node));
            let clashes = step.holds(&share.node).is_some()
                && others.any(|other| other.cpus.iter().any(|cpu| share.cpus.contains(cpu)));
            require!(
                Resources,
                !clashes,
                "{name} has a CPU of {} that another step holds",
                share.node
            );
        }
        self.steps.insert(id.step.unwrap_or_default(), step);
        Ok(())
    }

    pub(super) fn running_step(&mut self, id: u32) -> RuleResult<&mut LoggedStep> {
        let step = self.steps.get_mut(&id).filter(|step| step.end.is_none());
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
