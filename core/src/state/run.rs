//! An attempt that has started, and its steps. Each runs as one unit on each of its nodes.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use imbl::{OrdMap, OrdSet};
use muster_proto::v1::{
    Allocation, JobState, Outcome, Share, Signal, StepShare, StepSpec, StepView, Stop, Totals,
};
use muster_slurm::syntax::hostlist;
use muster_slurm::units::{AttachmentName, JobId, StepId, Time};
use serde::{Deserialize, Serialize};

use super::PayloadNames;
use super::places::Places;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    pub started: Time,
    pub allocation: Arc<Allocation>,
    places: Places,
    pub progress: Progress,
    pub steps: OrdMap<StepId, Arc<Step>>,
    pub past_steps: OrdMap<StepId, Arc<StepView>>,
    /// The attachments of all its steps.
    pub step_secrets: OrdSet<AttachmentName>,
    /// The highest exit code and signal among its past steps.
    highest_exit: (u32, u32),
    /// Whether a step ran out of memory, and none has since ended with an exit code.
    last_fault_was_memory: bool,
    pub suspension: Suspension,
    /// How often its time limit has changed, or it was suspended or resumed.
    pub amendments: u32,
    /// Of its time limit, as it now is.
    pub was_warned: bool,
    pub was_backfilled: bool,
    /// As it started, if the log has it.
    pub priority: Option<u32>,
    pub preemption: Option<Preemption>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Preemption {
    pub by: JobId,
    pub at: Time,
    pub grace_end: Time,
    pub requeue: bool,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Suspension {
    pub is_on: bool,
    pub changed: Option<Time>,
    /// For how long it had been on by then.
    before: Duration,
    /// The part of `before` for which its nodes had it frozen.
    pub frozen: Duration,
}

impl Suspension {
    pub fn total(self, now: Time) -> Duration {
        self.before + self.changed.filter(|_| self.is_on).map_or(Duration::ZERO, |it| now.since(it))
    }

    pub(super) fn set(&mut self, is_on: bool, now: Time) {
        *self = Self { is_on, changed: Some(now), before: self.total(now), ..*self };
    }

    pub(super) fn add_frozen(&mut self, more: Duration) {
        self.before += more;
        self.frozen += more;
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step {
    pub spec: StepSpec,
    pub payload: PayloadNames,
    pub started: Time,
    pub shares: Vec<StepShare>,
    pub(super) places: Places,
    /// Its job's, after the last event about it.
    pub revision: u64,
    /// Its part of the job's memory, if its shares have none.
    pub inherited_memory_mib: u64,
    /// Its job's, since it started.
    pub suspension: Suspension,
    pub progress: Progress,
}

/// What has befallen an attempt or a step since it started.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    pub signals: Vec<Signal>,
    pub stop: Option<Stop>,
    /// By node, the parts that have ended.
    pub ended: OrdMap<String, Outcome>,
}

impl Run {
    pub(super) fn new(started: Time, allocation: Allocation, was_backfilled: bool) -> Self {
        let (steps, past_steps) = (OrdMap::new(), OrdMap::new());
        Self {
            started,
            places: Places::new(allocation.shares.iter().map(|share| &*share.node)),
            allocation: Arc::new(allocation),
            progress: Progress::default(),
            steps,
            past_steps,
            step_secrets: OrdSet::new(),
            highest_exit: (0, 0),
            last_fault_was_memory: false,
            suspension: Suspension::default(),
            amendments: 0,
            was_warned: false,
            was_backfilled,
            priority: None,
            preemption: None,
        }
    }

    pub(super) fn imported(
        started: Time,
        allocation: Allocation,
        suspended: Duration,
        steps: &[StepView],
    ) -> Self {
        let mut run = Self {
            past_steps: steps.iter().map(|it| (StepId(it.id), Arc::new(it.clone()))).collect(),
            suspension: Suspension { before: suspended, ..Suspension::default() },
            ..Self::new(started, allocation, false)
        };
        for step in steps {
            step.outcome.iter().for_each(|outcome| run.note_exit(step.state(), outcome));
        }
        run
    }

    fn note_exit(&mut self, state: JobState, outcome: &Outcome) {
        let (code, signal) = self.highest_exit;
        self.highest_exit = (code.max(outcome.exit_code), signal.max(outcome.signal));
        self.last_fault_was_memory &= outcome.exit_code == 0;
        self.last_fault_was_memory |= state == JobState::OutOfMemory;
    }

    /// The exit code and signal of its worst step. As in Slurm, any exit code outranks a signal.
    pub fn derived_exit(&self) -> (u32, u32) {
        const OUT_OF_MEMORY: (u32, u32) = (0, 125);
        match self.highest_exit {
            _ if self.last_fault_was_memory => OUT_OF_MEMORY,
            (0, signal) => (0, signal),
            (code, _) => (code, 0),
        }
    }

    /// Whether it is stopping, or is to make way for another job.
    pub fn is_leaving(&self) -> bool {
        self.progress.stop.is_some() || self.preemption.is_some()
    }

    /// What it keeps from other jobs: its shares, less their CPUs while it is suspended.
    pub fn held(&self) -> impl Iterator<Item = Cow<'_, Share>> {
        self.allocation.shares.iter().map(|share| match self.suspension.is_on {
            true => Cow::Owned(Share { cpus: Vec::new(), ..share.clone() }),
            false => Cow::Borrowed(share),
        })
    }

    /// The node that runs the script.
    pub fn host(&self) -> &str {
        self.nodes().next().unwrap_or_default()
    }

    pub fn nodes(&self) -> impl Iterator<Item = &str> {
        self.allocation.shares.iter().map(|share| &*share.node)
    }

    /// The index of a node's share.
    pub fn place_of(&self, node: &str) -> Option<usize> {
        self.places.find(&self.allocation.shares, |share| &share.node, node)
    }

    pub fn next_step(&self) -> StepId {
        StepId((self.steps.len() + self.past_steps.len()) as u32)
    }

    /// Moves a step to the past, keeping only what accounting shows.
    pub(super) fn retire(
        &mut self,
        id: StepId,
        state: JobState,
        at: Time,
        outcome: Outcome,
    ) -> Option<()> {
        let step = self.steps.remove(&id)?;
        let mut view = step.view_without_shares(id);
        if let Some(StepSpec { resources: Some(asked), tasks, .. }) = &mut view.spec {
            (asked.required_nodes, asked.excluded_nodes, *tasks) = Default::default();
        }
        self.note_exit(state, &outcome);
        let stop = view.stop.or_else(|| self.progress.stop.clone());
        self.past_steps.insert(
            id,
            Arc::new(StepView {
                state: state.into(),
                end_ms: Some(at.0),
                suspended_ms: step.suspension.total(at).as_millis() as u64,
                outcome: Some(outcome),
                stop,
                ..view
            }),
        );
        Some(())
    }
}

impl Step {
    pub fn parts(&self) -> impl Iterator<Item = &Share> {
        self.shares.iter().filter_map(|part| part.share.as_ref())
    }

    pub fn nodes(&self) -> impl Iterator<Item = &str> {
        self.parts().map(|share| &*share.node)
    }

    pub(super) fn node_of(part: &StepShare) -> &str {
        part.share.as_ref().map_or("", |share| &share.node)
    }

    /// The index of a node's share.
    pub fn place_of(&self, node: &str) -> Option<usize> {
        self.places.find(&self.shares, Self::node_of, node)
    }

    pub fn view(&self, id: StepId) -> StepView {
        StepView { shares: self.shares.clone(), ..self.view_without_shares(id) }
    }

    fn view_without_shares(&self, id: StepId) -> StepView {
        let sum = |count: fn(&Share) -> usize| self.parts().map(count).sum::<usize>() as u32;
        let allocated = Totals {
            nodes: sum(|_| 1),
            tasks: sum(|share| share.tasks as usize),
            cpus: sum(|share| share.cpus.len()),
            memory_mib: self.parts().map(|share| share.memory_mib).sum::<u64>()
                + self.inherited_memory_mib,
            gpus: sum(|share| share.gpus.len()),
        };
        StepView {
            id: id.0,
            spec: Some(self.spec.clone()),
            state: JobState::Running.into(),
            start_ms: self.started.0,
            end_ms: None,
            suspended_ms: self.suspension.before.as_millis() as u64,
            nodes: hostlist::fold(self.nodes()),
            allocated: Some(allocated),
            shares: Vec::new(),
            stop: self.progress.stop.clone(),
            outcome: None,
        }
    }
}
