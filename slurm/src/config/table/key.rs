//! The type of a table of configuration keys, and how a `KEY=VALUE` pair is applied through a
//! table.

use super::unbuilt::{RulesForKey, Severity, UnbuiltRule, UnbuiltSetting};
use super::value::{ValueError, list};
use crate::syntax::ExpectedSyntax;

/// The limit on unsupported options in one value. No key has this many options.
const OPTIONS: usize = 256;

/// The keys of one kind of line or file. Applying a pair through the table fills in a `T`.
pub struct KeyTable<T: 'static> {
    /// Names the line or file in messages, such as `a NodeName line`.
    pub place: &'static str,
    pub supported: &'static [&'static [ConfigKey<T>]],
    /// The keys that are not built, and the options of supported keys that are not built.
    pub unbuilt: &'static [UnbuiltRule],
}

/// One row of a [`KeyTable`]: all that Muster knows about a supported key.
pub struct ConfigKey<T> {
    pub name: &'static str,
    /// Parses a value and stores it.
    pub set: fn(&mut T, &str) -> Result<(), ValueError>,
    /// Formats the value for `scontrol show config` and for the differences between configurations.
    pub show: Option<fn(&T) -> Option<String>>,
    /// The value of a key that a file leaves out, as a file would write it.
    pub default: Option<&'static str>,
}

pub const fn key<T>(
    name: &'static str,
    set: fn(&mut T, &str) -> Result<(), ValueError>,
) -> ConfigKey<T> {
    ConfigKey { name, set, show: None, default: None }
}

/// Short for `key(name, set).shown(show)`, in which the closures' types need no annotation.
pub const fn shown_key<T>(
    name: &'static str,
    set: fn(&mut T, &str) -> Result<(), ValueError>,
    show: fn(&T) -> Option<String>,
) -> ConfigKey<T> {
    key(name, set).shown(show)
}

impl<T> ConfigKey<T> {
    /// Sets how the key's value is displayed. The key is left out where `show` returns `None`.
    pub const fn shown(self, show: fn(&T) -> Option<String>) -> Self {
        Self { show: Some(show), ..self }
    }

    /// Sets the default of a cluster-wide key. Without a default, the key's field is zero or empty.
    pub const fn defaults_to(self, text: &'static str) -> Self {
        Self { default: Some(text), ..self }
    }
}

/// Stores a parsed value, or passes on the parser's error.
pub fn put<V>(field: &mut V, value: Result<V, ExpectedSyntax>) -> Result<(), ValueError> {
    *field = value?;
    Ok(())
}

/// Reports `parts` as unsupported options, if there are any.
pub fn unsupported<'a>(parts: impl IntoIterator<Item = &'a str>) -> Result<(), ValueError> {
    let parts: Vec<_> = parts.into_iter().collect();
    if parts.is_empty() { Ok(()) } else { Err(ValueError::Unsupported(parts.join(","))) }
}

impl<T> KeyTable<T> {
    pub fn keys(&self) -> impl Iterator<Item = &ConfigKey<T>> {
        self.supported.iter().copied().flatten()
    }

    /// Sets every key that has a default.
    pub fn set_defaults(&self, target: &mut T) {
        for key in self.keys() {
            if let Some(text) = key.default {
                assert!((key.set)(target, text).is_ok(), "the default of {} is invalid", key.name);
            }
        }
    }

    /// Lists the keys that are displayed, with their values.
    pub fn describe(&self, target: &T) -> Vec<(&'static str, String)> {
        self.keys().filter_map(|key| Some((key.name, key.show?(target)?))).collect()
    }

    pub fn supports(&self, name: &str) -> bool {
        self.keys().any(|key| key.name.eq_ignore_ascii_case(name))
    }

    /// The one key that `start` abbreviates, or else `start` as it is. Only `scontrol` abbreviates keys.
    pub fn spelled_out<'a>(&self, start: &'a str) -> &'a str {
        let begins =
            |name: &&str| name.get(..start.len()).is_some_and(|it| it.eq_ignore_ascii_case(start));
        match Vec::from_iter(self.keys().map(|key| key.name).filter(begins))[..] {
            [only] if RulesForKey::of(self.unbuilt, start).is_none() => only,
            _ => start,
        }
    }

    /// Applies one pair to `target`. Returns the pair's settings that have no effect, or the cause
    /// of an error.
    pub fn apply(
        &self,
        target: &mut T,
        name: &str,
        value: &[u8],
    ) -> Result<Vec<UnbuiltSetting>, String> {
        // `scontrol show config` writes an empty value as `(null)`.
        let value = if value == b"(null)" { &[] } else { value };
        let Some(ConfigKey { name, set, .. }) =
            self.keys().find(|key| key.name.eq_ignore_ascii_case(name))
        else {
            let rules = RulesForKey::of(self.unbuilt, name);
            let rules = rules.ok_or_else(|| format!("{name} is not a key of {}", self.place))?;
            if rules.has_options() {
                return classify(&rules, name, text(name, value)?);
            }
            let setting =
                Some(rules.classify("")).filter(|setting| setting.rule.severity != Severity::Met);
            let is_said = |setting: &UnbuiltSetting| {
                !value.is_empty() || setting.rule.severity == Severity::NotNeeded
            };
            return Ok(Vec::from_iter(setting.filter(is_said)));
        };
        let value = text(name, value)?;
        match set(target, value) {
            Ok(()) => Ok(Vec::new()),
            Err(ValueError::Unsupported(parts)) => classify(
                &RulesForKey::of(self.unbuilt, name).unwrap_or(RulesForKey::none(name)),
                name,
                &parts,
            ),
            Err(ValueError::Invalid(cause)) => Err(format!("{name} is {value:?}: {cause}")),
        }
    }
}

fn classify(rules: &RulesForKey, name: &str, options: &str) -> Result<Vec<UnbuiltSetting>, String> {
    if list(options).count() > OPTIONS {
        return Err(format!("{name} has more than {OPTIONS} options that are not supported"));
    }
    let unbuilt_settings = list(options).map(|option| rules.classify(option));
    Ok(unbuilt_settings.filter(|setting| setting.rule.severity != Severity::Met).collect())
}

pub fn text<'a>(name: &str, value: &'a [u8]) -> Result<&'a str, String> {
    str::from_utf8(value).map_err(|_| format!("the value of {name} is not UTF-8"))
}
