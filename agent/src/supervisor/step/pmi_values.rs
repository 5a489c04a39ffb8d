//! Answers PMI gets on the node, from the values that `srun` sends at each barrier.

use std::collections::HashMap;

use bytes::Bytes;
use muster_proto::v1::PmiValues;
use muster_slurm::pmi::{NODE_VALUES_BYTES, PmiMessage, PmiVersion};
use prost::Message;

#[derive(Default)]
pub struct NodeValues {
    values: HashMap<Bytes, Bytes>,
    bytes: usize,
}

impl NodeValues {
    /// Past the limit, `srun` sends no more, so the values that are here may be out of date.
    pub fn add(&mut self, encoded: Bytes) {
        self.bytes += encoded.len();
        let PmiValues { keys, values } = PmiValues::decode(encoded).unwrap_or_default();
        self.values.extend(keys.into_iter().zip(values));
        if self.bytes > NODE_VALUES_BYTES {
            self.values = HashMap::new();
        }
    }

    /// The answer, if `data` is one whole get of a value that is here.
    pub fn answer(&self, data: &[u8]) -> Option<Bytes> {
        let version = if data.starts_with(b"cmd=") { PmiVersion::One } else { PmiVersion::Two };
        let (request, _) =
            PmiMessage::decode(data, version).ok()?.filter(|(_, it)| *it == data.len())?;
        let value = self.values.get(request.get("key"))?;
        let answer = match request.get("cmd") {
            b"get" => PmiMessage::new("get_result").with("rc", "0"),
            b"kvs-get" => request.response(Ok(())).with("found", "TRUE"),
            _ => return None,
        };
        Some(answer.with("value", value).encode(version).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_get_of_a_known_value_is_answered() {
        let mut here = NodeValues::default();
        here.add(
            PmiValues { keys: vec!["k".into()], values: vec!["v".into()] }.encode_to_vec().into(),
        );
        assert_eq!(
            here.answer(b"cmd=get kvsname=7.0 key=k\n").unwrap(),
            "cmd=get_result rc=0 value=v\n"
        );
        let second = PmiMessage::new("kvs-get").with("key", "k").encode(PmiVersion::Two);
        assert!(here.answer(&second).unwrap().ends_with(b"found=TRUE;value=v;"));
        for other in
            ["cmd=get key=x\n", "cmd=put key=k value=w\n", "cmd=get key=k", "cmd=get key=k\nc"]
        {
            assert_eq!(here.answer(other.as_bytes()), None, "{other}");
        }
        here.add(vec![0; NODE_VALUES_BYTES].into());
        assert_eq!(here.answer(&second), None);
    }
}
