//! What happened in a run, in words.

use std::fmt;
use std::time::Duration;

use muster_proto::v1::event::Kind;
use muster_proto::v1::{AttemptId, UnitId};
use muster_slurm::units::Unit;

use crate::check::log::indexes;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Timeline(Vec<String>);

impl Timeline {
    pub(super) fn add(&mut self, when: Duration, who: &str, what: String) {
        self.0.push(format!("{:4}.{:03} {who:5} {what}", when.as_secs(), when.subsec_millis()));
    }

    pub fn lines(&self) -> &[String] {
        &self.0
    }

    /// Every fault, and then the last lines.
    pub fn abridged(&self, last: usize) -> Self {
        let (early, late) = self.0.split_at(self.0.len().saturating_sub(last));
        let faults = early.iter().filter(|line| line.split_whitespace().nth(1) == Some("fault"));
        let gap = (!early.is_empty()).then(|| "     ...".to_owned());
        Self(faults.cloned().chain(gap).chain(late.iter().cloned()).collect())
    }
}

impl fmt::Display for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|line| writeln!(f, "{line}"))
    }
}

pub fn describe(event: &Kind) -> String {
    let name = |id: Option<AttemptId>| {
        id.map(|id| format!("{}.{}", id.job, id.attempt)).unwrap_or_default()
    };
    let unit = |id: Option<UnitId>| Unit::from(id.unwrap_or_default());
    match event {
        Kind::Founded(_) => "founded".to_owned(),
        Kind::Configured(_) => "configured".to_owned(),
        Kind::PartitionUpdated(it) => format!("partition {} updated", it.name),
        Kind::OwnerKeyMade(made) => format!("user {} has a key", made.uid),
        Kind::NodeRegistered(registered) => format!("{} registers", registered.node),
        Kind::NodeChanged(changed) => match &changed.outage {
            Some(outage) if outage.down => format!("{} is down: {}", changed.node, outage.reason),
            Some(outage) => format!("{} is drained: {}", changed.node, outage.reason),
            None => format!("{} is in service", changed.node),
        },
        Kind::JobSubmitted(submitted) => {
            let spec = submitted.spec.clone().unwrap_or_default();
            let words = [spec.array, spec.dependency, spec.reservation].join(" ");
            format!("job {} is submitted {}", submitted.job, words.trim()).trim().to_owned()
        }
        Kind::TasksSplit(split) => {
            format!(
                "job {} takes the tasks {:?} of job {}",
                split.job,
                indexes(&split.tasks),
                split.from
            )
        }
        Kind::MilestonePassed(it) => format!("{} passes {:?}", name(it.attempt), it.kind()),
        Kind::MailDue(it) => format!("mail {} is due for {}", it.serial, name(it.attempt)),
        Kind::MailHandled(it) => format!("mail {} is handled", it.serial),
        Kind::ArrayThrottled(it) => format!("array {} may run {} at once", it.array, it.throttle),
        Kind::JobAccruing(job) => format!("job {job} accrues"),
        Kind::JobRemarked(it) => format!("job {} has remarks", it.job),
        Kind::SuspectsChanged(it) => format!("the suspects are {:?}", it.nodes),
        Kind::NodeRemarked(it) => format!("{} has remarks", it.node),
        Kind::NodesPowered(it) => {
            let power = it.power.clone().unwrap_or_default();
            format!(
                "{} are {:?}, with the wish {:?}",
                it.nodes.join(","),
                power.phase(),
                power.wish()
            )
        }
        Kind::ProgramDue(it) => {
            format!("{:?} {} is due for {}{}", it.kind(), it.serial, it.nodes, name(it.attempt))
        }
        Kind::ProgramEnded(it) => format!("{:?} {} ends {}", it.kind(), it.serial, it.failure),
        Kind::JobReady(attempt) => format!("{} is ready", name(Some(*attempt))),
        Kind::CrontabSet(it) => format!("a crontab is {:?}", it.crontab),
        Kind::TokenIssued(it) => format!("{} has a token", it.user),
        Kind::JobUpdated(updated) => format!("job {} is updated", updated.job),
        Kind::JobRevived(revived) => format!("{} is revived", name(revived.attempt)),
        Kind::Undone(it) => format!("entry {} is undone", it.index),
        Kind::JobAgeRestored(it) => format!("job {} has its age back", it.job),
        Kind::JobSuspended(it) if it.suspended => format!("{} is suspended", name(it.attempt)),
        Kind::JobSuspended(it) => format!("{} is resumed", name(it.attempt)),
        Kind::JobThawed(it) => format!("{} was frozen for {} ms", name(it.attempt), it.frozen_ms),
        Kind::GpuError(it) => format!("a GPU of {} has Xid {}", it.node, it.xid),
        Kind::JobShrunk(it) => format!("{} outlives {}", name(it.attempt), it.nodes.join(",")),
        Kind::JobExpedited(it) => {
            format!("{} is expedited, and keeps {:?}", name(it.attempt), it.kept_nodes)
        }
        Kind::ExpediteLapsed(it) => format!("{} lapses for {:?}", name(it.attempt), it.cause()),
        Kind::JobWarned(attempt) => format!("{} is warned", name(Some(*attempt))),
        Kind::JobPreempted(it) => format!("{} is to make way for job {}", name(it.attempt), it.by),
        Kind::DirectoryEdited(edits) => format!("{} edits of the directory", edits.edits.len()),
        Kind::RequestRefused(it) => format!("a {} is refused", it.call),
        Kind::PayloadRead(it) => format!("the script of job {} is read", it.job),
        Kind::Erased(it) => format!("{} attachments are erased", it.attachments.len()),
        Kind::Forked(it) => format!("epoch {} begins", it.epoch),
        Kind::FormatRaised(format) => format!("format {format} begins"),
        Kind::HostsInvited(it) => format!("{} are invited", it.hosts.join(",")),
        Kind::InvitationRevoked(_) => "a token for joining is revoked".into(),
        Kind::HostJoined(it) => format!("{} joins", it.host),
        Kind::HostRevoked(it) => format!("{} is revoked", it.host),
        Kind::JobImported(it) => format!("{} is imported", name(it.attempt)),
        Kind::UsageImported(it) => format!("{} balances are imported", it.balances.len()),
        Kind::PeriodClosed(it) => format!("the period up to {} is closed", it.end_ms),
        Kind::JobCredited(it) => format!("{} is credited", name(it.attempt)),
        Kind::JobIdsTaken(last) => format!("ids up to {last} are taken"),
        Kind::UsageDecayed(_) => "usage decays".to_owned(),
        Kind::Reserved(it) => format!("{} reserves {}", it.name, it.nodes.join(",")),
        Kind::Unreserved(reservation) => format!("{reservation} is over"),
        Kind::JobHeld(held) => format!("job {} has the hold {:?}", held.job, held.hold()),
        Kind::JobStarted(started) => {
            let shares = started.allocation.iter().flat_map(|allocation| &allocation.shares);
            let nodes: Vec<_> = shares.map(|share| share.node.as_str()).collect();
            format!("{} is given {}", name(started.attempt), nodes.join(","))
        }
        Kind::StepStarted(started) => {
            format!("{} is a step on {} nodes", unit(started.unit), started.shares.len())
        }
        Kind::Signalled(sent) => format!("{} is signalled", unit(sent.unit)),
        Kind::Stopping(stopping) => format!("{} is to stop", unit(stopping.unit)),
        Kind::ShareEnded(ended) => format!("{} has ended on {}", unit(ended.unit), ended.node),
        Kind::StepEnded(ended) => format!("{} ends as {:?}", unit(ended.unit), ended.state()),
        Kind::JobEnded(ended) => {
            let sequel = if ended.requeue { ", and is requeued" } else { "" };
            format!("{} ends as {:?}{sequel}", name(ended.attempt), ended.state())
        }
    }
}
