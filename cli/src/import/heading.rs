//! The heading of what `sacct` printed, and the ways in which a row's text can be dealt to its columns.
//!
//! `sacct` escapes nothing, so a name or a path may hold the delimiter or a line break.

use anyhow::{Result, ensure};
use muster_commands::views::states;
use muster_slurm::syntax::number;

/// The most ways that are tried for one row.
const TRIES: u32 = 100_000;
const NEEDED: [&[&str]; 5] =
    [&["JobID", "JobIDRaw"], &["User", "UID"], &["State"], &["Start"], &["End"]];

/// What a column holds.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Shape {
    /// Whatever a user typed.
    Name,
    /// The same, and empty for a step.
    JobText,
    /// A `JobText` that begins with `/`.
    Directory,
    Id,
    State,
    Number,
    /// Digits and punctuation, or one of Slurm's words for none.
    Time,
    Tres,
    /// What follows the last delimiter of `--parsable`.
    Nothing,
    Other,
}

impl Shape {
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
            Self::Time => begins_with_digit || ["", "Unknown", "None"].contains(&text),
            Self::Tres => text.is_empty() || text.contains('='),
            Self::Nothing => text.trim().is_empty(),
            Self::Other => true,
        }
    }
}

pub struct Heading {
    pub columns: Vec<String>,
    shapes: Vec<Shape>,
    delimiter: String,
}

impl Heading {
    /// The delimiter is whatever stands between the first two names.
    pub fn parse(line: &str, number: u64) -> Result<Self> {
        let is_letter = |c: char| c.is_ascii_alphabetic();
        let rest = line.trim_start().trim_start_matches(is_letter);
        let delimiter = rest.split(is_letter).next().unwrap_or_default().trim_matches(' ');
        let delimiter = if delimiter.is_empty() { "|" } else { delimiter }.to_owned();
        let names = line.split(&delimiter).map(|name| name.trim().to_owned());
        let columns = Vec::from_iter(names);
        let shapes = columns.iter().map(|column| Shape::of(column)).collect();
        let heading = Self { columns, shapes, delimiter };
        for names in NEEDED {
            ensure!(
                names.iter().any(|name| heading.place(name).is_some()),
                "line {number} has no heading {}; see `muster import --help`",
                names[0]
            );
        }
        Ok(heading)
    }

    pub fn place(&self, column: &str) -> Option<usize> {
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

    /// Whether `line` is the rest of a text with a line break in it, and no row of its own. `row` has
    /// `fields` fields so far.
    pub fn continues(&self, row: &str, fields: usize, line: &str) -> bool {
        let Some(first_text) = self.shapes.iter().position(|shape| shape.is_free_text()) else {
            return false;
        };
        let begins_with_id = self.shapes[0] == Shape::Id
            && line.split_once(&self.delimiter).is_some_and(|(id, _)| Shape::Id.admits(id));
        let more = self.fields_in(line);
        let last = self.shapes[self.shapes.len() - 1];
        let is_whole = fields >= self.shapes.len()
            && (last != Shape::Nothing
                || row.trim_end_matches([' ', '\t']).ends_with(&self.delimiter));
        match is_whole {
            _ if self.is_repeated_by(line) => false,
            true => last.is_free_text() && more <= first_text && !begins_with_id,
            false => fields > first_text && !(begins_with_id && more >= self.shapes.len()),
        }
    }

    /// For a row with no reading: the first column that cannot have its value, and that value, if the
    /// fields that are too many are the job's name's.
    pub fn misfit<'a>(&self, row: &'a str) -> Option<(&str, &'a str)> {
        let mut fields = Vec::from_iter(row.split(&self.delimiter));
        let surplus = fields.len().checked_sub(self.shapes.len()).filter(|count| *count > 0)?;
        let name = self.place("JobName")?;
        fields.drain(name..name + surplus);
        let place =
            self.shapes.iter().zip(&fields).position(|(shape, text)| !shape.admits(text))?;
        let column = if self.shapes[place] == Shape::Id { "JobID" } else { &self.columns[place] };
        Some((column, fields[place]))
    }

    /// Each way to give every column a value, or `None` if there are too many to try.
    pub fn readings(&self, row: &str) -> Option<Vec<Vec<String>>> {
        let fields = Vec::from_iter(row.split(&self.delimiter));
        let is_plain = fields.len() == self.shapes.len() && !row.contains('\n');
        if is_plain {
            return Some(vec![fields.into_iter().map(String::from).collect()]);
        }
        let mut search = Search { heading: self, dealt: Vec::new(), found: Vec::new(), tries: 0 };
        search.deal(&fields)?;
        Some(search.found)
    }
}

struct Search<'a> {
    heading: &'a Heading,
    /// The fields that make up the value of each column so far.
    dealt: Vec<&'a [&'a str]>,
    found: Vec<Vec<String>>,
    tries: u32,
}

impl<'a> Search<'a> {
    /// Deals these fields to the columns that are left.
    fn deal(&mut self, fields: &'a [&'a str]) -> Option<()> {
        self.tries += 1;
        let shapes = &self.heading.shapes[self.dealt.len()..];
        match (shapes.first(), fields.len().checked_sub(shapes.len())) {
            (None, Some(0)) => self.keep(),
            (Some(shape), Some(surplus)) if shape.admits(fields[0]) => {
                let is_text =
                    shape.is_free_text() && (*shape != Shape::Directory || !fields[0].is_empty());
                for count in 1..=if is_text { surplus + 1 } else { 1 } {
                    self.dealt.push(&fields[..count]);
                    self.deal(&fields[count..])?;
                    self.dealt.pop();
                }
            }
            _ => {}
        }
        (self.tries < TRIES && self.found.len() <= 64).then_some(())
    }

    fn keep(&mut self) {
        let columns = || self.heading.shapes.iter().zip(&self.dealt);
        let is_step = columns().any(|(shape, id)| *shape == Shape::Id && is_step(id[0]));
        let has_job_text = columns().any(|(shape, fields)| {
            matches!(shape, Shape::JobText | Shape::Directory) && **fields != [""]
        });
        if !(is_step && has_job_text) {
            let values = self.dealt.iter().map(|fields| fields.join(&self.heading.delimiter));
            self.found.push(values.collect());
        }
    }
}

/// A list of an array's tasks that was cut short has dots too.
fn is_step(id: &str) -> bool {
    id.contains('.') && !id.contains('[')
}
