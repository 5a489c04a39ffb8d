//! The link's transport in a real agent: gRPC over mutual TLS. It also keeps what probes tell of the
//! cluster's members, their disks and this host's certificate.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use muster_core::facts::software;
use muster_proto::tls::{Credentials, DialFailure};
use muster_proto::v1::controller_status::Role;
use muster_proto::v1::{ControllerStatus, ProbeRequest, Vitals};
use muster_proto::{Address, tls};
use tokio::sync::watch;
use tokio::time::Instant;
use tonic::{Code, Status};

use super::controllers::{ControllerConnection, ControllerStub, KnownControllers};
use super::disk_space::ControllerDisks;
use super::{CallPace, ControllerLink, KnownLeader, LEADERLESS_LIMIT, LinkTransport, ProbeSender};
use crate::machine;

/// What the leader last said that concerns this host.
#[derive(Clone, Default)]
pub struct LeaderInfo {
    pub clock_ahead_ms: i64,
    /// The user that the controllers run as.
    pub operator_uid: u32,
    pub certificate_lifetime: Option<Duration>,
    /// The message with which a controller refused this host's certificate.
    revoked: Option<String>,
}

pub struct GrpcTransport {
    credentials: Credentials,
    controllers: watch::Sender<KnownControllers>,
    disk_space: watch::Sender<ControllerDisks>,
    leader_info: watch::Sender<LeaderInfo>,
}

impl LinkTransport for GrpcTransport {
    type Connection = Arc<ControllerConnection>;
    type Stub = ControllerStub;
    type Error = Status;

    fn connection(&self, index: usize) -> Option<Arc<ControllerConnection>> {
        self.controllers.borrow().get(index)
    }

    fn index_of(controller: &Arc<ControllerConnection>) -> usize {
        controller.index
    }

    fn stub_for_users(controller: &Arc<ControllerConnection>) -> ControllerStub {
        controller.for_users.clone()
    }

    async fn probe(
        &self,
        controller: &Arc<ControllerConnection>,
        health: bool,
    ) -> Option<ControllerStatus> {
        let request = ProbeRequest {
            health,
            revocations: Some(self.credentials.revocations().revision),
            takes_changes: true,
            software: Some(software()),
            certificate_expires_ms: self.credentials.expires_ms(),
        };
        let mut client = controller.for_node.clone();
        let answer = client.probe(request).await;
        *controller.failure() = answer.as_ref().err().map(DialFailure::of);
        match answer {
            Ok(status) => {
                if let Some(software) = &status.get_ref().software {
                    controller.known_format.store(software.format, Relaxed);
                }
                Some(status.into_inner())
            }
            Err(refusal) if refusal.code() == Code::Unauthenticated => {
                self.leader_info.send_modify(|info| info.revoked = Some(refusal.message().into()));
                None
            }
            Err(_) => None,
        }
    }

    /// The leader's list of controllers replaces the known one. Another controller's list is only added
    /// to it, and only while no leader is known.
    fn on_probed(
        link: &Arc<ControllerLink>,
        controller: &Arc<ControllerConnection>,
        status: &mut ControllerStatus,
        sender: ProbeSender,
    ) {
        let transport = &link.transport;
        status.name = controller.address.name.clone();
        status.address = controller.address.for_agents();
        if status.role() == Role::Unreachable {
            let late = || DialFailure { cause: "timed out".into(), is_of_certificates: false };
            status.failure = controller.failure().get_or_insert_with(late).cause.clone();
        }
        transport.disk_space.send_if_modified(|disk_space| disk_space.probed(status));
        let leads = matches!(sender, ProbeSender::Leader { .. });
        let is_voter = matches!(status.role(), Role::Follower | Role::Candidate);
        let is_trusted = leads || sender == ProbeSender::NoLeaderKnown && is_voter;
        let addresses = Vec::from_iter(status.controllers.iter().flat_map(|text| text.parse()));
        let are_added =
            is_trusted && !addresses.is_empty() && link.add_controllers(&addresses).is_ok();
        if are_added && leads {
            transport.controllers.send_modify(|known| {
                known.all.retain(|member| addresses.contains(&member.address))
            });
        }
        if let Some(revocations) = status.revocations.take().filter(|_| leads) {
            transport.credentials.set_revocations(revocations);
        }
        if matches!(sender, ProbeSender::Leader { was_prompt: true }) {
            let lifetime = Duration::from_secs(status.certificate_lifetime_s);
            transport.leader_info.send_replace(LeaderInfo {
                clock_ahead_ms: machine::now().0 - status.clock_ms,
                certificate_lifetime: Some(lifetime).filter(|lifetime| !lifetime.is_zero()),
                operator_uid: status.operator_uid,
                revoked: None,
            });
        }
    }

    fn is_broken(status: &Status) -> bool {
        is_broken(status)
    }

    fn no_leader_error(&self) -> Status {
        if let Some(cause) = self.own_fault() {
            return Status::permission_denied(cause);
        }
        // A controller of another cluster may be the only one that runs, so this is worth a retry.
        if let Some(cause) = self.disagreement() {
            return Status::unavailable(cause);
        }
        let cause = self.disk_space.borrow().shortage(self.controllers.borrow().all.len());
        Status::unavailable(cause.as_deref().unwrap_or("no quorum of controllers answers"))
    }

    fn is_revoked(&self) -> bool {
        self.leader_info.borrow().revoked.is_some()
    }

    fn uptime(&self) -> Duration {
        machine::uptime()
    }

    fn random_part_of(&self, span: Duration) -> Duration {
        machine::random_part_of(span)
    }
}

impl GrpcTransport {
    /// Says so if this host's certificate has been revoked or has expired.
    fn own_fault(&self) -> Option<String> {
        let has_expired = self.credentials.expires_ms() < machine::now().0;
        let expired = has_expired.then(|| "this host's certificate has expired".to_owned());
        let cause = self.leader_info.borrow().revoked.clone().or(expired)?;
        Some(format!("{cause}; see `muster join --help`"))
    }

    /// Says so if no controller answers, and the handshake with one fails over a certificate.
    fn disagreement(&self) -> Option<String> {
        let controllers = self.controllers.borrow();
        let failures =
            controllers.all.iter().map(|it| Some((&it.address.name, it.failure().clone()?)));
        let failures: Vec<_> = failures.collect::<Option<_>>()?;
        let (name, failure) = failures.iter().find(|(_, failure)| failure.is_of_certificates)?;
        Some(format!(
            "this host and {name} do not accept each other's certificates ({}); check this host's \
             clock, and see `muster join --help`",
            failure.cause
        ))
    }
}

impl ControllerLink<GrpcTransport> {
    /// Why this host has no leader, if a certificate is the cause.
    pub fn certificate_fault(&self) -> Option<String> {
        let fault = || self.transport.own_fault().or_else(|| self.transport.disagreement());
        if self.has_leader() { None } else { fault() }
    }

    /// Dials the controllers that the credentials' folder names, and spawns a task that probes each.
    pub fn start(credentials: &Credentials) -> anyhow::Result<Arc<Self>> {
        let addresses = credentials.folder().controllers()?;
        anyhow::ensure!(!addresses.is_empty(), "no controller is named");
        let link = Self::new(GrpcTransport {
            credentials: credentials.clone(),
            controllers: watch::Sender::default(),
            disk_space: watch::Sender::default(),
            leader_info: watch::Sender::default(),
        });
        link.add_controllers(&addresses)?;
        Ok(link)
    }

    fn add_controllers(self: &Arc<Self>, addresses: &[Address]) -> Result<(), tls::Error> {
        let GrpcTransport { controllers, credentials, .. } = &self.transport;
        let mut added = Ok(Vec::new());
        controllers.send_modify(|known| added = known.add(addresses, credentials));
        for controller in added? {
            let link = self.clone();
            tokio::spawn(async move {
                let removed =
                    ControllerStatus { name: controller.address.name.clone(), ..<_>::default() };
                link.clone().keep_probing(controller).await;
                link.transport
                    .disk_space
                    .send_if_modified(|disk_space| disk_space.probed(&removed));
            });
        }
        Ok(())
    }

    pub fn addresses(&self) -> Vec<Address> {
        self.controllers().iter().map(|it| it.address.clone()).collect()
    }

    pub fn controllers(&self) -> Vec<Arc<ControllerConnection>> {
        self.transport.controllers.borrow().all.clone()
    }

    pub fn leader_info(&self) -> LeaderInfo {
        self.transport.leader_info.borrow().clone()
    }

    pub fn vitals(&self) -> Vitals {
        Vitals {
            clock_ahead_ms: self.transport.leader_info.borrow().clock_ahead_ms,
            certificate_expires_ms: self.transport.credentials.expires_ms(),
            ..machine::vitals()
        }
    }

    pub async fn statuses(self: &Arc<Self>) -> Vec<ControllerStatus> {
        join_all(self.controllers().iter().map(|controller| self.probe(controller, true))).await
    }

    /// Returns the newest log format that the leader's software knows, or `None` without a leader.
    pub fn leaders_format(&self) -> Option<u32> {
        let leader = self.choice.get().leader()?;
        Some(self.transport.controllers.borrow().get(leader.index)?.known_format.load(Relaxed))
    }

    /// Returns once full disks keep the cluster from writing, with that as the cause.
    pub async fn until_disks_full(&self) -> Status {
        let mut disk_space = self.transport.disk_space.subscribe();
        loop {
            let count = self.transport.controllers.borrow().all.len();
            if let Some(cause) = disk_space.borrow_and_update().shortage(count) {
                return Status::unavailable(cause);
            }
            let _ = disk_space.changed().await;
        }
    }

    /// Awaits the next part of an answer that `leader` has begun.
    pub async fn follow<T>(
        &self,
        leader: KnownLeader,
        pace: CallPace,
        part: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        let part = self.paced(pace, part);
        match self.wait_on(leader, Instant::now() + LEADERLESS_LIMIT, part).await {
            Some(Err(status)) if !is_broken(&status) => Err(status),
            Some(Ok(part)) => Ok(part),
            Some(Err(_)) | None => Err(Status::unavailable("the leader was lost as it answered")),
        }
    }
}

/// Whether a call failed for lack of a leader or a connection, rather than being refused.
pub fn is_broken(status: &Status) -> bool {
    // Only a status made by the local transport has a source error.
    matches!(status.code(), Code::Unavailable | Code::Cancelled | Code::Unknown)
        || status.source().is_some()
}
