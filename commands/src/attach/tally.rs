//! How a step's tasks have ended: what to say of them, and the status that they come to.

use std::collections::BTreeMap;

use muster_client::console::Exit;
use muster_proto::v1::{JobState, StepView, TaskEnd, outcome, stop};

use super::Layout;
use crate::signals;
use crate::views::job::ExitCode;
use crate::views::ranges;

#[derive(Debug, Default)]
pub struct Tally {
    ends: BTreeMap<u32, TaskEnd>,
    /// The ranks that failed and have not been named.
    unnamed: Vec<u32>,
}

fn has_failed(end: &TaskEnd) -> bool {
    end.exit_code != 0 || end.signal != 0 || end.out_of_memory
}

fn cause(end: &TaskEnd) -> String {
    match end {
        TaskEnd { out_of_memory: true, .. } => "Out Of Memory".into(),
        TaskEnd { signal: 0, exit_code, .. } => format!("Exited with exit code {exit_code}"),
        TaskEnd { signal, core_dumped: false, .. } => signals::describe(*signal),
        TaskEnd { signal, .. } => format!("{} (core dumped)", signals::describe(*signal)),
    }
}

/// `task 3` or `tasks 0-2,5`.
fn tasks(ranks: &[u32]) -> String {
    format!("task{} {}", if ranks.len() == 1 { "" } else { "s" }, ranges(ranks))
}

impl Tally {
    /// Whether the task failed, or `None` if its end was known.
    pub fn add(&mut self, end: TaskEnd) -> Option<bool> {
        let (rank, failed) = (end.rank, has_failed(&end));
        self.ends.insert(rank, end).is_none().then(|| {
            self.unnamed.extend(failed.then_some(rank));
            failed
        })
    }

    /// Names the new failures, those of one node and cause together.
    pub fn failures(&mut self, layout: &Layout) -> Exit {
        self.unnamed.sort_unstable();
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for rank in self.unnamed.drain(..) {
            groups.entry((layout.node_of(rank), cause(&self.ends[&rank]))).or_default().push(rank);
        }
        groups.into_iter().fold(Exit::default(), |lines, ((node, cause), ranks)| {
            let node = node.map_or("?", |node| &layout.nodes[node].name);
            lines.and_error(format_args!("{node}: {}: {cause}", tasks(&ranks)))
        })
    }

    /// A line for the tasks in each state.
    pub fn states(&self, layout: &Layout) -> Exit {
        let state = |rank| match self.ends.get(&rank).map(has_failed) {
            None => "running",
            Some(false) => "exited",
            Some(true) => "exited abnormally",
        };
        ["running", "exited abnormally", "exited"].into_iter().fold(
            Exit::default(),
            |lines, name| match Vec::from_iter(
                (0..layout.tasks()).filter(|&rank| state(rank) == name),
            ) {
                ranks if ranks.is_empty() => lines,
                ranks => lines.and_named(format_args!(
                    "StepId={} {}: {name}",
                    layout.id(),
                    tasks(&ranks)
                )),
            },
        )
    }

    pub fn is_complete(&self, step: &StepView) -> bool {
        self.ends.len() >= step.allocated.unwrap_or_default().tasks as usize
    }

    /// As in Slurm, a signal counts for more than any exit code. Tasks whose end was not seen are
    /// judged by the step's record, and are no success unless that is.
    pub fn result(&self, step: &StepView) -> ExitCode {
        let recorded = step.outcome.as_ref().filter(|_| !self.is_complete(step));
        let seen = self.ends.values().map(|end| (end.out_of_memory, end.signal, end.exit_code));
        let all = seen.chain(recorded.map(|it| (it.out_of_memory, it.signal, it.exit_code)));
        let unknown = !self.is_complete(step) && step.state() != JobState::Completed;
        match all.max().unwrap_or_default() {
            (true, ..) => ExitCode::FAILURE,
            (_, signal @ 1.., _) => ExitCode { status: 0, signal },
            (.., status) => ExitCode { status: status.max(unknown.into()), signal: 0 },
        }
    }

    /// Why the step did not run its course.
    pub fn mishap(&self, step: &StepView, layout: &Layout) -> Exit {
        let lost = step.stop.as_ref().filter(|stop| stop.cause() == stop::Cause::NodeLost);
        let detail =
            step.outcome.as_ref().map(|outcome| &outcome.detail).filter(|it| !it.is_empty());
        let all_ran = step.outcome.as_ref().is_none_or(|it| it.kind() == outcome::Kind::Ran);
        let id = layout.id();
        match (lost, detail) {
            (Some(stop), _) => Exit::error(format_args!("Node failure on {}", stop.node)),
            _ if self.is_complete(step) && all_ran => Exit::default(),
            (_, Some(detail)) => Exit::error(format_args!("StepId={id} failed: {detail}")),
            _ if self.is_complete(step)
                || step.stop.is_some()
                || step.state() == JobState::Running =>
            {
                Exit::default()
            }
            _ => Exit::error(format_args!("StepId={id} ended before all of its output had come")),
        }
    }
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::{Totals, UnitId};

    use super::super::layout::Node;
    use super::*;

    fn tally(ends: &[(u32, u32)]) -> Tally {
        let mut tally = Tally::default();
        for (&(exit_code, signal), rank) in ends.iter().zip(0..) {
            tally.add(TaskEnd { rank, exit_code, signal, ..TaskEnd::default() });
        }
        tally
    }

    #[test]
    fn failures_are_named_once_by_node_and_cause() {
        let node = |name: &str, ranks: &[u32]| Node { name: name.into(), ranks: ranks.into() };
        let layout =
            Layout::new(UnitId::default(), vec![node("a", &[0, 1, 2]), node("b", &[3, 4])]);
        let mut tally = tally(&[(3, 0), (3, 0), (0, 0), (0, 11)]);
        assert_eq!(
            tally.failures(&layout).text("x", false),
            "x: error: a: tasks 0-1: Exited with exit code 3\nx: error: b: task 3: Segmentation fault\n"
        );
        assert_eq!(tally.add(TaskEnd { exit_code: 3, ..TaskEnd::default() }), None);
        assert_eq!(tally.failures(&layout), Exit::default());
        assert!(
            tally.states(&layout).text("x", false).starts_with("x: StepId=0.0 task 4: running\n")
        );
    }

    #[test]
    fn a_signal_beats_an_exit_code_and_a_missing_task_is_no_success() {
        let allocated = Some(Totals { tasks: 2, ..Totals::default() });
        let step = StepView { allocated, state: JobState::NodeFail.into(), ..StepView::default() };
        let status = |ends: &[(u32, u32)]| tally(ends).result(&step).for_shell();
        assert_eq!(status(&[(200, 0), (0, 15)]), 143);
        assert_eq!(status(&[(2, 0), (4, 0)]), 4);
        assert_eq!(status(&[(0, 0), (0, 0)]), 0);
        assert_eq!(status(&[(0, 0)]), 1);
    }
}
