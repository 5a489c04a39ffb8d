//! What `PrivateData` leaves one user.

use muster_proto::v1::event::Kind;
use muster_proto::v1::{Privacy, Reservation, User};
use muster_slurm::units::Uid;

use crate::access::{Act, permit, permit_for};
use crate::audit::Annotated;
use crate::state::{Job, State};

pub struct Sight<'a> {
    pub(super) state: &'a State,
    /// Rights and settings are today's, even for a state of the past.
    today: &'a State,
    pub(super) user: &'a User,
    pub(super) hidden: Privacy,
    is_auditing: bool,
}

impl<'a> Sight<'a> {
    pub fn new(state: &'a State, today: &'a State, user: &'a User) -> Self {
        let may = |act| permit(today, user, act, None).is_ok();
        let hidden = today.config().privacy.filter(|_| !may(Act::SeePrivate)).unwrap_or_default();
        Self { state, today, user, hidden, is_auditing: may(Act::Audit) }
    }

    pub fn sees_job(&self, job: &Job) -> bool {
        self.sees_job_of(job.uid(), &job.spec.account)
    }

    fn sees_job_of(&self, owner: Uid, account: &str) -> bool {
        !self.hidden.jobs
            || permit_for(self.today, self.user, Act::SeePrivate, Some((owner, account))).is_ok()
    }

    /// Whether they may see what someone has used of an account.
    pub fn sees_usage(&self, account: &str, user: &str) -> bool {
        !self.hidden.usage || self.user.name == user || self.coordinates(account)
    }

    pub(super) fn coordinates(&self, account: &str) -> bool {
        self.today.directory().coordinates(&self.user.name, account)
    }

    pub fn reservations(&self) -> Vec<Reservation> {
        self.state.reservations().filter(|it| self.sees_reservation(it)).cloned().collect()
    }

    fn sees_reservation(&self, it: &Reservation) -> bool {
        let name = &self.user.name;
        let is_member = |account: &String| self.today.directory().find(account, name, "").is_some();
        !self.hidden.reservations || it.users.contains(name) || it.accounts.iter().any(is_member)
    }

    /// Users see what they asked for, and whatever the commands that read the cluster would show them.
    pub fn sees_event(&self, Annotated { logged, job }: &Annotated) -> bool {
        let is_them = |user: Option<&User>| user.is_some_and(|user| user.uid == self.user.uid);
        self.is_auditing
            || is_them(logged.caller.as_ref().and_then(|caller| caller.user.as_ref()))
            || match logged.event.as_ref().and_then(|event| event.kind.as_ref()) {
                Some(Kind::Founded(_) | Kind::Configured(_) | Kind::UsageDecayed(_)) => true,
                Some(Kind::Forked(_) | Kind::FormatRaised(_) | Kind::JobIdsTaken(_)) => true,
                Some(Kind::NodeRegistered(_) | Kind::NodeChanged(_)) => !self.hidden.events,
                Some(Kind::Reserved(reservation)) => self.sees_reservation(reservation),
                Some(Kind::Unreserved(_)) => !self.hidden.reservations,
                Some(Kind::DirectoryEdited(_)) => !self.hidden.directory,
                Some(Kind::PayloadRead(read)) => is_them(read.owner.as_ref()),
                Some(Kind::Erased(erased)) => is_them(erased.owner.as_ref()),
                _ => job
                    .as_ref()
                    .is_some_and(|job| self.sees_job_of(Uid(job.owner.uid), &job.account)),
            }
    }
}
