//! An array's indexes, as in `--array=1-9:2,20%4`, and the ids of its tasks, as in `12_[1-3]`.

use std::fmt::Write;

use muster_proto::v1::TaskRange;

use super::{ExpectedSyntax, number};
use crate::tasks::TaskSet;
use crate::units::JobId;

const INDEXES: ExpectedSyntax =
    ExpectedSyntax("indexes up to 4000000 such as 0-9, 1,3,7 or 0-15:4");

/// Parses `--array`. Returns the tasks, and how many may run at once, with 0 for no limit.
pub fn parse(text: &str) -> Result<(TaskSet, u32), ExpectedSyntax> {
    let (list, throttle) = text.split_once('%').unwrap_or((text, "0"));
    Ok((parse_indexes(list)?, number(throttle).ok_or(ExpectedSyntax("a number after %"))?))
}

/// Formats tasks and a throttle as a value of `--array`, with no repeats or padding.
pub fn normal_form(tasks: &TaskSet, throttle: u32) -> String {
    let ranges = tasks.ranges().into_iter().map(|TaskRange { first, last, step }| match step {
        _ if first == last => first.to_string(),
        _ if first + step == last => format!("{first},{last}"),
        1 => format!("{first}-{last}"),
        _ => format!("{first}-{last}:{step}"),
    });
    let list = Vec::from_iter(ranges).join(",");
    if throttle == 0 { list } else { format!("{list}%{throttle}") }
}

/// The list may be in brackets.
pub fn parse_indexes(list: &str) -> Result<TaskSet, ExpectedSyntax> {
    let list = list.strip_prefix('[').and_then(|list| list.strip_suffix(']')).unwrap_or(list);
    let range = |text: &str| {
        let (span, step) = text.split_once(':').unwrap_or((text, "1"));
        let (first, last) = span.split_once('-').unwrap_or((span, span));
        Some(TaskRange { first: number(first)?, last: number(last)?, step: number(step)? })
    };
    let ranges: Vec<_> = list.split(',').map(range).collect::<Option<_>>().ok_or(INDEXES)?;
    TaskSet::from_ranges(&ranges).ok_or(INDEXES)
}

/// Parses `12`, `12_*`, `12_3` or `12_[1-3,7]`, and also `squeue`'s form, such as `12_[1-9%2]`.
pub fn parse_id(text: &str) -> Result<(JobId, Option<TaskSet>), ExpectedSyntax> {
    let (job, tasks) = text.split_once('_').unwrap_or((text, "*"));
    let job = JobId(number(job).ok_or(ExpectedSyntax("a job id such as 12, 12_3 or 12_[1-3]"))?);
    Ok(match tasks.strip_prefix('[').and_then(|list| list.strip_suffix(']')) {
        _ if tasks == "*" => (job, None),
        Some(list) => (job, Some(parse(list)?.0)),
        None => (job, Some(TaskSet::of(number(tasks).filter(is_index).ok_or(INDEXES)?))),
    })
}

fn is_index(index: &u32) -> bool {
    *index < crate::limits::ARRAY_SIZE
}

/// Formats tasks as Slurm does: `1-3,7`, or `0-100:4` for more than ten evenly spaced tasks.
pub fn format(tasks: &TaskSet) -> String {
    if let [TaskRange { first, last, step: step @ 2.. }] = tasks.ranges()[..]
        && tasks.len() > 10
    {
        return format!("{first}-{last}:{step}");
    }
    let mut text = String::new();
    let mut indexes = tasks.iter().peekable();
    while let Some(first) = indexes.next() {
        let mut last = first;
        while let Some(next) = indexes.next_if_eq(&(last + 1)) {
            last = next;
        }
        let _ =
            if first == last { write!(text, "{first},") } else { write!(text, "{first}-{last},") };
    }
    text.pop();
    text
}
