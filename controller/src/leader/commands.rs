//! How the desk answers a user's command: at most once, within its user's quota, and with a reply that is
//! small enough to log and to remember.

use muster_core::access::permit_command;
use muster_core::decide::{self, Decision, Past};
use muster_core::quota::{self, LARGE_ATTACHMENT_BYTES};
use muster_proto::v1::command::Action;
use muster_proto::v1::event::Kind;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{Attached, Caller, Refusal, Reply, Request};
use muster_slurm::cost::{Work, charge};
use muster_slurm::refusal::{Code, abridged, refuse_with};
use muster_slurm::units::{RequestId, Uid};
use prost::Message;

use super::FromUser;
use super::desk::Desk;
use super::round::MAX_TRANSACTION_BYTES;
use super::vault::Key;
use crate::guard::contain;
use crate::names;
use crate::service::refused;
use crate::site::Verdict;

impl Desk {
    pub fn has_key(&self, owner: Uid) -> bool {
        self.vault.has_key(owner)
    }

    /// Supplies a user's key: the stored one if they have one, or else a random one.
    pub fn learn_key(&mut self, owner: Uid, key: Key) {
        self.vault.learn_key(owner, key);
    }

    pub fn command(&mut self, FromUser { caller, command, past, verdict, answer }: FromUser) {
        let id = command.request_id[..].try_into().ok().map(RequestId);
        let request = caller.user.as_ref().map(|user| Uid(user.uid)).zip(id);
        let earlier = request
            .and_then(|(uid, id)| self.notes.unlogged((uid, id)).or(self.state.reply(uid, id)));
        let reply = earlier.cloned().unwrap_or_else(|| {
            let call = command.action.as_ref().map_or("", |action| names::of_command(action).own);
            let reply = self
                .execute(&caller, request, command.action, &past, verdict)
                .unwrap_or_else(refused);
            let note = self.notes.answered(caller, request, call, &reply, &self.room);
            self.note(note);
            reply
        });
        self.round.effects.reply(answer, reply);
    }

    fn execute(
        &mut self,
        caller: &Caller,
        request: Option<(Uid, RequestId)>,
        action: Option<Action>,
        past: &Past,
        verdict: Verdict,
    ) -> Result<Reply, Refusal> {
        let (Some(user), Some(action), Some((uid, id))) = (&caller.user, action, request) else {
            return Err(refuse_with(
                Code::Malformed,
                "a command needs a known action and a request id of 16 bytes",
            ));
        };
        permit_command(&self.state, caller, &action)?;
        let (amendments, mut attachments) = (verdict?, None);
        self.room.admit(&self.state, user, &action)?;
        let ends_work = quota::ends_work(&action);
        let attach = |payload| {
            let (names, unstored) = self.vault.prepare(&self.state, uid, payload);
            attachments = Some((names, unstored));
            names
        };
        let Decision { events, result } =
            contain(|| decide::command(&self.state, past, user, action, attach))??;
        let event_bytes: usize = events.iter().map(Kind::encoded_len).sum();
        charge(Work::Item, event_bytes / 8);
        if event_bytes > MAX_TRANSACTION_BYTES {
            return Err(refuse_with(
                Code::TooLarge,
                format!("one command may log {MAX_TRANSACTION_BYTES} bytes"),
            ));
        }

        let unstored = || attachments.iter().flat_map(|(_, unstored)| unstored);
        let large = unstored().filter(|it| it.bytes.len() >= LARGE_ATTACHMENT_BYTES);
        let attached = large
            .map(|it| Attached { name: it.name.to_vec().into(), bytes: it.bytes.len() as u64 });
        let reply = Reply { result: Some(result) };
        let request = Request {
            caller: Some(caller.clone()),
            id: id.0.to_vec().into(),
            reply: Some(abridged(&reply)),
            amendments,
            attached: attached.collect(),
        };
        let bytes = event_bytes
            + request.encoded_len()
            + unstored().map(|it| it.bytes.len()).sum::<usize>();
        let admitted = self.logged.admit(&self.state, &self.room, user, bytes as u64);
        if ends_work && events.is_empty() && (admitted.is_err() || self.room.is_full()) {
            self.notes.keep((uid, id), &reply);
            return Ok(reply);
        }
        admitted.or_else(|refusal| if ends_work { Ok(()) } else { Err(refusal) })?;
        let kept: u64 = request.attached.iter().map(|attached| attached.bytes).sum();
        // Format 1 has no record of what is kept.
        let kept = if self.state.format() > 1 { kept } else { 0 };
        self.logged.add(&self.state, uid, bytes as u64 - kept);

        let mut key_made = None;
        if let Some((names, unstored)) = attachments {
            key_made = self.vault.attach_key(&self.state, uid, &mut self.round);
            self.vault.store(self.state.now(), names, unstored, &mut self.round);
        }
        self.record(Some(Origin::Request(request)), key_made.into_iter().chain(events).collect());
        Ok(reply)
    }
}
