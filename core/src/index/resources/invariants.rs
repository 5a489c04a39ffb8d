//! Checks the rules that any log must obey, whatever policy wrote it. The fold itself refuses an
//! event that does not fit its job's state, and takes these further rules on trust.

use muster_proto::v1::event::Kind;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{Batch, BatchId, Hold, JobStarted, JobSuspended, Request, Share, User};
use muster_slurm::shape;
use muster_slurm::units::{JobId, RequestId, Time, Uid};

use super::amounts::ResourceAmounts;
use super::{IndexedFacts, shards};
use crate::facts::event_traits::{EventTraits, ReplayRule};
use crate::facts::{ApplyError, Job, need};

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum InvariantViolation {
    #[error(transparent)]
    Unfit(#[from] ApplyError),
    #[error("its batch is numbered or timed before the one that it follows")]
    Backwards,
    #[error("a log must be founded by its first event, and only then")]
    Founding,
    #[error("a request that was answered is done again")]
    Repeated,
    #[error("job {0} is submitted by another than its owner")]
    Impersonated(JobId),
    #[error("job {0} starts while it is held")]
    Held(JobId),
    #[error("job {0} starts on {1}, which is not in service")]
    OutOfService(JobId, String),
    #[error("job {0} is given what {1} does not have free")]
    GivenTwice(JobId, String),
}

type Result<T = ()> = std::result::Result<T, InvariantViolation>;

fn require(holds: bool, breach: impl FnOnce() -> InvariantViolation) -> Result {
    if holds { Ok(()) } else { Err(breach()) }
}

impl IndexedFacts {
    /// As [`apply`](Self::apply), but checks each event first. Returns false if the batch is void.
    pub fn apply_checked(&mut self, batch: &Batch, term: u64) -> Result<bool> {
        let Some(id) = self.accepts(batch, term) else { return Ok(false) };
        let order = |id: BatchId| (id.term, id.sequence);
        let is_later = self.last_batch().map(order) < Some(order(id));
        require(is_later && self.now() <= Time(batch.time_ms), || InvariantViolation::Backwards)?;
        self.advance(Time(batch.time_ms));
        for transaction in &batch.transactions {
            let caller = match &transaction.origin {
                Some(Origin::Request(request)) => Some(self.admit(request)?),
                _ => None,
            };
            for event in &transaction.events {
                let event = need(event.kind.as_ref(), "kind")?;
                self.check(event, caller)?;
                self.apply_event(event)?;
            }
        }
        self.seal(id);
        Ok(true)
    }

    fn admit<'a>(&mut self, request: &'a Request) -> Result<&'a User> {
        let caller = need(request.caller.as_ref().and_then(|it| it.user.as_ref()), "caller")?;
        let id = need(request.id[..].try_into().ok(), "request")?;
        require(self.reply(Uid(caller.uid), RequestId(id)).is_none(), || {
            InvariantViolation::Repeated
        })?;
        need(self.facts.remember(request), "request")?;
        Ok(caller)
    }

    fn check(&self, event: &Kind, caller: Option<&User>) -> Result {
        require(matches!(event, Kind::Founded(_)) == self.founded().is_none(), || {
            InvariantViolation::Founding
        })?;
        // Slurm may give a CPU to two jobs, and a shadow's submissions answer no request.
        let rule = EventTraits::of(event).replay_rule.filter(|_| !self.is_shadow());
        let Some(rule) = rule else { return Ok(()) };
        match rule {
            ReplayRule::CallerOwns(job) => {
                let is_own = caller.map(|it| it.uid) == job.owner.as_ref().map(|it| it.uid);
                require(is_own, || InvariantViolation::Impersonated(JobId(job.job)))
            }
            ReplayRule::LaterFormat(format) => {
                require(format > self.format(), || InvariantViolation::Backwards)
            }
            ReplayRule::LaterEpoch(epoch) => {
                require(epoch > self.epoch(), || InvariantViolation::Backwards)
            }
            ReplayRule::FitsOnStart(started) => self.check_start(started),
            ReplayRule::FitsOnResume(change) if change.suspended => Ok(()),
            ReplayRule::FitsOnResume(change) => self.check_resume(change),
        }
    }

    fn check_start(&self, started: &JobStarted) -> Result {
        let id = JobId(need(started.attempt, "attempt")?.job);
        let job = self.job(id).filter(|job| job.is_pending()).ok_or(ApplyError::Illegal(id))?;
        require(job.hold == Hold::None, || InvariantViolation::Held(id))?;
        let shares = &need(started.allocation.as_ref(), "allocation")?.shares;
        let mut nodes = Vec::with_capacity(shares.len());
        for share in shares {
            let node =
                self.layout().find_node(&share.node).filter(|_| self.outage(&share.node).is_none());
            let node =
                node.ok_or_else(|| InvariantViolation::OutOfService(id, share.node.clone()))?;
            let config = self.layout().node(node);
            let usage = self.usage(node);
            let load = ResourceAmounts::of_share(share, config);
            let has_room = self.has_free_cpus(share)
                && share.gpus.iter().all(|gpu| usage.is_idle(*gpu))
                && share.shared_gpu.is_none_or(|own| {
                    shards::free(config, usage)
                        .any(|(gpu, free)| gpu == own && free >= shape::shards(share))
                })
                && load.counts[..config.gpus.len()].iter().sum::<u64>() == share.gpus.len() as u64
                && self.free(node).covers(&load);
            require(has_room, || InvariantViolation::GivenTwice(id, share.node.clone()))?;
            nodes.push(node);
        }
        nodes.sort();
        if let Some(twice) = nodes.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(InvariantViolation::GivenTwice(
                id,
                self.layout().node(twice[0]).name.clone(),
            ));
        }
        require(self.has_licenses_for(job), || {
            InvariantViolation::GivenTwice(id, "the cluster".into())
        })
    }

    fn check_resume(&self, resumed: &JobSuspended) -> Result {
        let id = JobId(need(resumed.attempt, "attempt")?.job);
        let run = self.job(id).and_then(|job| job.running()).ok_or(ApplyError::Illegal(id))?;
        match run.allocation.shares.iter().find(|share| !self.has_free_cpus(share)) {
            Some(share) => Err(InvariantViolation::GivenTwice(id, share.node.clone())),
            None => Ok(()),
        }
    }

    fn has_free_cpus(&self, share: &Share) -> bool {
        self.layout().find_node(&share.node).is_some_and(|node| {
            let count = self.layout().node(node).cpus;
            let usage = self.usage(node);
            shape::held_cpus(share).all(|cpu| cpu < count && !usage.has_cpu(cpu))
        })
    }

    fn has_licenses_for(&self, job: &Job) -> bool {
        let licenses = |counted| self.layout().licenses(counted);
        job.spec.licenses.is_empty()
            || licenses(&self.config().licenses)
                .without(self.licenses_in_use())
                .covers(&licenses(&job.spec.licenses))
    }
}
