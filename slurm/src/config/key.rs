//! The shape of a table of keys, and how a pair is applied through one.

use super::unbuilt::{Finding, Rows, Unbuilt, Verdict};
use super::value::list;
use crate::syntax::Expected;

/// More than any key has.
const OPTIONS: usize = 256;

/// The keys of one kind of line, which fill in a `T`.
pub struct Table<T: 'static> {
    /// Where these keys belong, for messages.
    pub place: &'static str,
    pub supported: &'static [&'static [Key<T>]],
    /// The other keys, and what the supported ones leave out.
    pub unbuilt: &'static [Unbuilt],
}

pub struct Key<T> {
    pub name: &'static str,
    pub set: fn(&mut T, &str) -> Result<(), Fault>,
    pub show: Option<fn(&T) -> Option<String>>,
}

/// Why a value was not taken in full.
pub enum Fault {
    Invalid(String),
    /// These parts of it, between commas, have no effect. The rest was taken.
    Unsupported(String),
}

impl From<Expected> for Fault {
    fn from(expected: Expected) -> Self {
        Self::Invalid(expected.to_string())
    }
}

pub const fn key<T>(name: &'static str, set: fn(&mut T, &str) -> Result<(), Fault>) -> Key<T> {
    Key { name, set, show: None }
}

impl<T> Key<T> {
    /// Has `scontrol show config` list the key whenever `show` has a value for it.
    pub const fn shown(self, show: fn(&T) -> Option<String>) -> Self {
        Self { show: Some(show), ..self }
    }
}

/// Stores a value that was read well.
pub fn put<V>(field: &mut V, value: Result<V, Expected>) -> Result<(), Fault> {
    *field = value?;
    Ok(())
}

/// Reports `parts`, if there are any.
pub fn unsupported<'a>(parts: impl IntoIterator<Item = &'a str>) -> Result<(), Fault> {
    let parts: Vec<_> = parts.into_iter().collect();
    if parts.is_empty() { Ok(()) } else { Err(Fault::Unsupported(parts.join(","))) }
}

impl<T> Table<T> {
    pub fn keys(&self) -> impl Iterator<Item = &Key<T>> {
        self.supported.iter().copied().flatten()
    }

    pub fn supports(&self, name: &str) -> bool {
        self.keys().any(|key| key.name.eq_ignore_ascii_case(name))
    }

    /// Returns the parts of the pair that do not act, or the cause of an error.
    pub fn apply(&self, target: &mut T, name: &str, value: &[u8]) -> Result<Vec<Finding>, String> {
        // As `scontrol show config` writes an empty value.
        let value = if value == b"(null)" { &[] } else { value };
        let Some(Key { name, set, .. }) =
            self.keys().find(|key| key.name.eq_ignore_ascii_case(name))
        else {
            let rows = Rows::of(self.unbuilt, name);
            let rows = rows.ok_or_else(|| format!("{name} is not a key of {}", self.place))?;
            if rows.has_options() {
                return judge(&rows, name, text(name, value)?);
            }
            let finding = Some(rows.judge("")).filter(|it| it.row.verdict != Verdict::Met);
            let is_said = |it: &Finding| !value.is_empty() || it.row.verdict == Verdict::NotNeeded;
            return Ok(Vec::from_iter(finding.filter(is_said)));
        };
        let value = text(name, value)?;
        match set(target, value) {
            Ok(()) => Ok(Vec::new()),
            Err(Fault::Unsupported(parts)) => {
                judge(&Rows::of(self.unbuilt, name).unwrap_or(Rows::none(name)), name, &parts)
            }
            Err(Fault::Invalid(cause)) => Err(format!("{name} is {value:?}: {cause}")),
        }
    }
}

fn judge(rows: &Rows, name: &str, options: &str) -> Result<Vec<Finding>, String> {
    if list(options).count() > OPTIONS {
        return Err(format!("{name} has more than {OPTIONS} options that are not supported"));
    }
    let findings = list(options).map(|option| rows.judge(option));
    Ok(findings.filter(|finding| finding.row.verdict != Verdict::Met).collect())
}

pub fn text<'a>(name: &str, value: &'a [u8]) -> Result<&'a str, String> {
    str::from_utf8(value).map_err(|_| format!("the value of {name} is not UTF-8"))
}
