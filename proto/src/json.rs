//! Messages as JSON, by protobuf's standard mapping. Fields have their names from the `.proto`
//! files, fields with default values are written too, and 64-bit integers are numbers.

use prost::Message;
use prost_reflect::{DynamicMessage, SerializeOptions};

use crate::schema::{POOL, descriptor};

/// A message of the package `muster.v1` that is written or read as JSON.
pub trait Json: Message + Default {
    const NAME: &str;

    /// Writes the message on one line.
    fn to_json(&self) -> String {
        let options = SerializeOptions::new()
            .use_proto_field_name(true)
            .stringify_64_bit_integers(false)
            .skip_default_fields(false);
        let mut message = DynamicMessage::new(descriptor(Self::NAME));
        message.transcode_from(self).expect("a message fits its own descriptor");
        let mut json = serde_json::Serializer::new(Vec::new());
        message.serialize_with_options(&mut json, &options).expect("a vector takes any bytes");
        String::from_utf8(json.into_inner()).expect("JSON is UTF-8")
    }

    /// Reads any number of consecutive JSON messages.
    fn all_from_json(text: &str) -> serde_json::Result<Vec<Self>> {
        let read = |value: serde_json::Result<serde_json::Value>| {
            let message = DynamicMessage::deserialize(descriptor(Self::NAME), value?)?;
            Ok(message.transcode_to().expect("a message fits its own descriptor"))
        };
        serde_json::Deserializer::from_str(text).into_iter().map(read).collect()
    }
}

impl Json for crate::v1::Head {
    const NAME: &str = "Head";
}

impl Json for crate::v1::LoggedEvent {
    const NAME: &str = "LoggedEvent";
}

impl Json for crate::v1::ClosedPeriod {
    const NAME: &str = "ClosedPeriod";
}

impl Json for crate::v1::Statement {
    const NAME: &str = "Statement";
}

impl Json for crate::v1::Suspect {
    const NAME: &str = "Suspect";
}

impl Json for crate::v1::TouchedJob {
    const NAME: &str = "TouchedJob";
}

impl Json for crate::v1::Override {
    const NAME: &str = "Override";
}

/// The path of every RPC that any service has.
pub fn calls() -> Vec<String> {
    let methods = POOL.services().flat_map(|service| Vec::from_iter(service.methods()));
    methods
        .map(|method| format!("/{}/{}", method.parent_service().full_name(), method.name()))
        .collect()
}

/// The names of a message's fields.
pub fn field_names(message: &str) -> Vec<String> {
    descriptor(message).fields().map(|field| field.name().to_owned()).collect()
}
