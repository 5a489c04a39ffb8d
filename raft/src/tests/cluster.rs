//! Members on simulated hosts and disks, joined by a network that can be cut.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use prost::Message;
use tokio::time::{Instant, sleep, timeout};

use super::{RecordingMachine, member, record};
use crate::*;

/// Runs a scenario on a paused clock, and fails if it is stuck.
pub fn simulate<T>(scenario: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    runtime.block_on(async {
        timeout(Duration::from_secs(300), scenario).await.expect("the scenario is stuck")
    })
}

/// Polls `look` in simulated time until it returns a value.
pub async fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> T {
    loop {
        match look() {
            Some(found) => return found,
            None => sleep(Duration::from_millis(5)).await,
        }
    }
}

#[derive(Default)]
struct Switch {
    by_address: BTreeMap<String, (SimulatedProcess, Log<SimulatedRuntime>)>,
    isolated: BTreeSet<u64>,
    /// The least time that each request and each reply takes.
    latency: Duration,
    /// A hash of every request and the time at which it was sent.
    trace: blake3::Hasher,
    /// The addresses whose hosts are up, with nothing listening.
    refusing: BTreeSet<String>,
    /// Two members whose calls to each other a firewall rejects.
    rejected: Option<[u64; 2]>,
    resets: Arc<tokio::sync::Notify>,
}

impl Switch {
    fn listener(&self, member: &Member) -> io::Result<(SimulatedProcess, Log<SimulatedRuntime>)> {
        if self.refusing.contains(&member.address) {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        Ok(self.by_address.get(&member.address).cloned().ok_or(io::ErrorKind::NotConnected)?)
    }
}

struct Port {
    from: u64,
    switch: Arc<Mutex<Switch>>,
    began: Instant,
}

impl Network for Port {
    async fn call(&self, to: &Member, request: PeerRequest) -> io::Result<PeerReply> {
        let bytes = request.encode_to_vec();
        assert!(bytes.len() <= MAX_MESSAGE_BYTES);
        lock(&self.switch)
            .trace
            .update(&self.began.elapsed().as_nanos().to_le_bytes())
            .update(&bytes);
        self.cross(to).await;
        if lock(&self.switch)
            .rejected
            .is_some_and(|it| it.contains(&self.from) && it.contains(&to.id))
        {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let (host, log) = lock(&self.switch).listener(to)?;
        let answered = host.spawn(async move { log.answer(request).await });
        let resets = lock(&self.switch).resets.clone();
        let reply = tokio::select! {
            biased;
            reply = answered => reply?,
            () = resets.notified() => return Err(io::ErrorKind::ConnectionReset.into()),
        };
        self.cross(to).await;
        Ok(reply)
    }
}

impl Port {
    async fn cross(&self, to: &Member) {
        let latency = lock(&self.switch).latency;
        sleep(latency + Duration::from_millis(SimulatedRuntime::random() % 3)).await;
        if [self.from, to.id].iter().any(|id| lock(&self.switch).isolated.contains(id)) {
            std::future::pending::<()>().await;
        }
    }
}

pub struct RunningMember {
    pub host: SimulatedProcess,
    pub log: Log<SimulatedRuntime>,
    pub recorded: RecordingMachine,
}

pub struct Cluster {
    seed: u64,
    began: Instant,
    switch: Arc<Mutex<Switch>>,
    pub disks: BTreeMap<u64, MemoryDisk>,
    pub nodes: BTreeMap<u64, RunningMember>,
}

impl Cluster {
    pub async fn of_three(seed: u64) -> Self {
        let mut cluster = Self {
            seed: seed << 20,
            began: Instant::now(),
            switch: Arc::default(),
            disks: BTreeMap::new(),
            nodes: BTreeMap::new(),
        };
        for id in 1..=3 {
            // Each founder lists itself first.
            cluster
                .add(member(id), Some((0..3).map(|nth| member((id - 1 + nth) % 3 + 1)).collect()))
                .await;
        }
        cluster
    }

    pub async fn add(&mut self, me: Member, founders: Option<Vec<Member>>) {
        let id = me.id;
        let disk = MemoryDisk::new(self.seed + me.id);
        Store::create(disk.clone(), me, founders).unwrap();
        self.disks.insert(id, disk);
        self.start(id, RecordingMachine::default()).await.unwrap();
    }

    pub async fn start(&mut self, id: u64, recorded: RecordingMachine) -> Result<(), Error> {
        self.seed += 1;
        let host = SimulatedProcess::new(self.seed);
        let store = Store::open_from_manifests(self.disks[&id].clone())?.with_segment_bytes(2000);
        let address = store.me().address.clone();
        let port = Port { from: id, switch: self.switch.clone(), began: self.began };
        let log = host.spawn(Log::start(store, port, recorded.clone())).await.unwrap()?;
        lock(&self.switch).refusing.remove(&address);
        lock(&self.switch).by_address.insert(address, (host.clone(), log.clone()));
        self.nodes.insert(id, RunningMember { host, log, recorded });
        Ok(())
    }

    pub async fn restart(&mut self, id: u64) {
        self.start(id, RecordingMachine::default()).await.unwrap();
    }

    /// Cuts a member's power, and returns what it had applied.
    pub fn crash(&mut self, id: u64) -> RecordingMachine {
        let node = self.nodes.remove(&id).unwrap();
        node.host.crash();
        self.disks[&id].crash();
        node.recorded
    }

    /// Ends a member's process, and leaves its host up.
    pub fn kill(&mut self, id: u64) {
        lock(&self.switch).refusing.insert(member(id).address);
        self.nodes.remove(&id).unwrap().host.crash();
    }

    pub fn reject_between(&self, members: Option<[u64; 2]>) {
        lock(&self.switch).rejected = members;
        self.reset_connections();
    }

    /// Fails every call that is waiting for its answer.
    pub fn reset_connections(&self) {
        lock(&self.switch).resets.notify_waiters();
    }

    pub fn isolate(&self, ids: &[u64]) {
        lock(&self.switch).isolated = ids.iter().copied().collect();
    }

    pub fn set_round_trip(&self, time: Duration) {
        lock(&self.switch).latency = time / 2;
    }

    pub fn log(&self, id: u64) -> &Log<SimulatedRuntime> {
        &self.nodes[&id].log
    }

    pub fn others(&self, id: u64) -> Vec<u64> {
        self.nodes.keys().copied().filter(|&other| other != id).collect()
    }

    /// Waits for a leader among these that is ready for proposals.
    pub async fn leader_among(&self, ids: &[u64]) -> u64 {
        let ready = |status: MemberStatus| status.quorum && status.applied_term == status.term;
        eventually(|| ids.iter().copied().find(|&id| ready(self.log(id).status()))).await
    }

    pub async fn leader(&self) -> u64 {
        self.leader_among(&self.others(0)).await
    }

    pub async fn propose(&self, id: u64, text: &str) -> Result<Position, ProposeError> {
        self.log(id).propose(record(text)).await.await
    }

    /// Waits until all running members have applied the same whole log, and returns its records.
    pub async fn settle(&self) -> Vec<String> {
        let leader = &self.nodes[&self.leader().await];
        let caught_up =
            |node: &RunningMember| node.log.status().applied == leader.log.status().last_index;
        eventually(|| self.nodes.values().all(caught_up).then_some(())).await;
        for node in self.nodes.values() {
            assert_eq!(node.recorded.entries(), leader.recorded.entries());
        }
        leader.recorded.bodies()
    }

    pub fn trace(&self) -> blake3::Hash {
        lock(&self.switch).trace.finalize()
    }
}
