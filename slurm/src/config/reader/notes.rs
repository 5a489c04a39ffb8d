//! Collects the notes about settings, and classifies them once all the files are read.

use std::collections::BTreeSet;
use std::fmt;

use muster_proto::v1::Config;

use crate::config::error::FileLine;
use crate::config::keys::deferred::DeferredSettings;
use crate::config::lexer::KeyValue;
use crate::config::table::key::KeyTable;
use crate::config::table::unbuilt::{FinalSettings, Severity, UnbuiltSetting};

/// A note to the administrator about a setting that does not act as written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigNote {
    pub place: FileLine,
    pub kind: NoteKind,
    /// The name by which `MusterIgnore` accepts the setting.
    pub key: &'static str,
    /// The key, followed by the value if only that value is meant.
    pub subject: String,
    /// What happens without the setting.
    pub effect: String,
}

/// The variants are ordered worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NoteKind {
    /// The setting is not built, and restricts users or changes what a job gets.
    Refused,
    /// The setting takes effect, but may not do what was meant.
    Warning,
    /// The setting is not built, and the cluster works without it.
    Unsupported,
    /// The setting is not built, and `MusterIgnore` accepts that.
    Ignored,
    /// The setting concerns only Slurm's internals, or Slurm would ignore it too.
    NotNeeded,
}

impl ConfigNote {
    pub fn warning(place: FileLine, key: &'static str, effect: String) -> Self {
        Self { place, kind: NoteKind::Warning, key, subject: key.into(), effect }
    }

    /// The note's sentence, without the file and line.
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

impl fmt::Display for ConfigNote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.place, self.verdict())
    }
}

#[derive(Default)]
pub struct NoteCollector {
    unbuilt_settings: Vec<(FileLine, UnbuiltSetting)>,
    /// The subject and loss of each setting seen so far, to drop repeats. The loss is included
    /// because a key can mean one thing in a partition and another outside.
    said: BTreeSet<(String, &'static str)>,
    warnings: Vec<ConfigNote>,
    supported: Vec<(FileLine, String)>,
}

impl NoteCollector {
    /// Applies each pair through `table`, and returns the cause of each error. An invalid pair does
    /// not stop the rest.
    pub fn apply<T>(
        &mut self,
        table: &KeyTable<T>,
        target: &mut T,
        pairs: &[KeyValue],
        place: &FileLine,
    ) -> Vec<String> {
        let mut causes = Vec::new();
        for (key, value) in pairs {
            match table.apply(target, key, value) {
                Ok(unbuilt_settings) if unbuilt_settings.is_empty() => self.support(key, place),
                Ok(unbuilt_settings) => {
                    unbuilt_settings.into_iter().for_each(|setting| self.add(setting, place))
                }
                Err(cause) => causes.push(cause),
            }
        }
        causes
    }

    pub fn support(&mut self, key: &str, place: &FileLine) {
        if !self.supported.iter().any(|(_, known)| known.eq_ignore_ascii_case(key)) {
            self.supported.push((place.clone(), key.into()));
        }
    }

    /// Takes a key off the list of those that take effect, and returns where it first appears.
    pub fn withdraw(&mut self, key: &str) -> Option<FileLine> {
        let at = self.supported.iter().position(|(_, known)| known.eq_ignore_ascii_case(key))?;
        Some(self.supported.remove(at).0)
    }

    pub fn add(&mut self, setting: UnbuiltSetting, place: &FileLine) {
        if self.said.insert((setting.subject(), setting.rule.loss)) {
            self.unbuilt_settings.push((place.clone(), setting));
        }
    }

    pub fn warn(&mut self, place: &FileLine, key: &'static str, effect: String) {
        self.warnings.push(ConfigNote::warning(place.clone(), key, effect));
    }

    /// Returns the notes, worst first and then in the order of the files, and the keys that take
    /// effect.
    pub fn settle(
        mut self,
        config: &Config,
        deferred: &DeferredSettings,
    ) -> (Vec<ConfigNote>, Vec<(FileLine, String)>) {
        self.unbuilt_settings.sort_by_key(|(_, setting)| setting.rule.severity);
        let settings = FinalSettings { config, polls_memory: deferred.plugins.polls_memory };
        let note = |(place, setting): (FileLine, UnbuiltSetting)| {
            let UnbuiltSetting { key, rule, ref option } = setting;
            let subject = setting.subject();
            let kind = match rule.severity {
                Severity::NotNeeded | Severity::Met => NoteKind::NotNeeded,
                _ if (rule.is_idle)(settings, option) => NoteKind::NotNeeded,
                _ if deferred.ignores(key, option) => NoteKind::Ignored,
                Severity::Warns => NoteKind::Unsupported,
                Severity::Restricts | Severity::Changes => NoteKind::Refused,
            };
            ConfigNote { place, kind, key, subject, effect: rule.loss.into() }
        };
        let mut notes =
            Vec::from_iter(self.unbuilt_settings.into_iter().map(note).chain(self.warnings));
        notes.sort_by_key(|note| note.kind);
        (notes, self.supported)
    }
}
