//! Works out what a reader must be shown of the texts that the log keeps in attachments. They are
//! shown in place of their attachment's name, until that is erased.

use muster_proto::v1::event::Kind;
use muster_proto::v1::{JobSpec, Refusal};

use super::MAIL_USER;
use super::log::LogModel;

/// Whether `shown` is a true account of the event `logged`.
pub fn is_shown_as(log: &LogModel, logged: &Kind, shown: &Kind) -> bool {
    let mut due = logged.clone();
    match (&mut due, shown) {
        (Kind::JobSubmitted(due), Kind::JobSubmitted(it)) => restore(log, &mut due.spec, &it.spec),
        (Kind::JobUpdated(due), Kind::JobUpdated(it)) => restore(log, &mut due.spec, &it.spec),
        (Kind::JobRevived(due), Kind::JobRevived(it)) => restore(log, &mut due.spec, &it.spec),
        (Kind::RequestRefused(due), Kind::RequestRefused(it)) => {
            if let Some((due, shown)) = due.refusal.as_mut().zip(it.refusal.as_ref()) {
                restore_refusal(log, due, shown);
            }
        }
        _ => {}
    }
    due == *shown
}

fn restore(log: &LogModel, due: &mut Option<JobSpec>, shown: &Option<JobSpec>) {
    due.iter_mut().for_each(|due| restore_address(log, due, shown.as_ref()));
}

/// An address that is erased by now may have been read before that, so either form is true.
pub fn restore_address(log: &LogModel, due: &mut JobSpec, shown: Option<&JobSpec>) {
    let is_restored = shown.is_some_and(|shown| shown.mail_attachment.is_empty());
    let is_erased = log.erased.contains_key(&due.mail_attachment);
    if !due.mail_attachment.is_empty() && (is_restored || !is_erased) {
        due.mail_attachment.clear();
        due.mail_user = MAIL_USER.into();
    }
}

/// The checker does not know the texts, so it requires only that there are some.
fn restore_refusal(log: &LogModel, due: &mut Refusal, shown: &Refusal) {
    let has_texts = !shown.detail.is_empty() || shown.advice.iter().any(|line| !line.is_empty());
    if !due.attachment.is_empty() && (has_texts || !log.erased.contains_key(&due.attachment)) {
        due.attachment.clear();
        due.detail = if has_texts { &*shown.detail } else { "some text" }.into();
        due.advice.clone_from(&shown.advice);
    }
}
