//! Finds the current groups of a job's owner, for a command that admits the job again. The log
//! holds only the group that the job runs under, so the leader looks the others up first.

use std::collections::BTreeSet;

use muster_proto::v1::User;
use muster_proto::v1::command::Action;
use muster_slurm::refusal::Code;
use muster_slurm::units::{JobId, Uid};

use super::filter::JobMatcher;
use super::history::EndedJobs;
use super::select::CommandContext;
use crate::facts::Job;
use crate::policy::access::{Permission, permit};
use crate::state::State;

/// The jobs whose owners are to be looked up.
pub enum ReadmittedJobs {
    Recalled,
    Pending(Box<JobMatcher>),
}

impl EndedJobs {
    pub fn readmitted(&self, state: &State, action: &Action) -> Option<ReadmittedJobs> {
        let has_groups = || state.config().partitions.iter().any(|it| !it.allow_groups.is_empty());
        match action {
            Action::Requeue(_) if !self.jobs.is_empty() => Some(ReadmittedJobs::Recalled),
            Action::UpdateJobs(update) if has_groups() => {
                Some(ReadmittedJobs::Pending(JobMatcher::new(update.filter.clone()).ok()?.into()))
            }
            _ => None,
        }
    }

    /// The users to look up for `owners`. An update by a job's owner needs no lookup, since the
    /// request carries their groups.
    pub fn owners_wanted(&self, state: &State, user: &User, jobs: ReadmittedJobs) -> BTreeSet<Uid> {
        let may_change = |job: &Job| permit(state, user, Permission::ChangeJob, Some(job)).is_ok();
        match jobs {
            ReadmittedJobs::Recalled => {
                self.jobs.values().filter(|job| may_change(job)).map(|job| job.uid()).collect()
            }
            ReadmittedJobs::Pending(filter) => {
                let others = filter.candidates(state, JobId(0)).filter(|job| {
                    job.is_pending() && job.owner.uid != user.uid && filter.matches(job)
                });
                others.filter(|job| may_change(job)).map(|job| job.uid()).collect()
            }
        }
    }
}

impl CommandContext<'_> {
    /// The job's owner with their current groups. The `gid` is the job's if the owner is still in
    /// that group, and otherwise the owner's primary group.
    pub(super) fn owner_today(self, job: &Job) -> Result<User, Code> {
        let then = &*job.owner;
        let as_caller = Some(self.user).filter(|it| it.uid == job.owner.uid);
        let now = match (self.past.owners.get(&job.uid()), as_caller) {
            (Some(Some(found)), _) | (_, Some(found)) => found,
            // The owner's login has been deleted. An owner who never had one is known by number,
            // and is still accepted.
            (Some(None), None) if job.end().is_some() && then.name != then.uid.to_string() => {
                return Err(Code::AccessDenied);
            }
            (_, None) => then,
        };
        let mut groups = now.groups.clone();
        groups.extend([now].into_iter().chain(as_caller).map(|user| user.group.clone()));
        let is_member = [now].into_iter().chain(as_caller).any(|user| user.gid == then.gid)
            || now.groups.contains(&then.group);
        let User { gid, group, .. } = if is_member { then } else { now };
        Ok(User { gid: *gid, group: group.clone(), groups, ..then.clone() })
    }
}
