//! Asks the nodes of a running job what it has used so far.

use futures_util::{StreamExt, TryStreamExt, stream};
use muster_client::{AgentStub, ClusterConnection};
use muster_proto::v1::{GpuUsage, JobView, LiveUsage, Outcome, StepView};
use muster_slurm::curves;
use muster_slurm::units::Time;

use crate::accounting::row::combined_usage;
use crate::queries;
use crate::views::job::DisplayedJob;
use crate::views::step::DisplayedStep;

/// How many nodes are asked at a time.
const FAN_OUT: usize = 32;

/// The job's record as if it ended now, or why that is not known. A job or step that runs on N nodes
/// has N parts, and at most `most_parts` are asked.
pub async fn so_far(
    connection: &ClusterConnection,
    job: DisplayedJob<'_>,
    most_parts: usize,
) -> Result<JobView, String> {
    let parts = parts(job);
    if parts.len() > most_parts {
        return Err("the job is too wide to be measured here; use seff".into());
    }
    let stub = connection.reconnecting_stub();
    let mut calls = Vec::new();
    for (step, node) in parts {
        calls.push(ask(stub.clone(), step, node));
    }
    let answers: Vec<_> = stream::iter(calls).buffered(FAN_OUT).try_collect().await?;
    match answers.first() {
        Some((_, Some(_))) => Ok(with_usage(job, &answers)),
        _ => Err("the job is ending".into()),
    }
}

/// The job's own part on its first node comes first, and the parts of one step are together.
fn parts(job: DisplayedJob<'_>) -> Vec<(DisplayedStep<'_>, &str)> {
    let shares = job.shares().iter().enumerate();
    let own = shares.filter(|(place, share)| *place == 0 || !share.gpus.is_empty());
    let own = own.map(|(_, share)| (DisplayedStep { job, view: None }, &*share.node));
    let of_steps = DisplayedStep::running(job)
        .flat_map(|step| step.nodes_left().map(move |(node, _)| (step, node)));
    own.chain(of_steps).collect()
}

/// The id of the step, if any, and its usage on one node unless it has ended there.
type PartUsage = (Option<u32>, Option<LiveUsage>);

async fn ask(stub: AgentStub, step: DisplayedStep<'_>, node: &str) -> Result<PartUsage, String> {
    match queries::measure(stub, node, step).await {
        Ok(usage) => Ok((step.view.map(|view| view.id), usage)),
        Err(cause) => Err(format!("cannot measure the job on {node}: {cause}")),
    }
}

fn with_usage(job: DisplayedJob, answers: &[PartUsage]) -> JobView {
    let mut view = JobView { end_ms: Some(job.now_ms), ..job.view.clone() };
    for parts in answers.chunk_by(|a, b| a.0 == b.0) {
        let outcome = Some(sum(&Vec::from_iter(parts.iter().flat_map(|part| &part.1))));
        match view.steps.binary_search_by_key(&parts[0].0, |step| Some(step.id)) {
            Ok(place) => {
                let step = &mut view.steps[place];
                *step = StepView { outcome, end_ms: view.end_ms, ..std::mem::take(step) };
            }
            Err(_) => view.outcome = outcome,
        }
    }
    if let Some((outcome, start_ms)) = view.outcome.as_mut().zip(view.start_ms) {
        curves::add_steps(outcome, Time(start_ms), &Vec::from_iter(&view.steps));
    }
    view
}

fn sum(nodes: &[&LiveUsage]) -> Outcome {
    let usages = || nodes.iter().filter_map(|node| node.usage);
    let gpus = usages().filter_map(|usage| usage.gpus).reduce(|sum, more| GpuUsage {
        busy_ms: sum.busy_ms.saturating_add(more.busy_ms),
        peak_memory_bytes: sum.peak_memory_bytes.max(more.peak_memory_bytes),
    });
    let mut usage = usages().reduce(combined_usage).unwrap_or_default();
    usage.gpus = gpus;
    let sound = nodes.iter().flat_map(|node| &node.curves).filter(|it| curves::is_sound(it));
    let curves = curves::of_nodes(sound).map(Box::new);
    Outcome { usage: Some(usage), curves, ..Outcome::default() }
}
