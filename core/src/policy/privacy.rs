//! Decides what one user may see under `PrivateData`.

use muster_proto::v1::{Privacy, Reservation, User};
use muster_slurm::units::Uid;

use super::access::{Permission, coordinates, permit, permit_for};
use crate::facts::Job;
use crate::state::State;

/// One reader's rights under `PrivateData`. Make one for each query, ask it what the reader sees,
/// and let it redact what is shown.
pub struct PrivacyFilter<'a> {
    pub(crate) state: &'a State,
    /// Rights and settings come from the current state, even when `state` is from the past.
    today: &'a State,
    pub(crate) user: &'a User,
    pub(crate) hidden: Privacy,
    pub(crate) is_auditing: bool,
}

impl<'a> PrivacyFilter<'a> {
    pub fn new(state: &'a State, today: &'a State, user: &'a User) -> Self {
        let may = |act| permit(today, user, act, None).is_ok();
        let hidden =
            today.config().privacy.filter(|_| !may(Permission::SeePrivate)).unwrap_or_default();
        Self { state, today, user, hidden, is_auditing: may(Permission::Audit) }
    }

    pub fn sees_job(&self, job: &Job) -> bool {
        self.sees_job_of(job.uid(), &job.spec.account)
    }

    pub(crate) fn sees_job_of(&self, owner: Uid, account: &str) -> bool {
        !self.hidden.jobs
            || permit_for(self.today, self.user, Permission::SeePrivate, Some((owner, account)))
                .is_ok()
    }

    /// Whether the reader may see what a user has used of an account.
    pub fn sees_usage(&self, account: &str, user: &str) -> bool {
        !self.hidden.usage || self.user.name == user || self.coordinates(account)
    }

    pub(crate) fn coordinates(&self, account: &str) -> bool {
        coordinates(self.today, self.user, account)
    }

    pub fn reservations(&self) -> Vec<Reservation> {
        self.state.reservations().filter(|it| self.sees_reservation(it)).cloned().collect()
    }

    pub(crate) fn sees_reservation(&self, it: &Reservation) -> bool {
        let name = &self.user.name;
        let is_member = |account: &String| self.today.directory().find(account, name, "").is_some();
        !self.hidden.reservations || it.users.contains(name) || it.accounts.iter().any(is_member)
    }
}
