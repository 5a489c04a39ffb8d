//! What must be asked of the other controllers, or done to the log's members, before a command about
//! hosts or formats is decided.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use muster_core::decide;
use muster_proto::v1::command::Action;
use muster_proto::v1::{ControllerStatus, HostJoined, HostRole, JoinRequest, Refusal};
use muster_raft::{ChangeError, Member};
use muster_slurm::limits::CONTROLLERS;
use muster_slurm::refusal::{Code, refuse_with};
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::answer::Failure;
use crate::leader::Errand;
use crate::service::{Controller, Unavailable, World};
use crate::upkeep::PROBE_INTERVAL;

impl<W: World> Controller<W> {
    /// The caller is known to be allowed the command.
    pub(crate) async fn prepare(&self, action: &Action) -> Result<(), Failure> {
        match action {
            Action::Revoke(list) => self.dismiss(decide::host_names(list)?).await,
            &Action::RaiseFormat(format) => Ok(self.check_format(format).await?),
            _ => Ok(()),
        }
    }

    async fn dismiss(&self, names: BTreeSet<String>) -> Result<(), Failure> {
        let (state, members) = (self.replica.state(), self.log.names());
        let is_known = |name: &String| {
            members.contains(name)
                || state.hosts().joined(name).is_some()
                || state.layout().find_node(name).is_some()
                || state.hosts().invitations(state.now()).any(|it| it.hosts.contains(name))
        };
        if let Some(unknown) = names.iter().find(|name| !is_known(name)) {
            return Err(invalid(format!("there is no host {unknown}")).into());
        }
        if names.is_disjoint(&members) {
            return Ok(());
        }
        self.log.dismiss(&names).await.map_err(|error| match error {
            ChangeError::NotLeader | ChangeError::NoAnswer(_) => Failure::Unavailable,
            other => invalid(other.to_string()).into(),
        })
    }

    async fn check_format(&self, format: u32) -> Result<(), Refusal> {
        let peers = self.others();
        let knows = async |peer: &Member| match self.status_of(peer).await.map(|it| it.software) {
            Some(Some(software)) if software.format >= format => None,
            Some(_) => Some(format!("{} runs an earlier release", peer.name)),
            None => Some(format!("{} does not answer", peer.name)),
        };
        let behind = Vec::from_iter(join_all(peers.iter().map(knows)).await.into_iter().flatten());
        if behind.is_empty() {
            Ok(())
        } else {
            Err(refuse_with(Code::NeedsUpgrade, behind.join(", ")))
        }
    }

    async fn status_of(&self, peer: &Member) -> Option<ControllerStatus> {
        timeout(PROBE_INTERVAL, self.world.probe(peer)).await.ok()?
    }

    /// A token that the committed state refuses never reaches the leader's loop, since anybody may call.
    pub async fn join(
        &self,
        request: JoinRequest,
    ) -> Result<Result<HostJoined, Refusal>, Unavailable> {
        let errands = self.office()?.errands;
        let mut state = self.replica.state();
        state.advance(self.world.now());
        let checked = match decide::join(&state, &request) {
            Ok((joined, _)) => self.has_room_for(&joined).await,
            Err(refusal) => Err(refusal),
        };
        if let Err(refusal) = checked {
            return self.log.confirm_lead().await.map(|()| Err(refusal)).or(Err(Unavailable));
        }
        let ((outcome, decided), (done, committed)) = (oneshot::channel(), oneshot::channel());
        errands.send(Errand::Join(request, outcome, done)).await.or(Err(Unavailable))?;
        committed.await.and(decided.await).or(Err(Unavailable))
    }

    /// To join revokes what the name had before, which must not be a working controller's.
    async fn has_room_for(&self, joined: &HostJoined) -> Result<(), Refusal> {
        let (status, host) = (self.log.status(), &joined.host);
        let namesake = status.members.iter().find(|member| member.name == *host);
        let fault = match (namesake, joined.role() == HostRole::Controller) {
            (Some(_), false) => format!("{host} is a controller; revoke it first"),
            (Some(member), true)
                if *member == status.me || self.status_of(member).await.is_some() =>
            {
                format!("the controller {host} is running; stop it first")
            }
            (None, true) if status.members.len() >= CONTROLLERS => {
                format!("there are {CONTROLLERS} controllers already")
            }
            _ => return Ok(()),
        };
        Err(invalid(fault))
    }
}

fn invalid(detail: String) -> Refusal {
    refuse_with(Code::InvalidHost, detail)
}
