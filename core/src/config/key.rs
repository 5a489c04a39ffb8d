//! The shape of a table of keys, and how a pair is applied through one.

use super::NoteKind;
use crate::syntax::Expected;

/// The keys of one kind of line, which fill in a `T`.
pub struct Table<T: 'static> {
    /// Where these keys belong, for messages.
    pub place: &'static str,
    pub supported: &'static [&'static [Key<T>]],
    /// Names between spaces.
    pub not_needed: &'static str,
    /// Names between spaces. `NAME=A|B` lists the values that ask for what Muster does anyway.
    pub unsupported: &'static str,
}

pub struct Key<T> {
    pub name: &'static str,
    pub set: fn(&mut T, &str) -> Result<(), Fault>,
    pub show: Option<fn(&T) -> Option<String>>,
}

/// Why a value was not taken in full.
pub enum Fault {
    Invalid(String),
    /// This part of it has no effect. The rest was taken.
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

    /// Returns the kind and subject of a note, if the pair calls for one, or the cause of an error.
    pub fn apply(
        &self,
        target: &mut T,
        name: &str,
        value: &[u8],
    ) -> Result<Option<(NoteKind, String)>, String> {
        if let Some(Key { name, set, .. }) =
            self.keys().find(|key| key.name.eq_ignore_ascii_case(name))
        {
            // As `scontrol show config` writes an empty value.
            let value =
                Some(text(name, value)?).filter(|value| *value != "(null)").unwrap_or_default();
            return match set(target, value) {
                Ok(()) => Ok(None),
                Err(Fault::Unsupported(part)) => {
                    Ok(Some((NoteKind::Unsupported, format!("{name}={part}"))))
                }
                Err(Fault::Invalid(cause)) => Err(format!("{name} is {value:?}: {cause}")),
            };
        }
        if let Some((name, _)) = find(self.not_needed, name) {
            return Ok(Some((NoteKind::NotNeeded, name.into())));
        }
        let (name, met) =
            find(self.unsupported, name).ok_or(format!("{name} is not a key of {}", self.place))?;
        let met = value.is_empty()
            || met.split('|').any(|met| met.as_bytes().eq_ignore_ascii_case(value));
        Ok((!met).then(|| (NoteKind::Unsupported, name.into())))
    }
}

fn find(list: &'static str, name: &str) -> Option<(&'static str, &'static str)> {
    let mut entries =
        list.split_ascii_whitespace().map(|entry| entry.split_once('=').unwrap_or((entry, "")));
    entries.find(|(known, _)| known.eq_ignore_ascii_case(name))
}

pub fn text<'a>(name: &str, value: &'a [u8]) -> Result<&'a str, String> {
    str::from_utf8(value).map_err(|_| format!("the value of {name} is not UTF-8"))
}
