//! Looks up the groups of the owners of the jobs that a command names, before it reaches the leader's loop.

use std::time::Duration;

use muster_core::decide::Past;
use muster_proto::v1::{Command, User};
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::units::Uid;
use tokio::time::{Instant, timeout_at};

use crate::answer::Failure;
use crate::service::{Controller, World};

/// For all of one command's. It is less than the command gives each of its tries.
const TIME_LIMIT: Duration = Duration::from_secs(10);

impl<W: World> Controller<W> {
    /// A look-up that fails is no answer, so the command is refused.
    pub(crate) async fn with_owners(
        &self,
        user: &User,
        command: &Command,
        past: Past,
    ) -> Result<Past, Failure> {
        let state = self.replica.state();
        let Some(jobs) = command.action.as_ref().and_then(|it| past.readmitted(&state, it)) else {
            return Ok(past);
        };
        let (place, user) = (self.recalls.join(Uid(user.uid))?, user.clone());
        let find = move || (past.owners_wanted(&state, &user, jobs), past);
        let (wanted, mut past) = place.work::<W, _>(find).await?;
        let deadline = Instant::now() + TIME_LIMIT;
        for uid in wanted {
            let found = timeout_at(deadline, self.world.look_up(uid)).await;
            let owner = found.unwrap_or_else(|late| Err(late.into())).map_err(|cause| {
                refuse_with(Code::Busy, format!("the leader cannot look up uid {}: {cause}", uid.0))
            })?;
            past.owners.insert(uid, owner);
        }
        Ok(past)
    }
}
