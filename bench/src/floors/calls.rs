//! Times the submissions of `scale` with only their transport and their log: gRPC over mutual TLS to a
//! leader that has three members sync a record and the script. There is no node, core or history.

use std::cell::Cell;
use std::io;
use std::net::ToSocketAddrs;
use std::time::Instant;

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use futures_util::stream::BoxStream;
use muster::local::{LOGIN, LocalCluster};
use muster_agent::link::ControllerStub;
use muster_proto::Address;
use muster_proto::tls::{AnonymousPeers, Authority, Credentials, Identity, Role};
use muster_proto::v1::command::Action;
use muster_proto::v1::controller_server::{Controller, ControllerServer};
use muster_proto::v1::{self, Command, RelayedCommand, Reply};
use muster_raft::{
    Attachment, Committed, Grpc, LocalDisk, Log, Member, Position, Record, StateMachine, Store,
};
use muster_slurm::config::CERTIFICATE_LIFETIME;
use prost::Message;
use tokio::sync::{mpsc, oneshot};
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

use crate::cluster::BenchCluster;
use crate::measure::cpu_time;
use crate::workload;

const JOBS: u32 = 100_000;
const IN_FLIGHT: usize = 2000;
/// About what one submission adds to a real log, and its script.
const EVENT_BYTES: usize = 350;
const SCRIPT_BYTES: usize = 60;

type Answered<T> = Result<Response<T>, Status>;
type Waiting = (RelayedCommand, oneshot::Sender<Reply>);

struct NoState;

impl StateMachine for NoState {
    fn applied(&self) -> Option<Position> {
        None
    }

    fn apply(&mut self, _: &[Committed]) -> io::Result<()> {
        Ok(())
    }
}

/// Serves only `Execute`, whose commands it hands to [`log_commands`].
struct BareLeader(mpsc::UnboundedSender<Waiting>);

fn unserved<T>() -> Answered<T> {
    Err(Status::unimplemented("this server only logs commands"))
}

#[tonic::async_trait]
impl Controller for BareLeader {
    type ReadStream = BoxStream<'static, Result<v1::Answer, Status>>;
    type VerifyStream = BoxStream<'static, Result<v1::Verification, Status>>;
    type AttendStream = BoxStream<'static, Result<v1::Order, Status>>;

    async fn execute(&self, request: Request<RelayedCommand>) -> Answered<Reply> {
        let (answer, answered) = oneshot::channel();
        let _ = self.0.send((request.into_inner(), answer));
        answered.await.map(Response::new).map_err(|_| Status::unavailable("it was not committed"))
    }

    async fn read(&self, _: Request<v1::RelayedQuery>) -> Answered<Self::ReadStream> {
        unserved()
    }

    async fn verify(&self, _: Request<v1::RelayedVerify>) -> Answered<Self::VerifyStream> {
        unserved()
    }

    async fn attend(&self, _: Request<Streaming<v1::Report>>) -> Answered<Self::AttendStream> {
        unserved()
    }

    async fn probe(&self, _: Request<v1::ProbeRequest>) -> Answered<v1::ControllerStatus> {
        unserved()
    }

    async fn rejoin(&self, _: Request<v1::RejoinRequest>) -> Answered<v1::Done> {
        unserved()
    }

    async fn renew(&self, _: Request<v1::RenewRequest>) -> Answered<v1::Renewal> {
        unserved()
    }
}

/// Commits one record for all the commands that wait, and then answers them.
async fn log_commands(log: Log, mut commands: mpsc::UnboundedReceiver<Waiting>) -> Result<()> {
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

fn serve(credentials: &Credentials, address: &str, routes: Routes) -> Result<()> {
    let listener = TcpIncoming::bind(address.to_socket_addrs()?.next().context("no address")?)?;
    let guests = AnonymousPeers::Refused;
    tokio::spawn(credentials.clone().serve(Server::builder(), listener, guests, routes));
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
    let (waiting, commands) = mpsc::unbounded_channel();
    let routes = Routes::new(ControllerServer::new(BareLeader(waiting)));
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
        let (login, folder) = (Identity::founder(LOGIN, Role::Console), local.credentials(LOGIN));
        Authority::open(&local.authority())?.issue(&login, CERTIFICATE_LIFETIME, &folder)?;
        let channel = Credentials::load(&folder)?.dial(&leader.for_agents())?;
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
