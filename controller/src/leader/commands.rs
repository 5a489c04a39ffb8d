//! Decides a user's command: at most once, within the user's quota, and with a reply that is small
//! enough to log and to remember.

use muster_core::decide;
use muster_core::decide::{Decision, EndedJobs};
use muster_core::policy::access::permit_command;
use muster_core::policy::quota;
use muster_core::policy::quota::LARGE_ATTACHMENT_BYTES;
use muster_proto::v1::command::Action;
use muster_proto::v1::event::Kind;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{Attached, Caller, Refusal, Reply, Request};
use muster_slurm::cost::{Work, charge};
use muster_slurm::refusal::{Code, abridged, refuse_with};
use muster_slurm::units::{RequestId, Uid};
use prost::Message;

use super::attachment_store::AttachmentKey;
use super::handle::{FilterOutcome, UserCommand};
use super::round::check_size;
use super::state::LeaderState;
use crate::call_names;
use crate::error::refused;
use crate::panic_guard::contain;
use muster_raft::Attachment;

impl LeaderState {
    pub fn has_key(&self, owner: Uid) -> bool {
        self.attachment_store.has_key(owner)
    }

    /// Supplies the key that names a user's attachments: the stored key if there is one, or else a
    /// random one.
    pub fn learn_key(&mut self, owner: Uid, key: AttachmentKey) {
        self.attachment_store.learn_key(owner, key);
    }

    /// Supplies the random bytes from which the salts of private texts are made. Call this before the
    /// first command.
    pub fn seed_salts(&mut self, seed: [u8; 32]) {
        self.attachment_store.seed_salts(seed);
    }

    /// Decides a command, or repeats its earlier reply. For a submission or a step, the user's key
    /// must have been supplied.
    pub fn on_command(
        &mut self,
        UserCommand { mut caller, command, past, filtered, answer }: UserCommand,
    ) {
        // The caller's job may have ended while the command waited.
        muster_core::policy::trust::set_limit(&self.state, &mut caller);
        let id = command.request_id[..].try_into().ok().map(RequestId);
        let request = caller.user.as_ref().map(|user| Uid(user.uid)).zip(id);
        let earlier = request.and_then(|(uid, id)| {
            self.refusal_log.unlogged((uid, id)).cloned().or_else(|| self.state.reply(uid, id))
        });
        let reply = earlier.unwrap_or_else(|| {
            let call =
                command.action.as_ref().map_or("", |action| call_names::of_command(action).own);
            let reply = self
                .decide_new(&caller, request, command.action, &past, filtered)
                .unwrap_or_else(refused);
            // A command that was done in part is in the log already, and may be there only once.
            let request = request.filter(|(uid, id)| self.state.reply(*uid, *id).is_none());
            let refusal = self.refusal_log.answered(caller, request, call, &reply, &self.room);
            self.record_each(refusal);
            reply
        });
        self.round.effects.reply(answer, reply);
    }

    fn decide_new(
        &mut self,
        caller: &Caller,
        request: Option<(Uid, RequestId)>,
        action: Option<Action>,
        past: &EndedJobs,
        filtered: FilterOutcome,
    ) -> Result<Reply, Refusal> {
        let (Some(user), Some(action), Some((uid, id))) = (&caller.user, action, request) else {
            return Err(refuse_with(
                Code::Malformed,
                "a command needs a known action and a request id of 16 bytes",
            ));
        };
        permit_command(&self.state, caller, &action)?;
        let amendments = filtered?;
        let mut attachments: Vec<(_, Vec<Attachment>)> = Vec::new();
        self.room.admit(&self.state, user, &action)?;
        let ends_work = quota::ends_work(&action);
        let attach = |payload| {
            let (names, mut unstored) = self.attachment_store.prepare(&self.state, uid, payload);
            let earlier = attachments.iter().flat_map(|(_, unstored)| unstored);
            unstored.retain(|it| earlier.clone().all(|other| other.name != it.name));
            attachments.push((names, unstored));
            names
        };
        let Decision { events, result } =
            contain(|| decide::command(&self.state, past, user, action, attach))??;
        let event_bytes: usize = events.iter().map(Kind::encoded_len).sum();
        charge(Work::Item, event_bytes / 8);
        check_size(event_bytes)?;

        let unstored = || attachments.iter().flat_map(|(_, unstored)| unstored);
        let large = unstored().filter(|it| it.bytes.len() >= LARGE_ATTACHMENT_BYTES);
        let attached = large.map(|attachment| Attached {
            name: attachment.name.to_vec().into(),
            bytes: attachment.bytes.len() as u64,
        });
        let reply = Reply { result: Some(result) };
        let request = Request {
            caller: Some(caller.clone()),
            id: id.0.to_vec().into(),
            reply: Some(abridged(&reply)),
            amendments,
            attached: attached.collect(),
            texts: Vec::new(),
        };
        let bytes = event_bytes
            + request.encoded_len()
            + unstored().map(|it| it.bytes.len()).sum::<usize>();
        let admitted = self.logged.admit(&self.state, &self.room, user, bytes as u64);
        if ends_work && events.is_empty() && (admitted.is_err() || self.room.is_full()) {
            self.refusal_log.keep((uid, id), &reply);
            return Ok(reply);
        }
        admitted.or_else(|refusal| if ends_work { Ok(()) } else { Err(refusal) })?;
        let kept: u64 = request.attached.iter().map(|attached| attached.bytes).sum();
        // Format 1 does not record which attachments are kept.
        let kept = if self.state.format() > 1 { kept } else { 0 };
        self.logged.add(&self.state, uid, bytes as u64 - kept);

        let mut key_made = None;
        if !attachments.is_empty() {
            key_made = self.attachment_store.attach_key(&self.state, uid, &mut self.round);
        }
        for (names, unstored) in attachments {
            self.attachment_store.store(self.state.now(), names, unstored, &mut self.round);
        }
        self.record(Some(Origin::Request(request)), key_made.into_iter().chain(events).collect());
        Ok(reply)
    }
}
