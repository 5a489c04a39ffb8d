//! The replies of the last ten minutes, which make it safe to send a command again.

use std::sync::Arc;
use std::time::Duration;

use imbl::{OrdMap, Vector};
use muster_proto::v1::Reply;
use muster_slurm::units::{RequestId, Time, Uid};
use prost::Message;
use serde::{Deserialize, Serialize};

const KEPT: Duration = Duration::from_mins(10);
/// The most that one batch ages a reply, so that a clock that leaps cannot make one expire early.
const LONGEST_STEP: Duration = Duration::from_secs(10);

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct RecentReplies {
    /// Encoded, since most replies are a few bytes.
    replies: OrdMap<(Uid, RequestId), Arc<[u8]>>,
    /// Oldest first, each with the `age` at which the reply expires.
    expiries: Vector<(Duration, Uid, RequestId)>,
    age: Duration,
    aged_at: Time,
}

impl RecentReplies {
    pub fn get(&self, caller: Uid, request: RequestId) -> Option<Reply> {
        Reply::decode(&self.replies.get(&(caller, request))?[..]).ok()
    }

    pub fn insert(&mut self, caller: Uid, request: RequestId, reply: &Reply) {
        self.replies.insert((caller, request), reply.encode_to_vec().into());
        self.expiries.push_back((self.age + LONGEST_STEP + KEPT, caller, request));
    }

    /// Advances `age` and drops the expired replies. Call this at the end of each batch.
    pub fn expire(&mut self, now: Time) {
        self.age += now.since(self.aged_at).min(LONGEST_STEP);
        self.aged_at = now;
        while let Some(&(_, caller, request)) =
            self.expiries.front().filter(|(expiry, ..)| *expiry < self.age)
        {
            self.replies.remove(&(caller, request));
            self.expiries.pop_front();
        }
    }
}
