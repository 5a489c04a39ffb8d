//! `muster suspects --touched`: every attempt that ran on some nodes, or on one GPU.

use std::collections::BTreeSet;

use jiff::tz::TimeZone;
use muster_client::ClusterConnection;
use muster_client::console::Exit;
use muster_commands::queries::refusals::granted;
use muster_commands::table::{CellValue, MemoryUnits};
use muster_commands::views::job::DisplayedJob;
use muster_core::suspects::USUAL_SPAN;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{
    Answer, ClusterQuery, HistoryQuery, JobFilter, JobState, Share, TouchedJob,
};
use muster_slurm::shrink::lost_shares;
use muster_slurm::syntax::{counted, hostlist, moment, number};
use muster_slurm::units::Time;

use super::aligned;
use crate::describe;

#[derive(Clone)]
pub struct Hardware {
    nodes: BTreeSet<String>,
    gpu: Option<u32>,
}

impl Hardware {
    pub fn parse(text: &str) -> Result<Self, String> {
        const EXPECTED: &str = "expected nodes such as n[1-4], or a GPU such as n1:gpu0";
        let (nodes, gpu) = match text.split_once(':') {
            Some((nodes, gpu)) => {
                (nodes, Some(gpu.strip_prefix("gpu").and_then(number).ok_or(EXPECTED)?))
            }
            None => (text, None),
        };
        let nodes =
            BTreeSet::from_iter(hostlist::expand(nodes).map_err(|cause| cause.to_string())?);
        if nodes.is_empty() { Err(EXPECTED.into()) } else { Ok(Self { nodes, gpu }) }
    }

    /// The record of an imported job does not say which GPUs it had.
    fn is_in(&self, job: &DisplayedJob, share: &Share) -> bool {
        let is_held =
            |gpu| job.view.imported || share.gpus.contains(&gpu) || share.shared_gpu == Some(gpu);
        self.nodes.contains(&share.node) && self.gpu.is_none_or(is_held)
    }

    /// Refuses a name or a GPU that neither the cluster nor any of the jobs has. An empty list for a mistyped
    /// name would clear every result.
    fn check(&self, cluster: &Answer, jobs: &[DisplayedJob]) -> Result<(), Exit> {
        let configured = cluster.config.iter().flat_map(|config| &config.nodes);
        let gpus = configured
            .map(|node| (&node.name, node.gpus.iter().map(|group| group.count).sum::<u32>()));
        let known = gpus.filter(|(_, count)| self.gpu.is_none_or(|gpu| gpu < *count));
        let used = jobs
            .iter()
            .flat_map(|job| shares_since(job, i64::MIN).filter(|it| self.is_in(job, it)));
        let known = BTreeSet::from_iter(known.map(|it| it.0).chain(used.map(|share| &share.node)));
        match (self.nodes.iter().find(|node| !known.contains(node)), self.gpu) {
            (None, _) => Ok(()),
            (Some(node), None) => Err(Exit::error(format_args!("there is no node {node}"))),
            (Some(node), Some(gpu)) => {
                Err(Exit::error(format_args!("there is no GPU {gpu} on {node}")))
            }
        }
    }
}

/// The shares that an attempt has, and those that it has lost since this time.
fn shares_since<'a>(job: &DisplayedJob<'a>, since_ms: i64) -> impl Iterator<Item = &'a Share> {
    let losses = job.view.losses.iter().filter(move |loss| loss.at_ms >= since_ms);
    job.shares().iter().chain(losses.flat_map(lost_shares))
}

/// The completed attempts come first, since nothing else shows that they may be wrong. Those that still run
/// are next.
pub async fn read(
    connection: &mut ClusterConnection,
    hardware: &Hardware,
    since_ms: Option<i64>,
    until_ms: Option<i64>,
) -> Result<Vec<TouchedJob>, Exit> {
    let cluster = granted(connection.read(Subject::Cluster(ClusterQuery::default())).await?)?;
    let usual = Time(until_ms.unwrap_or(cluster.now_ms)) - USUAL_SPAN;
    let since_ms = since_ms.unwrap_or(usual.0);
    let filter = JobFilter {
        nodes: hostlist::fold(&hardware.nodes),
        states: vec![JobState::Running.into()],
        ..JobFilter::default()
    };
    let query = HistoryQuery {
        filter: Some(filter),
        since_ms: Some(since_ms),
        until_ms,
        every_attempt: true,
        ..HistoryQuery::default()
    };
    let answer = granted(connection.read(Subject::History(query)).await?)?;
    let mut jobs = Vec::from_iter(DisplayedJob::all(&answer, MemoryUnits::default()));
    hardware.check(&cluster, &jobs)?;
    jobs.retain(|job| shares_since(job, since_ms).any(|share| hardware.is_in(job, share)));
    jobs.sort_by_key(|job| {
        (job.view.state() != JobState::Completed, job.view.end_ms.is_some(), job.view.start_ms)
    });
    let row = |job: &DisplayedJob| TouchedJob {
        job: job.name(),
        attempt: job.view.attempt,
        user: job.user().plain(),
        name: job.spec.name.clone(),
        state: describe::state(job.view.state()).into(),
        start_ms: job.view.start_ms.unwrap_or_default(),
        end_ms: job.view.end_ms,
        nodes: CellValue::hosts(shares_since(job, i64::MIN).map(|share| &share.node)).plain(),
    };
    Ok(jobs.iter().map(row).collect())
}

pub fn text(jobs: &[TouchedJob]) -> String {
    if jobs.is_empty() {
        return "No job ran there in that time.\n".into();
    }
    let zone = TimeZone::system();
    let time = |time_ms| moment::format(Time(time_ms), &zone);
    let rows = jobs.iter().cloned().map(|job| {
        let (start, end) = (time(job.start_ms), job.end_ms.map_or("-".into(), time));
        vec![job.job, job.attempt.to_string(), job.user, job.state, start, end, job.nodes, job.name]
    });
    let headings = ["Job", ">Attempt", "User", "State", "Start", "End", "Nodes", "Name"];
    let completed = jobs.iter().filter(|job| job.state == describe::state(JobState::Completed));
    let attempts = counted(jobs.len() as u64, "attempt");
    format!(
        "{}\n{attempts} ran there, of which {} completed.\n",
        aligned(&headings, rows),
        completed.count()
    )
}
