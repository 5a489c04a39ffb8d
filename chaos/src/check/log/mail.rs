//! Checks that the log calls for the mail that jobs asked for.

use std::collections::BTreeSet;

use muster_proto::v1::MailType;

use super::model::LogModel;
use crate::check::{RuleResult, require};

impl LogModel {
    /// Checks that each job or array that asked for mail at its end was due one. Call this once all jobs
    /// have ended.
    pub fn check_endings_were_mailed(&self) -> RuleResult {
        let ends = self.mail_queue.due.values().filter(|mail| mail.kind() == MailType::End);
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
