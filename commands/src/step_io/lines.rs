//! Merges the output of tasks into one stream, with their lines kept whole and perhaps labelled.

use std::borrow::Cow;
use std::collections::BTreeMap;

/// The most that is buffered of one task's unfinished line. A longer line is written in pieces.
const LONGEST_LINE: usize = 64 << 10;

#[derive(Debug)]
pub struct LineMerger {
    /// The width of a label, if there are labels.
    width: Option<usize>,
    holds: bool,
    unfinished: BTreeMap<u32, Vec<u8>>,
    /// The rank whose labelled line has been begun and not ended.
    open: Option<u32>,
}

impl LineMerger {
    /// The output of a step with one task is never buffered, since it cannot interleave with
    /// another task's.
    pub fn new(tasks: u32, label: bool, unbuffered: bool) -> Self {
        let width = label.then(|| tasks.saturating_sub(1).to_string().len());
        Self { width, holds: tasks > 1 && !unbuffered, unfinished: BTreeMap::new(), open: None }
    }

    /// Takes a task's output, and returns the text that can be written now.
    pub fn add<'a>(&mut self, rank: u32, data: &'a [u8]) -> Cow<'a, [u8]> {
        if !self.holds {
            return self.labelled(rank, data.into());
        }
        let held = self.unfinished.entry(rank).or_default();
        let whole = data.iter().rposition(|&byte| byte == b'\n').map(|last| last + 1);
        let ready = whole.or((held.len() + data.len() > LONGEST_LINE).then_some(data.len()));
        let Some((ready, rest)) = ready.map(|length| data.split_at(length)) else {
            held.extend(data);
            return Cow::default();
        };
        let text = [&std::mem::replace(held, rest.into()), ready].concat();
        self.labelled(rank, text.into())
    }

    /// Returns the buffered output of one task, or with `None` of all tasks.
    pub fn end(&mut self, rank: Option<u32>) -> Vec<u8> {
        let left = match rank {
            Some(rank) => self.unfinished.remove_entry(&rank).into_iter().collect(),
            None => std::mem::take(&mut self.unfinished),
        };
        let mut text = Vec::new();
        for (rank, held) in left {
            text.extend(self.labelled(rank, held.into()).iter());
        }
        text.extend(self.open.take_if(|open| rank.is_none_or(|rank| rank == *open)).map(|_| b'\n'));
        text
    }

    fn labelled<'a>(&mut self, rank: u32, data: Cow<'a, [u8]>) -> Cow<'a, [u8]> {
        let Some(width) = self.width else { return data };
        let label = format!("{rank:width$}: ");
        let mut text = Vec::new();
        for line in data.split_inclusive(|&byte| byte == b'\n') {
            if self.open != Some(rank) {
                text.extend(self.open.map(|_| b'\n'));
                text.extend(label.as_bytes());
            }
            text.extend(line);
            self.open = (!line.ends_with(b"\n")).then_some(rank);
        }
        text.into()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn merged(mut lines: LineMerger, chunks: &[(u32, &str)]) -> String {
        let mut text = Vec::new();
        for (rank, data) in chunks {
            text.extend(lines.add(*rank, data.as_bytes()).iter());
        }
        text.extend(lines.end(None));
        String::from_utf8(text).unwrap()
    }

    #[test]
    fn lines_stay_whole_unless_unbuffered() {
        let chunks = [(0, "a"), (10, "x\ny"), (0, "b\n")];
        assert_eq!(merged(LineMerger::new(11, false, false), &chunks), "x\nab\ny");
        assert_eq!(merged(LineMerger::new(11, true, false), &chunks), "10: x\n 0: ab\n10: y\n");
        assert_eq!(
            merged(LineMerger::new(11, true, true), &chunks),
            " 0: a\n10: x\n10: y\n 0: b\n"
        );
    }

    #[test]
    fn an_endless_line_is_not_held() {
        let mut lines = LineMerger::new(2, false, false);
        let written: usize = (0..100).map(|_| lines.add(0, &[0; 40_000]).len()).sum();
        assert_eq!(written, 4_000_000);
    }

    proptest! {
        #![proptest_config(crate::views::builders::seeded())]

        #[test]
        fn labels_give_each_task_its_own_text_back(
            chunks in prop::collection::vec((0..3u32, "[ab\n]{0,6}"), 0..30),
        ) {
            let chunks = Vec::from_iter(chunks.iter().map(|(rank, data)| (*rank, data.as_str())));
            let text = merged(LineMerger::new(3, true, false), &chunks);
            for rank in 0..3 {
                let own = String::from_iter(chunks.iter().filter(|it| it.0 == rank).map(|it| it.1));
                let label = format!("{rank}: ");
                prop_assert!(text.lines().filter_map(|it| it.strip_prefix(&label)).eq(own.lines()));
            }
        }
    }
}
