//! The fold, which applies one event to the facts and reports what changed. The fold has no policy
//! and reads no index.

mod edits;
pub(super) mod fields;
mod imports;
mod jobs;
mod partitions;
mod repairs;
mod setup;
mod shadow;
mod steps;
mod survival;
mod thaw;
mod undo;

use std::sync::Arc;

use fields::{ApplyError, Result, attempt, need, payload, unit};
use muster_proto::v1::event::Kind;
use muster_proto::v1::{
    Batch, BatchId, Config, Crontab, CrontabSet, Forked, Founded, JobEnded, JobStarted,
    NodeChanged, NodesPowered, Outage, Request, Reservation,
};
use muster_slurm::cost::{Work, charge};
use muster_slurm::units::{AttachmentName, JobId, RequestId, Time, Uid, Unit};

use super::change::FactsChange;
use super::format::FORMAT_VERSION;
use super::records::job::Job;
use super::{CrontabRecord, Facts};

impl Facts {
    /// The batch's id, or `None` if the batch is void because it was decided on another state.
    pub fn accepts(&self, batch: &Batch, term: u64) -> Option<BatchId> {
        batch.id.filter(|id| id.term == term && batch.after == self.last_batch)
    }

    /// Begins a batch. Time never goes back.
    pub(crate) fn advance(&mut self, to: Time) {
        self.now = self.now.max(to);
    }

    /// Ends a batch.
    pub(crate) fn seal(&mut self, id: BatchId) {
        self.last_batch = Some(id);
        self.replies.expire(self.now);
    }

    /// Records a request's reply and attachments. Returns `None` if the request lacks a field.
    pub(crate) fn remember(&mut self, request: &Request) -> Option<()> {
        let caller = Uid(request.caller.as_ref()?.user.as_ref()?.uid);
        request.attached.iter().try_for_each(|attached| self.kept.add(caller, attached))?;
        self.replies.insert(
            caller,
            RequestId(request.id[..].try_into().ok()?),
            request.reply.as_ref()?,
        );
        Some(())
    }

    /// Applies one event. Returns what it changed, and the attempt that it ended, if any.
    pub(crate) fn apply(&mut self, event: &Kind) -> Result<(FactsChange, Option<Job>)> {
        charge(Work::Job, 1);
        let mut change = FactsChange::Unindexed;
        self.stop_accruing(event);
        match event {
            &Kind::Founded(Founded { format_version: format, .. })
            | &Kind::FormatRaised(format)
                if format > FORMAT_VERSION =>
            {
                return Err(ApplyError::NewerFormat(format));
            }
            Kind::Founded(founded) => self.founded = Some(Arc::new(founded.clone())),
            Kind::FormatRaised(format) => self.founding()?.format_version = *format,
            Kind::Forked(forked) => self.fork(forked)?,
            Kind::HostsInvited(invited) => self.hosts.invite(invited, self.now),
            Kind::HostJoined(joined) => self.hosts.join(joined),
            Kind::HostRevoked(revoked) => self.hosts.revoke(revoked, self.now),
            Kind::InvitationRevoked(proof) => self.hosts.revoke_invitation(proof),
            Kind::UsageImported(imported) => self.import_usage(imported),
            Kind::PeriodClosed(period) => self.close_period(*period)?,
            Kind::JobIdsTaken(last) => self.take_id(JobId(*last)),
            Kind::Configured(config) => {
                self.hosts.note_former_nodes(&self.config, config);
                self.config = Arc::new(Config::clone(config));
                change = FactsChange::Rules;
            }
            Kind::PartitionUpdated(partition) => change = self.update_partition(partition)?,
            Kind::OwnerKeyMade(made) => {
                let key = AttachmentName(need(made.key[..].try_into().ok(), "key")?);
                self.owner_keys.insert(Uid(made.uid), key);
            }
            Kind::NodeRegistered(registered) => {
                let node = self.nodes.entry(registered.node.clone()).or_default();
                node.incarnation = Some(registered.incarnation.to_vec());
                node.booted = Some(Time(registered.boot_ms));
                node.address.clone_from(&registered.address);
                node.host.clone_from(&registered.host);
                node.hardware.clone_from(&registered.hardware);
                node.software.clone_from(&registered.software);
            }
            Kind::NodeChanged(changed) => {
                self.note_repair(changed);
                self.change_node(changed);
                change = FactsChange::Outage(changed.node.clone());
            }
            Kind::GpuError(error) => {
                self.nodes.entry(error.node.clone()).or_default().gpu_errors.add(self.now, error)
            }
            Kind::SuspectsChanged(now) => self.suspects = now.nodes.iter().cloned().collect(),
            Kind::NodeRemarked(remarks) => {
                let node = self.nodes.entry(remarks.node.clone()).or_default();
                node.comment.clone_from(&remarks.comment);
                node.extra.clone_from(&remarks.extra);
                node.instance_id.clone_from(&remarks.instance_id);
                node.instance_type.clone_from(&remarks.instance_type);
            }
            Kind::NodesPowered(NodesPowered { nodes, power }) => {
                for name in nodes {
                    let node = self.nodes.entry(name.clone()).or_default();
                    node.power = power.clone().unwrap_or_default();
                }
                change = FactsChange::Power(nodes.clone());
            }
            Kind::ProgramDue(due) => self.programs.add(due.clone()),
            Kind::ProgramEnded(ended) => change = self.end_program(ended)?,
            Kind::JobReady(attempt) => change = self.make_ready(*attempt)?,
            Kind::CrontabSet(set) => self.set_crontab(set)?,
            &Kind::JobAccruing(job) => {
                self.job(JobId(job)).ok_or(ApplyError::Illegal(JobId(job)))?;
                self.accruing.insert(JobId(job), self.now);
            }
            Kind::DirectoryEdited(edits) => change = self.edit_directory(edits)?,
            Kind::UsageDecayed(decayed) => {
                self.meters.note_fair_shares(&decayed.fair_shares, self.now);
                self.meters.decay(decayed.factor_billionths, &self.directory, self.now)
            }
            Kind::Reserved(reservation) => {
                change = self.reserve(&reservation.name, Some(reservation))
            }
            Kind::Unreserved(name) => change = self.reserve(name, None),
            Kind::JobSubmitted(submitted) => change = self.submit(submitted)?,
            Kind::JobRevived(revived) => change = self.revive(revived)?,
            Kind::Undone(undone) => self.note_undo(undone)?,
            Kind::JobAgeRestored(age) => change = self.restore_age(age)?,
            Kind::TasksSplit(split) if split.job == 0 && self.is_shadow() => {
                change = self.drop_tasks(split)?
            }
            Kind::TasksSplit(split) => change = self.split(split)?,
            Kind::ArrayThrottled(throttled) => change = self.throttle(throttled)?,
            Kind::JobHeld(held) => change = self.hold(held)?,
            Kind::JobUpdated(updated) => change = self.update(updated)?,
            Kind::JobStarted(started) => change = self.start(started)?,
            Kind::JobSuspended(suspended) => change = self.suspend(suspended)?,
            Kind::JobThawed(thawed) => change = self.thaw(thawed)?,
            Kind::JobShrunk(shrunk) => change = self.shrink(shrunk)?,
            Kind::JobExpedited(expedited) => change = self.expedite(expedited)?,
            Kind::ExpediteLapsed(lapsed) => change = self.lapse(lapsed)?,
            Kind::JobPreempted(preempted) => change = self.preempt(preempted)?,
            Kind::JobWarned(id) => {
                change = self.revise_run((*id).into(), |run| run.was_warned = true)?
            }
            Kind::StepStarted(started) => self.start_step(started)?,
            Kind::Signalled(sent) => {
                let progress = self.progress(sent.unit)?;
                progress.signals.push(need(sent.signal, "signal")?);
                if !sent.message.is_empty() {
                    progress.messages.insert(progress.signals.len() as u32, sent.message.clone());
                }
            }
            Kind::Stopping(stopping) => match unit(stopping.unit)? {
                Unit { attempt, step: None } => {
                    let now = self.now;
                    change = self.revise_run(attempt, |run| {
                        run.progress.stop.clone_from(&stopping.stop);
                        run.stopping_since.get_or_insert(now);
                    })?
                }
                _ => self.progress(stopping.unit)?.stop.clone_from(&stopping.stop),
            },
            Kind::ShareEnded(ended) => {
                self.progress(ended.unit)?
                    .ended
                    .insert(ended.node.clone(), need(ended.outcome.clone(), "outcome")?);
            }
            Kind::StepEnded(ended) => self.end_step(ended)?,
            Kind::MilestonePassed(passed) => {
                let job = attempt(passed.attempt)?.job;
                self.job(job).ok_or(ApplyError::Illegal(job))?;
                self.outbox.pass(job, passed.kind());
                change = FactsChange::Milestone(job);
            }
            Kind::MailDue(mail) => {
                let is_live = |array: &JobId| self.array(*array).is_some_and(|it| !it.is_over());
                let array = mail.array.map(JobId).filter(is_live);
                self.outbox.add(mail.clone(), array);
            }
            Kind::MailHandled(handled) => self.outbox.remove(handled.serial),
            Kind::RequestRefused(_) | Kind::PayloadRead(_) | Kind::TokenIssued(_) => {}
            Kind::JobRemarked(_) => self.remarks += 1,
            Kind::JobCredited(credited) => {
                attempt(credited.attempt)?;
                self.meters.credit(credited, self.now);
                self.credits += 1;
                self.history_revision += 1;
            }
            Kind::Erased(erased) => {
                erased.attachments.iter().for_each(|name| self.kept.erase(name));
                self.history_revision += 1;
            }
            Kind::JobImported(imported) if self.is_shadow() => {
                return self.end_as_imported(imported).map(|(change, job)| (change, Some(job)));
            }
            Kind::JobImported(imported) => return Ok((change, Some(self.import(imported)?))),
            Kind::JobEnded(ended) => {
                return self.end(ended).map(|(change, job)| (change, Some(job)));
            }
        }
        Ok((change, None))
    }

    fn founding(&mut self) -> Result<&mut Founded> {
        need(self.founded.as_mut().map(Arc::make_mut), "founding")
    }

    fn fork(&mut self, forked: &Forked) -> Result<()> {
        self.founding()?.ca_certificate.clone_from(&forked.ca_certificate);
        self.epoch = forked.epoch;
        for name in self.nodes.clone().keys() {
            self.nodes[name].incarnation.iter_mut().for_each(Vec::clear);
        }
        Ok(())
    }

    fn set_crontab(&mut self, set: &CrontabSet) -> Result<()> {
        let owner = Uid(need(set.owner.as_ref(), "owner")?.uid);
        self.crontabs.remove(&owner);
        if let Some(Crontab { entries, offsets }) = set.crontab.clone() {
            let text = payload(set.payload.as_ref())?.script;
            self.crontabs.insert(owner, Arc::new(CrontabRecord { entries, offsets, text }));
        }
        Ok(())
    }

    fn change_node(&mut self, NodeChanged { node, outage }: &NodeChanged) {
        let old = std::mem::replace(
            &mut self.nodes.entry(node.clone()).or_default().outage,
            outage.clone(),
        );
        let resumption = |outage: &Outage| Some((Time(outage.resume_ms?), node.clone()));
        old.iter().filter_map(resumption).for_each(|old| drop(self.resumptions.remove(&old)));
        self.resumptions.extend(outage.iter().filter_map(resumption));
    }

    /// A job gives up its place among the accruing jobs when it is held, starts or ends. An array does
    /// so whenever a task leaves it.
    fn stop_accruing(&mut self, event: &Kind) {
        let job = match event {
            Kind::JobHeld(held) => Some(held.job),
            Kind::TasksSplit(split) => Some(split.from),
            Kind::JobStarted(JobStarted { attempt, .. })
            | Kind::JobEnded(JobEnded { attempt, .. }) => attempt.map(|attempt| attempt.job),
            _ => None,
        };
        job.into_iter().for_each(|job| _ = self.accruing.remove(&JobId(job)));
    }

    fn reserve(&mut self, name: &str, new: Option<&Reservation>) -> FactsChange {
        let old = match new {
            Some(it) => self.reservations.insert(name.to_owned(), Arc::new(it.clone())),
            None => {
                self.reservation_uses.remove(name);
                self.reservations.remove(name)
            }
        };
        let drawn = |reservation: Option<&Reservation>| {
            let magnetic = reservation.filter(|it| it.flags.is_some_and(|flags| flags.magnetic));
            magnetic.map(|it| (it.users.clone(), it.accounts.clone()))
        };
        match drawn(old.as_deref()) == drawn(new) {
            true => FactsChange::Reservation(name.to_owned()),
            false => FactsChange::Rules,
        }
    }
}
