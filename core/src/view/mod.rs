//! What readers are shown. Reasons and priorities are worked out here, when read, and never stored.

mod reason;
mod window;

pub use window::Window;

use imbl::OrdMap;
use muster_proto::v1::{JobState, JobView, NodeView, PartitionConfig, StepView, Vitals};

use crate::schedule::{Demand, Rank};
use crate::state::{Job, NodeIndex, Run, State};
use crate::units::StepId;
use reason::Reasons;

/// What the leader has heard from each node. It is not in the log.
pub type Presence = OrdMap<String, Heard>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Heard {
    pub attending: bool,
    pub responding: bool,
    pub vitals: Option<Vitals>,
}

/// Which of a job's steps are shown.
#[derive(Clone, Copy)]
pub enum Steps {
    None,
    One(StepId),
    Running,
    All,
}

impl Steps {
    fn of(self, run: &Run) -> Vec<StepView> {
        let view = |id| {
            run.steps
                .get(&id)
                .map(|step| step.view(id))
                .or_else(|| run.past_steps.get(&id).map(|past| (**past).clone()))
        };
        match self {
            Self::None => Vec::new(),
            Self::One(id) => view(id).into_iter().collect(),
            Self::Running => run.steps.keys().copied().filter_map(view).collect(),
            Self::All => (0..run.next_step().0).map(StepId).filter_map(view).collect(),
        }
    }
}

/// Shows jobs and nodes of one state.
pub struct Viewer<'a> {
    state: &'a State,
    presence: &'a Presence,
    reasons: Reasons<'a>,
}

impl<'a> Viewer<'a> {
    pub fn new(state: &'a State, presence: &'a Presence) -> Self {
        Self { state, presence, reasons: Reasons::new(state, presence) }
    }

    pub fn job(&mut self, job: &Job, steps: Steps) -> JobView {
        let (run, end) = (job.run(), job.end());
        JobView {
            id: job.id().0,
            attempt: job.attempt.number,
            owner: Some(job.owner.clone()),
            spec: Some((*job.spec).clone()),
            state: job.state().into(),
            reason: self.reasons.of(job),
            priority: job.eligible.map_or(0, |_| Rank::of(job).priority()),
            submit_ms: job.submitted.0,
            eligible_ms: job.eligible.map(|time| time.0),
            start_ms: run.map(|run| run.started.0),
            end_ms: end.map(|end| end.at.0),
            requested: Some(
                Demand::new(&job.spec, &PartitionConfig::default(), self.state.layout()).totals(),
            ),
            allocation: run.map(|run| (*run.allocation).clone()),
            stop: end.map_or(run.and_then(|run| run.progress.stop.clone()), |end| end.stop.clone()),
            outcome: end.and_then(|end| end.outcome.clone()),
            requeued: end.is_some_and(|end| end.requeued),
            steps: run.map(|run| steps.of(run)).unwrap_or_default(),
            revision: job.revision,
            derived_exit_code: run.map_or(0, |run| run.derived_exit.0),
            derived_signal: run.map_or(0, |run| run.derived_exit.1),
        }
    }

    pub fn node(&self, index: NodeIndex) -> NodeView {
        let config = self.state.layout().node(index);
        let (known, usage) = (self.state.node(&config.name), self.state.usage(index));
        let heard = self.presence.get(&config.name).copied().unwrap_or_default();
        NodeView {
            name: config.name.clone(),
            outage: self.state.outage(&config.name).cloned(),
            registered: known.is_some_and(|node| node.incarnation.is_some()),
            responding: heard.responding,
            completing: self
                .state
                .jobs_on(&config.name)
                .any(|job| job.state() == JobState::Completing),
            allocated_cpus: usage.cpu_count(),
            allocated_memory_mib: usage.memory().0,
            allocated_gpus: usage.gpus().collect(),
            boot_ms: known.and_then(|node| node.booted).map(|time| time.0),
            vitals: heard.vitals,
            attending: heard.attending,
            address: known.map(|node| node.address.clone()).unwrap_or_default(),
        }
    }
}
