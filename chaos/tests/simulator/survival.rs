//! Jobs that outlive a node which is cut off.

use muster_chaos::sim::{Fault, NODE_TIMEOUT, job};
use muster_proto::v1::{JobState, Resources, Submit};
use tokio::join;

use crate::stage::*;

fn on_two_nodes(seconds: u64) -> Submit {
    let required_nodes = "n[0-1]".into();
    job(runs(seconds), Resources { required_nodes, exclusive: true, ..Resources::default() })
}

#[test]
fn a_job_runs_on_while_its_part_on_the_lost_node_freezes_and_is_killed() {
    play(async |sim| {
        let mut wide = on_two_nodes(40);
        wide.spec.iter_mut().for_each(|spec| (spec.no_kill, spec.requeue) = (true, Some(false)));
        let id = start(sim, wide).await;
        sim.inject(Fault::AgentPause, 1, NODE_TIMEOUT * 2).await;
        let next = start(sim, job(runs(0), whole(1))).await;
        assert_eq!(ended(sim, next).await.state(), JobState::Completed);
        assert_eq!(Vec::from_iter(logged_job(sim, id).last().nodes()), ["n0"]);
        let job = ended(sim, id).await;
        assert_eq!((job.attempts.len(), job.state()), (1, JobState::Completed));
    });
}

#[test]
fn an_expedited_job_keeps_its_node_through_a_failover() {
    play(async |sim| {
        let mut wide = on_two_nodes(20);
        wide.spec.iter_mut().for_each(|spec| (spec.expedite, spec.nice) = (true, 100));
        let id = start(sim, wide).await;
        let other = submit(sim, job(runs(0), whole(0))).await;
        join!(biased; sim.inject(Fault::AgentPause, 1, NODE_TIMEOUT * 4), async {
            sim.until("it is expedited", || logged_job(sim, id).last().expedited.is_some()).await;
            sim.inject(Fault::Crash, leader(sim).await, seconds(1)).await;
        });
        let job = ended(sim, id).await;
        assert_eq!((job.attempts.len(), job.state()), (2, JobState::Completed));
        assert!(ended(sim, other).await.last().started_ms > job.last().started_ms);
    });
}
