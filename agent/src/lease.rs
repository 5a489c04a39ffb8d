//! Keeps the node's lease in the spool, where each supervisor reads it, and asks the controllers and
//! other nodes whether there is a leader when no renewal comes. `node::lease` has the rule.

use std::collections::HashMap;
use std::fs::{self, File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use muster_proto::tls::Credentials;
use muster_proto::v1::lease_grant::Peer;
use muster_proto::v1::witness_client::WitnessClient;
use muster_proto::v1::witness_server::Witness;
use muster_proto::v1::{LeaseGrant, WitnessReply, WitnessRequest};
use prost::Message;
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;
use tonic::{Request, Response, Status};
use tracing::warn;

use crate::leader::PROBE_TIMEOUT;
use crate::link::Link;
use crate::machine::uptime;
use crate::node::lease::{Heard, Lease, Span, Uptime, span_by_controllers};
use crate::roster::Roster;
use crate::spool::Folder;

const FILE_NAME: &str = "lease";
/// In a job's folder: for how many milliseconds it has been frozen, as of its last thaw.
const FROZEN_NAME: &str = "frozen";
/// Taken at the start and written in place, so that a full disk refuses no renewal.
const FILE_BYTES: usize = 64 << 10;
/// A length and a checksum.
const HEADER_BYTES: usize = 8;

#[derive(Clone, PartialEq, Message)]
struct Record {
    /// An uptime of another boot means nothing.
    #[prost(bytes = "bytes", tag = "1")]
    incarnation: Bytes,
    #[prost(message, required, tag = "2")]
    lease: Lease,
}

/// `None` if there is no lease, or it is being written.
pub fn read(spool: &Path) -> Option<Lease> {
    Some(read_record(&File::open(spool.join(FILE_NAME)).ok()?)?.lease)
}

/// Whether the spool's agent is of a release that knows no leases.
pub fn has_agent_without_leases(spool: &Path) -> bool {
    let is_locked = |name| {
        File::open(spool.join(name))
            .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    };
    is_locked("lock") && !is_locked(FILE_NAME)
}

pub fn frozen_for(job: &Folder) -> Option<Duration> {
    fs::read_to_string(job.0.join(FROZEN_NAME)).ok()?.parse().ok().map(Duration::from_millis)
}

pub fn keep_frozen_for(job: &Folder, frozen: Duration) -> io::Result<()> {
    fs::write(job.0.join(FROZEN_NAME), frozen.as_millis().to_string())
}

/// The lease's file, whose lock tells supervisors that the spool's agent knows leases.
pub fn lock(spool: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    let file = options.read(true).write(true).create(true).truncate(false).mode(0o600);
    let file = file.open(spool.join(FILE_NAME))?;
    file.lock()?;
    let taken = file.metadata()?.len();
    // On a full disk the agent must still start, to report how its jobs ended.
    if let Err(error) =
        file.write_all_at(&vec![0; FILE_BYTES.saturating_sub(taken as usize)], taken)
    {
        warn!("cannot set room aside for the lease: {error}");
        file.set_len(taken)?;
    }
    Ok(file)
}

fn read_record(file: &File) -> Option<Record> {
    let mut header = [0; HEADER_BYTES];
    file.read_exact_at(&mut header, 0).ok()?;
    let (length, checksum) = header.split_first_chunk()?;
    let length = u64::from(u32::from_le_bytes(*length)).min(file.metadata().ok()?.len());
    let mut message = vec![0; length as usize];
    file.read_exact_at(&mut message, HEADER_BYTES as u64).ok()?;
    let is_whole = length > 0 && crc32fast::hash(&message).to_le_bytes() == checksum;
    Record::decode(&message[..]).ok().filter(|_| is_whole)
}

fn write_record(file: &File, record: &Record) -> io::Result<()> {
    let message = record.encode_to_vec();
    let (length, checksum) = (message.len() as u32, crc32fast::hash(&message));
    file.write_all_at(&[&length.to_le_bytes()[..], &checksum.to_le_bytes(), &message].concat(), 0)
}

pub struct LeaseHolder {
    /// Locked for as long as this agent runs.
    file: File,
    record: Mutex<Record>,
    link: Arc<Link>,
    started: Uptime,
    /// When the last agent of this boot was last known to have a leader.
    inherited_grant: Uptime,
}

impl LeaseHolder {
    /// Takes over the lease that an agent of the same incarnation left.
    pub fn new(file: File, incarnation: Bytes, link: Arc<Link>) -> Arc<Self> {
        let kept = read_record(&file).filter(|record| record.incarnation == incarnation);
        let record = kept.unwrap_or(Record { incarnation, lease: Lease::default() });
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

    /// Runs for as long as the agent does. Neither kind of answer waits for the other.
    pub async fn poll(self: Arc<Self>, credentials: Credentials, roster: Roster) {
        let controllers = async {
            loop {
                self.until_overdue(&roster).await;
                self.credit(self.ask_controllers().await);
            }
        };
        let witnesses = async {
            let mut clients = HashMap::<Peer, _>::new();
            loop {
                let lease = self.until_overdue(&roster).await;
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

    async fn until_overdue(&self, roster: &Roster) -> Lease {
        loop {
            let pause = self.record().lease.poll_interval();
            sleep(pause).await;
            let lease = &self.record().lease;
            if lease.is_overdue(uptime()) && !roster.jobs().is_empty() {
                return lease.clone();
            }
        }
    }

    async fn ask_controllers(&self) -> Option<Span> {
        let asked = uptime();
        let controllers = self.link.everyone();
        let answers = controllers.iter().map(async |controller| {
            let answer = self.link.probe(controller, false).await;
            Heard { answer, at: uptime() }
        });
        span_by_controllers(asked, &join_all(answers).await)
    }

    async fn ask_witnesses(
        &self,
        lease: &Lease,
        clients: impl Iterator<Item = &WitnessClient<Channel>>,
    ) -> Option<Span> {
        let asked = uptime();
        let own = Some(self.leaderless_for()).filter(|span| !span.is_zero())?;
        let answers = join_all(clients.cloned().map(ask_witness)).await;
        lease.span_by_witnesses(asked, own, &Vec::from_iter(answers.into_iter().flatten()))
    }

    /// An agent that has just started has not yet looked for a leader.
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

    fn credit(&self, span: Option<Span>) {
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

    fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn ask_witness(mut client: WitnessClient<Channel>) -> Option<Heard<Duration>> {
    let reply = timeout(PROBE_TIMEOUT, client.ask(WitnessRequest {})).await.ok()?.ok()?;
    Some(Heard { answer: Duration::from_millis(reply.get_ref().leaderless_ms), at: uptime() })
}

#[tonic::async_trait]
impl Witness for LeaseHolder {
    async fn ask(&self, _: Request<WitnessRequest>) -> Result<Response<WitnessReply>, Status> {
        Ok(Response::new(WitnessReply { leaderless_ms: self.leaderless_for().as_millis() as u64 }))
    }
}
