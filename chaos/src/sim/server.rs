//! A controller's host: its disk, its clock, and the service manager that keeps its process running.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::BoxFuture;
use muster_controller::replica::Replica;
use muster_controller::tree::EventTree;
use muster_controller::{DiskSpace, LeaderWork, Platform, ProgramCall};
use muster_proto::tls::Signature;
use muster_proto::v1::{Batch, ControllerStatus, Founded, User};
use muster_raft::{
    Access, Committed, Disk, Log, Member, MemberRole, MemberStatus, MemoryDisk, Network, PeerReply,
    PeerRequest, Position, Runtime, SimulatedProcess, SimulatedRuntime, StateMachine, Store,
};
use muster_slurm::cost::Cost;
use muster_slurm::units::{Time, Uid};
use prost::Message;
use tokio::time::sleep;

use super::history_store::MemoryHistoryStore;
use super::site::OPERATOR;
use super::timeline::describe;
use super::{CONTROLLERS, Sim, SimHost, lock, millis};
use crate::check::tree::CHECKPOINT_SEED;
use crate::check::{Rule, cost};

pub type Controller = muster_controller::Controller<SimWorld>;

const RESTART_PAUSE: Duration = Duration::from_millis(100);
/// Small, so that a short run fills many.
const SEGMENT_BYTES: u64 = 16 << 10;

pub struct ControllerHost {
    pub id: u64,
    pub disk: MemoryDisk,
    pub history_store: Arc<MemoryHistoryStore>,
    pub tree_store: Arc<MemoryHistoryStore>,
    /// How long a write takes to reach its sync, when the disk is not slow.
    pub write_time: Duration,
    pub skew_ms: i64,
    /// The number of current faults that keep the process from starting.
    pub holds: u32,
    /// The number of current faults that give the process a good reason to stop.
    pub stop_causes: u32,
    /// Whether the replica misreads the time of each batch, as it might with bad memory.
    is_corrupt: bool,
    is_on_reserve: bool,
    pub host: Option<SimulatedProcess>,
    /// Set once the process serves.
    serving: Option<(Arc<Controller>, Replica)>,
}

fn member(id: u64, index: usize) -> Member {
    Member { id, name: CONTROLLERS[index].to_owned(), address: String::new() }
}

fn index_of(name: &str) -> usize {
    CONTROLLERS.iter().position(|each| *each == name).expect("members have controllers' names")
}

impl ControllerHost {
    pub fn new(index: usize, rng: &mut Rng) -> Self {
        let founders: Vec<_> = (0..CONTROLLERS.len()).map(|it| member(it as u64 + 1, it)).collect();
        let me = founders[index].clone();
        let disk = MemoryDisk::new(rng.u64(..));
        Store::create(disk.clone(), me.clone(), Some(founders)).expect("the disk is new");
        Self {
            id: me.id,
            disk,
            history_store: Arc::default(),
            tree_store: Arc::default(),
            write_time: Duration::ZERO,
            skew_ms: 0,
            holds: 0,
            stop_causes: 0,
            is_corrupt: false,
            is_on_reserve: false,
            host: None,
            serving: None,
        }
    }

    pub fn set_write_time(&mut self, write_time: Duration) {
        self.write_time = write_time;
        self.disk.set_slow(write_time);
    }

    pub fn kill(&mut self) {
        self.host.take().inspect(|host| host.crash());
        self.serving = None;
    }

    pub fn cut_power(&mut self, rng: &mut Rng) {
        self.kill();
        self.disk.crash();
        self.history_store.crash(rng);
        self.tree_store.crash(rng);
    }

    /// Does what `muster repair` does, on a new disk: makes an empty log under a new id.
    pub fn repair(&mut self, index: usize, rng: &mut Rng) {
        self.kill();
        self.id = rng.u64(..);
        self.disk = MemoryDisk::new(rng.u64(..));
        self.history_store = Arc::default();
        self.tree_store = Arc::default();
        Store::create(self.disk.clone(), member(self.id, index), None).expect("the disk is new");
        self.disk.set_slow(self.write_time);
    }

    pub fn hash_disk(&self, hasher: &mut blake3::Hasher) {
        for path in self.disk.files() {
            let read = self.disk.open(&path, Access::Read).and_then(|file| {
                let mut bytes = vec![0; file.size()? as usize];
                file.read(0, &mut bytes).map(|()| bytes)
            });
            hasher.update(path.as_bytes()).update(&read.expect("the file was just listed"));
        }
    }
}

impl Sim {
    /// Starts a controller, and starts it again whenever it has stopped and may run.
    pub(super) fn serve(self: &Arc<Self>, index: usize) {
        let sim = self.clone();
        tokio::spawn(async move {
            loop {
                if lock(&sim.servers[index]).holds == 0 {
                    let host = SimulatedProcess::new(sim.rng().u64(..));
                    lock(&sim.servers[index]).host = Some(host.clone());
                    if let Ok(Err(cause)) = host.spawn(sim.clone().run_controller(index)).await {
                        sim.stopped(index, &*cause);
                    }
                }
                sleep(RESTART_PAUSE).await;
            }
        });
    }

    async fn run_controller(
        self: Arc<Self>,
        index: usize,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        let (disk, history_store) = {
            let server = lock(&self.servers[index]);
            (server.disk.clone(), server.history_store.clone())
        };
        let store = Store::open_from_manifests(disk)?.with_segment_bytes(SEGMENT_BYTES);
        if let Some(torn) = store.torn_tail() {
            self.count("seen: torn writes", 1);
            self.note(CONTROLLERS[index], format!("cuts {torn}"));
        }
        let replica =
            Replica::open(history_store, self.checkpoint_interval, &[], |it| store.holds(it))?;
        let tree_store = lock(&self.servers[index]).tree_store.clone();
        let tree = EventTree::open(tree_store, self.checkpoint_interval << 8, |it| store.holds(it));
        let resumed = replica.applied().map(|position| position.index);
        self.count("seen: starts from a checkpoint", resumed.is_some().into());
        self.note(CONTROLLERS[index], format!("starts after entry {}", resumed.unwrap_or(0)));

        let seeds = (0..CONTROLLERS.len()).map(|index| member(0, index)).collect();
        let world = SimWorld { sim: self.clone(), index, seeds };
        let watched = CheckedReplica { sim: self.clone(), index, replica: replica.clone() };
        let log = Log::start(store, world.clone(), watched).await?;
        let founded =
            Founded { format_version: self.first_format, operator_uid: OPERATOR, ..<_>::default() };
        let controller = Controller::new(world, log, replica.clone(), tree, founded);
        lock(&self.servers[index]).serving = Some((controller.clone(), replica));
        Err(controller.run().await.into())
    }

    fn stopped(&self, index: usize, cause: &dyn Error) {
        let name = CONTROLLERS[index];
        let mut server = lock(&self.servers[index]);
        server.kill();
        self.note(name, format!("stops: {cause}"));
        if !std::mem::take(&mut server.is_corrupt) && server.stop_causes == 0 {
            self.judge(Err(Rule::KeepsRunning.broken(format!("{name} stops: {cause}"))));
        }
    }

    pub(super) fn process(&self, index: usize) -> Option<(SimulatedProcess, Arc<Controller>)> {
        let server = lock(&self.servers[index]);
        Some((server.host.clone()?, server.serving.as_ref()?.0.clone()))
    }

    pub(super) fn replica(&self, index: usize) -> Option<Replica> {
        Some(lock(&self.servers[index]).serving.as_ref()?.1.clone())
    }

    /// `None` while the controller is not running.
    pub fn status(&self, index: usize) -> Option<MemberStatus> {
        Some(self.process(index)?.1.log().status())
    }

    /// The running controller that leads in the latest term.
    pub fn leader(&self) -> Option<usize> {
        let statuses =
            (0..CONTROLLERS.len()).filter_map(|index| Some((index, self.status(index)?)));
        let leaders = statuses.filter(|(_, status)| status.role == MemberRole::Leader);
        leaders.max_by_key(|(_, status)| status.term).map(|(index, _)| index)
    }

    /// Whether all controllers run, are the only members, and have applied all that they hold.
    pub fn is_whole(&self) -> bool {
        let mut ids: Vec<_> = self.servers.iter().map(|server| lock(server).id).collect();
        ids.sort();
        (0..CONTROLLERS.len()).all(|index| {
            self.status(index).is_some_and(|status| {
                status.voters == ids
                    && status.members.len() == ids.len()
                    && status.applied == status.last_index
            })
        })
    }

    /// Sets whether every controller's disk is full but for its reserve.
    pub fn set_on_reserve(&self, is_on_reserve: bool) {
        self.checker().was_disk_full |= is_on_reserve;
        self.servers.iter().for_each(|server| lock(server).is_on_reserve = is_on_reserve);
    }

    /// Makes a controller's state diverge from the others', until its process stops.
    pub fn corrupt_replica(&self, index: usize) {
        lock(&self.servers[index]).is_corrupt = true;
    }
}

/// The clock, network and programs of one simulated controller.
#[derive(Clone)]
pub struct SimWorld {
    sim: Arc<Sim>,
    index: usize,
    seeds: Vec<Member>,
}

impl SimWorld {
    fn place(&self) -> SimHost {
        SimHost::Controller(self.index)
    }
}

impl Network for SimWorld {
    async fn call(&self, to: &Member, request: PeerRequest) -> io::Result<PeerReply> {
        let answer = |peer: Arc<Controller>| async move { peer.log().answer(request).await };
        let index = index_of(&to.name);
        let reply = self.sim.call(self.place(), index, answer).await;
        reply.ok_or_else(|| match self.sim.process(index) {
            Some(_) => io::ErrorKind::ConnectionReset.into(),
            None => io::ErrorKind::ConnectionRefused.into(),
        })
    }
}

impl Platform for SimWorld {
    type Runtime = SimulatedRuntime;

    fn now(&self) -> Time {
        Time(self.sim.now().0 + lock(&self.sim.servers[self.index]).skew_ms)
    }

    fn secret(&self) -> [u8; 32] {
        let mut rng = self.sim.rng();
        std::array::from_fn(|_| rng.u8(..))
    }

    fn token_key(&self) -> [u8; 32] {
        [0; 32]
    }

    fn checkpoint_seed(&self) -> [u8; 32] {
        CHECKPOINT_SEED
    }

    fn sign(&self, _: &[u8]) -> io::Result<Signature> {
        Ok(Signature::default())
    }

    async fn probe(&self, to: &Member) -> Option<ControllerStatus> {
        let status = |peer: Arc<Controller>| async move { peer.status() };
        let status = self.sim.call(self.place(), index_of(&to.name), status).await?;
        let compared = self.sim.checker().tree_roots.reported(&status);
        self.sim.judge(compared);
        Some(status)
    }

    async fn rejoin(&self, to: &Member, me: &Member) {
        let me = me.clone();
        let admit = |peer: Arc<Controller>| async move { peer.log().admit(me).await };
        self.sim.call(self.place(), index_of(&to.name), admit).await;
    }

    fn seeds(&self) -> &[Member] {
        &self.seeds
    }

    async fn look_up(&self, uid: Uid) -> io::Result<Option<User>> {
        let moment = millis(self.sim.rng().u64(..20));
        sleep(moment).await;
        Ok(Some(super::site::user(uid.0)))
    }

    fn readers(&self) -> usize {
        1
    }

    fn background<T: Send + 'static>(
        work: impl FnOnce() -> T + Send + 'static,
    ) -> BoxFuture<'static, io::Result<T>> {
        SimulatedRuntime::blocking(work)
    }

    fn space(&self) -> DiskSpace {
        DiskSpace {
            free_bytes: None,
            is_on_reserve: lock(&self.sim.servers[self.index]).is_on_reserve,
        }
    }

    fn note_task(&self, task: &LeaderWork, spent: Cost) {
        self.sim.judge(cost::task(task, spent.0));
    }

    fn note_round(&self, spent: Cost, bytes: usize) {
        self.sim.judge(cost::round(spent.0, bytes));
    }

    fn mailer(&self) -> Option<&str> {
        None
    }

    /// Each program takes a moment, in which its controller may die.
    async fn run(&self, call: ProgramCall) -> io::Result<Vec<u8>> {
        let moment = millis(self.sim.rng().u64(..150));
        sleep(moment).await;
        if call.is_administrative {
            return self.sim.run_administrative(&call).map(|()| Vec::new());
        }
        let variable = |name| call.variables.iter().find(|it| it.0 == name).map(|it| it.1.clone());
        match variable("SLURM_JOB_ID").zip(variable("SLURM_JOB_MAIL_TYPE")) {
            // A mail to another address counts as never sent.
            Some(_) if call.arguments.last().is_none_or(|to| to != crate::check::MAIL_USER) => {}
            Some((job, kind)) => self.sim.checker().mailed(job, kind),
            None => return Ok(br#"{"set": {"comment": "filtered"}}"#.into()),
        }
        Ok(Vec::new())
    }
}

/// A replica that shows every entry and digest to the checker.
struct CheckedReplica {
    sim: Arc<Sim>,
    index: usize,
    replica: Replica,
}

impl CheckedReplica {
    fn show(&self, entry: &Committed) {
        let Self { sim, index, .. } = self;
        let Position { index: number, term, .. } = entry.position;
        let is_news = number == sim.checker().entries();
        let applied = sim.checker().applied(entry);
        if is_news && entry.body.is_none() {
            let first = CONTROLLERS[*index];
            sim.note("log", format!("#{number} is Raft's own, of term {term}, applied by {first}"));
        }
        let transactions = applied.iter().flatten().flat_map(|batch| &batch.transactions);
        for event in transactions.flat_map(|it| &it.events).flat_map(|event| &event.kind) {
            sim.note("log", format!("#{number} {}", describe(event)));
        }
        sim.judge(applied.map(drop));
    }
}

impl StateMachine for CheckedReplica {
    fn applied(&self) -> Option<Position> {
        self.replica.applied()
    }

    fn apply(&mut self, entries: &[Committed]) -> io::Result<()> {
        entries.iter().for_each(|entry| self.show(entry));
        if lock(&self.sim.servers[self.index]).is_corrupt {
            return self.replica.apply(&entries.iter().map(misread).collect::<Vec<_>>());
        }
        if let Some((index, digest)) = self.replica.digests().pop_last() {
            self.sim.judge(self.sim.checker().digested(index, digest));
        }
        self.replica.apply(entries)
    }
}

fn misread(entry: &Committed) -> Committed {
    let batch = entry.body.clone().and_then(|body| Batch::decode(body).ok());
    let late = batch.map(|batch| Batch { time_ms: batch.time_ms + 1, ..batch });
    Committed { body: late.map(|batch| batch.encode_to_vec().into()), ..entry.clone() }
}
