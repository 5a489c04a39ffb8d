//! What becomes of a setting of Slurm's that Muster does not act on: the shape of a table of them.

use muster_proto::v1::Config;

use super::draft::Draft;

/// Worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// It keeps users out of something. The file is refused.
    Restricts,
    /// It changes what a job gets. The file is refused.
    Changes,
    /// Something else is lost, and a warning says what.
    Warns,
    /// It concerns only Slurm's plumbing.
    NotNeeded,
    /// It asks for what Muster does anyway.
    Met,
}

/// Given all the files and the option's value, whether Slurm would not act on the setting either.
type IsIdle = fn(&Config, &Draft, &str) -> bool;

/// Settings that share a verdict.
pub struct Unbuilt {
    /// Between spaces. `KEY=A|B` is those values or options of the key, and `KEY` is all its others.
    settings: &'static str,
    pub verdict: Verdict,
    /// What happens without the setting.
    pub loss: &'static str,
    pub is_idle: IsIdle,
}

const fn row(settings: &'static str, verdict: Verdict, loss: &'static str) -> Unbuilt {
    Unbuilt { settings, verdict, loss, is_idle: |_, _, _| false }
}

pub const fn restricts(settings: &'static str, loss: &'static str) -> Unbuilt {
    row(settings, Verdict::Restricts, loss)
}

pub const fn changes(settings: &'static str, loss: &'static str) -> Unbuilt {
    row(settings, Verdict::Changes, loss)
}

pub const fn warns(settings: &'static str, loss: &'static str) -> Unbuilt {
    row(settings, Verdict::Warns, loss)
}

pub const fn not_needed(settings: &'static str) -> Unbuilt {
    row(settings, Verdict::NotNeeded, "")
}

pub const fn met(settings: &'static str) -> Unbuilt {
    row(settings, Verdict::Met, "")
}

/// For a value that no row lists.
static UNKNOWN: Unbuilt = changes("", "Muster does not know what it asks for");

impl Unbuilt {
    pub const fn unless(self, is_idle: IsIdle) -> Self {
        Self { is_idle, ..self }
    }

    /// Each key, with its options between `|`.
    fn entries(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let entries = self.settings.split_ascii_whitespace();
        entries.map(|entry| entry.split_once('=').unwrap_or((entry, "")))
    }
}

/// A setting that was read and does not act.
pub struct Finding {
    pub key: &'static str,
    /// The value or the option that is meant. Empty for the whole key, whose value may be a password.
    pub option: String,
    pub row: &'static Unbuilt,
}

impl Finding {
    pub fn subject(&self) -> String {
        match self.option.as_str() {
            "" => self.key.into(),
            option => format!("{}={option}", self.key),
        }
    }
}

/// The rows of a table that name one key.
pub struct Rows {
    key: &'static str,
    rows: Vec<(&'static str, &'static Unbuilt)>,
}

impl Rows {
    pub fn of(table: &'static [Unbuilt], name: &str) -> Option<Self> {
        let entries = table.iter().flat_map(|row| row.entries().map(move |entry| (entry, row)));
        let named = Vec::from_iter(entries.filter(|((key, _), _)| key.eq_ignore_ascii_case(name)));
        let &((key, _), _) = named.first()?;
        Some(Self { key, rows: named.iter().map(|&((_, options), row)| (options, row)).collect() })
    }

    pub fn none(key: &'static str) -> Self {
        Self { key, rows: Vec::new() }
    }

    /// Whether the verdict depends on the value.
    pub fn has_options(&self) -> bool {
        self.rows.iter().any(|(options, _)| !options.is_empty())
    }

    /// A row for `a=1` counts before one for `a`, and that before one for the whole key.
    pub fn judge(&self, option: &str) -> Finding {
        let stem = option.split_once('=').map_or(option, |(stem, _)| stem);
        let listing = |word: &str| {
            let lists = |options: &str| options.split('|').any(|it| it.eq_ignore_ascii_case(word));
            self.rows.iter().find(|(options, _)| lists(options)).map(|&(_, row)| row)
        };
        let row = [option, stem, ""].into_iter().find_map(listing).unwrap_or(&UNKNOWN);
        Finding { key: self.key, option: option.into(), row }
    }
}
