//! Runs a month through the real scheduler's passes, with the leader's own look for suspects once a day.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use muster_core::decide;
use muster_core::facts::Job;
use muster_core::policy::privacy::PrivacyFilter;
use muster_core::suspects::Evidence;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{
    BatchId, GpuRequest, JobSpec, Outcome, Payload, Resources, Submit, User, outcome,
};
use muster_slurm::units::{Attempt, JobId, Time};

use super::month::{GPUS, Month, MonthJob, PARTITIONS, node_name};
use crate::offline_leader::{EPOCH, OfflineLeader};

/// The value of `SuspectAvoidWidth`.
pub const WIDE: u32 = 4;
const TICK_S: u32 = 120;
const LOOK_S: u32 = 24 * 3600;

/// What became of the wide jobs.
#[derive(Default)]
pub struct Outcomes {
    pub ended: usize,
    /// Those that would have succeeded on sound nodes.
    pub victims: usize,
    pub waited_s: u64,
}

struct Cluster<'a> {
    leader: OfflineLeader,
    month: &'a Month,
    /// The jobs of each submission that have yet to start.
    waiting: BTreeMap<JobId, &'a [MonthJob]>,
    /// Each running attempt by its end, with its nodes and whether it fails.
    running: BTreeMap<(u32, Attempt), (Vec<String>, bool)>,
    history: Vec<Job>,
}

fn time(seconds: u32) -> Time {
    Time(EPOCH.0 + i64::from(seconds) * 1000)
}

impl Outcomes {
    pub fn add(&mut self, month: &Month, until_s: u32, avoids: bool) -> Result<()> {
        let [plain, gpu] = PARTITIONS.map(|nodes| format!("n[{}-{}]", nodes.start, nodes.end - 1));
        let conf = format!(
            "ClusterName=bench GresTypes=gpu SuspectAvoidWidth={}\n\
             NodeName={plain} CPUs=1\nNodeName={gpu} CPUs=1 Gres=gpu:{GPUS}\n\
             PartitionName=0 Nodes={plain} Default=YES\nPartitionName=1 Nodes={gpu}",
            if avoids { WIDE } else { 0 }
        );
        let (waiting, running, history) = Default::default();
        let mut cluster =
            Cluster { leader: OfflineLeader::new(&conf)?, month, waiting, running, history };
        let is_one_array =
            |one: &MonthJob, next: &MonthJob| one.array > 0 && one.array == next.array;
        let mut submissions = month.jobs.chunk_by(is_one_array).peekable();
        for now_s in (0..until_s).step_by(TICK_S as usize) {
            cluster.leader.state.advance(time(now_s));
            cluster.end_jobs(now_s);
            while let Some(jobs) = submissions.next_if(|jobs| jobs[0].submitted_s <= now_s) {
                cluster.submit(jobs)?;
            }
            if avoids && now_s.is_multiple_of(LOOK_S) {
                cluster.look_for_suspects();
            }
            for (job, is_victim) in cluster.start_jobs(now_s)? {
                if job.nodes >= WIDE && now_s + job.runs_s <= until_s {
                    self.ended += 1;
                    self.victims += usize::from(is_victim && !job.fails_anywhere);
                    self.waited_s += u64::from(now_s - job.submitted_s);
                }
            }
        }
        Ok(())
    }
}

impl<'a> Cluster<'a> {
    fn submit(&mut self, jobs: &'a [MonthJob]) -> Result<()> {
        let job = jobs[0];
        let resources = Resources {
            min_nodes: Some(job.nodes),
            max_nodes: Some(job.nodes),
            gpus: (job.partition == 1).then(|| GpuRequest { count: GPUS, ..<_>::default() }),
            required_nodes: job.pinned.map(node_name).unwrap_or_default(),
            ..Resources::default()
        };
        let spec = JobSpec {
            name: format!("program{}", job.program),
            partitions: vec![job.partition.to_string()],
            array: if job.array > 0 { format!("1-{}", jobs.len()) } else { String::new() },
            resources: Some(resources),
            ..JobSpec::default()
        };
        let user = User { uid: 1000 + job.user, name: format!("u{}", job.user), ..User::default() };
        self.waiting.insert(self.leader.state.next_job_id(), jobs);
        let payload = Some(Payload::default());
        self.leader.submit(user, Submit { spec: Some(spec), payload, ..Submit::default() })
    }

    /// Returns the jobs that start, each with whether a bad node fails it.
    fn start_jobs(&mut self, now_s: u32) -> Result<Vec<(MonthJob, bool)>> {
        self.leader.schedule();
        let batch = self.leader.finish(BatchId { term: 1, sequence: now_s.into() });
        let mut started = Vec::new();
        for event in batch.transactions.into_iter().flat_map(|transaction| transaction.events) {
            let Some(Kind::JobStarted(event)) = event.kind else { continue };
            let attempt = Attempt::from(event.attempt.unwrap_or_default());
            let live = self.leader.state.job(attempt.job).context("a started job is not live")?;
            let left = self.waiting.get_mut(&live.submitted_id());
            let job =
                *left.and_then(|left| left.split_off_first()).context("a job starts twice")?;
            let shares = event.allocation.into_iter().flat_map(|allocation| allocation.shares);
            let nodes = Vec::from_iter(shares.map(|share| share.node));
            let is_victim = self.month.is_victim(&job, |node| nodes.contains(&node_name(node)));
            self.running
                .insert((now_s + job.runs_s, attempt), (nodes, is_victim || job.fails_anywhere));
            started.push((job, is_victim));
        }
        Ok(started)
    }

    fn end_jobs(&mut self, now_s: u32) {
        while let Some(first) = self.running.first_entry().filter(|first| first.key().0 <= now_s) {
            let ((end_s, attempt), (nodes, fails)) = first.remove_entry();
            let outcome = Outcome {
                kind: outcome::Kind::Ran.into(),
                exit_code: fails.into(),
                end_ms: time(end_s).0,
                ..Outcome::default()
            };
            for node in nodes {
                let events =
                    decide::ended(&self.leader.state, &node, attempt.into(), outcome.clone());
                self.history.extend(self.leader.record(None, events));
            }
        }
    }

    fn look_for_suspects(&mut self) {
        let state = &self.leader.state;
        let mut evidence = Evidence::new(state, EPOCH, state.now());
        self.history.iter().for_each(|job| evidence.add_job(job));
        let report =
            evidence.report(&PrivacyFilter::new(state, state, &User::default()), |_| None, || {});
        let events = decide::suspects::act_on(state, &report.suspects, state.now());
        self.leader.record(None, events);
    }
}
