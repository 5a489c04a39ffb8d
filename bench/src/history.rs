//! Writes a long log in a short time. The real core decides every event, and the real log stores them.

use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use muster_proto::v1::{BatchId, JobSpec, Payload, Resources, Submit, User};
use muster_raft::{
    Committed, LocalDisk, Log, Member, Network, PeerReply, PeerRequest, Position, Record,
    StateMachine, Store,
};
use prost::Message;

use crate::offline_leader::{EPOCH, OfflineLeader};

const CONF: &str = "ClusterName=bench\nDefMemPerCPU=1000\nNodeName=n[001-100] CPUs=32 RealMemory=128000\n\
                    PartitionName=main Nodes=ALL Default=YES DefaultTime=60\n";
const USERS: u32 = 100;
const RUNNING: usize = 1000;

pub struct HistorySize {
    pub jobs: u32,
    /// How many jobs are submitted and started in each entry. The same number end.
    pub batch: u32,
    /// The log time between two submissions.
    pub pace: Duration,
}

pub async fn write(
    folder: &Path,
    me: Member,
    HistorySize { jobs, batch, pace }: HistorySize,
) -> Result<()> {
    Store::create(LocalDisk::new(folder), me.clone(), Some(vec![me]))?;
    let mut log: Log = Log::start(Store::open(LocalDisk::new(folder))?, NoPeers, NoPeers).await?;
    while log.confirm_lead().await.is_err() {
        log.changed().await;
    }
    let mut leader = OfflineLeader::new(CONF)?;
    let mut rng = Rng::with_seed(1);
    let mut unsynced = VecDeque::new();
    for sequence in 1..=u64::from(jobs.div_ceil(batch)) {
        leader.state.advance(EPOCH + pace * batch * sequence as u32);
        for (user, submit) in (0..batch).map(|_| job(&mut rng)) {
            leader.submit(user, submit)?;
        }
        leader.end_down_to(RUNNING);
        leader.schedule();
        let body =
            leader.finish(BatchId { term: log.status().term, sequence }).encode_to_vec().into();
        unsynced.push_back(log.propose(Record { body, attachments: Vec::new() }).await);
        // The pipeline is as deep as a leader's, so that frames are as small as in a real log.
        if unsynced.len() == 4
            && let Some(first) = unsynced.pop_front()
        {
            first.await?;
        }
    }
    for proposal in unsynced {
        proposal.await?;
    }
    log.shutdown().await;
    Ok(())
}

fn job(rng: &mut Rng) -> (User, Submit) {
    let uid = 1000 + rng.u32(..USERS);
    let user = User {
        uid,
        gid: 100,
        name: format!("user{uid}"),
        group: "users".into(),
        ..User::default()
    };
    let home = format!("/home/{}/project", user.name);
    let spec = JobSpec {
        name: format!("run-{}", rng.u32(..1000)),
        resources: Some(Resources { cpus_per_task: Some(rng.u32(1..=4)), ..<_>::default() }),
        command: format!("{home}/job.sh").into(),
        work_dir: home.clone().into(),
        submit_dir: home.into(),
        submit_host: "login1".into(),
        ..JobSpec::default()
    };
    let submit =
        Submit { spec: Some(spec), payload: Some(Payload::default()), ..Submit::default() };
    (user, submit)
}

/// The network and state machine of a log with one member. Both do nothing.
struct NoPeers;

impl Network for NoPeers {
    async fn call(&self, _: &Member, _: PeerRequest) -> io::Result<PeerReply> {
        Err(io::ErrorKind::NotConnected.into())
    }
}

impl StateMachine for NoPeers {
    fn applied(&self) -> Option<Position> {
        None
    }

    fn apply(&mut self, _: &[Committed]) -> io::Result<()> {
        Ok(())
    }
}
