//! The audit's record of the mail that is due, which must be handed to the mail program at least once.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::{MailDue, MailHandled, MailType};

use crate::check::{RuleResult, require};

/// The mail that the log has called for, and the part of it that is not yet handled, by serial number.
#[derive(Default)]
pub struct MailQueue {
    pub due: BTreeMap<u64, MailDue>,
    pub waiting: BTreeSet<u64>,
}

impl MailQueue {
    pub(super) fn add(&mut self, mail: &MailDue) -> RuleResult {
        require!(
            Mail,
            self.due.insert(mail.serial, mail.clone()).is_none(),
            "mail {} is due twice",
            mail.serial
        );
        self.waiting.insert(mail.serial);
        Ok(())
    }

    pub(super) fn remove(&mut self, handled: &MailHandled) -> RuleResult {
        require!(
            Mail,
            self.waiting.remove(&handled.serial),
            "mail {} is handled, and is not due",
            handled.serial
        );
        Ok(())
    }
}

/// Returns the job id and the mail type that the mail program is given.
pub fn mail_heading(mail: &MailDue) -> (String, String) {
    let word = match mail.kind() {
        MailType::Begin => "Began",
        MailType::End => "Ended",
        MailType::Requeue => "Requeued",
        MailType::IdleGpus => "GPUs are idle",
        other => other.as_str_name(),
    };
    (mail.array.unwrap_or(mail.attempt.unwrap_or_default().job).to_string(), word.to_owned())
}
