//! Which nodes and GPUs become suspects, and what the leader then does.

mod actions;
mod verdicts;

use std::sync::Arc;

use muster_core::policy::privacy::PrivacyFilter;
use muster_core::suspects::Evidence;
use muster_proto::v1::event::Kind;
use muster_slurm::units::{Attempt, JobId, Time};

use crate::world::*;

const NODES: [&str; 4] = ["n1", "n2", "g1", "g2"];
const USERS: [u32; 3] = [OWNER, OWNER + 1, OWNER + 2];

/// Runs a job to its end, a second later.
fn run(world: &mut World, uid: u32, words: &str, fails: bool) -> JobId {
    let job = world.submit_as(uid, words);
    world.wait(1);
    world.finish(job, Outcome { end_ms: world.state.now().0, ..exited(fails.into()) });
    job
}

/// Each user runs six jobs on each node, which fail on the `bad` ones.
fn try_nodes(world: &mut World, users: &[u32], bad: &[&str]) {
    for uid in users {
        for node in NODES.repeat(6) {
            run(world, *uid, &format!("w={node}"), bad.contains(&node));
        }
    }
}

fn report_for(world: &World, uid: u32) -> SuspectReport {
    let (state, reader) = (&world.state, user(uid));
    let mut evidence = Evidence::new(state, Time(0), state.now());
    for logged in &world.log {
        if let Some(Kind::GpuError(error)) = logged.event.as_ref().and_then(|it| it.kind.as_ref()) {
            evidence.add_error(Time(logged.time_ms), error);
        }
    }
    world.ended.values().for_each(|job| evidence.add_job(job));
    let find = |attempt: Attempt| world.ended.get(&attempt.job).cloned().map(Arc::new);
    evidence.report(&PrivacyFilter::new(state, state, &reader), find, || {})
}

/// Such as `g1:0 n2`, for a GPU and a node.
fn suspects(world: &World) -> String {
    let name = |it: Suspect| it.gpu.map_or(it.node.clone(), |gpu| format!("{}:{gpu}", it.node));
    let mut names = Vec::from_iter(report_for(world, ROOT).suspects.into_iter().map(name));
    names.sort();
    names.join(" ")
}
