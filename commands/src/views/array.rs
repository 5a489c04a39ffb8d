//! Names a job: by its id, as one task of an array, or as many tasks folded into one row.

use std::sync::LazyLock;

use muster_proto::v1::TaskRange;
use muster_slurm::syntax::{array, number};
use muster_slurm::tasks::TaskSet;

use super::job::DisplayedJob;
use crate::table::CellValue;

/// `SLURM_BITSTR_LEN`: the bytes allowed for a list of indexes, including a closing NUL. 0 means no
/// limit.
pub(crate) static CHOSEN_LENGTH: LazyLock<Option<usize>> =
    LazyLock::new(|| number(&std::env::var("SLURM_BITSTR_LEN").ok()?));
const USUAL_LENGTH: usize = 64;

impl<'a> DisplayedJob<'a> {
    pub fn array(&self) -> Option<u64> {
        self.view.tasks.as_ref().map(|tasks| tasks.array)
    }

    fn ranges(&self) -> &'a [TaskRange] {
        self.view.tasks.as_ref().map_or(&[], |tasks| &tasks.ranges)
    }

    fn only_index(&self) -> Option<u32> {
        match self.ranges() {
            [TaskRange { first, last, .. }] if first == last => Some(*first),
            _ => None,
        }
    }

    /// The index of the task, or `None` for a folded row. The unstarted rest of an array stays
    /// folded, even if it is one task.
    pub fn index(&self) -> Option<u32> {
        let view = self.view;
        let is_rest =
            self.array() == Some(view.id) && self.restarts() == 0 && view.start_ms.is_none();
        self.listed_task.or(self.only_index().filter(|_| !is_rest))
    }

    /// Shows a lone task by its index and not folded, for a user who asked for tasks by index.
    pub fn with_task_listed(self) -> Self {
        Self { listed_task: self.only_index(), ..self }
    }

    /// Gives a row for each task.
    pub(crate) fn unfolded(self) -> impl Iterator<Item = Self> {
        let each =
            |range: &TaskRange| (range.first..=range.last).step_by(range.step.max(1) as usize);
        let indexes = self.ranges().iter().flat_map(each).map(Some);
        let plain = self.array().is_none().then_some(None);
        indexes.chain(plain).map(move |listed_task| Self { listed_task, ..self })
    }

    /// The task indexes, such as `3` or `4-9%2`. Gives `None` outside an array.
    pub fn indexes(&self) -> Option<String> {
        if let Some(index) = self.index() {
            return Some(index.to_string());
        }
        let tasks = TaskSet::from_ranges(&self.view.tasks.as_ref()?.ranges)?;
        let list = shorten(array::format(&tasks), CHOSEN_LENGTH.unwrap_or(USUAL_LENGTH));
        Some(match self.view.throttle {
            0 => list,
            throttle => format!("{list}%{throttle}"),
        })
    }

    /// The id as users see it: `12`, `12_3` or `12_[4-9%2]`.
    pub fn name(&self) -> String {
        match (self.array().zip(self.indexes()), self.index()) {
            (None, _) if let Some(it) = self.spec.component => {
                format!("{}+{}", it.first, it.offset)
            }
            (None, _) => self.view.id.to_string(),
            (Some((array, index)), Some(_)) => format!("{array}_{index}"),
            (Some((array, list)), None) => format!("{array}_[{list}]"),
        }
    }

    /// The sort key. The tasks of an array sort together by index, with the folded row last.
    pub fn rank(&self) -> (u64, u32) {
        (self.array().unwrap_or(self.view.id), self.index().unwrap_or(u32::MAX))
    }

    pub fn full_id(&self) -> CellValue<'a> {
        CellValue::Id(self.rank(), None, self.name())
    }
}

/// Cuts the list to `length` bytes, with dots at the end. The list must be ASCII.
fn shorten(list: String, length: usize) -> String {
    debug_assert!(list.is_ascii());
    if length == 0 || list.len() + 3 <= length {
        return list;
    }
    format!("{}...", &list[..length.saturating_sub(4)])
}

#[cfg(test)]
mod tests {
    use super::shorten;

    #[test]
    fn a_long_list_ends_in_dots() {
        let cut = |length| shorten("1,4,7,10,13".into(), length);
        assert_eq!([0, 14, 10, 1].map(cut), ["1,4,7,10,13", "1,4,7,10,13", "1,4,7,...", "..."]);
    }
}
