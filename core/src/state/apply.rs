//! The fold from events to state. It has no policy: what an event says has happened, has happened.

use std::sync::Arc;

use muster_proto::v1::event::Kind;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{
    self, AttemptId, Batch, BatchId, Hold, JobEnded, JobSubmitted, Request, StepStarted,
    Transaction, UnitId,
};

use super::{End, Index, Job, PayloadNames, Phase, Progress, Run, State, Step};
use crate::units::{AttachmentName, Attempt, JobId, RequestId, Time, Uid, Unit};

/// The newest format of events that this build reads, and the one that it writes.
pub const FORMAT_VERSION: u32 = 1;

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

type Result<T> = std::result::Result<T, ApplyError>;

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
        while self.next_begin().is_some_and(|begin| begin <= now) {
            if let Some(job) =
                self.index.postponed.remove_min().and_then(|(_, id)| self.facts.jobs.get(&id))
            {
                self.index.insert(job, now);
            }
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

    fn remember(&mut self, request: &Request) -> Option<()> {
        let caller = Uid(request.caller.as_ref()?.user.as_ref()?.uid);
        self.facts.replies.insert(
            caller,
            RequestId(request.id[..].try_into().ok()?),
            request.reply.clone()?,
        );
        Some(())
    }

    fn fold(&mut self, event: &Kind) -> Result<Option<Job>> {
        let now = self.facts.now;
        match event {
            Kind::Founded(founded) if founded.format_version > FORMAT_VERSION => {
                return Err(ApplyError::NewerFormat(founded.format_version));
            }
            Kind::Founded(founded) => self.facts.founded = Some(Arc::new(founded.clone())),
            Kind::Configured(config) => {
                self.facts.config = Arc::new(config.clone());
                self.index = Index::build(&self.facts);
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
            }
            Kind::NodeChanged(changed) => {
                self.facts
                    .nodes
                    .entry(changed.node.clone())
                    .or_default()
                    .outage
                    .clone_from(&changed.outage);
            }
            Kind::JobSubmitted(submitted) => self.submit(submitted)?,
            Kind::JobHeld(held) => {
                let pending = |job: &Job| matches!(job.phase, Phase::Pending(_));
                let mut job = self.take(JobId(held.job), pending)?;
                job.wait(held.hold(), now);
                self.put(job);
            }
            Kind::JobStarted(started) => {
                let attempt = attempt(started.attempt)?;
                let allocation = need(started.allocation.clone(), "allocation")?;
                let pending =
                    |job: &Job| job.attempt == attempt && matches!(job.phase, Phase::Pending(_));
                let mut job = self.take(attempt.job, pending)?;
                job.phase = Phase::Running(Box::new(Run::new(now, allocation)));
                self.put(job);
            }
            Kind::StepStarted(started) => self.start_step(started)?,
            Kind::Signalled(sent) => {
                self.progress(sent.unit)?.signals.push(need(sent.signal, "signal")?)
            }
            Kind::Stopping(stopping) => {
                self.progress(stopping.unit)?.stop.clone_from(&stopping.stop)
            }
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
            Kind::JobEnded(ended) => return self.end(ended).map(Some),
        }
        Ok(None)
    }

    fn submit(&mut self, submitted: &JobSubmitted) -> Result<()> {
        let id = JobId(submitted.job);
        if self.facts.issued.is_some_and(|(_, last)| id <= last) {
            return Err(ApplyError::Illegal(id));
        }
        let mut job = Job {
            attempt: Attempt { job: id, number: 0 },
            owner: need(submitted.owner.clone(), "owner")?,
            spec: Arc::new(need(submitted.spec.clone(), "spec")?),
            payload: payload(submitted.payload.as_ref())?,
            submitted: self.facts.now,
            eligible: None,
            phase: Phase::Pending(Hold::None),
            revision: 1,
        };
        job.wait(if job.spec.hold { Hold::User } else { Hold::None }, self.facts.now);
        self.facts.issued = Some((self.facts.issued.map_or(id, |(first, _)| first), id));
        self.put(job);
        Ok(())
    }

    fn end(&mut self, ended: &JobEnded) -> Result<Job> {
        let attempt = attempt(ended.attempt)?;
        let mut job = self.take(attempt.job, |job| job.attempt == attempt)?;
        let end = End {
            state: ended.state(),
            at: Time(ended.end_ms),
            hold: if let Phase::Pending(hold) = job.phase { hold } else { Hold::None },
            run: job.running().cloned(),
            outcome: ended.outcome.clone(),
            stop: ended.stop.clone(),
            requeued: ended.requeue,
        };
        job.phase = Phase::Ended(Box::new(end));
        if ended.requeue {
            let attempt = Attempt { number: attempt.number + 1, ..attempt };
            let mut next = Job { attempt, submitted: self.facts.now, ..job.clone() };
            next.wait(Hold::None, self.facts.now);
            self.put(next);
        }
        Ok(job)
    }

    /// Takes a job out of the state and its indexes, to be changed and perhaps put back.
    fn take(&mut self, id: JobId, is_legal: impl Fn(&Job) -> bool) -> Result<Job> {
        let job = self
            .facts
            .jobs
            .remove(&id)
            .filter(|job| is_legal(job))
            .ok_or(ApplyError::Illegal(id))?;
        self.index.remove(&job);
        let job = Arc::unwrap_or_clone(job);
        Ok(Job { revision: job.revision + 1, ..job })
    }

    fn put(&mut self, job: Job) {
        self.index.insert(&job, self.facts.now);
        self.facts.jobs.insert(job.id(), Arc::new(job));
    }

    fn start_step(&mut self, started: &StepStarted) -> Result<()> {
        let Unit { attempt, step: id } = unit(started.unit)?;
        let step = Step {
            spec: need(started.spec.clone(), "spec")?,
            payload: payload(started.payload.as_ref())?,
            started: self.facts.now,
            shares: started.shares.clone(),
            progress: Progress::default(),
        };
        let run = self.run_mut(attempt)?;
        let id = id.filter(|id| *id == run.next_step()).ok_or(ApplyError::Illegal(attempt.job))?;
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
        let run = self.run_mut(attempt)?;
        match step {
            None => Ok(&mut run.progress),
            Some(id) => run
                .steps
                .get_mut(&id)
                .map(|step| &mut Arc::make_mut(step).progress)
                .ok_or(ApplyError::Illegal(attempt.job)),
        }
    }
}

fn need<T>(field: Option<T>, name: &'static str) -> Result<T> {
    field.ok_or(ApplyError::Incomplete(name))
}

fn attempt(id: Option<AttemptId>) -> Result<Attempt> {
    need(id, "attempt").map(Attempt::from)
}

fn unit(id: Option<UnitId>) -> Result<Unit> {
    need(id, "unit").map(Unit::from)
}

fn payload(names: Option<&v1::PayloadNames>) -> Result<PayloadNames> {
    need(names.and_then(|names| names.try_into().ok()), "payload")
}
