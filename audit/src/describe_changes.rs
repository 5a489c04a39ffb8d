//! The words for what an event changed, with each field before and after.

use jiff::tz::TimeZone;
use muster_proto::v1::change::{Action, Entity};
use muster_proto::v1::{Change, FieldChange};
use muster_slurm::changes::localized;

/// A sentence names this many records, and counts the others.
const RECORDS_NAMED: usize = 20;
const UNSET: &str = "(null)";

/// Such as `set QOS long: Priority 10 -> 99999; remove QOS short`. `omitted` more are not in
/// `changes`.
pub fn list(changes: &[Change], omitted: u32, zone: &TimeZone) -> String {
    let described = |change: &Change| {
        let verb = change.action().as_str_name().to_ascii_lowercase();
        let colon = if change.fields.is_empty() { "" } else { ": " };
        format!("{verb} {}{colon}{}", record(change), fields(change, zone))
    };
    let mut parts = Vec::from_iter(changes.iter().take(RECORDS_NAMED).map(described));
    let more = changes.len() - parts.len() + omitted as usize;
    parts.extend((more > 0).then(|| format!("and {more} more")));
    parts.join("; ")
}

/// Such as `Priority 10 -> 99999, MaxWall (null) -> 01:00:00`, or `Priority=10` for a new record.
pub fn fields(change: &Change, zone: &TimeZone) -> String {
    let described = |FieldChange { name, before, after }: &FieldChange| {
        let value = |value: &str| quoted(localized(name, value, zone));
        match (change.action(), before) {
            (Action::Set, Some(before)) => format!("{name} {} -> {}", value(before), value(after)),
            (Action::Remove, Some(before)) => format!("{name} was {}", value(before)),
            (Action::Add, _) | (_, None) => format!("{name}={}", value(after)),
        }
    };
    Vec::from_iter(change.fields.iter().map(described)).join(", ")
}

fn record(change: &Change) -> String {
    let Change { name, account, user, partition, .. } = change;
    match change.entity() {
        Entity::Qos => format!("QOS {name}"),
        Entity::Association => {
            let key = [account, user, partition].map(String::as_str).join(" ");
            format!("association {name} ({})", key.trim_end())
        }
        entity => format!("{} {name}", entity.as_str_name().to_ascii_lowercase()),
    }
}

/// Quotes a value that could otherwise pass for the words around it.
fn quoted(value: String) -> String {
    match &*value {
        "" => UNSET.into(),
        text if text == UNSET || text.contains(|c: char| c.is_whitespace() || c == '"') => {
            format!("{text:?}")
        }
        _ => value,
    }
}
