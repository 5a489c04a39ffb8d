//! The texts that the log keeps in attachments and not in events: mail addresses, and whatever may quote
//! a refused request. A copy of the log thus lacks them, and they can be erased.
//!
//! [`withhold`] blanks a message's texts and names their attachment in it. [`restore`] undoes that.

use bytes::Bytes;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{Amendment, JobSpec, JobsChanged, Refusal, Reply, Submitted, reply};

use crate::units::AttachmentName;

/// A job lists at most this many attachments from before its present address. Older ones are erased
/// by age, or with all of their user's.
const FORMER_ATTACHMENTS: usize = 32;

/// A message with private texts.
pub trait HasPrivateTexts: Send {
    /// The field that names the attachment, and the texts.
    fn parts(&mut self) -> (&mut Bytes, Vec<&mut String>);
}

impl HasPrivateTexts for JobSpec {
    fn parts(&mut self) -> (&mut Bytes, Vec<&mut String>) {
        (&mut self.mail_attachment, vec![&mut self.mail_user])
    }
}

impl HasPrivateTexts for Refusal {
    fn parts(&mut self) -> (&mut Bytes, Vec<&mut String>) {
        (&mut self.attachment, [&mut self.detail].into_iter().chain(&mut self.advice).collect())
    }
}

impl HasPrivateTexts for Submitted {
    fn parts(&mut self) -> (&mut Bytes, Vec<&mut String>) {
        (&mut self.attachment, vec![&mut self.filter_message])
    }
}

impl HasPrivateTexts for JobsChanged {
    fn parts(&mut self) -> (&mut Bytes, Vec<&mut String>) {
        let of_refusals = self.refusals.iter_mut().map(|refusal| &mut refusal.filter_message);
        let others = self.filter_messages.iter_mut().map(|message| &mut message.text);
        (&mut self.attachment, of_refusals.chain(others).collect())
    }
}

impl HasPrivateTexts for Amendment {
    fn parts(&mut self) -> (&mut Bytes, Vec<&mut String>) {
        let is_private = self.field == "mail_user";
        (&mut self.attachment, if is_private { vec![&mut self.from, &mut self.to] } else { vec![] })
    }
}

pub fn of_reply(reply: &mut Reply) -> Option<&mut dyn HasPrivateTexts> {
    match reply.result.as_mut()? {
        reply::Result::Refused(refusal) => Some(refusal),
        reply::Result::Submitted(submitted) => Some(submitted),
        reply::Result::JobsChanged(changed) => Some(changed),
        _ => None,
    }
}

pub fn of_event(event: &mut Kind) -> Option<&mut dyn HasPrivateTexts> {
    match event {
        Kind::RequestRefused(refused) => Some(refused.refusal.as_mut()?),
        other => Some(spec_of(other)?),
    }
}

pub fn spec_of(event: &mut Kind) -> Option<&mut JobSpec> {
    match event {
        Kind::JobSubmitted(it) => it.spec.as_mut(),
        Kind::JobUpdated(it) => it.spec.as_mut(),
        Kind::JobRevived(it) => it.spec.as_mut(),
        Kind::JobImported(it) => it.spec.as_mut(),
        _ => None,
    }
}

/// Moves the message's texts to `attach`, unless all are empty. Returns the attachment's name.
pub fn withhold(
    message: &mut dyn HasPrivateTexts,
    attach: impl FnOnce(Vec<String>) -> AttachmentName,
) -> Option<AttachmentName> {
    let (attachment, texts) = message.parts();
    texts.iter().find(|text| !text.is_empty())?;
    let name = attach(texts.into_iter().map(std::mem::take).collect());
    *attachment = name.into();
    Some(name)
}

/// The attachment that holds the message's texts, if they are withheld.
pub fn attachment(message: &mut dyn HasPrivateTexts) -> Option<AttachmentName> {
    name(message.parts().0)
}

/// Puts the message's texts back, if they are withheld and `read` has them.
pub fn restore(
    message: &mut dyn HasPrivateTexts,
    read: impl FnOnce(AttachmentName) -> Option<Vec<String>>,
) {
    if let Some(stored) = attachment(message).and_then(read) {
        let (attachment, texts) = message.parts();
        attachment.clear();
        texts.into_iter().zip(stored).for_each(|(text, stored)| *text = stored);
    }
}

pub fn name(bytes: &[u8]) -> Option<AttachmentName> {
    bytes.try_into().ok().map(AttachmentName)
}

/// The attachments of a job's present and former addresses.
pub fn of_job(spec: &JobSpec) -> impl Iterator<Item = AttachmentName> {
    let all = [&spec.mail_attachment].into_iter().chain(&spec.former_mail_attachments);
    all.filter_map(|bytes| name(bytes))
}

/// Gives a job a new address, or none. Its earlier one is still erased with it.
pub fn set_mail_user(spec: &mut JobSpec, address: String) {
    let earlier = name(&std::mem::take(&mut spec.mail_attachment));
    add_former(spec, earlier);
    spec.mail_user = address;
}

/// Has these attachments erased with the job.
pub fn add_former(spec: &mut JobSpec, names: impl IntoIterator<Item = AttachmentName>) {
    let former = &mut spec.former_mail_attachments;
    for name in names.into_iter().map(Bytes::from) {
        former.extend((!former.contains(&name)).then_some(name));
    }
    former.drain(..former.len().saturating_sub(FORMER_ATTACHMENTS));
}

/// A job's address. If that is erased or not in the copy that is read, this is a stand-in that differs
/// from one address to the next.
pub fn shown_mail_user(spec: &JobSpec) -> String {
    match spec.mail_attachment.first_chunk() {
        Some(start) => format!("(withheld:{:08x})", u32::from_be_bytes(*start)),
        None => spec.mail_user.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::refusal::{Code, refuse_with};

    #[test]
    fn withheld_texts_come_back_as_they_were() {
        let advice = vec!["did you mean b?".into(), String::new()];
        let whole = Refusal { advice, ..refuse_with(Code::InvalidPartition, "no partition a") };
        let mut logged = whole.clone();
        let mut stored = Vec::new();
        withhold(&mut logged, |texts| {
            stored = texts;
            AttachmentName([7; 32])
        });
        assert_eq!((&*logged.detail, logged.advice.concat()), ("", String::new()));
        restore(&mut logged, |_| None);
        assert_eq!(attachment(&mut logged), Some(AttachmentName([7; 32])));
        restore(&mut logged, |_| Some(stored));
        assert_eq!(logged, whole);
    }

    #[test]
    fn a_job_remembers_its_latest_addresses_once_each() {
        let mut spec = JobSpec::default();
        for byte in (0..40).chain([39, 38]) {
            spec.mail_attachment = AttachmentName([byte; 32]).into();
            set_mail_user(&mut spec, String::new());
        }
        assert_eq!(Vec::from_iter(of_job(&spec).map(|name| name.0[0])), Vec::from_iter(8..40));
    }
}
