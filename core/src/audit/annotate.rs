//! Takes a batch apart into events that each stand alone.

use std::sync::Arc;

use muster_proto::v1::event::Kind;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{AttemptId, Batch, JobTag, LoggedEvent, UnitId, User};
use muster_slurm::units::{Attempt, JobId};

use crate::state::Job;

pub struct Annotated {
    pub logged: LoggedEvent,
    /// As it is now or was at its end, to tell who may see the event.
    pub job: Option<Arc<Brief>>,
}

/// What events need of an attempt. The whole may have tens of thousands of steps.
pub struct Brief {
    number: u32,
    array: Option<u64>,
    pub owner: User,
    pub account: String,
    nodes: Vec<String>,
}

impl From<&Job> for Brief {
    fn from(job: &Job) -> Self {
        Self {
            number: job.attempt.number,
            array: job.part.as_ref().map(|part| part.array.0),
            owner: job.owner.clone(),
            account: job.spec.account.clone(),
            nodes: job.run().into_iter().flat_map(|run| run.nodes()).map(String::from).collect(),
        }
    }
}

enum About<'a> {
    Cluster,
    Job(u64),
    /// From its start to its end.
    Run(Option<AttemptId>),
    Unit(Option<UnitId>),
    Share(Option<UnitId>, &'a str),
    /// A job that may be long gone, so the event says all that is known of it.
    Named(Option<u64>, Option<&'a User>),
}

/// The name of each kind, as in `event.proto`, and what it is about.
fn classify(kind: &Kind) -> (&'static str, About<'_>) {
    let job = |id: Option<AttemptId>| About::Job(id.unwrap_or_default().job);
    match kind {
        Kind::Founded(_) => ("founded", About::Cluster),
        Kind::Forked(_) => ("forked", About::Cluster),
        Kind::FormatRaised(_) => ("format_raised", About::Cluster),
        Kind::HostsInvited(_) => ("hosts_invited", About::Cluster),
        Kind::HostJoined(_) => ("host_joined", About::Cluster),
        Kind::HostRevoked(_) => ("host_revoked", About::Cluster),
        Kind::UsageImported(_) => ("usage_imported", About::Cluster),
        Kind::JobIdsTaken(_) => ("job_ids_taken", About::Cluster),
        Kind::JobImported(it) => ("job_imported", About::Run(it.attempt)),
        Kind::Configured(_) => ("configured", About::Cluster),
        Kind::OwnerKeyMade(_) => ("owner_key_made", About::Cluster),
        Kind::NodeRegistered(_) => ("node_registered", About::Cluster),
        Kind::NodeChanged(_) => ("node_changed", About::Cluster),
        Kind::JobSubmitted(it) => ("job_submitted", About::Job(it.job)),
        Kind::JobHeld(it) => ("job_held", About::Job(it.job)),
        Kind::JobStarted(it) => ("job_started", About::Run(it.attempt)),
        Kind::Signalled(it) => ("signalled", About::Unit(it.unit)),
        Kind::Stopping(it) => ("stopping", About::Unit(it.unit)),
        Kind::JobEnded(it) => ("job_ended", About::Run(it.attempt)),
        Kind::StepStarted(it) => ("step_started", About::Unit(it.unit)),
        Kind::StepEnded(it) => ("step_ended", About::Unit(it.unit)),
        Kind::ShareEnded(it) => ("share_ended", About::Share(it.unit, &it.node)),
        Kind::TasksSplit(it) => ("tasks_split", About::Job(it.job)),
        Kind::JobUpdated(it) => ("job_updated", About::Job(it.job)),
        Kind::JobSuspended(it) => ("job_suspended", About::Run(it.attempt)),
        Kind::JobThawed(it) => ("job_thawed", About::Run(it.attempt)),
        Kind::JobWarned(it) => ("job_warned", About::Run(Some(*it))),
        Kind::JobRevived(it) => ("job_revived", job(it.attempt)),
        Kind::ArrayThrottled(it) => ("array_throttled", About::Job(it.array)),
        Kind::Reserved(_) => ("reserved", About::Cluster),
        Kind::Unreserved(_) => ("unreserved", About::Cluster),
        Kind::DirectoryEdited(_) => ("directory_edited", About::Cluster),
        Kind::UsageDecayed(_) => ("usage_decayed", About::Cluster),
        Kind::JobPreempted(it) => ("job_preempted", About::Run(it.attempt)),
        Kind::RequestRefused(it) => ("request_refused", About::Named(it.job, None)),
        Kind::PayloadRead(it) => ("payload_read", About::Named(Some(it.job), it.owner.as_ref())),
        Kind::Erased(it) => ("erased", About::Named(it.job, it.owner.as_ref())),
        Kind::MilestonePassed(it) => ("milestone_passed", job(it.attempt)),
        Kind::MailDue(it) => ("mail_due", job(it.attempt)),
        Kind::MailHandled(_) => ("mail_handled", About::Cluster),
    }
}

/// `find` gives a job's attempt of this number if it can, and otherwise any other.
pub fn annotate<E>(
    index: u64,
    batch: Batch,
    mut find: impl FnMut(Attempt) -> Result<Option<Arc<Brief>>, E>,
) -> Result<Vec<Annotated>, E> {
    let mut all = Vec::new();
    for transaction in batch.transactions {
        let mut common = LoggedEvent { index, time_ms: batch.time_ms, ..LoggedEvent::default() };
        match transaction.origin {
            Some(Origin::Request(it)) => {
                (common.caller, common.request_id, common.amendments) =
                    (it.caller, it.id, it.amendments)
            }
            Some(Origin::Caller(caller)) => common.caller = Some(caller),
            Some(Origin::Node(node)) => common.reporter = node,
            None => {}
        }
        for event in transaction.events {
            let Some((name, about)) = event.kind.as_ref().map(classify) else { continue };
            let (tag, job) = identify(about, &mut find)?;
            let (ordinal, kind, event) = (all.len() as u32, name.to_owned(), Some(event));
            let amendments = std::mem::take(&mut common.amendments);
            let logged =
                LoggedEvent { ordinal, kind, job: tag, event, amendments, ..common.clone() };
            all.push(Annotated { logged, job });
        }
    }
    Ok(all)
}

fn identify<E>(
    about: About,
    find: &mut impl FnMut(Attempt) -> Result<Option<Arc<Brief>>, E>,
) -> Result<(Option<JobTag>, Option<Arc<Brief>>), E> {
    let (id, number) = match about {
        About::Cluster => return Ok((None, None)),
        About::Named(id, owner) => {
            let tag = id.map(|id| JobTag { id, owner: owner.cloned(), ..JobTag::default() });
            return Ok((tag, None));
        }
        About::Job(id) => (id, None),
        About::Share(id, _) => (id.unwrap_or_default().job, None),
        About::Run(id) => id.map_or((0, None), |id| (id.job, Some(id.attempt))),
        About::Unit(id) => id.map_or((0, None), |id| (id.job, Some(id.attempt))),
    };
    let job = find(Attempt { job: JobId(id), number: number.unwrap_or(0) })?;
    let run = job.as_ref().filter(|job| Some(job.number) == number);
    let tag = JobTag {
        id,
        array: job.as_ref().and_then(|job| job.array),
        owner: job.as_ref().map(|job| job.owner.clone()),
        nodes: match about {
            About::Share(_, node) => vec![node.to_owned()],
            _ => run.map(|run| run.nodes.clone()).unwrap_or_default(),
        },
    };
    Ok((Some(tag), job))
}
