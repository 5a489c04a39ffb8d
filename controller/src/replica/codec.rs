//! The one place that uses bincode. It encodes only what the log can rebuild.

use std::io::{self, Write};

use bincode::config::{self, Config};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Stored with derived data, which is dropped if it differs. bincode cannot tell that a type has
/// changed, so the last number must rise whenever one that is stored does.
pub const LAYOUT: &str = concat!(env!("CARGO_PKG_VERSION"), "/13");

/// Bytes are checksummed before they are decoded; this only keeps a wrong length from aborting.
const LIMIT: usize = 1 << 36;

fn settings() -> impl Config {
    config::standard().with_limit::<LIMIT>()
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_into(value, &mut bytes);
    bytes
}

/// `sink` must be one that cannot fail.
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
