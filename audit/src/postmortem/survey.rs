//! Counts the parts of an array by state, groups its failures by cause, and picks one part to explain.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use muster_commands::views::target::JobSelector;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{JobState, JobView};
use muster_slurm::syntax::counted;
use muster_slurm::tasks::TaskSet;

use super::failure::{FailedStep, Failure};
use crate::attempts::tasks_of;
use crate::describe;
use crate::job_id::short_indexes;

const CAUSES_NAMED: usize = 10;

/// Takes the attempts one at a time, in any order. It keeps a bit for each failed task.
#[derive(Default)]
pub struct Survey {
    counts: BTreeMap<JobState, u64>,
    /// By the failure of the task, and that of its first failed step.
    failures: BTreeMap<(Option<Failure>, Option<Failure>), TaskSet>,
    is_array: bool,
    /// The part to explain: its place in the order of interest, its id, and its name.
    focus: Option<((u8, Option<u32>), u64, JobSelector)>,
}

impl Survey {
    pub fn add(&mut self, job: &JobView) {
        if job.requeued {
            return;
        }
        let tasks = tasks_of(job);
        self.is_array |= job.tasks.is_some();
        *self.counts.entry(job.state()).or_default() += u64::from(tasks.len().max(1));
        let own = Failure::of_job(job);
        let of_step = FailedStep::all(job).min_by_key(FailedStep::time_ms).map(|it| it.failure);
        let of_step = of_step.filter(|step| job.end_ms.is_some() && Some(*step) != own);
        if own.or(of_step).is_some() {
            self.failures.entry((own, of_step)).or_default().add(&tasks);
        }
        let interest = match (job.state(), own) {
            (JobState::Pending | JobState::SpecialExit, _) => 0,
            // The first component of a heterogeneous job has the script, and so speaks for all.
            _ if job.tasks.is_none() => 1,
            (_, Some(Failure::Stopped(Cause::Cancelled))) => 3,
            (_, Some(_)) => 1,
            _ if of_step.is_some() => 2,
            _ if job.end_ms.is_none() => 4,
            _ => 5,
        };
        let place = (interest, tasks.first());
        if self.focus.as_ref().is_none_or(|(best, id, _)| (place, job.id) < (*best, *id)) {
            self.focus = Some((place, job.id, JobSelector::of(job)));
        }
    }

    /// The id and the name of the part to explain.
    pub fn focus(&self) -> Option<(u64, &JobSelector)> {
        self.focus.as_ref().map(|(_, id, name)| (*id, name))
    }

    /// Empty for a single job or task.
    pub fn lines(&self, target: &JobSelector) -> Vec<String> {
        if self.counts.values().sum::<u64>() < 2 {
            return Vec::new();
        }
        let each =
            self.counts.iter().map(|(it, count)| format!("{count} {}", describe::state(*it)));
        let each = Vec::from_iter(each).join(", ");
        if !self.is_array {
            return vec![format!("The components of job {target} are {each}.")];
        }
        let mut groups = Vec::from_iter(&self.failures);
        groups.sort_by_key(|(_, tasks)| (Reverse(tasks.len()), tasks.first()));
        let mut lines = vec![format!("Array {target} has {each}.")];
        lines.extend(groups.iter().take(CAUSES_NAMED).map(|(causes, tasks)| {
            let cause = match causes {
                (Some(own), Some(step)) => format!("{own}, after a failed step ({step})"),
                (None, Some(step)) => format!("COMPLETED, but with a failed step ({step})"),
                (own, None) => own.map(|own| own.to_string()).unwrap_or_default(),
            };
            format!("  {}, {cause}: {}", counted(tasks.len().into(), "task"), short_indexes(tasks))
        }));
        if let Some(rest @ [_, ..]) = groups.get(CAUSES_NAMED..) {
            let mut tasks = TaskSet::default();
            rest.iter().for_each(|(_, more)| tasks.add(more));
            let (count, causes) = (tasks.len().into(), counted(rest.len() as u64, "other cause"));
            lines.push(format!(
                "  {}, {causes}: {}",
                counted(count, "task"),
                short_indexes(&tasks)
            ));
        }
        if self.failures.keys().any(|(own, _)| own.is_some()) {
            lines.push(format!(
                "`muster why {}_INDEX` explains one task, and `muster retry {target}` submits the failed ones again.",
                target.job
            ));
        }
        lines
    }
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::{Outcome, Tasks, outcome};

    use super::*;

    #[test]
    fn a_large_array_with_many_causes_takes_few_short_lines() {
        let mut survey = Survey::default();
        for index in 0..100_000_u32 {
            let exit_code = index.wrapping_mul(2_654_435_761) >> 27;
            let state = if exit_code == 0 { JobState::Completed } else { JobState::Failed };
            let kind = outcome::Kind::Ran.into();
            survey.add(&JobView {
                id: u64::from(index) + 7,
                state: state.into(),
                end_ms: Some(1),
                outcome: Some(Outcome { kind, exit_code, ..Outcome::default() }),
                tasks: Some(Tasks { array: 7, ranges: TaskSet::of(index).ranges() }),
                ..JobView::default()
            });
        }
        let lines = survey.lines(&JobSelector::whole(7));
        assert_eq!(lines.len(), CAUSES_NAMED + 3);
        assert!(lines.iter().all(|line| line.len() < 300), "{lines:?}");
        assert!(lines[CAUSES_NAMED + 1].contains("tasks, 21 other causes: "), "{lines:?}");
        assert_eq!(survey.focus().unwrap().1.to_string(), "7_1");
    }
}
