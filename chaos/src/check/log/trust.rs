//! Checks that a compute node speaks only for the owners of its jobs, and that its root changes only
//! that node and those jobs.

use std::collections::BTreeSet;

use muster_proto::v1::event::Kind;
use muster_proto::v1::query::Subject;
use muster_proto::v1::refusal::Code;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{Answer, Config, User};

use super::job::LoggedAttempt;
use super::model::LogModel;
use crate::check::{RuleResult, require};

/// A logged request from a limited node, with what the node had before the request's first event.
pub(super) struct NodeRequest {
    node: String,
    uid: u32,
    jobs: BTreeSet<u64>,
    /// The jobs that have left the node, and still wait for a step's end there.
    awaited: BTreeSet<u64>,
    /// The user, as one of those jobs has them.
    as_owner: Option<User>,
}

/// A query that a node has sent, with the state of the log at that time.
pub struct NodeQuery {
    node: String,
    uid: u32,
    is_limited: bool,
    /// The attempts that the node had, and those that had left it, each by job id and number.
    present: BTreeSet<(u64, usize)>,
    gone: BTreeSet<(u64, usize)>,
}

fn has_left(attempt: &LoggedAttempt, node: &str) -> bool {
    attempt.end.is_some() || attempt.parts.contains_key(node)
}

/// The job that an event changes, of the kinds that a node's root may cause.
fn job_of(event: &Kind) -> Option<u64> {
    Some(match event {
        Kind::JobHeld(it) => it.job,
        Kind::JobUpdated(it) => it.job,
        Kind::JobSuspended(it) => it.attempt?.job,
        Kind::JobEnded(it) => it.attempt?.job,
        Kind::JobShrunk(it) => it.attempt?.job,
        Kind::JobExpedited(it) => it.attempt?.job,
        Kind::StepStarted(it) => it.unit?.job,
        Kind::Signalled(it) => it.unit?.job,
        Kind::Stopping(it) => it.unit?.job,
        Kind::ShareEnded(it) => it.unit?.job,
        Kind::StepEnded(it) => it.unit?.job,
        _ => return None,
    })
}

impl LogModel {
    fn is_limited(&self, node: &str) -> bool {
        let login = self.config.login_nodes.as_ref();
        login.is_some_and(|login| !login.all && login.names.iter().all(|name| name != node))
            && self.config.nodes.iter().any(|it| it.name == node)
    }

    /// Every attempt that was started on the node, and has left it or not, by job id and number.
    fn attempts_on(&self, node: &str, left: bool) -> BTreeSet<(u64, usize)> {
        let all = self.jobs.iter().flat_map(|(&id, job)| {
            job.attempts.iter().enumerate().map(move |(number, attempt)| ((id, number), attempt))
        });
        let picked = all.filter(|(_, attempt)| {
            attempt.nodes().any(|it| it == node) && has_left(attempt, node) == left
        });
        picked.map(|(key, _)| key).collect()
    }

    pub(super) fn node_request(&self, origin: Option<&Origin>) -> Option<NodeRequest> {
        let Origin::Request(request) = origin? else { return None };
        let caller =
            request.caller.as_ref().filter(|it| !it.console && self.is_limited(&it.host))?;
        let uid = caller.user.as_ref()?.uid;
        let jobs = BTreeSet::from_iter(self.attempts_on(&caller.host, false).iter().map(|it| it.0));
        let as_owner = jobs.iter().map(|id| &self.jobs[id].owner).find(|it| it.uid == uid).cloned();
        let awaits_a_step = |(id, number): &(u64, usize)| {
            let attempt = &self.jobs[id].attempts[*number];
            attempt.end.is_none() && attempt.steps.values().any(|step| step.end.is_none())
        };
        let left = self.attempts_on(&caller.host, true).into_iter();
        let awaited = left.filter(awaits_a_step).map(|it| it.0).collect();
        Some(NodeRequest { node: caller.host.clone(), uid, jobs, awaited, as_owner })
    }

    pub(super) fn check_trust(&self, request: &NodeRequest, event: &Kind) -> RuleResult {
        let NodeRequest { node, uid, jobs, awaited, as_owner } = request;
        let job = job_of(event);
        let owner = self.owner(event).or(job.and_then(|id| Some(self.jobs.get(&id)?.owner.uid)));
        let as_user = match event {
            Kind::RequestRefused(_) => true,
            Kind::JobSubmitted(it) => as_owner.is_some() && it.owner == *as_owner,
            _ => as_owner.is_some() && owner == Some(*uid),
        };
        let as_root = match event {
            Kind::NodeChanged(it) => it.node == *node,
            Kind::NodeRemarked(it) => it.node == *node,
            Kind::NodesPowered(it) => it.nodes == [node.as_str()],
            Kind::Configured(new) => without(new, node) == without(&self.config, node),
            Kind::ArrayThrottled(it) => jobs.iter().any(|id| self.jobs[id].family == it.array),
            // A job's part may have ended on the node while its step there has not.
            Kind::StepEnded(_) | Kind::JobEnded(_) | Kind::JobShrunk(_) | Kind::JobExpedited(_) => {
                job.is_some_and(|id| jobs.contains(&id) || awaited.contains(&id))
            }
            Kind::ShareEnded(it) if it.node == *node => {
                job.is_some_and(|id| jobs.contains(&id) || awaited.contains(&id))
            }
            Kind::OwnerKeyMade(_) => true,
            _ => job.is_some_and(|id| jobs.contains(&id)),
        };
        let may = as_user || as_root && self.may(*uid, None);
        require!(Authority, may, "user {uid} on {node}, which has {jobs:?}, causes {event:?}");
        Ok(())
    }
}

fn without(config: &Config, node: &str) -> Config {
    let mut config = config.clone();
    config.nodes.retain(|it| it.name != node);
    config
}

impl NodeQuery {
    pub fn new(model: &LogModel, node: &str, uid: u32) -> Self {
        Self {
            node: node.to_owned(),
            uid,
            is_limited: model.is_limited(node),
            present: model.attempts_on(node, false),
            gone: model.attempts_on(node, true),
        }
    }

    pub fn judge(&self, model: &LogModel, subject: &Subject, answer: &Answer) -> RuleResult {
        let Self { node, uid, .. } = self;
        let is_own = |(id, _): &(u64, usize)| model.jobs[id].owner.uid == *uid;
        let is_root = model.may(*uid, None);
        let present = model.attempts_on(node, false);
        if let Some(refusal) = &answer.refused {
            let is_due = matches!(subject, Subject::Queue(_) | Subject::Cluster(_))
                && (is_root || present.intersection(&self.present).any(is_own));
            let is_denied = refusal.code() == Code::AccessDenied;
            require!(Reads, !(is_due && is_denied), "user {uid} on {node} is denied {subject:?}");
            return Ok(());
        }
        // The attempts that the node had at some moment of the query.
        let meanwhile = &present | &(&model.attempts_on(node, true) - &self.gone);
        let has_job = meanwhile.iter().any(is_own);
        let may = match subject {
            Subject::IssueToken(_) => false,
            Subject::Hosts(query) if query.tokens => false,
            Subject::Payload(job) | Subject::StepCommands(job) => {
                has_job && model.jobs.get(job).is_some_and(|it| it.owner.uid == *uid)
                    || is_root && meanwhile.iter().any(|(id, _)| id == job)
            }
            Subject::Trial(_) => has_job,
            _ => has_job || is_root,
        };
        // A new configuration may have made the node a login host while the query was on its way.
        let is_limited = self.is_limited && model.is_limited(node);
        require!(Authority, may || !is_limited, "user {uid} on {node} is told {subject:?}");
        Ok(())
    }
}
