//! Writes the node's lease to the spool, where supervisors read it. When no renewal comes, asks the
//! controllers and other nodes whether there is a leader. `node::lease` has the rule.

use std::collections::HashMap;
use std::fs::File;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use muster_proto::tls::Credentials;
use muster_proto::v1::lease_grant::Peer;
use muster_proto::v1::witness_client::WitnessClient;
use muster_proto::v1::witness_server::Witness;
use muster_proto::v1::{LeaseGrant, WitnessReply, WitnessRequest};
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;
use tonic::{Request, Response, Status};
use tracing::warn;

use crate::link::ControllerLink;
use crate::link::choice::PROBE_TIMEOUT;
use crate::machine::uptime;
use crate::node::lease::{LeaderlessSpan, Lease, TimedAnswer, Uptime, span_by_controllers};
use crate::spool::lease::{LeaseRecord, read_record, write_record};
use crate::units::stages::UnitStages;

pub struct LeaseHolder {
    /// The spool's lease file, locked for as long as this agent runs.
    file: File,
    record: Mutex<LeaseRecord>,
    link: Arc<ControllerLink>,
    started: Uptime,
    /// When the previous agent of this boot was last granted a lease.
    inherited_grant: Uptime,
}

impl LeaseHolder {
    /// Takes over the lease that an agent of the same incarnation left.
    pub fn new(file: File, incarnation: Bytes, link: Arc<ControllerLink>) -> Arc<Self> {
        let kept = read_record(&file).filter(|record| record.incarnation == incarnation);
        let record = kept.unwrap_or(LeaseRecord { incarnation, lease: Lease::default() });
        let inherited_grant = record.lease.granted_at();
        let holder = Self { file, record: record.into(), link, started: uptime(), inherited_grant };
        holder.change(|_| true);
        Arc::new(holder)
    }

    pub fn timeout_s(&self) -> u32 {
        self.record().lease.timeout_s()
    }

    pub fn is_overdue(&self) -> bool {
        self.record().lease.is_overdue(uptime())
    }

    pub fn accept(&self, grant: LeaseGrant) {
        self.change(|lease| {
            *lease = grant.into();
            true
        });
    }

    /// Polls the controllers and the witnesses while the lease is overdue, in two independent
    /// loops. It never returns.
    pub async fn poll(self: Arc<Self>, credentials: Credentials, stages: UnitStages) {
        let controllers = async {
            loop {
                self.until_overdue(&stages).await;
                self.credit(self.ask_controllers().await);
            }
        };
        let witnesses = async {
            let mut clients = HashMap::<Peer, _>::new();
            loop {
                let lease = self.until_overdue(&stages).await;
                clients.retain(|peer, _| lease.witnesses().contains(peer));
                for peer in lease.witnesses() {
                    if !clients.contains_key(peer)
                        && let Ok(channel) = credentials.dial_agent(&peer.host, &peer.address)
                    {
                        clients.insert(peer.clone(), WitnessClient::new(channel));
                    }
                }
                self.credit(self.ask_witnesses(&lease, clients.values()).await);
            }
        };
        tokio::join!(controllers, witnesses);
    }

    async fn until_overdue(&self, stages: &UnitStages) -> Lease {
        loop {
            let pause = self.record().lease.poll_interval();
            sleep(pause).await;
            let lease = &self.record().lease;
            if lease.is_overdue(uptime()) && !stages.jobs().is_empty() {
                return lease.clone();
            }
        }
    }

    async fn ask_controllers(&self) -> Option<LeaderlessSpan> {
        let asked = uptime();
        let controllers = self.link.controllers();
        let answers = controllers.iter().map(async |controller| {
            let answer = self.link.probe(controller, false).await;
            TimedAnswer { answer, at: uptime() }
        });
        span_by_controllers(asked, &join_all(answers).await)
    }

    async fn ask_witnesses(
        &self,
        lease: &Lease,
        clients: impl Iterator<Item = &WitnessClient<Channel>>,
    ) -> Option<LeaderlessSpan> {
        let asked = uptime();
        let own = Some(self.leaderless_for()).filter(|span| !span.is_zero())?;
        let answers = join_all(clients.cloned().map(ask_witness)).await;
        lease.span_by_witnesses(asked, own, &Vec::from_iter(answers.into_iter().flatten()))
    }

    /// Returns how long this node has had no leader. That is zero just after the start, when no
    /// probe has had time to fail.
    fn leaderless_for(&self) -> Duration {
        let now = uptime();
        if self.link.has_leader() {
            return Duration::ZERO;
        }
        match self.link.lost_leader_at() {
            Some(lost) => now.saturating_sub(lost),
            None if now < self.started + PROBE_TIMEOUT => Duration::ZERO,
            None => now.saturating_sub(self.inherited_grant),
        }
    }

    fn credit(&self, span: Option<LeaderlessSpan>) {
        self.change(|lease| span.is_some_and(|span| lease.credit(span)));
    }

    fn change(&self, has_changed: impl FnOnce(&mut Lease) -> bool) {
        let mut record = self.record();
        if has_changed(&mut record.lease)
            && let Err(error) = write_record(&self.file, &record)
        {
            warn!("cannot renew the lease in the spool, so requeueable jobs will freeze: {error}");
        }
    }

    fn record(&self) -> MutexGuard<'_, LeaseRecord> {
        self.record.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn ask_witness(mut client: WitnessClient<Channel>) -> Option<TimedAnswer<Duration>> {
    let reply = timeout(PROBE_TIMEOUT, client.ask(WitnessRequest {})).await.ok()?.ok()?;
    Some(TimedAnswer { answer: Duration::from_millis(reply.get_ref().leaderless_ms), at: uptime() })
}

#[tonic::async_trait]
impl Witness for LeaseHolder {
    async fn ask(&self, _: Request<WitnessRequest>) -> Result<Response<WitnessReply>, Status> {
        Ok(Response::new(WitnessReply { leaderless_ms: self.leaderless_for().as_millis() as u64 }))
    }
}
