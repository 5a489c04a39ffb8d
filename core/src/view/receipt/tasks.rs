//! The array tasks that one record stands for, in a bounded size however many they are.

use muster_proto::v1::TaskRange;
use prost::Message;

/// A longer list of tasks is dropped, and only their count is known.
const SPANS: usize = 16;

#[derive(Clone, PartialEq, Message)]
pub struct RecordedTasks {
    #[prost(uint64, tag = "1")]
    pub array: u64,
    #[prost(uint64, tag = "2")]
    pub count: u64,
    /// The sum of the indexes, which names the last task once all others are split off.
    #[prost(uint64, tag = "3")]
    sum: u64,
    /// Ranges with a step of 1. This is empty once there have been too many.
    #[prost(message, repeated, tag = "4")]
    spans: Vec<TaskRange>,
}

fn span(first: u32, last: u32) -> TaskRange {
    TaskRange { first, last, step: 1 }
}

fn if_few(spans: impl Iterator<Item = TaskRange>) -> Vec<TaskRange> {
    let spans = Vec::from_iter(spans.take(SPANS + 1));
    if spans.len() > SPANS { Vec::new() } else { spans }
}

impl RecordedTasks {
    pub fn new(array: u64, ranges: &[TaskRange]) -> Self {
        let mut tasks = Self { array, ..Self::default() };
        for &TaskRange { first, last, step } in ranges {
            let step = u64::from(step.max(1));
            let count = u64::from(last.saturating_sub(first)) / step + 1;
            tasks.count += count;
            tasks.sum += count * u64::from(first) + step * (count * (count - 1) / 2);
        }
        tasks.spans = if_few(ranges.iter().flat_map(|&TaskRange { first, last, step }| {
            let is_whole = step <= 1;
            let starts = first..=if is_whole { first } else { last };
            let starts = starts.step_by(step.max(1) as usize);
            starts.map(move |start| span(start, if is_whole { last } else { start }))
        }));
        tasks
    }

    /// `gone` must be among these tasks.
    pub fn remove(&mut self, gone: &Self) {
        self.count = self.count.saturating_sub(gone.count);
        self.sum = self.sum.saturating_sub(gone.sum);
        let mut spans = std::mem::take(&mut self.spans);
        for cut in &gone.spans {
            let rest = |own: TaskRange| {
                let below =
                    (own.first < cut.first).then(|| span(own.first, own.last.min(cut.first - 1)));
                let above =
                    (cut.last < own.last).then(|| span(own.first.max(cut.last + 1), own.last));
                below.into_iter().chain(above)
            };
            spans = spans.into_iter().flat_map(rest).collect();
        }
        if !gone.spans.is_empty() {
            self.spans = if_few(spans.into_iter());
        }
    }

    /// Such as `3` or `1-4,7`, or empty if the list has been dropped.
    pub fn list(&self) -> String {
        let text = |&TaskRange { first, last, .. }: &TaskRange| match first == last {
            true => first.to_string(),
            false => format!("{first}-{last}"),
        };
        match self.count {
            1 => self.sum.to_string(),
            _ => Vec::from_iter(self.spans.iter().map(text)).join(","),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_list_is_exact() {
        let mut tasks = RecordedTasks::new(1, &[span(0, 9), span(20, 20)]);
        tasks.remove(&RecordedTasks::new(1, &[TaskRange { first: 0, last: 8, step: 4 }]));
        assert_eq!((tasks.count, &*tasks.list()), (8, "1-3,5-7,9,20"));
    }

    #[test]
    fn the_last_task_of_a_long_list_is_known() {
        let mut tasks = RecordedTasks::new(1, &[TaskRange { first: 1, last: 299, step: 3 }]);
        assert_eq!((tasks.count, &*tasks.list()), (100, ""));
        for index in (1..299).step_by(3).filter(|index| *index != 151) {
            tasks.remove(&RecordedTasks::new(1, &[span(index, index)]));
        }
        assert_eq!((tasks.count, &*tasks.list()), (1, "151"));
    }
}
