//! Rules for the settings of Slurm's that Muster does not implement: whether each is refused, draws
//! a warning, or is accepted.

use muster_proto::v1::Config;

/// How much it matters that a setting is not implemented. The variants are ordered worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// The setting keeps users out of something. The file is refused.
    Restricts,
    /// The setting changes what a job gets. The file is refused.
    Changes,
    /// The cluster works without the setting, and a warning says what is lost.
    Warns,
    /// The setting concerns only Slurm's internals.
    NotNeeded,
    /// The setting asks for what Muster does anyway.
    Met,
}

/// What is known once all the files are read.
#[derive(Clone, Copy)]
pub struct FinalSettings<'a> {
    pub config: &'a Config,
    /// `JobAcctGatherParams=OverMemoryKill`, which `config` does not record.
    pub polls_memory: bool,
}

/// Tells whether Slurm would ignore the setting too. The text is the option, such as
/// `max_array_tasks=10`.
type IsIdle = fn(FinalSettings, &str) -> bool;

/// A rule for unimplemented settings that share a severity and an explanation.
pub struct UnbuiltRule {
    /// The settings, separated by spaces. `KEY=A|B` matches those values or options of the key, and
    /// a bare `KEY` matches all other values.
    settings: &'static str,
    pub severity: Severity,
    /// What happens without the setting.
    pub loss: &'static str,
    pub is_idle: IsIdle,
}

const fn rule(settings: &'static str, severity: Severity, loss: &'static str) -> UnbuiltRule {
    UnbuiltRule { settings, severity, loss, is_idle: |_, _| false }
}

pub const fn restricts(settings: &'static str, loss: &'static str) -> UnbuiltRule {
    rule(settings, Severity::Restricts, loss)
}

pub const fn changes(settings: &'static str, loss: &'static str) -> UnbuiltRule {
    rule(settings, Severity::Changes, loss)
}

pub const fn warns(settings: &'static str, loss: &'static str) -> UnbuiltRule {
    rule(settings, Severity::Warns, loss)
}

pub const fn not_needed(settings: &'static str) -> UnbuiltRule {
    rule(settings, Severity::NotNeeded, "")
}

pub const fn met(settings: &'static str) -> UnbuiltRule {
    rule(settings, Severity::Met, "")
}

/// The rule for a value that no other rule lists.
static UNKNOWN: UnbuiltRule = changes("", "Muster does not know what it asks for");

impl UnbuiltRule {
    /// Makes the rule a mere "not needed" note whenever `is_idle` holds.
    pub const fn unless(self, is_idle: IsIdle) -> Self {
        Self { is_idle, ..self }
    }

    /// Lists each key with its options, which are separated by `|`.
    fn entries(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let entries = self.settings.split_ascii_whitespace();
        entries.map(|entry| entry.split_once('=').unwrap_or((entry, "")))
    }
}

/// A setting that a file contains and that has no effect.
pub struct UnbuiltSetting {
    pub key: &'static str,
    /// The value or option that has no effect. It is empty if the whole key is meant, because the
    /// value may be a password.
    pub option: String,
    pub rule: &'static UnbuiltRule,
}

impl UnbuiltSetting {
    pub fn subject(&self) -> String {
        match self.option.as_str() {
            "" => self.key.into(),
            option => format!("{}={option}", self.key),
        }
    }
}

/// The rules of one table that name one key.
pub struct RulesForKey {
    key: &'static str,
    rules: Vec<(&'static str, &'static UnbuiltRule)>,
}

impl RulesForKey {
    pub fn of(table: &'static [UnbuiltRule], name: &str) -> Option<Self> {
        let entries = table.iter().flat_map(|rule| rule.entries().map(move |entry| (entry, rule)));
        let named = Vec::from_iter(entries.filter(|((key, _), _)| key.eq_ignore_ascii_case(name)));
        let &((key, _), _) = named.first()?;
        Some(Self {
            key,
            rules: named.iter().map(|&((_, options), rule)| (options, rule)).collect(),
        })
    }

    pub fn none(key: &'static str) -> Self {
        Self { key, rules: Vec::new() }
    }

    /// Whether the severity depends on the key's value.
    pub fn has_options(&self) -> bool {
        self.rules.iter().any(|(options, _)| !options.is_empty())
    }

    /// Finds the rule for an option. A rule for `a=1` wins over a rule for `a`, which wins over a
    /// rule for the whole key.
    pub fn classify(&self, option: &str) -> UnbuiltSetting {
        let stem = option.split_once('=').map_or(option, |(stem, _)| stem);
        let listing = |word: &str| {
            let lists =
                |options: &str| options.split('|').any(|listed| listed.eq_ignore_ascii_case(word));
            self.rules.iter().find(|(options, _)| lists(options)).map(|&(_, rule)| rule)
        };
        let rule = [option, stem, ""].into_iter().find_map(listing).unwrap_or(&UNKNOWN);
        UnbuiltSetting { key: self.key, option: option.into(), rule }
    }
}
