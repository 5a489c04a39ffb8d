//! Mail: what the log calls for is handed to the mailer at least once.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::{MailDue, MailHandled, MailType};

use super::log::Audit;
use super::{Verdict, require};

/// By serial.
#[derive(Default)]
pub struct Post {
    pub due: BTreeMap<u64, MailDue>,
    pub waiting: BTreeSet<u64>,
}

impl Post {
    pub(super) fn add(&mut self, mail: &MailDue) -> Verdict {
        require!(
            Mail,
            self.due.insert(mail.serial, *mail).is_none(),
            "mail {} is due twice",
            mail.serial
        );
        self.waiting.insert(mail.serial);
        Ok(())
    }

    pub(super) fn remove(&mut self, handled: &MailHandled) -> Verdict {
        require!(
            Mail,
            self.waiting.remove(&handled.serial),
            "mail {} is handled, and is not due",
            handled.serial
        );
        Ok(())
    }
}

/// The job id and the type that the mailer is told.
pub fn heading(mail: &MailDue) -> (String, String) {
    let word = match mail.kind() {
        MailType::Begin => "Began",
        MailType::End => "Ended",
        MailType::Requeue => "Requeued",
        other => other.as_str_name(),
    };
    (mail.array.unwrap_or(mail.attempt.unwrap_or_default().job).to_string(), word.to_owned())
}

impl Audit {
    /// Once all has ended: each job or array that asked for mail about its end had some.
    pub fn check_endings_were_mailed(&self) -> Verdict {
        let ends = self.post.due.values().filter(|mail| mail.kind() == MailType::End);
        let mailed = BTreeSet::from_iter(
            ends.map(|mail| self.jobs[&mail.attempt.unwrap_or_default().job].family),
        );
        let wants =
            |family: &&u64| self.jobs[family].spec.mail_types.contains(&MailType::End.into());
        let unmailed = self.families.keys().filter(wants).find(|family| !mailed.contains(family));
        require!(Mail, unmailed.is_none(), "no mail tells of the end of job {unmailed:?}");
        Ok(())
    }
}
