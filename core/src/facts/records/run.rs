//! An attempt that has started, and its steps. Each of them runs as one unit on each of its nodes.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use imbl::{OrdMap, OrdSet, Vector};
use muster_proto::v1::{
    Allocation, JobSetup, JobState, NodeLoss, Outcome, Share, Signal, StepShare, StepSpec,
    StepView, Stop, Totals, outcome,
};
use muster_slurm::shrink;
use muster_slurm::syntax::hostlist;
use muster_slurm::units::{AttachmentName, JobId, StepId, Time};
use serde::{Deserialize, Serialize};

use crate::facts::records::node_positions::NodePositions;
use crate::facts::records::payload::PayloadNames;

/// The allocation and the steps of an attempt that has started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobRun {
    pub started: Time,
    pub allocation: Arc<Allocation>,
    /// The losses of nodes that the attempt has outlived, oldest first. `allocation` is what is left.
    pub losses: Vector<Arc<NodeLoss>>,
    pub(super) positions: NodePositions,
    pub progress: UnitProgress,
    pub steps: OrdMap<StepId, Arc<RunningStep>>,
    pub past_steps: OrdMap<StepId, Arc<StepView>>,
    /// The attachments of all the attempt's steps.
    pub step_secrets: OrdSet<AttachmentName>,
    /// The highest exit code and the highest signal among the past steps.
    pub(super) highest_exit: (u32, u32),
    /// Whether a step ran out of memory, and no later step ended with a nonzero exit code.
    pub(super) last_fault_was_memory: bool,
    pub suspension: SuspensionTimes,
    /// How often the time limit has changed, or the attempt was suspended, resumed or thawed.
    pub amendments: u32,
    /// When the attempt was first told to stop. The history does not keep this.
    pub stopping_since: Option<Time>,
    /// Whether the `--signal` warning was sent for the current time limit.
    pub was_warned: bool,
    pub was_backfilled: bool,
    /// The priority at the start, if the log has it.
    pub priority: Option<u32>,
    pub preemption: Option<Preemption>,
    /// Set while the attempt is configuring, and no node has been told of it. The history does not
    /// keep this.
    pub setup: Option<JobSetup>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Preemption {
    pub by: JobId,
    pub at: Time,
    pub grace_end: Time,
    pub requeue: bool,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct SuspensionTimes {
    pub is_on: bool,
    pub changed: Option<Time>,
    /// The total time suspended up to `changed`.
    pub(super) before: Duration,
    /// The part of `before` for which the nodes had the job frozen.
    pub frozen: Duration,
}

impl SuspensionTimes {
    pub fn total(self, now: Time) -> Duration {
        self.before + self.changed.filter(|_| self.is_on).map_or(Duration::ZERO, |it| now.since(it))
    }

    pub(in crate::facts) fn set(&mut self, is_on: bool, now: Time) {
        *self = Self { is_on, changed: Some(now), before: self.total(now), ..*self };
    }

    pub(in crate::facts) fn add_frozen(&mut self, more: Duration) {
        self.before += more;
        self.frozen += more;
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunningStep {
    pub spec: StepSpec,
    pub payload: PayloadNames,
    pub started: Time,
    pub shares: Vec<StepShare>,
    pub(in crate::facts) positions: NodePositions,
    /// The job's revision after the last event about this step.
    pub revision: u64,
    /// The step's part of the job's memory, for shares that have none of their own.
    pub inherited_memory_mib: u64,
    /// The job's suspensions since this step started.
    pub suspension: SuspensionTimes,
    pub progress: UnitProgress,
}

/// The signals, the stop and the partial ends of an attempt or a step since it started.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct UnitProgress {
    pub signals: Vec<Signal>,
    /// The lines of `scontrol notify`, by their places among `signals`, counted from 1.
    pub messages: OrdMap<u32, String>,
    pub stop: Option<Stop>,
    /// The outcome on each node where the unit has ended.
    pub ended: OrdMap<String, Outcome>,
}

impl JobRun {
    pub(in crate::facts) fn new(
        started: Time,
        allocation: Allocation,
        was_backfilled: bool,
    ) -> Self {
        let steps = OrdMap::new();
        let past_steps = OrdMap::new();
        Self {
            started,
            positions: NodePositions::new(allocation.shares.iter().map(|share| &*share.node)),
            allocation: Arc::new(allocation),
            losses: Vector::new(),
            progress: UnitProgress::default(),
            steps,
            past_steps,
            step_secrets: OrdSet::new(),
            highest_exit: (0, 0),
            last_fault_was_memory: false,
            suspension: SuspensionTimes::default(),
            amendments: 0,
            stopping_since: None,
            was_warned: false,
            was_backfilled,
            priority: None,
            preemption: None,
            setup: None,
        }
    }

    pub(in crate::facts) fn imported(
        started: Time,
        allocation: Allocation,
        suspended: Duration,
        steps: &[StepView],
    ) -> Self {
        let mut run = Self {
            past_steps: steps.iter().map(|it| (StepId(it.id), Arc::new(it.clone()))).collect(),
            suspension: SuspensionTimes { before: suspended, ..SuspensionTimes::default() },
            ..Self::new(started, allocation, false)
        };
        for step in steps {
            step.outcome.iter().for_each(|outcome| run.note_exit(step.state(), outcome));
        }
        run
    }

    pub(in crate::facts) fn reallocate(&mut self, allocation: Allocation) {
        self.positions = NodePositions::new(allocation.shares.iter().map(|share| &*share.node));
        self.allocation = Arc::new(allocation);
    }

    /// Since when the attempt has had its present allocation.
    pub fn allocated_since(&self) -> Time {
        self.losses.last().map_or(self.started, |loss| Time(loss.at_ms))
    }

    /// The nodes that the attempt has outlived.
    pub fn lost_nodes(&self) -> impl Iterator<Item = &str> {
        shrink::lost_nodes(self.losses.iter().map(|loss| &**loss))
    }

    fn note_exit(&mut self, state: JobState, outcome: &Outcome) {
        let (code, signal) = self.highest_exit;
        self.highest_exit = (code.max(outcome.exit_code), signal.max(outcome.signal));
        self.last_fault_was_memory &= outcome.exit_code == 0;
        self.last_fault_was_memory |= state == JobState::OutOfMemory;
    }

    /// The exit code and signal of the worst step. As in Slurm, any exit code outranks a signal.
    pub fn derived_exit(&self) -> (u32, u32) {
        const OUT_OF_MEMORY: (u32, u32) = (0, 125);
        match self.highest_exit {
            _ if self.last_fault_was_memory => OUT_OF_MEMORY,
            (0, signal) => (0, signal),
            (code, _) => (code, 0),
        }
    }

    /// Whether the attempt is stopping or has been preempted.
    pub fn is_leaving(&self) -> bool {
        self.progress.stop.is_some() || self.preemption.is_some()
    }

    /// What the attempt keeps from other jobs: its shares, without their CPUs while it is
    /// suspended.
    pub fn held(&self) -> impl Iterator<Item = Cow<'_, Share>> {
        self.allocation.shares.iter().map(|share| match self.suspension.is_on {
            true => {
                Cow::Owned(Share { cpus: Vec::new(), system_cpus: Vec::new(), ..share.clone() })
            }
            false => Cow::Borrowed(share),
        })
    }

    /// The node that runs the script, or that ran it until the attempt lost the node.
    pub fn host(&self) -> &str {
        let lost = shrink::lost_host(self.losses.iter().map(|loss| &**loss));
        lost.map(|(_, share)| &*share.node).or(self.nodes().next()).unwrap_or_default()
    }

    pub fn nodes(&self) -> impl Iterator<Item = &str> {
        self.allocation.shares.iter().map(|share| &*share.node)
    }

    /// The index of a node's share.
    pub fn place_of(&self, node: &str) -> Option<usize> {
        self.positions.find(&self.allocation.shares, |share| &share.node, node)
    }

    /// A component of a heterogeneous job skips the ids of steps that it had no part in.
    pub fn next_step(&self) -> StepId {
        let running = self.steps.get_max().map(|(id, _)| id);
        let last = running.max(self.past_steps.get_max().map(|(id, _)| id));
        StepId(last.map_or(0, |last| last.0.saturating_add(1)))
    }

    /// Moves an ended step to `past_steps`, keeping only what accounting shows and its files' names.
    pub(in crate::facts) fn retire(
        &mut self,
        id: StepId,
        state: JobState,
        at: Time,
        outcome: Outcome,
    ) -> Option<()> {
        let step = self.steps.remove(&id)?;
        let mut view = step.view_without_shares(id);
        if let Some(StepSpec { resources: Some(asked), .. }) = &mut view.spec {
            asked.required_nodes = Default::default();
            asked.excluded_nodes = Default::default();
            asked.task_nodes = Default::default();
        }
        view.spec.iter_mut().for_each(|spec| spec.ports = Vec::new());
        view.spec.iter_mut().for_each(super::step_files::keep_only_files);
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

impl RunningStep {
    pub fn parts(&self) -> impl Iterator<Item = &Share> {
        self.shares.iter().filter_map(|part| part.share.as_ref())
    }

    pub fn nodes(&self) -> impl Iterator<Item = &str> {
        self.parts().map(|share| &*share.node)
    }

    pub(in crate::facts) fn node_of(part: &StepShare) -> &str {
        part.share.as_ref().map_or("", |share| &share.node)
    }

    /// The index of a node's share.
    pub fn place_of(&self, node: &str) -> Option<usize> {
        self.positions.find(&self.shares, Self::node_of, node)
    }

    pub fn view(&self, id: StepId) -> StepView {
        StepView { shares: self.shares.clone(), ..self.view_without_shares(id) }
    }

    fn view_without_shares(&self, id: StepId) -> StepView {
        let sum = |count: fn(&Share) -> usize| self.parts().map(count).sum::<usize>() as u32;
        let spare_cpus = self.shares.iter().map(|part| part.spare_cpus).sum();
        let allocated = Totals {
            nodes: sum(|_| 1),
            tasks: sum(|share| share.tasks as usize),
            cpus: sum(|share| share.cpus.len()).saturating_sub(spare_cpus),
            memory_mib: self.parts().map(|share| share.memory_mib).sum::<u64>()
                + self.inherited_memory_mib,
            gpus: sum(|share| share.gpus.len()),
        };
        let ended = self.progress.ended.iter().filter(|_| self.spec.no_kill);
        let lost = ended.filter(|(_, outcome)| outcome.kind() == outcome::Kind::Lost);
        StepView {
            invocation: self.payload.invocation.0.to_vec().into(),
            id: id.0,
            spec: Some(self.spec.clone()),
            state: JobState::Running.into(),
            start_ms: self.started.0,
            end_ms: None,
            suspended_ms: self.suspension.before.as_millis() as u64,
            nodes: hostlist::fold(self.nodes()),
            allocated: Some(allocated),
            shares: Vec::new(),
            lost_nodes: lost.map(|(node, _)| node.clone()).collect(),
            stop: self.progress.stop.clone(),
            outcome: None,
        }
    }
}

impl JobRun {
    /// Without what matters only while the attempt is live.
    pub(crate) fn for_history(mut self) -> Self {
        self.stopping_since = None;
        self.setup = None;
        self.progress.messages.clear();
        // The job's outcome has the sum of the nodes' curves.
        let ended = std::mem::take(&mut self.progress.ended).into_iter();
        self.progress.ended =
            ended.map(|(node, it)| (node, Outcome { curves: None, ..it })).collect();
        self
    }
}
