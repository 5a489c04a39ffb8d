//! Applies each entry of the log to the audit's model, and checks that every event is legal there.

use muster_proto::format;
use muster_proto::v1::event::Kind;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{
    AttemptId, Batch, BatchId, Caller, Hold, JobEnded, JobStarted, JobState, Transaction, UnitId,
};
use muster_raft::{Committed, StoreError};
use prost::Message;

use super::job::{LIVE, LoggedAttempt, LoggedJob};
use super::model::{LogModel, caller};
use crate::check::{Rule, RuleResult, Violation, require};

/// Audits the entries of a [`muster_raft::LogReader`].
pub fn audit(
    entries: impl IntoIterator<Item = Result<Committed, StoreError>>,
) -> RuleResult<LogModel> {
    let mut audit = LogModel::default();
    for entry in entries {
        audit.follow(&entry.map_err(|error| Rule::Readable.broken(error))?)?;
    }
    Ok(audit)
}

impl LogModel {
    /// Applies the next entry. Returns its batch, unless it has none or the batch is void.
    pub fn follow(&mut self, entry: &Committed) -> RuleResult<Option<Batch>> {
        let Some(body) = entry.body.clone() else { return Ok(None) };
        self.index = entry.position.index;
        let batch = Batch::decode(body).map_err(|error| Rule::Readable.broken(error));
        batch.and_then(|batch| self.batch(batch, entry.position.term)).map_err(|violation| {
            let what = format!("entry {}: {}", entry.position.index, violation.what);
            Violation { what, ..violation }
        })
    }

    pub(super) fn owner(&self, event: &Kind) -> Option<u32> {
        let job = match event {
            Kind::Founded(_)
            | Kind::Forked(_)
            | Kind::FormatRaised(_)
            | Kind::HostsInvited(_)
            | Kind::InvitationRevoked(_)
            | Kind::HostJoined(_)
            | Kind::SuspectsChanged(_)
            | Kind::HostRevoked(_)
            | Kind::JobImported(_)
            | Kind::JobIdsTaken(_)
            | Kind::UsageImported(_)
            | Kind::PeriodClosed(_)
            | Kind::JobCredited(_)
            | Kind::Configured(_)
            | Kind::PartitionUpdated(_)
            | Kind::NodeRegistered(_)
            | Kind::NodeChanged(_)
            | Kind::UsageDecayed(_)
            | Kind::JobPreempted(_)
            | Kind::DirectoryEdited(_)
            | Kind::Reserved(_)
            | Kind::Unreserved(_)
            | Kind::MilestonePassed(_)
            | Kind::MailHandled(_)
            | Kind::RequestRefused(_)
            | Kind::PayloadRead(_)
            | Kind::Erased(_)
            | Kind::JobSuspended(_)
            | Kind::NodeRemarked(_)
            | Kind::GpuError(_)
            | Kind::NodesPowered(_)
            | Kind::ProgramDue(_)
            | Kind::ProgramEnded(_)
            | Kind::JobReady(_)
            | Kind::TokenIssued(_)
            | Kind::JobAccruing(_)
            | Kind::JobThawed(_)
            | Kind::JobShrunk(_)
            | Kind::JobExpedited(_)
            | Kind::ExpediteLapsed(_)
            | Kind::Undone(_)
            | Kind::JobWarned(_) => return None,
            Kind::OwnerKeyMade(made) => return Some(made.uid),
            Kind::CrontabSet(set) => return Some(set.owner.as_ref()?.uid),
            Kind::JobSubmitted(submitted) => return Some(submitted.owner.as_ref()?.uid),
            Kind::JobHeld(held) => held.job,
            Kind::JobAgeRestored(age) => age.job,
            Kind::JobRemarked(it) if it.admin_comment.is_some() => return None,
            Kind::JobRemarked(it) => it.job,
            Kind::MailDue(mail) => mail.attempt?.job,
            Kind::TasksSplit(split) => split.from,
            Kind::ArrayThrottled(throttled) => throttled.array,
            Kind::JobUpdated(updated) => updated.job,
            Kind::JobRevived(revived) => revived.attempt?.job,
            Kind::JobStarted(started) => started.attempt?.job,
            Kind::StepStarted(started) => started.unit?.job,
            Kind::Signalled(sent) => sent.unit?.job,
            Kind::Stopping(stopping) => stopping.unit?.job,
            Kind::ShareEnded(ended) => ended.unit?.job,
            Kind::StepEnded(ended) => ended.unit?.job,
            Kind::JobEnded(ended) => ended.attempt?.job,
        };
        Some(self.jobs.get(&job)?.owner.uid)
    }

    fn batch(&mut self, batch: Batch, term: u64) -> RuleResult<Option<Batch>> {
        let id = batch.id.ok_or_else(|| Rule::Chain.broken("a batch has no id"))?;
        if id.term != term || batch.after != self.last_batch {
            self.void_batches += 1;
            return Ok(None);
        }
        let order = |id: BatchId| (id.term, id.sequence);
        let is_later = self.last_batch.map(order) < Some(order(id));
        require!(Chain, is_later, "batch {id:?} follows {:?}", self.last_batch);
        let step = batch.time_ms - self.time_ms;
        require!(Chain, step >= 0, "time goes back by {} ms", -step);
        self.last_batch = Some(id);
        self.time_ms = batch.time_ms;
        batch.transactions.iter().try_for_each(|transaction| self.transaction(transaction))?;
        self.check_followed(&batch)?;
        self.fix_closed_periods();
        self.note_capacity();
        Ok(Some(batch))
    }

    fn transaction(&mut self, transaction: &Transaction) -> RuleResult {
        if (1..format::NEWEST).contains(&self.format) {
            let later = format::lower(&mut transaction.clone(), self.format);
            require!(Readable, later.is_empty(), "format {} lacks {later:?}", self.format);
        }
        if let Some(Origin::Request(request)) = &transaction.origin {
            crate::check::cost::logged(request)?;
            let uid = caller(request).uid;
            let before =
                self.requests.insert((uid, request.id.clone()), (request.clone(), self.format));
            require!(
                ExactlyOnce,
                before.is_none(),
                "{transaction:?} was done before, as {before:?}"
            );
        }
        self.check_numbering(transaction)?;
        let from_node = self.node_request(transaction.origin.as_ref());
        for event in &transaction.events {
            let kind = event.kind.as_ref();
            let kind = kind.ok_or_else(|| Rule::Readable.broken("an event of an unknown kind"))?;
            from_node.iter().try_for_each(|request| self.check_trust(request, kind))?;
            self.event(kind, transaction.origin.as_ref())?;
        }
        self.check_together(transaction)
    }

    fn event(&mut self, event: &Kind, origin: Option<&Origin>) -> RuleResult {
        use JobState::{Completing, Running, Suspended};
        let founds = matches!(event, Kind::Founded(_));
        let is_in_turn = founds == self.operator.is_none();
        require!(LegalTransitions, is_in_turn, "the log must be founded first, and once");
        if let Some(Origin::Request(request)) = origin
            && !matches!(event, Kind::RequestRefused(_))
            && !super::undo::has_own_authority(event)
        {
            let uid = caller(request).uid;
            require!(Authority, self.may(uid, self.owner(event)), "user {uid} causes {event:?}");
        }
        self.note_attachments(event);
        match event {
            Kind::Founded(founded) => {
                self.operator = Some(founded.operator_uid);
                self.format = founded.format_version;
            }
            Kind::FormatRaised(format) => self.format = *format,
            Kind::Configured(config) => {
                self.config = (**config).clone();
                self.ledger.check(config)?;
            }
            Kind::PartitionUpdated(new) => {
                let partitions = &mut self.config.partitions;
                let is_known = partitions.iter().any(|old| old.name == new.name);
                require!(
                    LegalTransitions,
                    is_known,
                    "the unknown partition {} is updated",
                    new.name
                );
                for old in partitions {
                    old.is_default &= !new.is_default;
                    if old.name == new.name {
                        old.clone_from(new);
                    }
                }
            }
            Kind::OwnerKeyMade(_) | Kind::NodeRegistered(_) | Kind::UsageDecayed(_) => {}
            Kind::MilestonePassed(it) => {
                _ = self.attempt(it.attempt, LIVE, "passes a milestone")?
            }
            Kind::RequestRefused(_) | Kind::Forked(_) => {}
            Kind::HostsInvited(it) => _ = self.invitations.insert(it.proof.clone()),
            Kind::InvitationRevoked(proof) => {
                require!(LegalTransitions, self.invitations.remove(proof), "no token {proof:?}");
            }
            Kind::HostJoined(_) | Kind::HostRevoked(_) => {}
            Kind::JobIdsTaken(_) | Kind::UsageImported(_) => {}
            Kind::JobImported(job) => self.imported.push((**job).clone()),
            Kind::PeriodClosed(period) => self.close_period(*period)?,
            Kind::JobCredited(credited) => self.credit(credited, origin)?,
            Kind::PayloadRead(read) => {
                let Some(Origin::Caller(Caller { user: Some(reader), .. })) = origin else {
                    return Err(Rule::Authority.broken(format!("nobody reads job {}", read.job)));
                };
                self.readings.insert((reader.uid, read.job));
            }
            Kind::TokenIssued(token) => {
                let Some(Origin::Caller(Caller { user: Some(asker), .. })) = origin else {
                    return Err(Rule::Authority.broken("nobody asks for a token"));
                };
                let may = asker.name == token.user || self.may(asker.uid, None);
                require!(Authority, may, "{} gets a token of {}", asker.name, token.user);
            }
            Kind::NodeRemarked(_) => {}
            Kind::GpuError(error) => self.add_gpu_error(error, origin)?,
            Kind::SuspectsChanged(it) => {
                require!(
                    Authority,
                    origin.is_none(),
                    "{origin:?} makes suspects of {:?}",
                    it.nodes
                );
            }
            Kind::NodesPowered(powered) => self.power_nodes(powered)?,
            Kind::ProgramDue(due) => self.add_program(due)?,
            Kind::ProgramEnded(ended) => self.end_program(ended)?,
            Kind::JobReady(id) => self.make_ready(*id)?,
            Kind::CrontabSet(set) => self.set_crontab(set)?,
            Kind::JobAccruing(job) => {
                _ = self.latest(*job, &[JobState::Pending], "begins to accrue")?
            }
            Kind::JobRemarked(it) => {
                let is_live = self.jobs.get(&it.job).is_some_and(|job| !job.has_ended());
                require!(LegalTransitions, !is_live, "job {} has remarks before its end", it.job);
                self.jobs.get_mut(&it.job).into_iter().for_each(|job| job.remarks.push(it.clone()));
            }
            Kind::Erased(erased) => self.erase(erased)?,
            Kind::MailDue(mail) => {
                let job = mail.attempt.unwrap_or_default().job;
                let is_later = self.jobs.get(&job).is_some_and(LoggedJob::is_later_component);
                require!(Mail, !is_later, "job {job} sends mail, and is a later component");
                self.mail_queue.add(mail)?
            }
            Kind::MailHandled(handled) => self.mail_queue.remove(handled)?,
            Kind::DirectoryEdited(edits) => self.accounts.edit(edits)?,
            Kind::JobPreempted(preempted) => self.preempt(preempted)?,
            Kind::NodeChanged(changed) => {
                let before = match changed.outage.clone() {
                    Some(outage) => self.outages.insert(changed.node.clone(), outage),
                    None => self.outages.remove(&changed.node),
                };
                let is_early =
                    before.and_then(|it| it.resume_ms).is_some_and(|due| self.time_ms < due);
                let is_by_itself = origin.is_none()
                    && changed.outage.is_none()
                    && !self.power.has_wish(&changed.node);
                require!(
                    LegalTransitions,
                    !(is_by_itself && is_early),
                    "{} resumes early",
                    changed.node
                );
            }
            Kind::JobSubmitted(submitted) => self.submit(submitted, origin)?,
            Kind::TasksSplit(split) => self.split(split)?,
            Kind::JobUpdated(updated) => self.update(updated, origin)?,
            Kind::JobRevived(revived) => match &revived.restored {
                Some(restored) => self.restore(revived, restored, origin)?,
                None => self.revive(revived)?,
            },
            Kind::Undone(undone) => self.check_undone(undone, origin)?,
            Kind::JobAgeRestored(age) => {
                _ = self.latest(age.job, &[JobState::Pending], "gets its age back")?
            }
            Kind::ArrayThrottled(it) => _ = self.throttles.insert(it.array, it.throttle),
            Kind::JobHeld(held) => self.latest(held.job, LIVE, "is held")?.hold = held.hold(),
            Kind::Reserved(it) => {
                self.reservations.insert(it.name.clone(), it.clone());
                self.all_reservations.push(it.clone());
            }
            Kind::Unreserved(name) => _ = self.reservations.remove(name),
            Kind::JobStarted(started) => self.start(started)?,
            Kind::JobSuspended(it) => {
                let from = if it.suspended { Running } else { Suspended };
                let now = self.time_ms;
                let attempt = self.attempt(it.attempt, &[from], "is suspended or resumed")?;
                attempt.suspensions_ms.push(now);
                self.ledger.suspend(
                    it.attempt.unwrap_or_default().job,
                    it.suspended,
                    &self.config,
                )?;
            }
            Kind::JobThawed(it) => {
                let attempt =
                    self.attempt(it.attempt, &[Running, Suspended, Completing], "thaws")?;
                let before_ms = std::mem::replace(&mut attempt.frozen_ms, it.frozen_ms as i64);
                require!(LegalTransitions, before_ms < attempt.frozen_ms, "{it:?} adds no time");
            }
            Kind::JobShrunk(shrunk) => self.shrink(shrunk)?,
            Kind::JobExpedited(expedited) => self.expedite(expedited)?,
            Kind::ExpediteLapsed(lapsed) => self.lapse(lapsed)?,
            Kind::JobWarned(id) => {
                _ = self.attempt(Some(*id), &[Running, Completing], "is warned")?
            }
            Kind::StepStarted(started) => self
                .attempt(whole(started.unit), &[Running], "has a new step")?
                .start_step(started)?,
            Kind::Signalled(sent) => {
                let now = Some(self.time_ms).filter(|_| !sent.message.is_empty());
                let attempt =
                    self.attempt(whole(sent.unit), &[Running, Suspended], "is signalled")?;
                attempt.told_ms = attempt.told_ms.or(now);
                match step(sent.unit) {
                    Some(id) => _ = attempt.running_step(id)?,
                    None => attempt.signals.extend(sent.signal.filter(|_| sent.message.is_empty())),
                }
            }
            Kind::Stopping(stopping) => {
                self.check_overrun(stopping)?;
                self.check_idle_gpus(stopping)?;
                let now = Some(self.time_ms).filter(|_| step(stopping.unit).is_none());
                let attempt = self.attempt(whole(stopping.unit), &LIVE[1..], "stops")?;
                attempt.stopped_ms = attempt.stopped_ms.or(now);
                match step(stopping.unit) {
                    Some(id) => _ = attempt.running_step(id)?,
                    None => attempt.stop = Some(stopping.stop.clone().unwrap_or_default()),
                }
            }
            Kind::ShareEnded(ended) => {
                let attempt = self.attempt(whole(ended.unit), &LIVE[1..], "loses a part")?;
                attempt.end_part(
                    step(ended.unit),
                    &ended.node,
                    ended.outcome.clone().unwrap_or_default(),
                )?;
            }
            Kind::StepEnded(ended) => {
                let attempt = self.attempt(whole(ended.unit), &LIVE[1..], "loses a step")?;
                attempt.running_step(step(ended.unit).unwrap_or(u32::MAX))?.end =
                    Some(ended.clone());
            }
            Kind::JobEnded(ended) => self.end(ended, origin)?,
        }
        Ok(())
    }

    fn start(&mut self, started: &JobStarted) -> RuleResult {
        let job = started.attempt.unwrap_or_default().job;
        let allocation = started.allocation.clone().unwrap_or_default();
        let attempt = self.attempt(started.attempt, &[JobState::Pending], "starts")?;
        require!(LegalTransitions, attempt.hold == Hold::None, "job {job} starts while held");
        self.check_start(job, &allocation)?;
        self.check_placement(job, &allocation)?;
        self.check_kept_nodes(job, &allocation)?;
        let now = self.time_ms;
        let attempt = self.attempt(started.attempt, LIVE, "starts")?;
        attempt.started_ms = now;
        attempt.allocation = Some(allocation.clone());
        attempt.was_backfilled = started.backfilled;
        attempt.setup = started.setup;
        self.logged_job(job).dependency = None;
        self.check_limits(job)?;
        let spec = &self.jobs[&job].spec;
        let partition = self.config.partitions.iter().find(|partition| {
            partition.name == allocation.partition && spec.partitions.contains(&partition.name)
        });
        for node in allocation.shares.iter().map(|share| &share.node) {
            let is_asked = partition.is_some_and(|partition| partition.nodes.contains(node));
            require!(Resources, is_asked, "job {job} starts on {node}, outside its partitions");
            let outage = self.outages.get(node);
            require!(Resources, outage.is_none(), "job {job} starts on {node}: {outage:?}");
            self.power.check_start(job, node, started.setup)?;
        }
        self.ledger.give(job, spec, &allocation, &self.config)
    }

    fn end(&mut self, ended: &JobEnded, origin: Option<&Origin>) -> RuleResult {
        use JobState::*;
        let job = ended.attempt.unwrap_or_default().job;
        let state = ended.state();
        let from: &[JobState] = match state {
            Cancelled => &[Pending, Completing],
            Deadline => &[Pending],
            Preempted => &[Completing],
            Completed | Failed | Timeout | OutOfMemory | NodeFail | Requeued => &LIVE[1..],
            Unspecified | Pending | Configuring | Running | Completing | Suspended
            | SpecialExit | Resizing => &[],
        };
        let cause = ended.stop.as_ref().map(|stop| stop.cause());
        if let Some(logged_job) = self.jobs.get(&job) {
            let latest_end =
                self.time_ms + i64::from(logged_job.spec.time_limit_minutes()) * 60_000;
            let is_due = match cause {
                Some(Cause::DependencyFailed | Cause::Deadline)
                    if self.shares_cause(logged_job, cause) =>
                {
                    true
                }
                Some(Cause::DependencyFailed) => self.has_failed_dependency(logged_job),
                Some(Cause::Deadline) => {
                    logged_job.spec.deadline_ms.is_some_and(|it| it < latest_end)
                }
                Some(Cause::Preempted) => {
                    logged_job.last().grace_end_ms.is_some_and(|it| it <= self.time_ms)
                }
                _ => true,
            };
            require!(Order, is_due, "job {job} is ended for {cause:?} without cause");
        }
        let attempt = self.attempt(ended.attempt, from, &format!("ends as {state:?}"))?;
        if let Some(Origin::Node(node)) = origin {
            let is_its_own = attempt.nodes().any(|own| own == node);
            require!(LegalTransitions, is_its_own, "{node} ends job {job}, which runs elsewhere");
        }
        let is_last = attempt.steps.values().all(|step| step.end.is_some());
        require!(LegalTransitions, is_last, "job {job} ends before its steps");
        attempt.end = Some(ended.clone());
        let status = attempt.outcome().map(|outcome| (outcome.exit_code, outcome.signal));
        let is_earned = state != Completed || status == Some((0, 0));
        require!(LegalTransitions, is_earned, "job {job} completes with status {status:?}");
        let allocation = attempt.allocation.clone().unwrap_or_default();
        self.ledger.release(job, &allocation);
        if let Some(logged_job) = self.jobs.get_mut(&job).filter(|_| ended.requeue) {
            let exits = [&self.config.requeue_exits[..], &self.config.requeue_hold_exits].concat();
            let was_asked = cause == Some(Cause::Requeued)
                || status.is_some_and(|it| exits.contains(&it.0))
                || logged_job.spec.expedite && ended.outcome.iter().any(|it| it.epilog_failed);
            let may = matches!(state, NodeFail | Preempted) && logged_job.spec.requeue()
                || state == Requeued && was_asked
                || state != Cancelled && self.crontabs.values().flatten().any(|own| *own == job);
            require!(LegalTransitions, may, "job {job} is requeued, having ended as {state:?}");
            logged_job
                .attempts
                .push(LoggedAttempt { hold: logged_job.last().hold, ..LoggedAttempt::default() });
        }
        Ok(())
    }
}

fn whole(unit: Option<UnitId>) -> Option<AttemptId> {
    unit.map(|UnitId { job, attempt, .. }| AttemptId { job, attempt })
}

fn step(unit: Option<UnitId>) -> Option<u32> {
    unit?.step
}
