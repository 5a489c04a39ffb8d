//! Reads from the history what speaks for and against each node, and reports the suspects.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;
use std::time::Duration;

use muster_proto::v1::outcome::Kind as Ending;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::suspect::Treatment;
use muster_proto::v1::{
    GpuError, JobState, Share, Suspect, SuspectExample, SuspectReport, SuspectXid,
};
use muster_slurm::shrink::lost_shares;
use muster_slurm::syntax::hostlist;
use muster_slurm::units::{Attempt, JobId, Time};
use muster_slurm::xid::is_a_fault;

use super::figures::figures;
use super::sample::{Failure, Place, Run, RunClass, Sample};
use super::search::{Finding, search};
use crate::facts::{Job, JobEnd, JobRun};
use crate::policy::privacy::PrivacyFilter;
use crate::state::State;

/// How far back the search looks, unless it is told otherwise.
pub const USUAL_SPAN: Duration = Duration::from_hours(30 * 24);
const EXAMPLES: usize = 5;
/// How many failures of a suspect are looked up to find examples that the reader may see.
const EXAMPLES_TRIED: usize = 100;
const XIDS_SHOWN: usize = 8;
/// The most attempts whose GPU errors are kept, and the most counts of errors on one node.
const MOST_FAULTY_ATTEMPTS: usize = 100_000;
const MOST_XID_COUNTS: usize = 256;
/// SIGILL, SIGABRT, SIGBUS, SIGFPE and SIGSEGV.
const CRASHES: [u32; 5] = [4, 6, 7, 8, 11];

/// A GPU's index, unless the node did not know it.
type GpuIndex = Option<u32>;

/// Call [`add_error`](Self::add_error) for each GPU error, then [`add_job`](Self::add_job) for each ended
/// attempt, and last [`report`](Self::report).
pub struct Evidence<'a> {
    state: &'a State,
    asked_since: Time,
    sample: Sample,
    /// The GPUs that had an error of the hardware or the driver, by the attempt that is said to have held them.
    faults: BTreeMap<Attempt, Vec<(String, GpuIndex)>>,
    /// For each node, how often each GPU raised each Xid.
    xids: BTreeMap<String, BTreeMap<(GpuIndex, u32), u64>>,
}

impl<'a> Evidence<'a> {
    pub fn new(state: &'a State, since: Time, until: Time) -> Self {
        let (faults, xids) = Default::default();
        Self { state, asked_since: since, sample: Sample::new(since, until), faults, xids }
    }

    pub fn footprint(&self) -> usize {
        self.sample.footprint()
    }

    pub fn add_error(&mut self, logged: Time, error: &GpuError) {
        if self.is_forgiven(&error.node, logged) {
            return;
        }
        let counts = self.xids.entry(error.node.clone()).or_default();
        if counts.len() < MOST_XID_COUNTS || counts.contains_key(&(error.gpu, error.xid)) {
            *counts.entry((error.gpu, error.xid)).or_default() += u64::from(error.count);
        }
        if let Some(attempt) = error.attempt.filter(|_| is_a_fault(error.xid))
            && self.faults.len() < MOST_FAULTY_ATTEMPTS
        {
            let gpus = self.faults.entry(attempt.into()).or_default();
            let gpu = (error.node.clone(), error.gpu);
            gpus.extend((!gpus.contains(&gpu)).then_some(gpu));
        }
    }

    /// An attempt that began on a node before its repair is left out whole, or its failure would fall on the
    /// other nodes.
    pub fn add_job(&mut self, job: &Job) {
        let Some((end, run)) = job.end().zip(job.run()) else { return };
        let lost = run.losses.iter().flat_map(|loss| lost_shares(loss));
        let shares = Vec::from_iter(run.allocation.shares.iter().chain(lost));
        let is_forgiven = |share: &&Share| self.is_forgiven(&share.node, run.started);
        if !self.state.has_seen(job) || shares.iter().any(is_forgiven) {
            return;
        }
        let Some(failure) = self.failure(job, end, run) else { return };
        let mut places = Vec::new();
        let mut gpu_count = 0;
        for share in &shares {
            let node = self.sample.node(&share.node);
            places.push(node);
            let gpus = share.gpus.iter().chain(&share.shared_gpu);
            gpu_count += gpus.clone().count();
            // Another scheduler's record says how many GPUs a job had, and not which.
            if !end.is_imported {
                places.extend(gpus.map(|gpu| self.sample.gpu(node, *gpu)));
            }
        }
        // Arrays that are sent to chosen nodes are a trial of those nodes, and are compared with each other.
        let names_nodes = job.spec.resources.as_ref().is_some_and(|asked| {
            !asked.required_nodes.is_empty() || !asked.excluded_nodes.is_empty()
        });
        let partition = number_of(&run.allocation.partition);
        self.sample.add(Run {
            attempt: job.attempt,
            class: RunClass::new(job.uid(), partition, shares.len(), gpu_count),
            program: number_of(job.labels.name()),
            array: job.part.as_ref().filter(|_| !names_nodes).map_or(JobId(0), |part| part.array),
            submitted: job.submitted,
            ended: end.at,
            places: places.into(),
            failure,
        });
    }

    /// `Some(None)` is a success. `None` is an end that says nothing of the nodes, such as a cancellation.
    fn failure(&mut self, job: &Job, end: &JobEnd, run: &JobRun) -> Option<Option<Box<Failure>>> {
        let losses = lost_nodes(end, run);
        let faults = self.faults.get(&job.attempt).into_iter().flatten();
        // A node may name any attempt that has ended, so its word counts only for its own share.
        let faults = Vec::from_iter(faults.filter_map(|(node, gpu)| {
            let share = &run.allocation.shares[run.place_of(node)?];
            gpu.is_none_or(|gpu| share.gpus.contains(&gpu)).then_some((node, *gpu))
        }));
        let (step_code, step_signal) = run.derived_exit();
        let has_failed = match end.state {
            _ if !losses.is_empty() => true,
            JobState::Failed | JobState::NodeFail => true,
            JobState::Completed => step_code != 0 || CRASHES.contains(&step_signal),
            // A job that has lost a GPU often hangs.
            JobState::Timeout if !faults.is_empty() => true,
            JobState::Requeued
                if end.stop.as_ref().is_none_or(|it| it.cause() == Cause::Finished) =>
            {
                end.outcome.as_ref().is_some_and(|it| (it.exit_code, it.signal) != (0, 0))
            }
            _ => return None,
        };
        Some(has_failed.then(|| {
            let mut blamed = Vec::from_iter(losses.keys().map(|node| self.sample.node(node)));
            for (node, gpu) in faults.into_iter().filter(|_| losses.is_empty()) {
                let node = self.sample.node(node);
                blamed.push(node);
                blamed.extend(gpu.map(|gpu| self.sample.gpu(node, gpu)));
            }
            blamed.sort();
            blamed.dedup();
            Box::new(Failure { blamed, lost: losses.into_values().min() })
        }))
    }

    fn is_forgiven(&self, node: &str, time: Time) -> bool {
        self.state.node(node).and_then(|known| known.repaired).is_some_and(|since| time < since)
    }

    /// `find` looks up an ended attempt, and `pause` is as for [`search`].
    pub fn report(
        mut self,
        privacy: &PrivacyFilter,
        find: impl Fn(Attempt) -> Option<Arc<Job>>,
        pause: impl Fn(),
    ) -> SuspectReport {
        let mut findings = search(&mut self.sample, pause);
        let sample = &self.sample;
        findings.suspects.sort_by(|a, b| {
            let name = |it: &Finding| (&sample.place(it.place).node, sample.place(it.place).gpu);
            a.chance.total_cmp(&b.chance).then_with(|| name(a).cmp(&name(b)))
        });
        let mut figures = figures(sample, &findings.suspects);
        let sees_errors = !privacy.hidden.jobs && !privacy.hidden.events;
        let suspects = findings.suspects.iter().map(|finding| {
            let place = sample.place(finding.place);
            let figures = figures.remove(&finding.place).unwrap_or_default();
            Suspect {
                node: place.node.clone(),
                gpu: place.gpu,
                since_ms: finding.since.0,
                jobs: figures.jobs,
                failures: figures.failures(),
                expected_failures: figures.expected_failures,
                users: figures.users(),
                chance: finding.chance,
                examples: (figures.examples().take(EXAMPLES_TRIED).filter_map(&find))
                    .filter(|job| privacy.sees_job(job))
                    .take(EXAMPLES)
                    .map(|job| example(&job))
                    .collect(),
                xids: if sees_errors { self.xids_of(place) } else { Vec::new() },
                treatment: self.treatment(&place.node).into(),
            }
        });
        let entangled = findings.entangled.iter().map(|id| sample.place(*id).node.clone());
        let mut entangled = Vec::from_iter(entangled);
        hostlist::sort(&mut entangled);
        SuspectReport {
            since_ms: sample.since.0,
            until_ms: sample.until.0,
            is_shortened: sample.since > self.asked_since,
            jobs: sample.runs.len() as u64,
            suspects: suspects.collect(),
            entangled: hostlist::fold(entangled),
        }
    }

    /// Those that point at a fault come first.
    fn xids_of(&self, place: &Place) -> Vec<SuspectXid> {
        let counts = self.xids.get(&place.node).into_iter().flatten();
        let own = counts.filter(|((gpu, _), _)| place.gpu.is_none() || *gpu == place.gpu);
        let mut xids =
            Vec::from_iter(own.map(|(&(gpu, xid), &count)| SuspectXid { gpu, xid, count }));
        xids.sort_by_key(|it| Reverse((is_a_fault(it.xid), it.count)));
        xids.truncate(XIDS_SHOWN);
        xids
    }

    fn treatment(&self, node: &str) -> Treatment {
        let state = self.state;
        if state.outage(node).is_some_and(|outage| outage.drained) {
            Treatment::Drained
        } else if state.config().suspect_avoid_width > 0 && state.suspects().contains(node) {
            Treatment::Avoided
        } else {
            Treatment::None
        }
    }
}

/// The nodes that failed under an attempt, each with when that was.
fn lost_nodes<'a>(end: &'a JobEnd, run: &'a JobRun) -> BTreeMap<&'a str, Time> {
    let stop = end.stop.as_ref().filter(|stop| stop.cause() == Cause::NodeLost);
    let is_alone = end.state == JobState::NodeFail && run.allocation.shares.len() == 1;
    let named = stop.map(|stop| &*stop.node).or(run.nodes().next().filter(|_| is_alone));
    let named = named.filter(|node| run.place_of(node).is_some()).map(|node| (node, end.at));
    let parts = run.progress.ended.iter().filter(|(_, outcome)| {
        matches!(outcome.kind(), Ending::Lost | Ending::NodeFault | Ending::PrologFailed)
    });
    let parts = parts.map(|(node, outcome)| (node.as_str(), Time(outcome.end_ms)));
    let outlived = run
        .losses
        .iter()
        .flat_map(|loss| lost_shares(loss).map(|share| (share.node.as_str(), Time(loss.at_ms))));
    named.into_iter().chain(parts).chain(outlived).collect()
}

/// The hasher's keys are fixed, so a name always has the same number.
fn number_of(name: &str) -> u32 {
    let mut hasher = DefaultHasher::new();
    hasher.write(name.as_bytes());
    hasher.finish() as u32
}

fn example(job: &Job) -> SuspectExample {
    let task = job.part.as_ref().and_then(|part| Some((part.array, part.tasks.only()?)));
    SuspectExample {
        job: task.map_or(job.id().to_string(), |(array, index)| format!("{array}_{index}")),
        user: job.owner.name.clone(),
    }
}
