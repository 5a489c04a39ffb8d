//! Times the submissions of `scale` with only their transport and their log: gRPC over mutual TLS to a
//! leader that has three members sync a record and the script. There is no node, core or history.

use std::cell::Cell;
use std::io;
use std::time::Instant;

use anyhow::Result;
use futures_util::future::try_join_all;
use muster::local::LocalCluster;
use muster_agent::link::ControllerStub;
use muster_proto::Address;
use muster_proto::tls::Credentials;
use muster_proto::v1::command::Action;
use muster_proto::v1::{Command, RelayedCommand, Reply};
use muster_raft::{
    Attachment, Committed, Grpc, LocalDisk, Log, Member, Position, Record, StateMachine, Store,
};
use prost::Message;
use tokio::sync::mpsc;
use tonic::service::Routes;

use super::bare_leader::{self, WaitingCommand, serve};
use crate::cluster::BenchCluster;
use crate::measure::cpu_time;
use crate::workload;

const JOBS: u32 = 100_000;
const IN_FLIGHT: usize = 2000;
/// About what one submission adds to a real log, and its script.
const EVENT_BYTES: usize = 350;
const SCRIPT_BYTES: usize = 60;

struct NoState;

impl StateMachine for NoState {
    fn applied(&self) -> Option<Position> {
        None
    }

    fn apply(&mut self, _: &[Committed]) -> io::Result<()> {
        Ok(())
    }
}

/// Commits one record for all the commands that wait, and then answers them.
async fn log_commands(
    log: Log,
    mut commands: mpsc::UnboundedReceiver<WaitingCommand>,
) -> Result<()> {
    let mut round = Vec::new();
    while commands.recv_many(&mut round, IN_FLIGHT / 4).await > 0 {
        // A real leader too must hash the whole payload, to name its parts.
        let attachments = round.iter().map(|(RelayedCommand { command, .. }, _)| Attachment {
            name: blake3::hash(command).into(),
            bytes: command[..SCRIPT_BYTES].to_vec().into(),
        });
        let body = vec![0; round.len() * EVENT_BYTES].into();
        log.propose(Record { body, attachments: attachments.collect() }).await.await?;
        round.drain(..).for_each(|(_, answer)| _ = answer.send(Reply::default()));
    }
    Ok(())
}

async fn start_member(local: &LocalCluster, address: &Address) -> Result<Log> {
    let store = Store::open(LocalDisk::new(local.data(&address.name)))?;
    let for_peers = store.me().address.clone();
    let credentials = Credentials::load(&local.credentials(&address.name))?;
    let dialler = credentials.clone();
    let network = Grpc::new(move |peer: &Member| dialler.dial(&peer.address));
    let log = Log::start(store, network, NoState).await?;
    serve(&credentials, &for_peers, Routes::new(muster_raft::service(log.clone())))?;
    let (routes, commands) = bare_leader::routes();
    serve(&credentials, &address.for_agents(), routes)?;
    tokio::spawn(log_commands(log.clone(), commands));
    Ok(log)
}

async fn find_leader(logs: &[Log]) -> usize {
    loop {
        for (index, log) in logs.iter().enumerate() {
            if log.confirm_lead().await.is_ok() {
                return index;
            }
        }
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    }
}

pub fn run() -> Result<()> {
    let cluster = BenchCluster::new()?;
    let local = &cluster.local;
    tokio::runtime::Runtime::new()?.block_on(async {
        let addresses = local.addresses()?;
        let logs = try_join_all(addresses.iter().map(|it| start_member(local, it))).await?;
        let leader = &addresses[find_leader(&logs).await];
        let channel = bare_leader::callers_credentials(local)?.dial(&leader.for_agents())?;
        let own = std::process::id().to_string();
        let (began, cpu_before) = (Instant::now(), cpu_time(&own)?);
        let left = Cell::new(JOBS);
        let submit = async |seed| {
            let mut rng = fastrand::Rng::with_seed(seed as u64);
            while left.replace(left.get().saturating_sub(1)) > 0 {
                let (user, job) = workload::job(&mut rng, 10_000);
                let command = Command { action: Some(Action::Submit(job)), ..<_>::default() };
                let command = command.encode_to_vec().into();
                let relayed = RelayedCommand { user: Some(user), command };
                ControllerStub::new(channel.clone()).execute(relayed).await?;
            }
            anyhow::Ok(())
        };
        try_join_all((0..IN_FLIGHT).map(submit)).await?;
        let rate = f64::from(JOBS) / began.elapsed().as_secs_f64();
        let cpu = (cpu_time(&own)? - cpu_before) / JOBS;
        println!("{rate:.0} submissions a second, at {cpu:.0?} of CPU with the sender's");
        Ok(())
    })
}
