//! A step's virtual size and what it read and wrote, as `MaxVMSize`, `AveDiskRead` and their kin show it.

use muster_proto::v1::{TaskPeaks, Usage};

use super::row::AccountingRow;

/// One of the figures that nodes measure for each task.
pub struct TaskFigure(fn(Usage) -> Option<TaskPeaks>);

pub const VIRTUAL: TaskFigure = TaskFigure(|usage| usage.virtual_size);
pub const READ: TaskFigure = TaskFigure(|usage| usage.read);
pub const WRITTEN: TaskFigure = TaskFigure(|usage| usage.written);

impl TaskFigure {
    fn of(&self, row: &AccountingRow) -> Option<TaskPeaks> {
        (self.0)(row.usage?)
    }

    pub fn largest(&self, row: &AccountingRow) -> Option<String> {
        row.size(Some(self.of(row)?.max_bytes))
    }

    pub fn mean(&self, row: &AccountingRow) -> Option<String> {
        let peaks = self.of(row)?;
        row.size(peaks.total_bytes.checked_div(peaks.tasks.into()))
    }

    pub fn total(&self, row: &AccountingRow) -> Option<String> {
        row.size(Some(self.of(row)?.total_bytes))
    }

    /// The node of the task with the largest figure.
    pub fn node(&self, row: &AccountingRow) -> Option<String> {
        row.step?.node(self.of(row)?.max_node)
    }

    pub fn task(&self, row: &AccountingRow) -> Option<u32> {
        Some(self.of(row)?.max_rank)
    }
}
