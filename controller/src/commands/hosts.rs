//! Commands about hosts and the log format. They need answers from the other controllers, or a
//! change of Raft membership, before they are decided.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use muster_core::decide;
use muster_core::sessions::heartbeat_interval;
use muster_core::state::State;
use muster_proto::v1::command::Action;
use muster_proto::v1::{ControllerStatus, HostJoined, HostRole, JoinRequest, Refusal};
use muster_raft::{ChangeError, Member};
use muster_slurm::limits::CONTROLLERS;
use muster_slurm::refusal::{Code, refuse_with};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use crate::controller::Controller;
use crate::controller::peers::PROBE_INTERVAL;
use crate::error::{RequestError, Unavailable};
use crate::leader::handle::LeaderRequest;
use crate::lock::lock;
use crate::platform::Platform;

/// How much longer than its heartbeat interval a node may be silent before another takes its name.
const HEARTBEAT_SLACK: Duration = Duration::from_secs(2);
const LISTEN_PAUSE: Duration = Duration::from_millis(100);

impl<P: Platform> Controller<P> {
    /// Does the part of a command that lies outside the log. The caller has already checked that
    /// the user may give the command.
    pub(crate) async fn prepare(&self, action: &Action) -> Result<(), RequestError> {
        match action {
            Action::Revoke(list) => self.dismiss(decide::host_names(list)?).await,
            Action::Invite(invite) if invite.reuse.is_some() => {
                let names = decide::host_names(&invite.hosts)?;
                let members = self.log.status().members;
                let Some(Member { name, .. }) = members.iter().find(|it| names.contains(&it.name))
                else {
                    return Ok(());
                };
                let fault = format!(
                    "a reusable token is only for compute nodes, and {name} is a controller"
                );
                Err(invalid(fault).into())
            }
            &Action::RaiseFormat(format) => Ok(self.check_format(format).await?),
            _ => Ok(()),
        }
    }

    async fn dismiss(&self, names: BTreeSet<String>) -> Result<(), RequestError> {
        let state = self.replica.state();
        let members = self.log.names();
        let is_known = |name: &String| {
            members.contains(name)
                || state.hosts().joined(name).is_some()
                || state.layout().find_node(name).is_some()
                || state
                    .hosts()
                    .invitations(state.now())
                    .any(|(_, invitation)| invitation.hosts.contains(name))
        };
        if let Some(unknown) = names.iter().find(|name| !is_known(name)) {
            return Err(invalid(format!("there is no host {unknown}")).into());
        }
        if names.is_disjoint(&members) {
            return Ok(());
        }
        self.log.dismiss(&names).await.map_err(|error| match error {
            ChangeError::NotLeader | ChangeError::NoAnswer(_) => RequestError::Unavailable,
            other => invalid(other.to_string()).into(),
        })
    }

    async fn check_format(&self, format: u32) -> Result<(), Refusal> {
        let peers = self.other_members();
        let knows =
            async |peer: &Member| match self.status_of(peer).await.map(|status| status.software) {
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
        timeout(PROBE_INTERVAL, self.platform.probe(peer)).await.ok()?
    }

    /// Admits a host that presents a token. Anybody may call this, so a token that the committed
    /// state refuses never reaches the leader's loop.
    pub async fn join(
        &self,
        request: JoinRequest,
    ) -> Result<Result<HostJoined, Refusal>, Unavailable> {
        let requests = self.leader()?.requests;
        let mut state = self.replica.state();
        state.advance(self.platform.now());
        let checked = match decide::join(&state, &request) {
            Ok((joined, events)) => match self.has_room_for(&joined).await {
                Ok(()) if joined.by_reusable_token && !events.is_empty() => {
                    self.has_fallen_silent(&state, &joined.host).await?
                }
                checked => checked,
            },
            Err(refusal) => Err(refusal),
        };
        if let Err(refusal) = checked {
            return self.log.confirm_lead().await.map(|()| Err(refusal)).or(Err(Unavailable));
        }
        let (outcome, decided) = oneshot::channel();
        let (done, committed) = oneshot::channel();
        requests.send(LeaderRequest::Join(request, outcome, done)).await.or(Err(Unavailable))?;
        committed.await.and(decided.await).or(Err(Unavailable))
    }

    /// Listens for the agent that has a node's name, and refuses if it is heard. A machine that has
    /// vanished keeps its session for a while, so only what arrives from now on counts.
    async fn has_fallen_silent(
        &self,
        state: &State,
        node: &str,
    ) -> Result<Result<(), Refusal>, Unavailable> {
        if state.node(node).is_none() && state.hosts().joined(node).is_none() {
            return Ok(Ok(()));
        }
        let presence = || {
            let heard = self.leader()?.soft_state.presence.get(node).copied();
            Ok::<_, Unavailable>(heard.unwrap_or_default())
        };
        let is_given_up = state.outage(node).is_some_and(|outage| outage.silent);
        let began = Instant::now();
        let before = presence()?.vitals;
        while began.elapsed() < heartbeat_interval(state.config()) + HEARTBEAT_SLACK {
            sleep(LISTEN_PAUSE).await;
            let now = presence()?;
            let holder = state.host_of_node(node);
            let has_probed = lock(&self.contacts).get(holder).is_some_and(|it| it.heard > began);
            if has_probed || now.attending && now.vitals != before {
                return Ok(Err(invalid(format!("{node} has joined, and its agent still answers"))));
            }
            // A new leader has no vitals of a node that has yet to find it.
            if !now.responding && (now.vitals.is_some() || is_given_up) {
                break;
            }
        }
        Ok(Ok(()))
    }

    /// Checks that the host may take its name and role. Joining revokes the name's earlier
    /// certificates, so the name must not be a running controller's.
    async fn has_room_for(&self, joined: &HostJoined) -> Result<(), Refusal> {
        let status = self.log.status();
        let host = &joined.host;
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
