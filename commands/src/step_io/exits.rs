//! Collects the exits of a step's tasks, and derives the messages and the exit status from them.

use std::collections::BTreeMap;

use muster_client::console::Exit;
use muster_proto::v1::{JobState, StepView, TaskEnd, outcome, stop};

use super::TaskLayout;
use crate::host::signals;
use crate::views::job::JobExitCode;
use crate::views::ranges;

#[derive(Debug, Default)]
pub struct TaskExits {
    ends: BTreeMap<u32, TaskEnd>,
    /// The ranks that failed and have not been reported yet.
    unreported: Vec<u32>,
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

/// Writes ranks as `task 3` or `tasks 0-2,5`.
fn tasks(ranks: &[u32]) -> String {
    format!("task{} {}", if ranks.len() == 1 { "" } else { "s" }, ranges(ranks))
}

impl TaskExits {
    /// Records a task's end. Returns whether the task failed, or `None` if its end was already
    /// known.
    pub fn add(&mut self, end: TaskEnd) -> Option<bool> {
        let rank = end.rank;
        let failed = has_failed(&end);
        self.ends.insert(rank, end).is_none().then(|| {
            self.unreported.extend(failed.then_some(rank));
            failed
        })
    }

    /// Reports the new failures, grouped by node and cause.
    pub fn failures(&mut self, layout: &TaskLayout) -> Exit {
        self.unreported.sort_unstable();
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for rank in self.unreported.drain(..) {
            groups.entry((layout.node_of(rank), cause(&self.ends[&rank]))).or_default().push(rank);
        }
        groups.into_iter().fold(Exit::default(), |lines, ((node, cause), ranks)| {
            let node = node.map_or("?", |node| &layout.nodes[node].name);
            lines.and_error(format_args!("{node}: {}: {cause}", tasks(&ranks)))
        })
    }

    /// Gives a line for each state, with the tasks that are in it.
    pub fn states(&self, layout: &TaskLayout) -> Exit {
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

    /// The step's exit code. As in Slurm, a signal outranks any exit status. If some task's end was
    /// not seen, the step's record counts too, and the result is a failure unless the step
    /// completed. The loss of a node gives 1.
    pub fn result(&self, step: &StepView) -> JobExitCode {
        let is_stopped_for_loss =
            step.stop.as_ref().is_some_and(|it| it.cause() == stop::Cause::NodeLost);
        if step.state() == JobState::NodeFail
            && (is_stopped_for_loss || !step.lost_nodes.is_empty())
        {
            return JobExitCode::FAILURE;
        }
        let recorded = step.outcome.as_ref().filter(|_| !self.is_complete(step));
        let seen = self.ends.values().map(|end| (end.out_of_memory, end.signal, end.exit_code));
        let all = seen.chain(
            recorded.map(|outcome| (outcome.out_of_memory, outcome.signal, outcome.exit_code)),
        );
        let unknown = !self.is_complete(step) && step.state() != JobState::Completed;
        match all.max().unwrap_or_default() {
            (true, ..) => JobExitCode::FAILURE,
            (_, signal @ 1.., _) => JobExitCode { status: 0, signal },
            (.., status) => JobExitCode { status: status.max(unknown.into()), signal: 0 },
        }
    }

    /// The error lines for a step that ended abnormally, such as by a node failure.
    pub fn abnormal_end(&self, step: &StepView, layout: &TaskLayout) -> Exit {
        let lost = step.stop.as_ref().filter(|stop| stop.cause() == stop::Cause::NodeLost);
        let detail =
            step.outcome.as_ref().map(|outcome| &outcome.detail).filter(|it| !it.is_empty());
        let all_ran = step.outcome.as_ref().is_none_or(|it| it.kind() == outcome::Kind::Ran);
        let id = layout.id();
        match (lost, detail) {
            (Some(stop), _) => Exit::error(format_args!("Node failure on {}", stop.node)),
            _ if !step.lost_nodes.is_empty() => Exit::default(),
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

    use super::super::layout::NodeRanks;
    use super::*;

    fn exits(ends: &[(u32, u32)]) -> TaskExits {
        let mut exits = TaskExits::default();
        for (&(exit_code, signal), rank) in ends.iter().zip(0..) {
            exits.add(TaskEnd { rank, exit_code, signal, ..TaskEnd::default() });
        }
        exits
    }

    #[test]
    fn failures_are_named_once_by_node_and_cause() {
        let node = |name: &str, ranks: &[u32]| NodeRanks {
            name: name.into(),
            unit: UnitId::default(),
            ranks: ranks.into(),
        };
        let layout =
            TaskLayout::new(UnitId::default(), vec![node("a", &[0, 1, 2]), node("b", &[3, 4])]);
        let mut exits = exits(&[(3, 0), (3, 0), (0, 0), (0, 11)]);
        assert_eq!(
            exits.failures(&layout).text("x", false),
            "x: error: a: tasks 0-1: Exited with exit code 3\nx: error: b: task 3: Segmentation fault\n"
        );
        assert_eq!(exits.add(TaskEnd { exit_code: 3, ..TaskEnd::default() }), None);
        assert_eq!(exits.failures(&layout), Exit::default());
        assert!(
            exits.states(&layout).text("x", false).starts_with("x: StepId=0.0 task 4: running\n")
        );
    }

    #[test]
    fn a_signal_beats_an_exit_code_and_a_missing_task_is_no_success() {
        let allocated = Some(Totals { tasks: 2, ..Totals::default() });
        let step = StepView { allocated, state: JobState::NodeFail.into(), ..StepView::default() };
        let status = |ends: &[(u32, u32)]| exits(ends).result(&step).for_shell();
        assert_eq!(status(&[(200, 0), (0, 15)]), 143);
        assert_eq!(status(&[(2, 0), (4, 0)]), 4);
        assert_eq!(status(&[(0, 0), (0, 0)]), 0);
        assert_eq!(status(&[(0, 0)]), 1);
    }
}
