//! Checks erasures: no live job loses an attachment, and the disks hold exactly those that were not
//! erased.

use std::collections::BTreeSet;

use bytes::Bytes;
use muster_proto::v1::Erased;
use muster_proto::v1::erased::Cause;
use muster_proto::v1::event::Kind;
use muster_raft::{AttachmentPacks, Disk, LogReader};

use super::job::attachment_names;
use super::model::LogModel;
use crate::check::{Rule, RuleResult, require};

impl LogModel {
    pub(super) fn note_attachments(&mut self, event: &Kind) {
        let payload = match event {
            Kind::JobSubmitted(job) => job.payload.as_ref(),
            Kind::StepStarted(step) => step.payload.as_ref(),
            Kind::CrontabSet(set) => set.payload.as_ref(),
            Kind::ArrayThrottled(_)
            | Kind::Configured(_)
            | Kind::PartitionUpdated(_)
            | Kind::DirectoryEdited(_)
            | Kind::Erased(_)
            | Kind::Forked(_)
            | Kind::FormatRaised(_)
            | Kind::Founded(_)
            | Kind::HostJoined(_)
            | Kind::SuspectsChanged(_)
            | Kind::HostRevoked(_)
            | Kind::HostsInvited(_)
            | Kind::InvitationRevoked(_)
            | Kind::JobEnded(_)
            | Kind::JobAccruing(_)
            | Kind::JobRemarked(_)
            | Kind::NodeRemarked(_)
            | Kind::GpuError(_)
            | Kind::NodesPowered(_)
            | Kind::ProgramDue(_)
            | Kind::ProgramEnded(_)
            | Kind::JobReady(_)
            | Kind::TokenIssued(_)
            | Kind::JobHeld(_)
            | Kind::PeriodClosed(_)
            | Kind::JobCredited(_)
            | Kind::JobIdsTaken(_)
            | Kind::JobImported(_)
            | Kind::JobPreempted(_)
            | Kind::JobRevived(_)
            | Kind::JobAgeRestored(_)
            | Kind::Undone(_)
            | Kind::JobStarted(_)
            | Kind::JobSuspended(_)
            | Kind::JobThawed(_)
            | Kind::JobShrunk(_)
            | Kind::JobExpedited(_)
            | Kind::ExpediteLapsed(_)
            | Kind::JobUpdated(_)
            | Kind::JobWarned(_)
            | Kind::MailDue(_)
            | Kind::MailHandled(_)
            | Kind::MilestonePassed(_)
            | Kind::NodeChanged(_)
            | Kind::NodeRegistered(_)
            | Kind::OwnerKeyMade(_)
            | Kind::PayloadRead(_)
            | Kind::RequestRefused(_)
            | Kind::Reserved(_)
            | Kind::ShareEnded(_)
            | Kind::Signalled(_)
            | Kind::StepEnded(_)
            | Kind::Stopping(_)
            | Kind::TasksSplit(_)
            | Kind::Unreserved(_)
            | Kind::UsageDecayed(_)
            | Kind::UsageImported(_) => return,
        };
        if self.format == 1 {
            self.of_format_1.extend(attachment_names(payload));
        }
    }

    pub(super) fn erase(&mut self, erased: &Erased) -> RuleResult {
        let gone = BTreeSet::from_iter(&erased.attachments);
        if erased.cause() == Cause::MinJobAge {
            self.check_expiry(&gone)?;
        }
        // Format 1 has no undo, and does not record the cause of an erasure.
        let is_by_age =
            self.format > 1 && erased.owner.is_none() && erased.cause() != Cause::AllEnvironments;
        for (id, logged_job) in &mut self.jobs {
            let of_steps = logged_job.last().steps.values().flat_map(|step| &step.attachments);
            let is_needed =
                logged_job.attachments.iter().chain(of_steps).any(|name| gone.contains(name));
            require!(
                Erasure,
                logged_job.has_ended() || !is_needed,
                "job {id} is live, and loses an attachment"
            );
            let is_early = is_by_age && is_needed && logged_job.is_kept_for_undo(self.time_ms);
            require!(Erasure, !is_early, "job {id} loses what an undo needs");
            logged_job.lost = [0, 1, 2]
                .map(|part| logged_job.lost[part] || gone.contains(&logged_job.attachments[part]));
        }
        self.of_format_1.retain(|name| !gone.contains(name));
        self.erased.extend(gone.into_iter().map(|name| (name.clone(), self.index)));
        Ok(())
    }

    /// `MinJobAge` may erase only the parts that the configuration does not keep, and only for jobs of
    /// that age.
    fn check_expiry(&self, gone: &BTreeSet<&Bytes>) -> RuleResult {
        let config = &self.config;
        require!(Erasure, config.script_retention_s.is_none(), "ScriptRetention is passed over");
        let spares_the_old = self.of_format_1.iter().all(|name| !gone.contains(name));
        require!(Erasure, spares_the_old, "MinJobAge takes what was stored at format 1");
        let dropped = [config.drops_scripts, !config.keeps_environments, false];
        let cutoff = self.time_ms - i64::from(config.min_job_age_s) * 1000;
        for (id, logged_job) in &self.jobs {
            // An erasure may have been decided before a job was revived, so the attempts from the
            // revival on are not checked.
            for attempt in logged_job.attempts.iter().take_while(|attempt| !attempt.is_revived) {
                let is_old = attempt.end.as_ref().is_some_and(|end| end.end_ms <= cutoff);
                for names in attempt
                    .steps
                    .values()
                    .map(|step| &step.attachments)
                    .chain([&logged_job.attachments])
                {
                    for (name, is_dropped) in names.iter().zip(dropped) {
                        let may_go = is_old && is_dropped;
                        require!(
                            Erasure,
                            may_go || !gone.contains(name),
                            "job {id} loses too much"
                        );
                    }
                }
            }
        }
        Ok(())
    }

    /// Checks the attachments on the disk of a controller that has carried out every erasure.
    pub fn check_packs(&self, disk: impl Disk + Clone) -> RuleResult {
        let unreadable = |error| Rule::Readable.broken(error);
        let mut reader = LogReader::new(disk.clone()).map_err(unreadable)?;
        let mut packs = AttachmentPacks::new(disk);
        while let Some(entry) = reader.next().transpose().map_err(unreadable)? {
            let index = entry.position.index;
            let found = reader.attachments(&entry, &mut packs).map_err(unreadable)?;
            for (name, bytes) in entry.attachments.iter().zip(found) {
                let is_erased = self.erased.get(&name[..]).is_some_and(|at| *at > index);
                require!(
                    Erasure,
                    is_erased == bytes.is_none(),
                    "an attachment of entry {index} is {bytes:?}"
                );
            }
        }
        Ok(())
    }
}
