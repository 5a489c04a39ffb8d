//! Looks up the groups of the owners of the jobs that a command names, before the command reaches
//! the leader's loop.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_core::decide::EndedJobs;
use muster_proto::v1::{Command, User};
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::units::Uid;
use tokio::time::{Instant, timeout_at};

use crate::controller::Controller;
use crate::error::RequestError;
use crate::platform::Platform;

/// The time for all of one command's look-ups. It is shorter than the time that a client gives each
/// try.
const TIME_LIMIT: Duration = Duration::from_secs(10);

impl<P: Platform> Controller<P> {
    /// Adds the jobs' owners to `past`. If a look-up fails, the command is refused.
    pub(crate) async fn with_owners(
        &self,
        user: &User,
        command: &Command,
        past: EndedJobs,
    ) -> Result<EndedJobs, RequestError> {
        let state = self.replica.state();
        let Some(jobs) = command.action.as_ref().and_then(|action| past.readmitted(&state, action))
        else {
            return Ok(past);
        };
        let slot = self.recalls.admit(Uid(user.uid))?;
        let user = user.clone();
        let find = move || (past.owners_wanted(&state, &user, jobs), past);
        let (wanted, past) = slot.run_blocking::<P, _>(find).await?;
        Ok(EndedJobs { owners: self.look_up_owners(wanted).await?, ..past })
    }

    /// An owner is `None` if the name service has no such uid.
    pub(crate) async fn look_up_owners(
        &self,
        wanted: BTreeSet<Uid>,
    ) -> Result<BTreeMap<Uid, Option<User>>, RequestError> {
        let mut owners = BTreeMap::new();
        let deadline = Instant::now() + TIME_LIMIT;
        for uid in wanted {
            let found = timeout_at(deadline, self.platform.look_up(uid)).await;
            let owner = found.unwrap_or_else(|late| Err(late.into())).map_err(|cause| {
                refuse_with(Code::Busy, format!("the leader cannot look up uid {}: {cause}", uid.0))
            })?;
            owners.insert(uid, owner);
        }
        Ok(owners)
    }
}
