//! The only module that uses bincode. It encodes only what can be rebuilt from the log.

use std::io::{self, Write};

use bincode::config::{self, Config};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The version of the encoded facts. It is stored with each checkpoint, and one of another version
/// is dropped. bincode cannot tell that a type has changed, so the last number must rise whenever a
/// type of the facts does.
pub const LAYOUT: &str = concat!(env!("CARGO_PKG_VERSION"), "/21");

/// Bytes are checksummed before they are decoded. This limit only keeps a wrong length from
/// aborting the process.
const LIMIT: usize = 1 << 36;

fn settings() -> impl Config {
    config::standard().with_limit::<LIMIT>()
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_into(value, &mut bytes);
    bytes
}

/// Writes to `sink` must not fail.
pub fn encode_into(value: &impl Serialize, sink: &mut impl Write) {
    bincode::serde::encode_into_std_write(value, sink, settings())
        .expect("plain data always encodes");
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    let decoded = bincode::serde::decode_from_slice(bytes, settings());
    decoded
        .map(|(value, _)| value)
        .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}
