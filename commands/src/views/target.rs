//! Parses the ids by which users name jobs, array tasks and steps, and turns them into filters.

use std::fmt;

use muster_proto::v1::query::Subject;
use muster_proto::v1::{Component, JobFilter, JobRefusal, JobView, QueueQuery, Tasks};
use muster_slurm::syntax::{array, number};
use muster_slurm::tasks::TaskSet;

use super::no_job;
use super::step::{DisplayedStep, SlurmStepId};

/// A job, array tasks or a step, as a user names them: `JOB[_TASKS|+COMPONENT][.STEP]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobSelector {
    pub job: u64,
    pub tasks: Option<TaskSet>,
    /// The offset of one component of a heterogeneous job.
    pub component: Option<u32>,
    pub step: Option<SlurmStepId>,
}

impl JobSelector {
    pub fn whole(job: u64) -> Self {
        Self { job, tasks: None, component: None, step: None }
    }

    /// The id of the job or of the component.
    pub fn id(&self) -> u64 {
        self.job.saturating_add(self.component.unwrap_or(0).into())
    }

    /// Selects only this job's tasks, even if its id is also the id of the whole array.
    pub fn of(job: &JobView) -> Self {
        match &job.tasks {
            Some(Tasks { array, ranges }) => {
                let tasks = Some(TaskSet::from_ranges(ranges).unwrap_or_default());
                Self { tasks, ..Self::whole(*array) }
            }
            None => match job.spec.as_ref().and_then(|spec| spec.component) {
                Some(it) => Self { component: Some(it.offset), ..Self::whole(it.first) },
                None => Self::whole(job.id),
            },
        }
    }

    pub fn refused(refusal: &JobRefusal) -> Self {
        let tasks = TaskSet::from_ranges(&refusal.tasks).filter(|tasks| !tasks.is_empty());
        Self { tasks, ..Self::whole(refusal.job) }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (job, step) = match text.split_once('.') {
            None => (text, None),
            Some((job, "batch")) => (job, Some(SlurmStepId::Batch)),
            Some((job, "extern" | "interactive")) => (job, Some(SlurmStepId::Other)),
            Some((job, step)) => (job, Some(SlurmStepId::Numbered(number(step)?))),
        };
        if let Some((job, offset)) = job.split_once('+') {
            return Some(Self {
                component: Some(number(offset)?),
                step,
                ..Self::whole(number(job)?)
            });
        }
        let (job, tasks) = array::parse_id(job).ok()?;
        Some(Self { job: job.0, tasks, component: None, step })
    }

    /// Whether the selector names the job or any of the job's tasks.
    pub fn names(&self, job: &JobView) -> bool {
        let own = job.tasks.as_ref().filter(|tasks| tasks.array == self.job);
        let component =
            job.spec.as_ref().and_then(|spec| spec.component).filter(|it| it.first == self.job);
        match &self.tasks {
            None if self.component.is_some() => component.map(|it| it.offset) == self.component,
            None => job.id == self.job || own.is_some() || component.is_some(),
            Some(named) => own
                .and_then(|own| TaskSet::from_ranges(&own.ranges))
                .is_some_and(|own| own.common(named).next().is_some()),
        }
    }

    /// Whether the selector names the step. A selector without a step covers all steps of its job.
    pub(crate) fn covers(&self, step: &DisplayedStep) -> bool {
        self.names(step.job.view) && self.step.is_none_or(|id| id == step.id())
    }

    /// A query for the selected jobs, however long ago they ended.
    pub fn query(&self) -> Subject {
        let filter = Some(filter([self]));
        Subject::Queue(QueueQuery { filter, recently_ended: true, ..QueueQuery::default() })
    }
}

impl fmt::Display for JobSelector {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.job)?;
        match self.tasks.as_ref().map(|tasks| (tasks, tasks.only())) {
            Some((_, Some(index))) => write!(f, "_{index}")?,
            Some((tasks, None)) => write!(f, "_[{}]", array::format(tasks))?,
            None => {}
        }
        self.component.map_or(Ok(()), |offset| write!(f, "+{offset}"))?;
        self.step.map_or(Ok(()), |step| write!(f, ".{step}"))
    }
}

/// Splits a list of ids at the commas and spaces outside brackets.
pub fn split(list: &str) -> impl Iterator<Item = &str> {
    let mut inside = false;
    list.split(move |c: char| {
        inside = c == '[' || inside && c != ']';
        !inside && is_separator(c)
    })
}

pub(crate) fn is_separator(c: char) -> bool {
    c == ',' || c.is_ascii_whitespace()
}

/// A filter for the selected jobs. It matches nothing if `targets` is empty.
pub fn filter<'a>(targets: impl IntoIterator<Item = &'a JobSelector>) -> JobFilter {
    let mut filter = JobFilter::default();
    for target in targets {
        match &target.tasks {
            None if let Some(offset) = target.component => {
                filter.components.push(Component { first: target.job, offset, count: 0 });
            }
            None => filter.ids.push(target.job),
            Some(tasks) => filter.tasks.push(Tasks { array: target.job, ranges: tasks.ranges() }),
        }
    }
    if filter == JobFilter::default() { no_job() } else { filter }
}

/// Adds the ids of `targets` to the other conditions.
pub(crate) fn narrow<'a>(
    others: JobFilter,
    targets: impl IntoIterator<Item = &'a JobSelector>,
) -> JobFilter {
    let JobFilter { ids, tasks, components, .. } = filter(targets);
    JobFilter { ids, tasks, components, ..others }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::views::builders::job;

    #[test]
    fn ids_read_back() {
        let list = "12,12_3.batch 12_[1-3,7],12_[0-100:4],12.0,12+1.0";
        let read = split(list).map(|text| JobSelector::parse(text).unwrap().to_string());
        assert_eq!(Vec::from_iter(read).join(","), list.replace(' ', ","));
        assert_eq!(JobSelector::parse("12_*"), Some(JobSelector::whole(12)));
        for text in ["", "_1", "12_", "12_x", "12_[]", "12_[3-1]", "12_[1", "12_4000001", "12."] {
            assert_eq!(JobSelector::parse(text), None, "{text}");
        }
    }

    #[test]
    fn a_task_is_named_by_its_array_its_index_or_its_own_id() {
        let task = job(15, "x").tasks(12, "3").0;
        let names = |text| JobSelector::parse(text).unwrap().names(&task);
        assert_eq!(["12", "15", "12_3", "12_[1-4]"].map(names), [true; 4]);
        assert_eq!(["13", "12_4", "15_3", "12+3"].map(names), [false; 4]);
    }
}
