//! Parses the heading that `sacct` printed, and splits a row's text into its columns.
//!
//! `sacct` escapes nothing, so a name or a path may hold the delimiter or a line break. A row can then
//! have several readings, which are found by search.

use anyhow::{Result, ensure};
use muster_commands::views::states;
use muster_slurm::syntax::number;

/// The most steps that the search takes for one row.
const TRIES: u32 = 100_000;
const NEEDED: [&[&str]; 5] =
    [&["JobID", "JobIDRaw"], &["User", "UID"], &["State"], &["Start"], &["End"]];

/// What a column holds.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ColumnKind {
    /// Any text that a user typed.
    Name,
    /// Any text that a user typed. It is empty in a step's row.
    JobText,
    /// A `JobText` that begins with `/`.
    Directory,
    Id,
    State,
    Number,
    /// Digits and punctuation, or one of Slurm's words for no time.
    Time,
    Tres,
    /// What follows the last delimiter of `--parsable`.
    Nothing,
    Other,
}

impl ColumnKind {
    fn of(column: &str) -> Self {
        match &*column.to_ascii_lowercase() {
            "jobname" | "submitline" | "container" => Self::Name,
            "admincomment" | "comment" | "constraints" | "extra" | "stderr" | "stdin"
            | "stdout" | "systemcomment" | "wckey" => Self::JobText,
            "workdir" => Self::Directory,
            "jobid" | "jobidraw" => Self::Id,
            "state" => Self::State,
            "uid" | "gid" | "priority" | "maxrsstask" => Self::Number,
            "submit" | "eligible" | "start" | "end" | "elapsed" | "suspended" => Self::Time,
            "alloctres" | "reqtres" => Self::Tres,
            "" => Self::Nothing,
            _ => Self::Other,
        }
    }

    fn is_free_text(self) -> bool {
        matches!(self, Self::Name | Self::JobText | Self::Directory)
    }

    /// Whether a value can begin with this text, which holds no delimiter.
    fn admits(self, text: &str) -> bool {
        let begins_with_digit = text.starts_with(|c: char| c.is_ascii_digit());
        match self {
            Self::Name | Self::JobText => true,
            Self::Directory => text.is_empty() || text.starts_with('/'),
            _ if text.contains('\n') => false,
            Self::Id => begins_with_digit,
            Self::State => text.split(' ').next().and_then(states::parse).is_some(),
            Self::Number => text.is_empty() || number::<u64>(text).is_some(),
            Self::Time => begins_with_digit || ["", "Unknown", "None", "N/A"].contains(&text),
            Self::Tres => text.is_empty() || text.contains('='),
            Self::Nothing => text.trim().is_empty(),
            Self::Other => true,
        }
    }
}

pub struct SacctHeading {
    pub columns: Vec<String>,
    kinds: Vec<ColumnKind>,
    delimiter: String,
}

impl SacctHeading {
    /// The delimiter is whatever stands between the first two names.
    pub fn parse(line: &str, number: u64) -> Result<Self> {
        let is_letter = |c: char| c.is_ascii_alphabetic();
        let rest = line.trim_start().trim_start_matches(is_letter);
        let delimiter = rest.split(is_letter).next().unwrap_or_default().trim_matches(' ');
        let delimiter = if delimiter.is_empty() { "|" } else { delimiter }.to_owned();
        let names = line.split(&delimiter).map(|name| name.trim().to_owned());
        let columns = Vec::from_iter(names);
        let kinds = columns.iter().map(|column| ColumnKind::of(column)).collect();
        let heading = Self { columns, kinds, delimiter };
        for names in NEEDED {
            ensure!(
                names.iter().any(|name| heading.position_of(name).is_some()),
                "line {number} has no heading {}; see `muster import --help`",
                names[0]
            );
        }
        Ok(heading)
    }

    pub fn position_of(&self, column: &str) -> Option<usize> {
        self.columns.iter().position(|name| name.eq_ignore_ascii_case(column))
    }

    pub fn is_repeated_by(&self, line: &str) -> bool {
        let mut names = line.split(&self.delimiter);
        let mut next_is = |column: &String| {
            names.next().is_some_and(|name| name.trim().eq_ignore_ascii_case(column))
        };
        self.columns.iter().all(&mut next_is)
    }

    pub fn fields_in(&self, text: &str) -> usize {
        text.split(&self.delimiter).count()
    }

    /// Whether `line` continues a value that has a line break in it, and so is not a row of its own.
    /// `row` has `fields` fields so far.
    pub fn continues(&self, row: &str, fields: usize, line: &str) -> bool {
        let Some(first_text) = self.kinds.iter().position(|kind| kind.is_free_text()) else {
            return false;
        };
        let begins_with_id = self.kinds[0] == ColumnKind::Id
            && line.split_once(&self.delimiter).is_some_and(|(id, _)| ColumnKind::Id.admits(id));
        let more = self.fields_in(line);
        let last = self.kinds[self.kinds.len() - 1];
        let is_whole = fields >= self.kinds.len()
            && (last != ColumnKind::Nothing
                || row.trim_end_matches([' ', '\t']).ends_with(&self.delimiter));
        match is_whole {
            _ if self.is_repeated_by(line) => false,
            true => last.is_free_text() && more <= first_text && !begins_with_id,
            false => fields > first_text && !(begins_with_id && more >= self.kinds.len()),
        }
    }

    /// Explains a row that has no reading. Assumes that the surplus fields belong to the job's name, and
    /// returns the first column that cannot hold its value, with that value.
    pub fn misfit<'a>(&self, row: &'a str) -> Option<(&str, &'a str)> {
        let mut fields = Vec::from_iter(row.split(&self.delimiter));
        let surplus = fields.len().checked_sub(self.kinds.len()).filter(|count| *count > 0)?;
        let name = self.position_of("JobName")?;
        fields.drain(name..name + surplus);
        let position =
            self.kinds.iter().zip(&fields).position(|(kind, text)| !kind.admits(text))?;
        let column =
            if self.kinds[position] == ColumnKind::Id { "JobID" } else { &self.columns[position] };
        Some((column, fields[position]))
    }

    /// Returns every way to give each column a value, or `None` if there are too many to try.
    pub fn readings(&self, row: &str) -> Option<Vec<Vec<String>>> {
        let fields = Vec::from_iter(row.split(&self.delimiter));
        let is_plain = fields.len() == self.kinds.len() && !row.contains('\n');
        if is_plain {
            return Some(vec![fields.into_iter().map(String::from).collect()]);
        }
        let mut search =
            ReadingSearch { heading: self, assigned: Vec::new(), found: Vec::new(), tries: 0 };
        search.assign(&fields)?;
        Some(search.found)
    }
}

struct ReadingSearch<'a> {
    heading: &'a SacctHeading,
    /// The fields that make up the value of each column so far.
    assigned: Vec<&'a [&'a str]>,
    found: Vec<Vec<String>>,
    tries: u32,
}

impl<'a> ReadingSearch<'a> {
    /// Assigns `fields` to the remaining columns in every possible way. Returns `None` if the search
    /// grows too large.
    fn assign(&mut self, fields: &'a [&'a str]) -> Option<()> {
        self.tries += 1;
        let kinds = &self.heading.kinds[self.assigned.len()..];
        match (kinds.first(), fields.len().checked_sub(kinds.len())) {
            (None, Some(0)) => self.keep(),
            (Some(kind), Some(surplus)) if kind.admits(fields[0]) => {
                let is_text = kind.is_free_text()
                    && (*kind != ColumnKind::Directory || !fields[0].is_empty());
                for count in 1..=if is_text { surplus + 1 } else { 1 } {
                    self.assigned.push(&fields[..count]);
                    self.assign(&fields[count..])?;
                    self.assigned.pop();
                }
            }
            _ => {}
        }
        (self.tries < TRIES && self.found.len() <= 64).then_some(())
    }

    fn keep(&mut self) {
        debug_assert_eq!(self.assigned.len(), self.heading.columns.len());
        let columns = || self.heading.kinds.iter().zip(&self.assigned);
        let is_step = columns().any(|(kind, id)| *kind == ColumnKind::Id && is_step(id[0]));
        let has_job_text = columns().any(|(kind, fields)| {
            matches!(kind, ColumnKind::JobText | ColumnKind::Directory) && **fields != [""]
        });
        if !(is_step && has_job_text) {
            let values = self.assigned.iter().map(|fields| fields.join(&self.heading.delimiter));
            self.found.push(values.collect());
        }
    }
}

/// An array's list of tasks also has dots if `sacct` cut it short.
fn is_step(id: &str) -> bool {
    id.contains('.') && !id.contains('[')
}
