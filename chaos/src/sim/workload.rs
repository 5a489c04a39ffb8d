//! What users ask for, drawn from every command and query that there is.
//!
//! To cover a new one, add its line to a table below. Until then, this file does not compile.

use std::sync::Arc;

use fastrand::Rng;
use futures_util::future::join_all;
use muster_proto::v1::command::Action;
use muster_proto::v1::job_spec::Kind;
use muster_proto::v1::query::Subject;
use muster_proto::v1::signal::Scope;
use muster_proto::v1::update_nodes::Change;
use muster_proto::v1::{
    Cancel, ClusterQuery, Config, Environment, GpuRequest, HistoryQuery, Hold, Invocation,
    JobFilter, JobSpec, JobState, Memory, Payload, QueueQuery, Release, Resources, SetHold, Signal,
    StartStep, StepResources, StepSpec, Submit, UpdateNodes, WatchQuery, partition_config,
};
use tokio::time::sleep;

use super::site::USERS;
use super::{NODES, ROOT, Script, Sim, config, millis, pick};
use crate::check::log::Story;

/// Every run has at least this many jobs.
const JOBS: usize = 100;
/// How many commands and queries a run begins with.
const CALLS: usize = 270;

/// One kind of call: its name, its weight, and how to make one.
type Generator<T> = (&'static str, usize, fn(&mut Draw) -> T);

macro_rules! generators {
    ($table:ident: $kinds:ident { $($kind:ident, $weight:literal, $make:expr;)+ }) => {
        const $table: &[Generator<$kinds>] = &[$(
            (concat!("sent: ", stringify!($kind)), $weight, |draw| $kinds::$kind($make(draw)))
        ),+];
        const _: fn($kinds) = |every| match every { $($kinds::$kind(_) => ()),+ };
    };
}

generators!(COMMANDS: Action {
    Submit, 32, submit;
    Cancel, 7, cancel;
    SetHold, 5, set_hold;
    UpdateNodes, 3, update_nodes;
    Configure, 1, configure;
    StartStep, 12, start_step;
    Release, 3, release;
});

generators!(QUERIES: Subject {
    Queue, 3, queue;
    History, 2, history;
    Cluster, 2, |_| ClusterQuery::default();
    Watch, 3, watch;
    Payload, 3, Draw::job;
});

/// What a generator may look at.
struct Draw {
    rng: Rng,
    uid: u32,
    now_ms: i64,
    last_job: u64,
    /// Each running job, with its owner and its kind.
    running: Vec<(u64, u32, Kind)>,
}

impl Draw {
    fn one_in(&mut self, count: u32) -> bool {
        self.rng.u32(..count) == 0
    }

    /// Mostly a recent job, and sometimes one that has yet to be.
    fn job(&mut self) -> u64 {
        let reach = pick(&mut self.rng, &[6, 12, self.last_job]);
        (self.last_job + 1).saturating_sub(self.rng.u64(..=reach))
    }

    /// Mostly a running job of a kind that `suits`, and then mostly as its owner.
    fn own_job(&mut self, suits: fn(Kind) -> bool) -> u64 {
        let suitable: Vec<_> = self.running.iter().copied().filter(|job| suits(job.2)).collect();
        let Some((job, owner, _)) = self.rng.choice(suitable).filter(|_| !self.one_in(8)) else {
            return self.job();
        };
        if !self.one_in(8) {
            self.uid = owner;
        }
        job
    }

    fn jobs(&mut self) -> Option<JobFilter> {
        if self.one_in(6) {
            let uid = pick(&mut self.rng, &[self.uid, USERS[2]]);
            return Some(JobFilter { uids: vec![uid], ..JobFilter::default() });
        }
        named((0..self.rng.u32(1..4)).map(|_| self.job()).collect::<Vec<_>>())
    }

    fn generate<T>(&mut self, table: &[Generator<T>]) -> (&'static str, T) {
        let weighted = table.iter().flat_map(|line| std::iter::repeat_n(line, line.1));
        let (name, _, make) = pick(&mut self.rng, &weighted.collect::<Vec<_>>());
        (name, make(self))
    }
}

pub fn named(ids: impl IntoIterator<Item = u64>) -> Option<JobFilter> {
    Some(JobFilter { ids: ids.into_iter().collect(), ..JobFilter::default() })
}

pub fn job(script: Script, resources: Resources) -> Submit {
    let environment = Environment { variables: vec!["TERM=dumb".into()], ..<_>::default() };
    let payload = Payload {
        script: script.text(),
        environment: Some(environment),
        invocation: Some(Invocation::default()),
    };
    let spec = JobSpec { resources: Some(resources), ..JobSpec::default() };
    Submit { spec: Some(spec), payload: Some(payload), keep_all_limits: false }
}

fn script(draw: &mut Draw) -> Script {
    // Few scripts, so that they repeat as real ones do. A few outlast the timeout of a lost node, and
    // a rare one meets its time limit.
    let lengths = [0, 10, 50, 200, 200, 600, 600, 1500, 3000];
    Script {
        runs_ms: match draw.rng.u32(..2000) {
            0 => 90_000,
            1..50 => 8000,
            _ => pick(&mut draw.rng, &lengths),
        },
        exit_code: pick(&mut draw.rng, &[0, 0, 0, 1, 7, 42]),
        ignores_sigterm: draw.one_in(4),
        runs_out_of_memory: draw.one_in(30),
    }
}

fn submit(draw: &mut Draw) -> Submit {
    let script = script(draw);
    let gpus = draw.one_in(6).then(|| GpuRequest { count: draw.rng.u32(1..=2), ..<_>::default() });
    let resources = Resources {
        min_nodes: draw.one_in(8).then_some(2),
        cpus_per_task: Some(pick(&mut draw.rng, &[1, 1, 1, 2, 4])),
        memory: draw.one_in(5).then(|| Memory { mib: draw.rng.u64(1..2500), ..<_>::default() }),
        required_nodes: if draw.one_in(5) { pick(&mut draw.rng, &NODES[2..]) } else { "" }.into(),
        exclusive: draw.one_in(40),
        gpus,
        ..Resources::default()
    };
    let mut job = job(script, resources);
    let spec = job.spec.get_or_insert_default();
    let partitions: &[&str] = match draw.rng.u32(..40) {
        0 => &["absent"],
        1..4 => &["gpu"],
        4..8 => &["gpu", "all"],
        _ => &[],
    };
    spec.partitions = partitions.iter().map(|name| name.to_string()).collect();
    spec.time_limit_minutes = Some(1);
    spec.begin_ms = draw.one_in(12).then(|| draw.now_ms + draw.rng.i64(-500..3000));
    spec.hold = draw.one_in(15);
    spec.requeue = draw.one_in(5).then_some(false);
    spec.set_kind(match draw.rng.u32(..2000) {
        0 => Kind::Unattended,
        1..160 => Kind::Attended,
        _ => Kind::Batch,
    });
    spec.nice = pick(&mut draw.rng, &[0, 0, 0, 0, 100]);
    job
}

fn start_step(draw: &mut Draw) -> StartStep {
    let resources = StepResources {
        tasks: draw.one_in(3).then(|| draw.rng.u32(1..4)),
        exact: draw.rng.bool(),
        overlap: draw.one_in(3),
        plane: draw.rng.u32(..2),
        ..StepResources::default()
    };
    let spec = Some(StepSpec { resources: Some(resources), ..StepSpec::default() });
    let payload = job(script(draw), Resources::default()).payload;
    StartStep { job: draw.own_job(|_| true), spec, payload, keep_all_limits: false }
}

fn release(draw: &mut Draw) -> Release {
    Release {
        job: draw.own_job(|kind| kind != Kind::Batch),
        exit_code: draw.rng.u32(..3),
        signal: 0,
    }
}

fn watch(draw: &mut Draw) -> WatchQuery {
    WatchQuery { job: draw.own_job(|_| true), revision: draw.rng.u64(..4), step: Some(0) }
}

fn cancel(draw: &mut Draw) -> Cancel {
    let scope = pick(&mut draw.rng, &[Scope::Steps, Scope::Script, Scope::Everything]).into();
    let signal = Signal { number: pick(&mut draw.rng, &[9, 10]), scope };
    let step = draw.one_in(4).then_some(0);
    let filter = if step.is_some() { named([draw.own_job(|_| true)]) } else { draw.jobs() };
    Cancel { filter, signal: draw.one_in(3).then_some(signal), after: 0, step }
}

fn set_hold(draw: &mut Draw) -> SetHold {
    let hold = pick(&mut draw.rng, &[Hold::None, Hold::None, Hold::User, Hold::Admin]);
    SetHold { filter: draw.jobs(), hold: hold.into(), after: 0 }
}

fn update_nodes(draw: &mut Draw) -> UpdateNodes {
    use Change::{Down, Drain, Resume, Undrain};
    let change = pick(&mut draw.rng, &[Drain, Down, Resume, Resume, Resume, Undrain]).into();
    let nodes = pick(&mut draw.rng, &NODES).to_owned();
    UpdateNodes { nodes, change, reason: "maintenance".to_owned() }
}

/// No change here makes a submission's fate depend on when it arrives.
fn configure(draw: &mut Draw) -> Config {
    let mut config = config();
    match draw.rng.u32(..5) {
        0 => config.node_timeout_s += 3,
        1 => config.partitions[1].set_state(partition_config::State::Down),
        2 => (config.nodes[0].cpus, config.nodes[0].sockets) = (4, 4),
        3 => {
            config.nodes.remove(0);
            config.partitions[0].nodes.remove(0);
        }
        _ => {}
    }
    config
}

fn queue(draw: &mut Draw) -> QueueQuery {
    let filter = draw.jobs().filter(|_| draw.rng.bool());
    QueueQuery {
        filter,
        recently_ended: draw.one_in(4),
        skip_hidden: false,
        steps: draw.rng.bool(),
    }
}

fn history(draw: &mut Draw) -> HistoryQuery {
    let filter = draw.jobs().filter(|_| !draw.one_in(4));
    HistoryQuery { filter, every_attempt: draw.rng.bool(), steps: true, ..HistoryQuery::default() }
}

impl Sim {
    /// Many users at once, in bursts.
    pub(super) async fn work(self: &Arc<Self>) {
        let (mut rng, mut clients) = (self.rng(), Vec::new());
        for _ in 0..CALLS {
            clients.push(tokio::spawn(self.clone().call_at_random()));
            let longest = pick(&mut rng, &[0, 5, 50, 400]);
            sleep(millis(rng.u64(..=longest))).await;
        }
        join_all(clients).await;
    }

    /// Makes up for the submissions that were refused or given up.
    pub(super) async fn top_up(self: &Arc<Self>) {
        let lacking = JOBS.saturating_sub(self.witness().audit.jobs.len());
        let submit = || self.submit(ROOT, job(Script::default(), Resources::default()));
        join_all((0..lacking).map(|_| submit())).await;
        self.until("a run has its jobs", || self.witness().audit.jobs.len() >= JOBS).await;
    }

    async fn call_at_random(self: Arc<Self>) {
        let mut rng = self.rng();
        let last_job = self.witness().audit.jobs.len() as u64;
        let uid = pick(&mut rng, &USERS);
        let is_running = |(_, story): &(&u64, &Story)| story.state() == JobState::Running;
        let running = self
            .witness()
            .audit
            .jobs
            .iter()
            .filter(is_running)
            .map(|(id, story)| (*id, story.owner.uid, story.spec.kind()))
            .collect();
        let mut draw = Draw { rng, uid, now_ms: self.now().0, last_job, running };
        if draw.one_in(5) {
            let (name, subject) = draw.generate(QUERIES);
            self.count(name, 1);
            self.read(draw.uid, subject).await;
            return;
        }
        let (name, action) = draw.generate(COMMANDS);
        self.count(name, 1);
        match action {
            Action::Submit(job) => drop(self.submit(uid, job).await),
            action => {
                self.execute(draw.uid, action).await;
                self.read(
                    uid,
                    Subject::Queue(QueueQuery { filter: draw.jobs(), ..<_>::default() }),
                )
                .await;
            }
        }
    }
}
