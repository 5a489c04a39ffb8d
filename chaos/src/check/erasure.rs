//! The audit's model of erasure.

use std::collections::BTreeSet;

use bytes::Bytes;
use muster_proto::v1::erased::Cause;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{Erased, PayloadNames};
use muster_raft::{Disk, Packs, Reader};

use super::log::Audit;
use super::{Rule, Verdict, require};

pub(super) fn names(payload: Option<&PayloadNames>) -> [Bytes; 3] {
    let PayloadNames { script, environment, invocation } = payload.cloned().unwrap_or_default();
    [script, environment, invocation]
}

impl Audit {
    pub(super) fn note_attachments(&mut self, event: &Kind) {
        let payload = match event {
            Kind::JobSubmitted(job) => job.payload.as_ref(),
            Kind::StepStarted(step) => step.payload.as_ref(),
            _ => return,
        };
        if self.format == 1 {
            self.of_format_1.extend(names(payload));
        }
    }

    pub(super) fn erase(&mut self, erased: &Erased) -> Verdict {
        let gone = BTreeSet::from_iter(&erased.attachments);
        if erased.cause() == Cause::MinJobAge {
            self.check_expiry(&gone)?;
        }
        for (id, story) in &mut self.jobs {
            let of_steps = story.last().steps.iter().flat_map(|step| &step.secrets);
            let is_needed = story.secrets.iter().chain(of_steps).any(|name| gone.contains(name));
            require!(
                Erasure,
                story.has_ended() || !is_needed,
                "job {id} is live, and loses an attachment"
            );
            story.lost =
                [0, 1, 2].map(|part| story.lost[part] || gone.contains(&story.secrets[part]));
        }
        self.of_format_1.retain(|name| !gone.contains(name));
        self.erased.extend(gone.into_iter().map(|name| (name.clone(), self.index)));
        Ok(())
    }

    /// `MinJobAge` takes only the parts that the configuration drops, and only of jobs that are so old.
    fn check_expiry(&self, gone: &BTreeSet<&Bytes>) -> Verdict {
        let config = &self.config;
        require!(Erasure, config.script_retention_s.is_none(), "ScriptRetention is passed over");
        let spares_the_old = self.of_format_1.iter().all(|name| !gone.contains(name));
        require!(Erasure, spares_the_old, "MinJobAge takes what was stored at format 1");
        let dropped = [config.drops_scripts, !config.keeps_environments, false];
        let cutoff = self.time_ms - i64::from(config.min_job_age_s) * 1000;
        for (id, story) in &self.jobs {
            // A job that is revived and ends again while an erasure is on its way does not hold that up.
            for attempt in story.attempts.iter().take_while(|attempt| !attempt.is_revived) {
                let is_old = attempt.end.as_ref().is_some_and(|end| end.end_ms <= cutoff);
                for names in attempt.steps.iter().map(|step| &step.secrets).chain([&story.secrets])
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

    /// For a controller that has done every erasure.
    pub fn check_packs(&self, disk: impl Disk + Clone) -> Verdict {
        let unreadable = |error| Rule::Readable.broken(error);
        let (mut reader, mut packs) =
            (Reader::new(disk.clone()).map_err(unreadable)?, Packs::new(disk));
        while let Some(entry) = reader.next().transpose().map_err(unreadable)? {
            let (index, found) =
                (entry.position.index, reader.attachments(&entry, &mut packs).map_err(unreadable)?);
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
