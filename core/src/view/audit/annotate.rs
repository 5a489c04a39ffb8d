//! Splits a batch into events that each carry their time, caller and job.

use std::sync::Arc;

use muster_proto::v1::event::Kind;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{Batch, JobTag, LoggedEvent, User};
use muster_slurm::units::{Attempt, JobId};

use crate::facts::Job;
use crate::facts::event_traits::{EventSubject, EventTraits};

pub struct AnnotatedEvent {
    pub logged: LoggedEvent,
    /// The job as it is now or was at its end, which decides who may see the event.
    pub job: Option<Arc<AttemptSummary>>,
}

/// What events need of an attempt. The full record may have tens of thousands of steps.
pub struct AttemptSummary {
    number: u32,
    array: Option<u64>,
    pub owner: User,
    pub account: String,
    nodes: Vec<String>,
}

impl From<&Job> for AttemptSummary {
    fn from(job: &Job) -> Self {
        Self {
            number: job.attempt.number,
            array: job.part.as_ref().map(|part| part.array.0),
            owner: (*job.owner).clone(),
            account: job.spec.account.clone(),
            nodes: job.run().into_iter().flat_map(|run| run.nodes()).map(String::from).collect(),
        }
    }
}

/// `find` returns the job's attempt with this number if it can, and otherwise any other attempt of
/// the job.
pub fn annotate<E>(
    index: u64,
    batch: Batch,
    mut find: impl FnMut(Attempt) -> Result<Option<Arc<AttemptSummary>>, E>,
) -> Result<Vec<AnnotatedEvent>, E> {
    let mut all = Vec::new();
    for transaction in batch.transactions {
        let mut common = LoggedEvent { index, time_ms: batch.time_ms, ..LoggedEvent::default() };
        match transaction.origin {
            Some(Origin::Request(it)) => {
                common.caller = it.caller;
                common.request_id = it.id;
                common.amendments = it.amendments;
            }
            Some(Origin::Caller(caller)) => common.caller = Some(caller),
            Some(Origin::Node(node)) => common.reporter = node,
            None => {}
        }
        for event in transaction.events {
            let Some(EventTraits { name, subject, .. }) = event.kind.as_ref().map(EventTraits::of)
            else {
                continue;
            };
            let (tag, job) = identify(subject, &mut find)?;
            let ordinal = all.len() as u32;
            let kind = name.to_owned();
            // These two kinds may come before the event that the filter amended.
            let amendments = match event.kind {
                Some(Kind::OwnerKeyMade(_) | Kind::TasksSplit(_)) => Vec::new(),
                _ => std::mem::take(&mut common.amendments),
            };
            let event = Some(event);
            let logged =
                LoggedEvent { ordinal, kind, job: tag, event, amendments, ..common.clone() };
            all.push(AnnotatedEvent { logged, job });
        }
    }
    Ok(all)
}

fn identify<E>(
    subject: EventSubject,
    find: &mut impl FnMut(Attempt) -> Result<Option<Arc<AttemptSummary>>, E>,
) -> Result<(Option<JobTag>, Option<Arc<AttemptSummary>>), E> {
    let (id, number) = match subject {
        EventSubject::Cluster => return Ok((None, None)),
        EventSubject::Named(id, owner) => {
            let tag = id.map(|id| JobTag { id, owner: owner.cloned(), ..JobTag::default() });
            return Ok((tag, None));
        }
        EventSubject::Job(id) => (id, None),
        EventSubject::Share(id, _) => (id.unwrap_or_default().job, None),
        EventSubject::Run(id) => id.map_or((0, None), |id| (id.job, Some(id.attempt))),
        EventSubject::Unit(id) => id.map_or((0, None), |id| (id.job, Some(id.attempt))),
    };
    let job = find(Attempt { job: JobId(id), number: number.unwrap_or(0) })?;
    let run = job.as_ref().filter(|job| Some(job.number) == number);
    let tag = JobTag {
        id,
        array: job.as_ref().and_then(|job| job.array),
        owner: job.as_ref().map(|job| job.owner.clone()),
        nodes: match subject {
            EventSubject::Share(_, node) => vec![node.to_owned()],
            _ => run.map(|run| run.nodes.clone()).unwrap_or_default(),
        },
    };
    Ok((Some(tag), job))
}
