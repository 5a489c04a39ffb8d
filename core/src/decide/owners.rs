//! The groups of a job's owner, for a command that admits the job again. The log holds none but the one
//! that the job runs under, so the leader looks them up first.

use std::collections::BTreeSet;

use muster_proto::v1::User;
use muster_proto::v1::command::Action;
use muster_slurm::refusal::Code;
use muster_slurm::units::{JobId, Uid};

use super::Past;
use super::select::Asking;
use crate::access::{Act, permit};
use crate::filter::Filter;
use crate::state::{Job, State};

/// The jobs whose owners are to be looked up.
pub enum Readmitted {
    Recalled,
    Pending(Box<Filter>),
}

impl Past {
    pub fn readmitted(&self, state: &State, action: &Action) -> Option<Readmitted> {
        let has_groups = || state.config().partitions.iter().any(|it| !it.allow_groups.is_empty());
        match action {
            Action::Requeue(_) if !self.jobs.is_empty() => Some(Readmitted::Recalled),
            Action::UpdateJobs(update) if has_groups() => {
                Some(Readmitted::Pending(Filter::new(update.filter.clone()).ok()?.into()))
            }
            _ => None,
        }
    }

    /// Those to put in `owners`. An update by a job's owner brings their groups, as a submission does.
    pub fn owners_wanted(&self, state: &State, user: &User, jobs: Readmitted) -> BTreeSet<Uid> {
        let may_change = |job: &Job| permit(state, user, Act::ChangeJob, Some(job)).is_ok();
        match jobs {
            Readmitted::Recalled => {
                self.jobs.values().filter(|job| may_change(job)).map(|job| job.uid()).collect()
            }
            Readmitted::Pending(filter) => {
                let others = filter.candidates(state, JobId(0)).filter(|job| {
                    job.is_pending() && job.owner.uid != user.uid && filter.matches(job)
                });
                others.filter(|job| may_change(job)).map(|job| job.uid()).collect()
            }
        }
    }
}

impl Asking<'_> {
    /// The job's owner with the groups that they have now. Its `gid` is the job's if they still have that,
    /// and otherwise their own.
    pub(super) fn owner_today(self, job: &Job) -> Result<User, Code> {
        let (then, as_caller) = (&job.owner, Some(self.user).filter(|it| it.uid == job.owner.uid));
        let now = match (self.past.owners.get(&job.uid()), as_caller) {
            (Some(Some(found)), _) | (_, Some(found)) => found,
            // Their account has been deleted. One who never had any goes by number.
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
