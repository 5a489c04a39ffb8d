//! Limits on the work of the leader's loop. Work is counted in the core's cost units of about 10 ns, and
//! does not depend on any clock.

use std::fmt::Display;

use muster_proto::v1::Request;
use prost::Message;

use super::{RuleResult, require};

/// The limit for one task: the workload's most costly input, and the page of results that it may fill.
const TASK: u64 = 3_000_000;
/// The limit for one round: five slices, and two tasks that overrun theirs.
const ROUND: u64 = 2_500_000 + 2 * TASK;
/// A full round, and the largest transaction and payload after that.
const ROUND_BYTES: usize = 19 << 20;
/// The limit on a logged reply, whatever the request was.
const REPLY_BYTES: usize = 10 << 10;

pub fn task(task: impl Display, spent: u64) -> RuleResult {
    require!(Cost, spent <= TASK, "{task} costs {spent}");
    Ok(())
}

pub fn round(spent: u64, bytes: usize) -> RuleResult {
    require!(
        Cost,
        spent <= ROUND && bytes <= ROUND_BYTES,
        "a round costs {spent}, for {bytes} bytes"
    );
    Ok(())
}

pub(super) fn logged(request: &Request) -> RuleResult {
    let bytes = request.reply.as_ref().map_or(0, Message::encoded_len);
    require!(Cost, bytes <= REPLY_BYTES, "a reply of {bytes} bytes is logged");
    Ok(())
}
