//! Fits a message to an earlier format of the log, by the marks that `format.proto` defines.

use std::collections::HashMap;
use std::sync::LazyLock;

use prost::Message;
use prost_reflect::{DynamicMessage, FieldDescriptor, Kind, ReflectMessage, Value};

use crate::schema::{POOL, descriptor};
use crate::v1;

/// The newest log format that this build reads. A new log starts in this format.
pub const NEWEST: u32 = 2;

/// A field or an enum value that an earlier format lacks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FormatAddition {
    /// Such as `Resources.exclusive_user`.
    pub name: String,
    pub format: u32,
    /// Whether the message is still correct without the addition, which is so for the mark
    /// `kept_since`.
    pub is_optional: bool,
}

/// A message of the package `muster.v1` that the log stores, or that asks for something to be stored.
pub trait StoredMessage: Message + Default {
    const NAME: &str;
}

macro_rules! stored {
    ($($name:ident)*) => {
        $(impl StoredMessage for v1::$name {
            const NAME: &str = stringify!($name);
        })*
    };
}
stored!(Batch Command Config Event Hardware Reply Transaction);

/// Every marked field and enum value, by its full name.
static ADDITIONS: LazyLock<HashMap<String, FormatAddition>> = LazyLock::new(|| {
    let fields = POOL.all_messages().flat_map(|message| Vec::from_iter(message.fields()));
    let values = POOL.all_enums().flat_map(|values| Vec::from_iter(values.values()));
    let marked = fields
        .map(|field| (field.full_name().to_owned(), field.options()))
        .chain(values.map(|value| (value.full_name().to_owned(), value.options())));
    let addition = |(full_name, options): (String, DynamicMessage)| {
        let (mark, format) = options.extensions().next()?;
        let addition = FormatAddition {
            name: full_name.strip_prefix("muster.v1.")?.to_owned(),
            format: format.as_u32()?,
            is_optional: mark.name() == "kept_since",
        };
        Some((full_name, addition))
    };
    marked.filter_map(addition).collect()
});

/// Removes from a message every field and enum value that `format` lacks, and returns each of those
/// once.
pub fn lower<M: StoredMessage>(message: &mut M, format: u32) -> Vec<&'static FormatAddition> {
    let mut removed = Vec::new();
    if format < NEWEST {
        let mut dynamic = DynamicMessage::new(descriptor(M::NAME));
        dynamic.transcode_from(message).expect("a message fits its own descriptor");
        FormatDowngrade { format, removed: &mut removed }.message(&mut dynamic);
        if !removed.is_empty() {
            *message = dynamic.transcode_to().expect("a message fits its own descriptor");
        }
    }
    removed
}

/// Finds an addition that the message uses and needs, and that `format` lacks.
pub fn obstacle<M: StoredMessage + Clone>(
    message: &M,
    format: u32,
) -> Option<&'static FormatAddition> {
    if format >= NEWEST {
        return None;
    }
    lower(&mut message.clone(), format).into_iter().find(|addition| !addition.is_optional)
}

struct FormatDowngrade<'a> {
    format: u32,
    removed: &'a mut Vec<&'static FormatAddition>,
}

impl FormatDowngrade<'_> {
    fn message(&mut self, message: &mut DynamicMessage) {
        for field in message.descriptor().fields() {
            if message.has_field(&field)
                && !(self.keeps(field.full_name())
                    && self.value(&field, message.get_field_mut(&field)))
            {
                message.clear_field(&field);
            }
        }
    }

    /// Lowers one value of a field, and returns whether the value is kept.
    fn value(&mut self, field: &FieldDescriptor, value: &mut Value) -> bool {
        match (value, field.kind()) {
            (Value::Message(message), _) => self.message(message),
            (Value::List(values), _) => values.retain_mut(|value| self.value(field, value)),
            (Value::Map(values), Kind::Message(entry)) => {
                values.retain(|_, value| self.value(&entry.map_entry_value_field(), value));
            }
            (Value::EnumNumber(number), Kind::Enum(values)) => {
                return values.get_value(*number).is_none_or(|value| self.keeps(value.full_name()));
            }
            _ => {}
        }
        true
    }

    fn keeps(&mut self, full_name: &str) -> bool {
        let later = ADDITIONS.get(full_name).filter(|addition| addition.format > self.format);
        self.removed.extend(later.filter(|addition| !self.removed.contains(addition)));
        later.is_none()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use prost_reflect::MessageDescriptor;

    use super::*;
    use crate::v1::{Event, JobSpec, JobStarted, JobSubmitted, Resources, event};

    /// The stored messages that are no part of a `Batch`: Raft's own, and the attachments.
    const OUTSIDE_BATCHES: [&str; 5] = [
        "muster.raft.Content",
        "muster.raft.Frame",
        "muster.v1.Environment",
        "muster.v1.Invocation",
        "muster.v1.Withheld",
    ];

    const WHAT_TO_DO: &str = "\
The stored messages differ from their listing in proto/released/.
Never remove, rename, renumber or retype what a released format stores.
To add a field, mark it [(since) = N], or [(kept_since) = N] if an event is right without it.
To add an enum value, mark it [(value_since) = N].
N is format::NEWEST if no release has that format yet. Otherwise raise NEWEST, and use the new one.
Then update format-N.txt, and no earlier listing.";

    /// A line for each message and enum that `format` can store, with its fields or values.
    fn listing(format: u32) -> String {
        let mut lines = BTreeMap::new();
        list(&descriptor("Batch"), format, &mut lines);
        // The listing of format 1 was released without these.
        for name in OUTSIDE_BATCHES.into_iter().filter(|_| format > 1) {
            list(&POOL.get_message_by_name(name).unwrap(), format, &mut lines);
        }
        let lines = lines.into_iter().map(|(name, parts)| format!("{name}: {parts}\n"));
        String::from_iter(lines).replace("muster.v1.", "")
    }

    fn list(message: &MessageDescriptor, format: u32, lines: &mut BTreeMap<String, String>) {
        let has = |name: &str| ADDITIONS.get(name).is_none_or(|it| it.format <= format);
        let mut parts = Vec::new();
        for field in message.fields().filter(|field| has(field.full_name())) {
            match field.kind() {
                Kind::Message(inner) => list(&inner, format, lines),
                Kind::Enum(inner) => {
                    let values = inner.values().filter(|value| has(value.full_name()));
                    let values = values.map(|value| format!("{}={}", value.name(), value.number()));
                    lines.insert(inner.full_name().into(), Vec::from_iter(values).join(" "));
                }
                _ => {}
            }
            let count = match (field.is_list(), field.supports_presence()) {
                (true, _) => "*",
                (_, true) => "?",
                _ => "",
            };
            parts.push(format!("{}={}:{:?}{count}", field.name(), field.number(), field.kind()));
        }
        lines.insert(message.full_name().into(), parts.join(" "));
    }

    /// A field or a value that was added without its mark fails here.
    #[test]
    fn a_released_format_never_changes() {
        let found = listing(1);
        let released = include_str!("../released/format-1.txt");
        for (found, released) in found.lines().zip(released.lines()) {
            assert_eq!(found, released, "{WHAT_TO_DO}");
        }
        assert_eq!(found.len(), released.len(), "{WHAT_TO_DO}");
    }

    /// Format 1 has none of what later formats added, so only this test sees a change to that.
    #[test]
    fn each_later_format_matches_its_listing() {
        for format in 2..=NEWEST {
            let path = format!("{}/released/format-{format}.txt", env!("CARGO_MANIFEST_DIR"));
            let listed = std::fs::read_to_string(&path).unwrap_or_default();
            let found = listing(format);
            let only_in = |sign: char, one: &str, other: &str| {
                let lines = one.lines().filter(|line| !other.lines().any(|known| known == *line));
                String::from_iter(lines.map(|line| format!("{sign}{line}\n")))
            };
            let changes = only_in('-', &listed, &found) + &only_in('+', &found, &listed);
            assert!(changes.is_empty(), "{WHAT_TO_DO}\n{path} differs:\n{changes}");
        }
    }

    #[test]
    fn no_mark_names_a_format_that_is_yet_to_come() {
        assert_eq!(ADDITIONS.values().map(|addition| addition.format).max(), Some(NEWEST));
    }

    #[test]
    fn an_optional_field_is_left_out_of_an_earlier_format() {
        let started = |priority| Event {
            kind: Some(event::Kind::JobStarted(JobStarted {
                priority,
                eligible_ms: 7,
                ..JobStarted::default()
            })),
        };
        let mut event = started(Some(0));
        assert_eq!(obstacle(&event, 1), None);
        assert_eq!((lower(&mut event, 2).len(), &event), (0, &started(Some(0))));
        assert_eq!(lower(&mut event, 1)[0].name, "JobStarted.priority");
        assert_eq!(event, started(None));
    }

    #[test]
    fn a_field_that_matters_is_found_at_any_depth() {
        let resources = Some(Resources { exclusive_user: true, ..Resources::default() });
        let spec = Some(JobSpec { resources, sample_interval_s: 1, ..JobSpec::default() });
        let kind =
            event::Kind::JobSubmitted(Box::new(JobSubmitted { spec, ..JobSubmitted::default() }));
        let event = Event { kind: Some(kind) };
        assert_eq!(obstacle(&event, 1).unwrap().name, "Resources.exclusive_user");
        assert_eq!(obstacle(&event, 2), None);
    }
}
