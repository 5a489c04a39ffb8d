//! A cluster with no I/O, and builders that make a scenario a few lines.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use muster_core::decide;
use muster_core::decide::{EndedJobs, HistoryLookup};
use muster_core::facts::{EndedRow, Job, PayloadNames};
use muster_core::policy::privacy::PrivacyFilter;
use muster_core::schedule::{Pass, Plan};
use muster_core::state::State;
use muster_core::view::{NodePresence, SoftState, StepSelection, ViewBuilder};
pub use muster_proto::v1::command::Action;
use muster_proto::v1::event::Kind;
pub use muster_proto::v1::refusal::Code;
pub use muster_proto::v1::*;
use muster_slurm::config;
use muster_slurm::syntax::{array, gres, hostlist, signal};
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{JobId, StepId, Unit};
use prost::Message;

pub const ROOT: u32 = 0;
pub const OWNER: u32 = 1000;

const CONF: &str = "ClusterName=test\nDefMemPerCPU=10\nGresTypes=gpu\n\
                    NodeName=n[1-2] CPUs=4 RealMemory=1000\n\
                    NodeName=g[1-2] CPUs=4 RealMemory=1000 Gres=gpu:a100:2\n\
                    PartitionName=all Nodes=ALL Default=YES MaxTime=600 DefaultTime=60\n";

pub struct World {
    pub state: State,
    /// Whether jobs start by themselves, in their order.
    pub starts_jobs: bool,
    /// Every event so far. Each transaction is an entry of its own.
    pub log: Vec<LoggedEvent>,
    /// Who asked for the next transaction.
    caller: Option<Caller>,
    /// Every transaction so far, each as a batch of its own.
    pub batches: Vec<Batch>,
    /// The last ended attempt of each job.
    pub ended: BTreeMap<JobId, Job>,
    imported: BTreeMap<JobId, Vec<Arc<Job>>>,
}

/// The usual configuration with more lines. Those of switches and blocks go into `topology.conf`.
pub fn parse(lines: &str) -> Config {
    let is_topology =
        |line: &&str| ["Switch", "Block"].iter().any(|it| line.trim().starts_with(it));
    let (topology, rest): (Vec<_>, Vec<_>) = lines.lines().partition(is_topology);
    let mut read = |path: &Path| match path.to_str() {
        Some("slurm.conf") => Ok(format!("{CONF}{}\n", rest.join("\n")).into()),
        Some("topology.conf") if !topology.is_empty() => Ok(topology.join("\n").into()),
        _ => Err(ErrorKind::NotFound.into()),
    };
    config::parse(Path::new("slurm.conf"), &mut read).unwrap().config
}

pub fn user(uid: u32) -> User {
    User { uid, gid: uid, name: format!("u{uid}"), group: format!("g{uid}"), ..User::default() }
}

/// A job from words such as `N=2 n=4 gpu=1 w=n1`.
pub fn spec(words: &str) -> JobSpec {
    let mut spec = JobSpec::default();
    let mut asked = Resources::default();
    for (key, text) in
        words.split_whitespace().map(|word| word.split_once('=').unwrap_or((word, "")))
    {
        let number = || text.parse::<u32>().unwrap();
        let memory = |per: memory::Per| Some(Memory { mib: number().into(), per: per.into() });
        let gpus = |per: gpu_request::Per| {
            Some(GpuRequest { count: number(), per: per.into(), model: String::new() })
        };
        match key {
            "N" => {
                let (least, most) = text.split_once('-').unwrap_or((text, text));
                asked.min_nodes = least.parse().ok();
                asked.max_nodes = most.parse().ok();
            }
            "n" => asked.tasks = Some(number()),
            "each" => asked.tasks_per_node = Some(number()),
            "c" => asked.cpus_per_task = Some(number()),
            "mem" => asked.memory = memory(memory::Per::Node),
            "mem-per-cpu" => asked.memory = memory(memory::Per::Cpu),
            "gpu" => asked.gpus = gpus(gpu_request::Per::Node),
            "G" => asked.gpus = gpus(gpu_request::Per::Job),
            "gpus-per-task" => asked.gpus = gpus(gpu_request::Per::Task),
            "w" => asked.required_nodes = text.into(),
            "x" => asked.excluded_nodes = text.into(),
            "exclusive" => asked.exclusive = true,
            "contiguous" => asked.contiguous = true,
            "segment" => asked.segment = Some(number()),
            "switches" => asked.switches = Some(Switches { count: number(), wait_s: Some(100) }),
            "core-spec" => asked.system_cores = Some(number()),
            "p" => spec.partitions = text.split(',').map(String::from).collect(),
            "t" => spec.time_limit_minutes = Some(number()),
            "time-min" => spec.least_minutes = Some(number()),
            "prefer" => asked.preferred = text.into(),
            "wckey" => spec.wckey = text.into(),
            "nice" => spec.nice = text.parse().unwrap(),
            "begin" => spec.begin_ms = Some(i64::from(number()) * 1000),
            "a" => spec.array = text.into(),
            "d" => spec.dependency = text.into(),
            "A" => spec.account = text.into(),
            "q" => spec.qos = text.into(),
            "J" => spec.name = text.into(),
            "R" => spec.reservation = text.into(),
            "L" => spec.licenses = gres::parse_licenses(&format!("solver:{text}")).unwrap(),
            "C" => asked.constraint = text.into(),
            "tmp" => asked.tmp_disk_mib = number().into(),
            "gres" => {
                asked.counted = gres::parse(text).unwrap().into_iter().map(Into::into).collect()
            }
            "deadline" => spec.deadline_ms = Some(i64::from(number()) * 1000),
            "signal" => spec.warning = signal::parse_warning(text).ok(),
            "hold" => spec.hold = true,
            "no-requeue" => spec.requeue = Some(false),
            "no-kill" => spec.no_kill = true,
            "expedite" => spec.expedite = true,
            "attended" => spec.set_kind(job_spec::Kind::Attended),
            _ => panic!("no such word: {key}"),
        }
    }
    JobSpec { resources: Some(asked), ..spec }
}

/// ` : ` divides the components of a heterogeneous job.
pub fn submit(words: &str) -> Action {
    let mut specs = words.split(" : ").map(spec);
    Action::Submit(Submit {
        spec: specs.next(),
        components: specs.collect(),
        payload: Some(Payload::default()),
        ..Submit::default()
    })
}

pub fn only(job: JobId) -> Option<JobFilter> {
    Some(JobFilter { ids: vec![job.0], ..JobFilter::default() })
}

pub fn some(array: JobId, indexes: &str) -> Option<JobFilter> {
    let ranges = array::parse_indexes(indexes).unwrap().ranges();
    Some(JobFilter { tasks: vec![Tasks { array: array.0, ranges }], ..JobFilter::default() })
}

pub fn exited(exit_code: u32) -> Outcome {
    Outcome { exit_code, ..ended_as(outcome::Kind::Ran) }
}

pub fn ended_as(kind: outcome::Kind) -> Outcome {
    Outcome { kind: kind.into(), ..Outcome::default() }
}

impl World {
    pub fn new() -> Self {
        Self::with("")
    }

    /// The usual cluster, with more lines of `slurm.conf`.
    pub fn with(lines: &str) -> Self {
        let mut world = Self {
            state: State::default(),
            starts_jobs: true,
            log: Vec::new(),
            caller: None,
            batches: Vec::new(),
            ended: BTreeMap::new(),
            imported: BTreeMap::new(),
        };
        world.ask(ROOT, Action::Configure(parse(lines))).unwrap();
        world
    }

    pub fn ask(&mut self, uid: u32, action: Action) -> Result<reply::Result, Code> {
        let past = self.recall(HistoryLookup::new(&self.state, &action));
        let decision =
            decide::command(&self.state, &past, &user(uid), action, |_| PayloadNames::default());
        let decision = decision.map_err(|refusal| refusal.code())?;
        self.caller = Some(Caller { user: Some(user(uid)), host: "login".into(), console: true });
        self.happen(decision.events);
        match decision.result {
            reply::Result::JobsChanged(changed) if !changed.refusals.is_empty() => {
                Err(changed.refusals[0].code())
            }
            result => Ok(result),
        }
    }

    fn recall(&self, lookup: HistoryLookup) -> EndedJobs {
        let is_wanted = |job: &&Job| {
            lookup.jobs.contains(&job.id()) || lookup.tasks.contains_key(&job.submitted_id())
        };
        let array_outcomes = self
            .ended
            .values()
            .filter_map(|job| Some((job.submitted_id(), job.end()?.array_outcome.clone()?)));
        let jobs =
            self.ended.values().filter(is_wanted).map(|job| (job.id(), Arc::new(job.clone())));
        let imported = self.imported.clone();
        let credited = self.log.iter().filter_map(|logged| match &logged.event.as_ref()?.kind {
            Some(Kind::JobCredited(credited)) => credited.attempt.map(Into::into),
            _ => None,
        });
        let attempts = self.ended.values().filter(|job| lookup.attempts.contains(&job.attempt));
        EndedJobs {
            attempts: attempts.map(|job| (job.attempt, Arc::new(job.clone()))).collect(),
            credited: credited.collect(),
            jobs: jobs.collect(),
            array_outcomes: array_outcomes.collect(),
            lookup,
            imported,
            ..EndedJobs::default()
        }
    }

    /// Applies events, fires what is due, and then starts all that can start in its order.
    pub fn happen(&mut self, mut events: Vec<Kind>) {
        loop {
            self.apply(events);
            events = decide::due(&self.state);
            if events.is_empty() {
                break;
            }
        }
        let mut pass = Pass::new(&self.state);
        while let Some(started) = pass.next(&self.state, |_| true).filter(|_| self.starts_jobs) {
            self.apply(started);
        }
        assert!(self.state.job_count() > 50 || self.state.has_true_indexes());
    }

    /// The next start in order, or else by backfill.
    pub fn next_start(&self) -> Option<Vec<Kind>> {
        let by_plan = || Plan::new(&self.state, |_| true, None).next(&self.state, |_| true);
        Pass::new(&self.state).next(&self.state, |_| true).or_else(by_plan)
    }

    pub fn review(&mut self) {
        decide::review().iter().for_each(|check| self.happen(check(&self.state)));
    }

    pub fn backfill(&mut self) {
        while let Some(started) = self.next_start() {
            self.happen(started);
        }
    }

    /// The second at which the job is to start, and where.
    pub fn forecast(&self, job: JobId) -> Option<(i64, String)> {
        let forecasts = Plan::new(&self.state, |_| true, None).forecasts;
        forecasts.get(&job).map(|forecast| (forecast.start_ms / 1000, forecast.nodes.clone()))
    }

    pub fn apply(&mut self, events: Vec<Kind>) {
        let events = events.into_iter().map(|kind| Event { kind: Some(kind) }).collect();
        let transaction = Transaction { origin: None, events };
        let (index, caller) = (self.log.len() as u64, self.caller.take());
        self.log.extend((0..).zip(&transaction.events).map(|(ordinal, event)| LoggedEvent {
            index,
            ordinal,
            time_ms: self.state.now().0,
            caller: caller.clone(),
            event: Some(event.clone()),
            ..LoggedEvent::default()
        }));
        let ended = self.state.transact(&transaction).unwrap();
        let (time_ms, transactions) = (self.state.now().0, vec![transaction.clone()]);
        self.batches.push(Batch { time_ms, transactions, ..Batch::default() });
        let mail = muster_core::decide::mail::called_for(&self.state, &transaction.events, &ended);
        let followed = decide::follow_components(&self.state, &transaction.events, &ended);
        let mut asked = decide::programs::called_for(&self.state, &transaction.events, &ended);
        asked.extend(decide::follow_starts(&self.state, &transaction.events));
        asked.extend(decide::credit_node_failures(&self.state, &ended));
        for job in &ended {
            let row = EndedRow::new(job, None).unwrap().encode_to_vec();
            let read = EndedRow::decode(&row[..]).unwrap().into_job(None).unwrap();
            assert_eq!(format!("{read:?}"), format!("{job:?}"), "the history would change a job");
        }
        for job in ended.iter().filter(|job| job.is_imported()) {
            self.imported.entry(job.id()).or_default().push(Arc::new(job.clone()));
        }
        self.ended.extend(ended.into_iter().map(|job| (job.id(), job)));
        for events in [mail, asked, followed].into_iter().filter(|events| !events.is_empty()) {
            self.apply(events);
        }
    }

    pub fn wait(&mut self, seconds: u64) {
        self.state.advance(self.state.now() + Duration::from_secs(seconds));
        self.happen(Vec::new());
    }

    #[track_caller]
    pub fn submit(&mut self, words: &str) -> JobId {
        self.submit_as(OWNER, words)
    }

    #[track_caller]
    pub fn submit_as(&mut self, uid: u32, words: &str) -> JobId {
        match self.ask(uid, submit(words)) {
            Ok(reply::Result::Submitted(submitted)) => JobId(submitted.job),
            other => panic!("{words}: {other:?}"),
        }
    }

    pub fn cancel(&mut self, uid: u32, job: JobId) -> Result<(), Code> {
        self.ask(uid, Action::Cancel(Cancel { filter: only(job), ..Cancel::default() })).map(drop)
    }

    pub fn update(
        &mut self,
        uid: u32,
        filter: Option<JobFilter>,
        field: job_change::Field,
    ) -> Result<(), Code> {
        let changes = vec![JobChange { field: Some(field) }];
        self.ask(uid, Action::UpdateJobs(UpdateJobs { filter, changes, after: 0 })).map(drop)
    }

    /// The live job that holds a task.
    pub fn task(&self, array: JobId, index: u32) -> JobId {
        let holds = |job: &Job| {
            job.submitted_id() == array && job.part.as_ref().unwrap().tasks.contains(index)
        };
        self.state.jobs(..).find(|job| holds(job)).unwrap().id()
    }

    pub fn tasks(&self, array: JobId, state: JobState) -> String {
        let mut tasks = TaskSet::default();
        for job in
            self.state.jobs(..).filter(|job| (job.submitted_id(), job.state()) == (array, state))
        {
            tasks.add(&job.part.as_ref().unwrap().tasks);
        }
        array::format(&tasks)
    }

    pub fn set_nodes(&mut self, nodes: &str, change: update_nodes::Change) {
        let update = UpdateNodes {
            nodes: nodes.into(),
            change: change.into(),
            reason: "test".into(),
            ..<_>::default()
        };
        self.ask(ROOT, Action::UpdateNodes(update)).unwrap();
    }

    pub fn unit(&self, job: JobId, step: Option<u32>) -> Unit {
        Unit { attempt: self.state.job(job).unwrap().attempt, step: step.map(StepId) }
    }

    pub fn report(&mut self, node: &str, unit: Unit, outcome: Outcome) {
        self.happen(decide::ended(&self.state, node, unit, outcome));
    }

    /// Has every node report that its part of the job ended with this outcome.
    pub fn finish(&mut self, job: JobId, outcome: Outcome) {
        let unit = self.unit(job, None);
        for share in self.view(job).allocation.unwrap().shares {
            self.report(&share.node, unit, outcome.clone());
        }
    }

    pub fn finish_expired(&mut self) {
        let now = self.state.now();
        let expired =
            self.state.jobs(..).filter(|job| job.expiry(now).is_some_and(|expiry| expiry <= now));
        for job in Vec::from_iter(expired.map(|job| job.id())) {
            self.finish(job, exited(0));
        }
    }

    pub fn soft_state(&self) -> SoftState {
        let heard = NodePresence { attending: true, responding: true, vitals: None };
        let presence =
            self.state.config().nodes.iter().map(|node| (node.name.clone(), heard)).collect();
        SoftState { presence, ..SoftState::default() }
    }

    pub fn view(&self, id: JobId) -> JobView {
        let job = self.state.job(id).map(|job| &**job).unwrap_or_else(|| &self.ended[&id]);
        ViewBuilder::new(&self.state, &self.soft_state(), self.state.now())
            .job(job, StepSelection::All)
    }

    /// What `muster why` would say of a pending job, on one line.
    pub fn why(&self, id: JobId) -> String {
        let state = &self.state;
        let root = user(ROOT);
        let soft_state = self.soft_state().replanned(state, state.now(), Some(id));
        let viewer = ViewBuilder::new(state, &soft_state, state.now());
        let why = viewer.explain(state.job(id).unwrap(), &PrivacyFilter::new(state, state, &root));
        let jobs = |name, jobs: Option<explanation::Jobs>| {
            jobs.map(|it| format!("[{name} {}]", it.ids.join(" ")))
        };
        let lists = jobs("way", why.in_the_way).into_iter().chain(jobs("ahead", why.ahead));
        Vec::from_iter(why.causes.into_iter().chain(lists).chain(why.alternatives)).join(" ")
    }

    /// The reason if the job waits, its nodes if it runs, and otherwise its state.
    pub fn status(&self, job: JobId) -> String {
        let view = self.view(job);
        match view.state() {
            JobState::Pending => view.reason,
            JobState::Running => {
                hostlist::fold(view.allocation.unwrap().shares.iter().map(|share| &share.node))
            }
            state => format!("{state:?}"),
        }
    }

    pub fn statuses<const N: usize>(&self, jobs: [JobId; N]) -> [String; N] {
        jobs.map(|job| self.status(job))
    }
}

/// Each share as `NODE:TASKS,CPUS,MEMORY,GPUS`.
pub fn shape<'a>(shares: impl IntoIterator<Item = &'a Share>) -> String {
    let show = |share: &Share| {
        format!(
            "{}:{},{},{},{}",
            share.node,
            share.tasks,
            share.cpus.len(),
            share.memory_mib,
            share.gpus.len()
        )
    };
    shares.into_iter().map(show).collect::<Vec<_>>().join(" ")
}
