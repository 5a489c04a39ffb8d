//! Estimates the memory that a message would take once decoded, without decoding it. Two bytes on
//! the wire can stand for a kilobyte in memory.

use std::collections::HashMap;
use std::sync::LazyLock;

use prost::encoding::{WireType, decode_key, decode_varint};
use prost_reflect::{FieldDescriptor, Kind, MessageDescriptor};

use crate::schema::{POOL, descriptor};
use crate::v1::Command;

/// The memory that a number takes. A text or a list takes `HANDLE_BYTES` besides its contents.
const NUMBER_BYTES: usize = 8;
const HANDLE_BYTES: usize = 32;

/// The cost of one more value of each field, by message type and field number. Reflection is too
/// slow to use for each of a million fields.
static COSTS: LazyLock<Vec<Vec<FieldCost>>> = LazyLock::new(|| {
    let costs = |message: MessageDescriptor| {
        let highest = message.fields().map(|field| field.number()).max().unwrap_or(0);
        let cost = |number| message.get_field(number).map(FieldCost::of).unwrap_or_default();
        (0..=highest).map(cost).collect()
    };
    POOL.all_messages().map(costs).collect()
});

static MESSAGE_TYPES: LazyLock<HashMap<String, MessageType>> = LazyLock::new(|| {
    let numbered = POOL.all_messages().enumerate();
    numbered.map(|(index, message)| (message.full_name().into(), MessageType(index))).collect()
});

/// The memory that a message takes with all its fields empty.
fn size(message: &MessageDescriptor) -> usize {
    let of_field = |field: FieldDescriptor| match field.kind() {
        _ if field.is_list() || field.is_map() => HANDLE_BYTES,
        Kind::Message(inner) => size(&inner),
        Kind::String | Kind::Bytes => HANDLE_BYTES,
        _ => NUMBER_BYTES,
    };
    let plain = message.fields().filter(|field| field.containing_oneof().is_none()).map(of_field);
    let choices = message.oneofs().filter_map(|oneof| oneof.fields().map(of_field).max());
    plain.chain(choices).sum::<usize>().max(NUMBER_BYTES)
}

/// A protobuf message type, as an index into the table of costs.
#[derive(Clone, Copy)]
pub struct MessageType(usize);

impl MessageType {
    fn of(message: &MessageDescriptor) -> Self {
        MESSAGE_TYPES[message.full_name()]
    }

    pub fn of_command() -> Self {
        MESSAGE_TYPES["muster.v1.Command"]
    }

    /// The request type of a gRPC path, such as `/muster.v1.Client/Read`.
    pub fn of_call(path: &str) -> Option<Self> {
        let (service, method) = path.strip_prefix('/')?.split_once('/')?;
        let service = POOL.get_service_by_name(service)?;
        service.methods().find(|known| known.name() == method).map(|known| Self::of(&known.input()))
    }

    /// Estimates the bytes that the decoded message takes, or returns `None` if that exceeds
    /// `limit`. A malformed message is left for the decoder to refuse.
    pub fn decoded_bytes(self, encoded: &[u8], limit: usize) -> Option<usize> {
        let mut room = limit.checked_sub(encoded.len())?;
        take_room(&COSTS, self, encoded, &mut room).map(|()| limit - room)
    }
}

fn take_room(
    costs: &[Vec<FieldCost>],
    message_type: MessageType,
    mut encoded: &[u8],
    room: &mut usize,
) -> Option<()> {
    while let Some((number, contents)) = next_field(&mut encoded) {
        let Some(cost) = costs[message_type.0].get(number as usize) else { continue };
        let count = if cost.is_packed { contents.len().max(1) } else { 1 };
        *room = room.checked_sub(cost.bytes * count)?;
        if let Some(inner) = cost.message {
            take_room(costs, inner, contents, room)?;
        }
    }
    Some(())
}

/// The memory that one more value of a field adds.
#[derive(Default)]
struct FieldCost {
    bytes: usize,
    is_packed: bool,
    message: Option<MessageType>,
}

impl FieldCost {
    fn of(field: FieldDescriptor) -> Self {
        let message = field.kind().as_message().cloned();
        let bytes = match &message {
            _ if !field.is_list() && !field.is_map() => 0,
            Some(message) => size(message),
            None if field.is_packed() => NUMBER_BYTES,
            None => HANDLE_BYTES,
        };
        Self { bytes, is_packed: field.is_packed(), message: message.as_ref().map(MessageType::of) }
    }
}

/// Reads the next field. Returns its number, and its contents if it is length-delimited.
fn next_field<'a>(encoded: &mut &'a [u8]) -> Option<(u32, &'a [u8])> {
    let (number, wire_type) = decode_key(encoded).ok()?;
    let length = match wire_type {
        WireType::Varint => decode_varint(encoded).map(|_| 0).ok()?,
        WireType::LengthDelimited => decode_varint(encoded).ok()?.try_into().ok()?,
        WireType::SixtyFourBit => 8,
        WireType::ThirtyTwoBit => 4,
        // The decoder skips an unknown group. Here the group's fields count as fields of the
        // enclosing message.
        WireType::StartGroup | WireType::EndGroup => 0,
    };
    let contents = encoded.split_off(..length)?;
    Some((number, if wire_type == WireType::LengthDelimited { contents } else { &[] }))
}

/// Decodes only a command's request id and the kind of its action. The action is left empty.
pub fn command_heading(mut encoded: &[u8]) -> Command {
    let command = descriptor("Command");
    let mut heading = Command::default();
    while let Some((number, contents)) = next_field(&mut encoded) {
        match command.get_field(number) {
            Some(field) if field.containing_oneof().is_some() => {
                let is_number = field.kind() == Kind::Uint32;
                let wire_type =
                    if is_number { WireType::Varint } else { WireType::LengthDelimited };
                let mut empty = Vec::new();
                prost::encoding::encode_key(number, wire_type, &mut empty);
                empty.push(0);
                prost::Message::merge(&mut heading, &empty[..]).expect("any action may be empty");
            }
            Some(_) => heading.request_id = contents.to_vec().into(),
            None => {}
        }
    }
    heading
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::v1::command::Action;
    use crate::v1::{Cancel, Import, ImportedJob, JobFilter};

    fn command(action: Action) -> Command {
        Command { request_id: vec![7; 16].into(), action: Some(action) }
    }

    fn import(jobs: usize) -> Action {
        Action::Import(Import { jobs: vec![ImportedJob::default(); jobs], ..Import::default() })
    }

    #[test]
    fn a_message_is_measured_within_twice_what_it_takes() {
        let filter = Some(JobFilter { ids: vec![1; 1000], ..JobFilter::default() });
        let cancel = Action::Cancel(Cancel { filter, ..Cancel::default() });
        for (action, each) in [(import(1000), size_of::<ImportedJob>()), (cancel, 8)] {
            let encoded = command(action).encode_to_vec();
            let measured = MessageType::of_command().decoded_bytes(&encoded, usize::MAX).unwrap();
            assert!((each * 1000..each * 2000).contains(&measured), "{measured} for {each}");
            assert_eq!(MessageType::of_command().decoded_bytes(&encoded, measured - 1), None);
        }
    }

    #[test]
    fn a_group_hides_nothing_that_follows_it() {
        let message_type = MessageType::of_call("/muster.v1.Client/Execute").unwrap();
        let encoded =
            [&[0xf3, 0x07, 0xf4, 0x07][..], &command(import(1000)).encode_to_vec()].concat();
        assert!(Command::decode(&encoded[..]).is_ok());
        assert_eq!(message_type.decoded_bytes(&encoded, 100_000), None);
    }

    #[test]
    fn a_heading_has_the_id_and_the_kind_alone() {
        for (whole, empty) in
            [(import(3), import(0)), (Action::RaiseFormat(2), Action::RaiseFormat(0))]
        {
            assert_eq!(command_heading(&command(whole).encode_to_vec()), command(empty));
        }
    }
}
