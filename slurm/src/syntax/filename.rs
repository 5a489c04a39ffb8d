//! The patterns of `--output`, `--error` and `--input`, for a batch script or a step's task.

use crate::limits::PATH_BYTES;
use crate::units::{JobId, StepId};

/// What `%a` gives outside an array.
const NO_ARRAY_TASK: u64 = 4_294_967_294;
const WIDEST: usize = 10;

/// The values of a job that a file name pattern can use.
#[derive(Clone, Copy, Debug)]
pub struct PatternValues<'a> {
    pub job: JobId,
    /// For a task of an array, the array's id and the task's index.
    pub task: Option<(JobId, u32)>,
    pub name: &'a str,
    pub user: &'a str,
    pub node: &'a str,
}

/// The position of a task in its step.
#[derive(Clone, Copy, Debug)]
pub struct TaskPosition {
    pub step: StepId,
    /// The index of the task's node among the step's nodes.
    pub node_index: u32,
    pub rank: u32,
}

impl PatternValues<'_> {
    /// The pattern for a script's output when none was given.
    pub fn default_output(&self) -> &'static [u8] {
        if self.task.is_some() { b"slurm-%A_%a.out" } else { b"slurm-%j.out" }
    }

    fn value(&self, position: Option<TaskPosition>, symbol: u8, width: usize) -> Option<String> {
        let padded = |number: u64| format!("{number:0width$}");
        Some(match (symbol, position) {
            (b'J', Some(position)) => format!("{}.{}", padded(self.job.0), position.step.0),
            (b's', Some(position)) => padded(position.step.0.into()),
            (b'n', Some(position)) => padded(position.node_index.into()),
            (b't', Some(position)) => padded(position.rank.into()),
            (b'%', _) => "%".into(),
            (b'J' | b'j', _) => padded(self.job.0),
            (b'A', _) => padded(self.task.map_or(self.job, |(array, _)| array).0),
            (b'a', _) => padded(self.task.map_or(NO_ARRAY_TASK, |(_, index)| index.into())),
            (b'n' | b't', _) => padded(0),
            (b's', _) => "batch".into(),
            (b'N', _) => self.node.into(),
            (b'u', _) => self.user.into(),
            (b'x', _) => self.name.into(),
            _ => return None,
        })
    }
}

/// Expands a pattern for a batch script. An unknown symbol stays unchanged, and a backslash
/// anywhere turns every symbol off. Expansion stops once the result is too long to be a path.
pub fn expand(pattern: &[u8], fields: &PatternValues) -> Vec<u8> {
    expand_at(pattern, fields, None)
}

/// Whether the job's name becomes a part of the path.
pub fn uses_name(pattern: &[u8]) -> bool {
    let named = |name| PatternValues { job: JobId(0), task: None, name, user: "", node: "" };
    expand(pattern, &named("a")) != expand(pattern, &named("b"))
}

/// Like [`expand`], but for a step's task if `position` is given.
pub fn expand_at(
    pattern: &[u8],
    fields: &PatternValues,
    position: Option<TaskPosition>,
) -> Vec<u8> {
    if pattern.contains(&b'\\') {
        return unescape(pattern);
    }
    let mut path = Vec::with_capacity(pattern.len());
    let mut rest = pattern;
    while let Some((&byte, after)) = rest.split_first()
        && path.len() <= PATH_BYTES
    {
        rest = after;
        match (byte == b'%').then(|| replacement(after, fields, position)).flatten() {
            Some((value, after)) => {
                path.extend(value.bytes());
                rest = after;
            }
            None => path.push(byte),
        }
    }
    path
}

/// The value of the symbol that follows a `%`, and the rest of the pattern.
fn replacement<'a>(
    text: &'a [u8],
    fields: &PatternValues,
    position: Option<TaskPosition>,
) -> Option<(String, &'a [u8])> {
    let (digits, rest) =
        text.split_at(text.iter().take_while(|byte| byte.is_ascii_digit()).count());
    let width =
        digits.iter().fold(0, |width, digit| WIDEST.min(width * 10 + usize::from(digit - b'0')));
    let (&symbol, rest) = rest.split_first()?;
    Some((fields.value(position, symbol, width)?, rest))
}

fn unescape(pattern: &[u8]) -> Vec<u8> {
    let mut bytes = pattern.iter().copied();
    std::iter::from_fn(|| {
        bytes.next().and_then(|byte| if byte == b'\\' { bytes.next() } else { Some(byte) })
    })
    .collect()
}
