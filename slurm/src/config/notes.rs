//! Collects what there is to say of each setting, and settles it once all the files are read.

use std::collections::BTreeSet;
use std::fmt;

use muster_proto::v1::Config;

use super::Place;
use super::draft::Draft;
use super::key::Table;
use super::source::Pair;
use super::unbuilt::{Finding, Verdict};

/// A setting that does not act as it is written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Note {
    pub place: Place,
    pub kind: NoteKind,
    /// What `MusterIgnore` would name.
    pub key: &'static str,
    /// The key, perhaps with the value that is meant.
    pub subject: String,
    /// What happens without it.
    pub effect: String,
}

/// Worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NoteKind {
    /// It is not built, and restricts users or changes what a job gets.
    Refused,
    /// It acts, and may not do what was meant.
    Warning,
    /// It is not built, and the cluster can do without it.
    Unsupported,
    /// It is not built, and `MusterIgnore` accepts that.
    Ignored,
    /// It concerns only Slurm's plumbing, or Slurm would not act on it either.
    NotNeeded,
}

impl Note {
    pub fn warning(place: Place, key: &'static str, effect: String) -> Self {
        Self { place, kind: NoteKind::Warning, key, subject: key.into(), effect }
    }

    /// The sentence, without the place.
    pub fn verdict(&self) -> String {
        let Self { key, effect, .. } = self;
        let subject = self.subject.escape_debug();
        match self.kind {
            NoteKind::Refused => {
                format!("{subject} is not supported: {effect}. MusterIgnore={key} accepts that")
            }
            NoteKind::Warning => format!("{subject} {effect}"),
            NoteKind::Unsupported => {
                format!("{subject} is not supported yet, and has no effect: {effect}")
            }
            NoteKind::Ignored => format!("{subject} is ignored: {effect}"),
            NoteKind::NotNeeded => format!("{subject} is not needed"),
        }
    }
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.place, self.verdict())
    }
}

#[derive(Default)]
pub struct Notes {
    findings: Vec<(Place, Finding)>,
    /// Each finding's subject and loss. A key can mean one thing in a partition and another outside.
    said: BTreeSet<(String, &'static str)>,
    warnings: Vec<Note>,
    supported: Vec<(Place, String)>,
}

impl Notes {
    /// A pair that is wrong does not stop the rest. Returns the cause of each error.
    pub fn apply<T>(
        &mut self,
        table: &Table<T>,
        target: &mut T,
        pairs: &[Pair],
        place: &Place,
    ) -> Vec<String> {
        let mut causes = Vec::new();
        for (key, value) in pairs {
            match table.apply(target, key, value) {
                Ok(findings) if findings.is_empty() => self.support(key, place),
                Ok(findings) => findings.into_iter().for_each(|it| self.add(it, place)),
                Err(cause) => causes.push(cause),
            }
        }
        causes
    }

    pub fn support(&mut self, key: &str, place: &Place) {
        if !self.supported.iter().any(|(_, known)| known.eq_ignore_ascii_case(key)) {
            self.supported.push((place.clone(), key.into()));
        }
    }

    pub fn add(&mut self, finding: Finding, place: &Place) {
        if self.said.insert((finding.subject(), finding.row.loss)) {
            self.findings.push((place.clone(), finding));
        }
    }

    pub fn warn(&mut self, place: &Place, key: &'static str, effect: String) {
        self.warnings.push(Note::warning(place.clone(), key, effect));
    }

    /// The notes, worst first and then in the order of the files, and the keys that act.
    pub fn settle(mut self, config: &Config, draft: &Draft) -> (Vec<Note>, Vec<(Place, String)>) {
        self.findings.sort_by_key(|(_, finding)| finding.row.verdict);
        let note = |(place, finding): (Place, Finding)| {
            let Finding { key, row, ref option } = finding;
            let subject = finding.subject();
            let kind = match row.verdict {
                Verdict::NotNeeded | Verdict::Met => NoteKind::NotNeeded,
                _ if (row.is_idle)(config, draft, option) => NoteKind::NotNeeded,
                _ if draft.ignores(key, option) => NoteKind::Ignored,
                Verdict::Warns => NoteKind::Unsupported,
                Verdict::Restricts | Verdict::Changes => NoteKind::Refused,
            };
            Note { place, kind, key, subject, effect: row.loss.into() }
        };
        let mut notes = Vec::from_iter(self.findings.into_iter().map(note).chain(self.warnings));
        notes.sort_by_key(|note| note.kind);
        (notes, self.supported)
    }
}
