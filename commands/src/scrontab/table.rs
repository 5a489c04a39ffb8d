//! Reads a crontab: its variables, its `#SCRON` options, and its entries.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::ops::RangeInclusive;

use muster_slurm::limits::CRON_ENTRIES;
use muster_slurm::syntax::cron::{self, CronSchedule};

use crate::sbatch::directives;

#[derive(Debug)]
pub(super) struct TableEntry {
    /// The five fields of time.
    pub times: String,
    pub schedule: CronSchedule,
    pub options: Vec<OsString>,
    /// With the variables replaced.
    pub command: String,
    /// From the first `#SCRON` line to the entry, counted from 0.
    pub lines: RangeInclusive<u32>,
}

/// An error has the line, counted from 1, and the cause.
pub(super) fn read(text: &str) -> Result<Vec<TableEntry>, (u32, String)> {
    let mut entries = Vec::new();
    let mut variables = BTreeMap::new();
    let mut options = Vec::new();
    let mut first_line = None;
    for (line, index) in text.lines().map(str::trim).zip(0..) {
        let failed = |cause: String| (index + 1, cause);
        if line.contains('\r') {
            return Err(failed(
                "a carriage return ends no line; save the file with LF or CRLF".into(),
            ));
        } else if let Some(rest) = line.strip_prefix("#SCRON") {
            options.extend(directives::split(rest.as_bytes()).map_err(failed)?);
            first_line.get_or_insert(index);
        } else if let Some((name, value)) = assignment(line) {
            variables.insert(name, value);
        } else if !line.is_empty() && !line.starts_with('#') {
            if entries.len() == CRON_ENTRIES {
                return Err(failed(format!("a crontab may have {CRON_ENTRIES} entries")));
            }
            let (times, command) = split_entry(line);
            entries.push(TableEntry {
                schedule: CronSchedule::parse(&times).map_err(|it| failed(it.to_string()))?,
                times,
                options: std::mem::take(&mut options),
                command: Some(expand(command, &variables))
                    .filter(|command| !command.is_empty())
                    .ok_or_else(|| failed("expected a command after the time".into()))?,
                lines: first_line.take().unwrap_or(index)..=index,
            });
        }
    }
    Ok(entries)
}

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

fn assignment(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.split_once('=')?;
    let (name, value) = (name.trim_end(), value.trim_start());
    let unquoted =
        ['"', '\''].iter().find_map(|quote| value.strip_prefix(*quote)?.strip_suffix(*quote));
    (!name.is_empty() && name.chars().all(is_in_name)).then_some((name, unquoted.unwrap_or(value)))
}

/// The fields of time, with one space between them, and the rest of the line.
fn split_entry(line: &str) -> (String, &str) {
    let mut rest = line;
    let mut next_field = || {
        let (field, after) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
        rest = after.trim_start();
        field
    };
    let count = if line.starts_with('@') { 1 } else { 5 };
    let times = Vec::from_iter((0..count).map(|_| next_field())).join(" ");
    (cron::spelled_out(&times).into(), rest)
}

/// Replaces each `$NAME` that the crontab has set, and leaves any other to the shell.
fn expand(command: &str, variables: &BTreeMap<&str, &str>) -> String {
    let mut pieces = command.split('$');
    let mut expanded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (name, rest) = piece.split_at(piece.find(|c| !is_in_name(c)).unwrap_or(piece.len()));
        match variables.get(name) {
            Some(value) => expanded.extend([value, rest]),
            None => expanded.extend(["$", piece]),
        }
    }
    expanded
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_hold_for_one_entry_and_variables_for_all_that_follow() {
        let text = "DIR=\"/a b\"\r\n#SCRON -J tick\n# why\n#SCRON -t 1\n\
                    *  */2 * * *\t$DIR/run $DIRX a=1\n\n@daily echo $DIR";
        let [first, second] = &read(text).unwrap()[..] else { panic!() };
        assert_eq!((&*first.times, &*first.command), ("* */2 * * *", "/a b/run $DIRX a=1"));
        assert_eq!((first.options.len(), first.lines.clone()), (4, 1..=4));
        assert_eq!((&*second.times, &*second.command), ("0 0 * * *", "echo /a b"));
        assert_eq!((second.options.len(), second.lines.clone()), (0, 6..=6));
    }

    #[test]
    fn an_error_names_its_line_and_its_cause() {
        assert_eq!(
            read("\n61 * * * * x").unwrap_err(),
            (2, "expected minutes from 0 to 59".into())
        );
        assert!(read("A=1\r@daily x\r").unwrap_err().1.starts_with("a carriage return"));
        assert_eq!(read("@daily").unwrap_err(), (1, "expected a command after the time".into()));
    }
}
