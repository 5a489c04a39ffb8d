//! Compares two versions of a record, under the names and in the forms that Slurm's commands take.
//!
//! Each kind of record has a function that lists its [`RecordFields`]. Those functions take their
//! message apart with a pattern that names every field, so a new field does not compile until it is
//! listed. The settings, nodes and partitions of a configuration are listed by the tables of
//! [`config`](crate::config).

pub mod accounts;
pub mod cluster;
pub mod job;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use muster_proto::v1::change::{Action, Entity};
use muster_proto::v1::{Change, Counted, FieldChange};

use crate::syntax::{gres, moment};
use crate::units::Time;

/// A record's keys and values. A key that is not set is left out, or has an empty value.
pub type RecordFields = Vec<(&'static str, String)>;

/// The keys whose values are times.
const TIMES: [&str; 5] = ["StartTime", "EndTime", "Deadline", "ResumeAfter", "OverRunEnd"];

/// The change from `old` to `new`, where `None` is a record that does not exist. A record that is added
/// or removed lists only what differs from `usual`.
pub fn compare<T>(
    entity: Entity,
    name: impl ToString,
    [old, new]: [Option<&T>; 2],
    usual: &T,
    fields_of: impl Fn(&T) -> RecordFields,
) -> Change {
    let unusual = |record| {
        let usual = fields_of(usual);
        Vec::from_iter(fields_of(record).into_iter().filter(|field| !usual.contains(field)))
    };
    let (action, old, new) = match (old, new) {
        (Some(old), Some(new)) => (Action::Set, fields_of(old), fields_of(new)),
        (None, Some(new)) => (Action::Add, Vec::new(), unusual(new)),
        (old, None) => (Action::Remove, old.map(unusual).unwrap_or_default(), Vec::new()),
    };
    Change { action: action.into(), ..set(entity, name, differing(&old, &new)) }
}

/// A change of these fields of a record that exists before and after.
pub fn set(entity: Entity, name: impl ToString, fields: Vec<FieldChange>) -> Change {
    Change { entity: entity.into(), name: name.to_string(), fields, ..Change::default() }
}

pub fn field(name: &str, before: impl ToString, after: impl ToString) -> FieldChange {
    FieldChange { name: name.into(), before: Some(before.to_string()), after: after.to_string() }
}

/// The keys whose values differ, in the order of `new` and then of `old`.
pub fn differing(old: &RecordFields, new: &RecordFields) -> Vec<FieldChange> {
    fn value<'a>(fields: &'a RecordFields, key: &str) -> Option<&'a str> {
        fields.iter().find(|(name, _)| *name == key).map(|(_, value)| &**value)
    }
    let dropped = old.iter().filter(|(key, _)| value(new, key).is_none());
    let pairs = new
        .iter()
        .chain(dropped)
        .map(|(key, _)| (key, [old, new].map(|fields| value(fields, key).unwrap_or_default())));
    let changed = pairs.filter(|(_, [before, after])| before != after);
    changed.map(|(key, [before, after])| field(key, before, after)).collect()
}

/// A value of the key `name` as a user in `zone` would type it.
pub fn localized(name: &str, value: &str, zone: &TimeZone) -> String {
    match value.parse::<Timestamp>() {
        Ok(time) if TIMES.contains(&name) => moment::format(Time(time.as_millisecond()), zone),
        _ => value.into(),
    }
}

fn time(time_ms: Option<i64>) -> String {
    optional(time_ms.map(|time_ms| moment::format(Time(time_ms), &TimeZone::UTC) + "Z"))
}

fn optional(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

fn joined(items: impl IntoIterator<Item = impl ToString>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(",")
}

fn counted(all: &[Counted]) -> String {
    joined(all.iter().map(gres::format_counted))
}

#[cfg(test)]
mod tests;
