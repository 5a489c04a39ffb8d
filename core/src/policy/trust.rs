//! Whom a host may speak for.
//!
//! A console or a login host speaks for any user. A compute node speaks for its own root, and for the
//! owners of the jobs that it has. The leader marks each call of such a node with a [`NodeLimit`], and
//! [`access`](super::access) then grants less. A call costs a few look-ups, and a look at each job on
//! that one node.

use muster_proto::v1::step_caller_verdict::Access;
use muster_proto::v1::{Caller, NodeLimit, Refusal, StepCaller, User};
use muster_slurm::config::is_login_node;
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::units::{JobId, Uid};

use crate::facts::Job;
use crate::state::State;

/// The node that a host is, if the host speaks only for the owners of that node's jobs. The host
/// must not be a console.
pub fn limited_node<'a>(state: &'a State, host: &'a str) -> Option<&'a str> {
    let node = state.node_of_host(host);
    let config = state.config();
    let runs_jobs = state.layout().find_node(node).is_some() || state.hosts().is_former_node(host);
    let is_limited = runs_jobs && config.login_nodes.is_some() && !is_login_node(config, node);
    // Whoever has a reusable token can become any node that it names.
    let is_replaceable = || state.hosts().joined(host).is_some_and(|it| it.by_reusable_token);
    (is_limited || is_replaceable()).then_some(node)
}

/// Whether the node has a part of the job. The part ends when the node's Epilog has ended.
pub fn is_on(state: &State, job: &Job, node: &str) -> bool {
    state.live(job.attempt.into()).is_some_and(|live| live.is_on(node))
}

/// The user, as each of their jobs on the node has them.
fn as_owner<'a>(state: &'a State, node: &'a str, uid: u32) -> impl Iterator<Item = &'a User> {
    let jobs = state.jobs_on(node).filter(move |job| job.owner.uid == uid);
    jobs.filter(move |job| is_on(state, job, node)).map(|job| &*job.owner)
}

/// Sets the user's limit by the host that the call came from. Every call must pass here, or through
/// [`vouch`], before its rights are checked.
pub fn set_limit(state: &State, caller: &mut Caller) {
    let Some(user) = &mut caller.user else { return };
    let node = if caller.console { None } else { limited_node(state, &caller.host) };
    user.group_ids = None;
    user.limit = node.map(|node| NodeLimit {
        has_job: as_owner(state, node, user.uid).next().is_some(),
        node: node.to_owned(),
    });
}

/// As [`set_limit`], and takes a limited user's name from their job. Associations and reservations go
/// by name, so the node must not choose it.
pub fn vouch(state: &State, caller: &mut Caller) {
    set_limit(state, caller);
    if let Some(User { uid, name, limit: Some(limit), .. }) = &mut caller.user
        && let Some(owner) = as_owner(state, &limit.node, *uid).next()
    {
        name.clone_from(&owner.name);
    }
}

/// Replaces the groups that a limited node gave for a user. `known` is the user as the leader's host
/// has them. The gid must be one of theirs, or that of one of their jobs on the node, since a new job
/// would run with it.
pub fn confirm_groups(state: &State, user: &mut User, known: Option<&User>) -> Result<(), Refusal> {
    let Some(NodeLimit { node, .. }) = &user.limit else { return Ok(()) };
    let of_jobs = as_owner(state, node, user.uid).map(|owner| (&owner.gid, &owner.group));
    let gids = known.into_iter().flat_map(|known| &known.group_ids).flat_map(|ids| &ids.gids);
    let groups = known.map_or(&[][..], |known| &known.groups);
    let listed = gids.zip(groups);
    let Some((_, group)) = of_jobs.chain(listed).find(|(gid, _)| **gid == user.gid) else {
        let detail = format!("{} is not known to be in group {}", user.name, user.gid);
        return Err(refuse_with(Code::AccessDenied, detail));
    };
    let group = group.clone();
    let others = groups.iter().filter(|it| **it != group);
    user.groups = [&group].into_iter().chain(others).cloned().collect();
    user.group = group;
    if let Some(known) = known {
        user.name.clone_from(&known.name);
    }
    Ok(())
}

/// Whether a host may reach a job's steps on another node in a user's name. The job's supervisor then
/// admits only the job's owner and root.
pub fn step_access(state: &State, StepCaller { host, uid, job }: &StepCaller) -> Access {
    let Some(node) = limited_node(state, host) else { return Access::Lasting };
    let job = state.job(JobId(*job));
    if job.is_some_and(|job| is_on(state, job, node)) {
        return Access::Lasting;
    }
    // A step's last output may be read after the log has ended its job.
    let is_owner = job.is_none_or(|job| job.uid() == Uid(*uid));
    if is_owner && as_owner(state, node, *uid).next().is_some() {
        Access::ForNow
    } else {
        Access::Denied
    }
}
