//! Helpers for writing scenarios. All the checkers also run on every scenario.

use std::sync::Arc;
use std::time::Duration;

use muster_chaos::check::log::LoggedJob;
use muster_chaos::sim::{self, NODES, ROOT, Script, Sim, named};
use muster_proto::v1::command::Action;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Cancel, ClusterQuery, NodeView, Resources, Submit};

pub const ALICE: u32 = 1001;

/// Plays a scenario on a few seeds, once every node is in session.
pub fn play(scenario: impl AsyncFn(&Arc<Sim>)) {
    for seed in 0..3 {
        let report = sim::run_scenario(seed, async |sim| {
            while !nodes(sim).await.iter().all(|node| node.attending) {}
            scenario(sim).await;
        });
        assert!(report.violation.is_none(), "{}{report}", report.timeline);
    }
}

pub fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub fn runs(seconds: u64) -> Script {
    Script { runs_ms: seconds * 1000, ..Script::default() }
}

pub fn anywhere(script: Script) -> Submit {
    sim::job(script, Resources::default())
}

pub fn whole(node: usize) -> Resources {
    Resources { required_nodes: NODES[node].into(), exclusive: true, ..Resources::default() }
}

pub async fn submit(sim: &Arc<Sim>, job: Submit) -> u64 {
    sim.submit(ALICE, job).await.expect("the job is accepted")
}

/// Submits a job, and waits until a node runs it.
pub async fn start(sim: &Arc<Sim>, job: Submit) -> u64 {
    let id = submit(sim, job).await;
    sim.until("the job starts", || sim.checker().has_started(id, 0)).await;
    id
}

pub async fn cancel(sim: &Arc<Sim>, id: u64) {
    let cancel = Cancel { filter: named([id]), ..Cancel::default() };
    sim.execute(ALICE, Action::Cancel(cancel)).await.unwrap();
}

pub fn logged_job(sim: &Sim, id: u64) -> LoggedJob {
    sim.checker().audit.jobs[&id].clone()
}

pub async fn ended(sim: &Sim, id: u64) -> LoggedJob {
    sim.until("the job ends", || logged_job(sim, id).has_ended()).await;
    logged_job(sim, id)
}

pub async fn nodes(sim: &Arc<Sim>) -> Vec<NodeView> {
    sim.read(ROOT, Subject::Cluster(ClusterQuery::default())).await.unwrap().nodes
}

pub async fn leader(sim: &Arc<Sim>) -> usize {
    nodes(sim).await;
    sim.leader().expect("a leader has just answered")
}

/// Commits at least this many entries.
pub async fn churn(sim: &Arc<Sim>, entries: u32) {
    for _ in 0..entries {
        sim.execute(ALICE, Action::Submit(anywhere(runs(0)))).await.unwrap();
    }
}
