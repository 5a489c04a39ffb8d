//! The fold from events to state. It has no policy: what an event says has happened, has happened.

use std::sync::Arc;

use muster_proto::v1::event::Kind;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{
    self, AttemptId, Batch, BatchId, Forked, Founded, Request, Reservation, Software, StepStarted,
    Transaction, UnitId,
};
use muster_slurm::cost::{Work, charge};
use muster_slurm::units::{AttachmentName, Attempt, JobId, RequestId, Time, Uid, Unit};

use super::places::Places;
use super::{Job, PayloadNames, Phase, Progress, Run, State, Step};

/// The newest format of events that this build reads, and the one that it founds a log with.
pub const FORMAT_VERSION: u32 = muster_proto::format::NEWEST;

/// This release.
pub fn software() -> Software {
    Software { version: env!("CARGO_PKG_VERSION").into(), format: FORMAT_VERSION }
}

/// A log that cannot be followed. Whoever meets one stops, since to skip an event is to diverge.
#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum ApplyError {
    #[error("the log has format {0}, and this build reads formats up to {FORMAT_VERSION}")]
    NewerFormat(u32),
    #[error("an event lacks its {0}")]
    Incomplete(&'static str),
    #[error("an event does not fit the state of job {0}")]
    Illegal(JobId),
}

pub(super) type Result<T> = std::result::Result<T, ApplyError>;

impl State {
    /// Applies the batch in a log entry of term `term`, unless it is void. Returns the attempts that ended.
    pub fn apply(&mut self, batch: &Batch, term: u64) -> Result<Vec<Job>> {
        let mut ended = Vec::new();
        if let Some(id) = self.accepts(batch, term) {
            self.advance(Time(batch.time_ms));
            for transaction in &batch.transactions {
                ended.extend(self.transact(transaction)?);
            }
            self.seal(id);
        }
        Ok(ended)
    }

    /// The batch's id, unless it was decided on another state than this and so is void.
    pub fn accepts(&self, batch: &Batch, term: u64) -> Option<BatchId> {
        batch.id.filter(|id| id.term == term && batch.after == self.facts.last_batch)
    }

    /// Begins a batch. Two steps in time leave the same state as one step to the later time.
    pub fn advance(&mut self, to: Time) {
        let now = self.facts.now.max(to);
        self.facts.now = now;
        while let Some(job) = self.index.postponed.due(now) {
            self.refile([job].into());
        }
    }

    /// Returns the attempts that ended.
    pub fn transact(&mut self, transaction: &Transaction) -> Result<Vec<Job>> {
        if let Some(Origin::Request(request)) = &transaction.origin {
            self.remember(request).ok_or(ApplyError::Incomplete("request"))?;
        }
        let mut ended = Vec::new();
        for event in &transaction.events {
            ended.extend(self.fold(need(event.kind.as_ref(), "kind")?)?);
        }
        Ok(ended)
    }

    /// Ends a batch.
    pub fn seal(&mut self, id: BatchId) {
        self.facts.last_batch = Some(id);
        self.facts.replies.grow_older(self.facts.now);
    }

    pub(super) fn remember(&mut self, request: &Request) -> Option<()> {
        let caller = Uid(request.caller.as_ref()?.user.as_ref()?.uid);
        request.attached.iter().try_for_each(|attached| self.facts.kept.add(caller, attached))?;
        self.facts.replies.insert(
            caller,
            RequestId(request.id[..].try_into().ok()?),
            request.reply.clone()?,
        );
        Some(())
    }

    pub(super) fn fold(&mut self, event: &Kind) -> Result<Option<Job>> {
        charge(Work::Job, 1);
        match event {
            &Kind::Founded(Founded { format_version: format, .. })
            | &Kind::FormatRaised(format)
                if format > FORMAT_VERSION =>
            {
                return Err(ApplyError::NewerFormat(format));
            }
            Kind::Founded(founded) => self.facts.founded = Some(Arc::new(founded.clone())),
            Kind::FormatRaised(format) => self.founding()?.format_version = *format,
            Kind::Forked(forked) => self.fork(forked)?,
            Kind::HostsInvited(invited) => self.facts.hosts.invite(invited, self.facts.now),
            Kind::HostJoined(joined) => self.facts.hosts.join(joined),
            Kind::HostRevoked(revoked) => self.facts.hosts.revoke(revoked, self.facts.now),
            Kind::UsageImported(imported) => self.import_usage(imported),
            Kind::JobIdsTaken(last) => self.take_id(JobId(*last)),
            Kind::Configured(config) => {
                self.facts.config = Arc::new(config.clone());
                self.reindex();
            }
            Kind::OwnerKeyMade(made) => {
                let key = AttachmentName(need(made.key[..].try_into().ok(), "key")?);
                self.facts.owner_keys.insert(Uid(made.uid), key);
            }
            Kind::NodeRegistered(registered) => {
                let node = self.facts.nodes.entry(registered.node.clone()).or_default();
                node.incarnation = Some(registered.incarnation.to_vec());
                node.booted = Some(Time(registered.boot_ms));
                node.address.clone_from(&registered.address);
                node.host.clone_from(&registered.host);
                node.hardware.clone_from(&registered.hardware);
                node.software.clone_from(&registered.software);
            }
            Kind::NodeChanged(changed) => {
                self.facts
                    .nodes
                    .entry(changed.node.clone())
                    .or_default()
                    .outage
                    .clone_from(&changed.outage);
            }
            Kind::DirectoryEdited(edits) => self.edit_directory(edits)?,
            Kind::UsageDecayed(decayed) => self.facts.meters.decay(
                decayed.factor_billionths,
                &self.facts.directory,
                self.facts.now,
            ),
            Kind::Reserved(reservation) => self.reserve(&reservation.name, Some(reservation)),
            Kind::Unreserved(name) => self.reserve(name, None),
            Kind::JobSubmitted(submitted) => self.submit(submitted)?,
            Kind::JobRevived(revived) => self.revive(revived)?,
            Kind::TasksSplit(split) => self.split(split)?,
            Kind::ArrayThrottled(throttled) => self.throttle(throttled)?,
            Kind::JobHeld(held) => self.hold(held)?,
            Kind::JobUpdated(updated) => self.update(updated)?,
            Kind::JobStarted(started) => self.start(started)?,
            Kind::JobSuspended(suspended) => self.suspend(suspended)?,
            Kind::JobThawed(thawed) => self.thaw(thawed)?,
            Kind::JobPreempted(preempted) => self.preempt(preempted)?,
            Kind::JobWarned(id) => self.revise_run((*id).into(), |run| run.was_warned = true)?,
            Kind::StepStarted(started) => self.start_step(started)?,
            Kind::Signalled(sent) => {
                self.progress(sent.unit)?.signals.push(need(sent.signal, "signal")?)
            }
            Kind::Stopping(stopping) => match unit(stopping.unit)? {
                Unit { attempt, step: None } => {
                    self.revise_run(attempt, |run| run.progress.stop.clone_from(&stopping.stop))?
                }
                _ => self.progress(stopping.unit)?.stop.clone_from(&stopping.stop),
            },
            Kind::ShareEnded(ended) => {
                self.progress(ended.unit)?
                    .ended
                    .insert(ended.node.clone(), need(ended.outcome.clone(), "outcome")?);
            }
            Kind::StepEnded(ended) => {
                let (Unit { attempt, step }, outcome) =
                    (unit(ended.unit)?, need(ended.outcome.clone(), "outcome")?);
                let retired = self.run_mut(attempt)?.retire(
                    need(step, "step")?,
                    ended.state(),
                    Time(ended.end_ms),
                    outcome,
                );
                retired.ok_or(ApplyError::Illegal(attempt.job))?;
            }
            Kind::MilestonePassed(passed) => {
                let job = attempt(passed.attempt)?.job;
                self.job(job).ok_or(ApplyError::Illegal(job))?;
                self.facts.outbox.pass(job, passed.kind());
                self.refile([job].into());
            }
            Kind::MailDue(mail) => {
                let is_live = |array: &JobId| self.array(*array).is_some_and(|it| !it.is_over());
                let array = mail.array.map(JobId).filter(is_live);
                self.facts.outbox.add(*mail, array);
            }
            Kind::MailHandled(handled) => self.facts.outbox.remove(handled.serial),
            Kind::RequestRefused(_) | Kind::PayloadRead(_) => {}
            Kind::Erased(erased) => {
                erased.attachments.iter().for_each(|name| self.facts.kept.erase(name));
                self.facts.history_revision += 1;
            }
            Kind::JobImported(imported) => return self.import(imported).map(Some),
            Kind::JobEnded(ended) => return self.end(ended).map(Some),
        }
        Ok(None)
    }

    fn founding(&mut self) -> Result<&mut Founded> {
        need(self.facts.founded.as_mut().map(Arc::make_mut), "founding")
    }

    fn fork(&mut self, forked: &Forked) -> Result<()> {
        self.founding()?.ca_certificate.clone_from(&forked.ca_certificate);
        self.facts.epoch = forked.epoch;
        for name in self.facts.nodes.clone().keys() {
            self.facts.nodes[name].incarnation.iter_mut().for_each(Vec::clear);
        }
        Ok(())
    }

    fn reserve(&mut self, name: &str, reservation: Option<&Reservation>) {
        match reservation {
            Some(it) => self.facts.reservations.insert(name.to_owned(), Arc::new(it.clone())),
            None => self.facts.reservations.remove(name),
        };
        self.index_reservations();
        let concerned = self.jobs(..).filter(|job| job.spec.reservation == name);
        self.refile(concerned.map(|job| job.id()).collect());
    }

    fn start_step(&mut self, started: &StepStarted) -> Result<()> {
        let Unit { attempt, step: id } = unit(started.unit)?;
        let step = Step {
            spec: need(started.spec.clone(), "spec")?,
            payload: payload(started.payload.as_ref())?,
            started: self.facts.now,
            shares: started.shares.clone(),
            places: Places::new(started.shares.iter().map(Step::node_of)),
            revision: self.job(attempt.job).map_or(0, |job| job.revision + 1),
            inherited_memory_mib: started.inherited_memory_mib,
            suspension: Default::default(),
            progress: Progress::default(),
        };
        let run = self.run_mut(attempt)?;
        let id = id.filter(|id| *id == run.next_step()).ok_or(ApplyError::Illegal(attempt.job))?;
        run.step_secrets.extend(step.payload.all());
        run.steps.insert(id, Arc::new(step));
        Ok(())
    }

    fn run_mut(&mut self, id: Attempt) -> Result<&mut Run> {
        match self.facts.jobs.get_mut(&id.job).map(Arc::make_mut) {
            Some(Job { attempt, phase: Phase::Running(run), revision, .. }) if *attempt == id => {
                *revision += 1;
                Ok(run)
            }
            _ => Err(ApplyError::Illegal(id.job)),
        }
    }

    fn progress(&mut self, id: Option<UnitId>) -> Result<&mut Progress> {
        let Unit { attempt, step } = unit(id)?;
        let job = self.facts.jobs.get_mut(&attempt.job).ok_or(ApplyError::Illegal(attempt.job))?;
        let revision = job.revision + 1;
        let Some(id) = step else {
            Arc::make_mut(job).own_revision = revision;
            return Ok(&mut self.run_mut(attempt)?.progress);
        };
        let step = self.run_mut(attempt)?.steps.get_mut(&id).map(Arc::make_mut);
        let step = step.ok_or(ApplyError::Illegal(attempt.job))?;
        step.revision = revision;
        Ok(&mut step.progress)
    }
}

pub(super) fn need<T>(field: Option<T>, name: &'static str) -> Result<T> {
    field.ok_or(ApplyError::Incomplete(name))
}

pub(super) fn attempt(id: Option<AttemptId>) -> Result<Attempt> {
    need(id, "attempt").map(Attempt::from)
}

fn unit(id: Option<UnitId>) -> Result<Unit> {
    need(id, "unit").map(Unit::from)
}

pub(super) fn payload(names: Option<&v1::PayloadNames>) -> Result<PayloadNames> {
    need(names.and_then(|names| names.try_into().ok()), "payload")
}
