//! Selects the steps of a job that a reader asked for.

use muster_proto::v1::StepView;
use muster_slurm::units::StepId;

use crate::facts::Job;

/// Which of a job's steps are shown.
#[derive(Clone, Copy)]
pub enum StepSelection {
    None,
    One(StepId),
    Running,
    All,
}

impl StepSelection {
    /// The selected steps in ascending order of id, beginning with `first`.
    pub fn of(self, job: &Job, first: StepId) -> impl Iterator<Item = StepView> {
        let next = move |from: StepId| {
            let run = job.run()?;
            let running = || run.steps.range(from..).next().map(|(id, _)| *id);
            let past = || run.past_steps.range(from..).next().map(|(id, _)| *id);
            match self {
                Self::None => None,
                Self::One(id) => Some(id).filter(|id| *id >= from),
                Self::Running => running(),
                Self::All => running().into_iter().chain(past()).min(),
            }
        };
        let ids = std::iter::successors(next(first), move |id| next(StepId(id.0.checked_add(1)?)));
        ids.filter_map(|id| {
            let running = job.run()?.steps.get(&id).map(|step| step.view(id));
            running.or_else(|| Some((**job.run()?.past_steps.get(&id)?).clone()))
        })
    }
}
