//! What the leader's loop may spend. Work is in the core's units of about 10 ns, which no clock bears on.

use std::fmt::Display;

use muster_proto::v1::Request;
use prost::Message;

use super::{Verdict, require};

/// The most costly input of the workload, with the page that it may fill.
const TASK: u64 = 3_000_000;
/// Five slices, and an input that ends each side's.
const ROUND: u64 = 2_500_000 + 2 * TASK;
/// A full round, and the largest transaction and payload after that.
const ROUND_BYTES: usize = 19 << 20;
/// Whatever was asked.
const REPLY_BYTES: usize = 10 << 10;

pub fn task(task: impl Display, spent: u64) -> Verdict {
    require!(Cost, spent <= TASK, "{task} costs {spent}");
    Ok(())
}

pub fn round(spent: u64, bytes: usize) -> Verdict {
    require!(
        Cost,
        spent <= ROUND && bytes <= ROUND_BYTES,
        "a round costs {spent}, for {bytes} bytes"
    );
    Ok(())
}

pub(super) fn logged(request: &Request) -> Verdict {
    let bytes = request.reply.as_ref().map_or(0, Message::encoded_len);
    require!(Cost, bytes <= REPLY_BYTES, "a reply of {bytes} bytes is logged");
    Ok(())
}
