//! Jobs and steps with `--no-kill`, which run on when they lose a node.

use muster_core::decide;
use muster_core::facts::Payer;
use muster_core::sessions::NodeSessions;
use muster_proto::v1::limit::Kind::GrpTres;
use muster_proto::v1::update_nodes::Change;
use muster_slurm::shrink;
use muster_slurm::syntax::hostlist;
use muster_slurm::tres::METERED_SECOND;
use muster_slurm::units::JobId;

use super::steps::start;
use crate::accounting::directory::*;
use crate::world::*;

/// Each of the job's records in accounting, as `STATE NODES START-END STEPS`.
fn records(world: &World, job: JobId) -> Vec<String> {
    let view = world.view(job);
    let show = |record: &JobView| {
        let shares = &record.allocation.as_ref().unwrap().shares;
        let nodes = hostlist::fold(shares.iter().map(|share| &share.node));
        let end = record.end_ms.map_or(String::new(), |ms| (ms / 1000).to_string());
        let steps = Vec::from_iter(record.steps.iter().map(StepView::state));
        format!("{:?} {nodes} {}-{end} {steps:?}", record.state(), record.start_ms() / 1000)
    };
    let mut records = Vec::from_iter(shrink::records(&view).map(|record| show(&record)));
    records.reverse();
    records
}

#[test]
fn a_job_runs_on_until_it_has_no_node_and_has_a_record_for_each_size() {
    let mut world = World::new();
    let job = world.submit("N=4 no-kill no-requeue");
    start(&mut world, job, "N=1").unwrap();
    world.wait(10);
    world.set_nodes("n2", Change::Down);
    world.happen(decide::set_down_silent(&world.state, "g1"));
    assert_eq!(world.status(job), "n1,g2");
    assert_eq!(start(&mut world, job, "w=n2").err(), Some(Code::NoSuchNodes));
    assert_eq!(start(&mut world, job, "N=3").err(), Some(Code::InvalidNodeCount));
    world.wait(10);
    assert_eq!(start(&mut world, job, "overlap").unwrap().nodes, "n1,g2");
    world.wait(10);
    world.set_nodes("n1", Change::Down);
    assert_eq!(world.status(job), "g2");
    assert_eq!(world.state.job(job).unwrap().running().unwrap().host(), "n1");
    world.wait(10);
    world.set_nodes("g2", Change::Down);
    let expected = [
        "Resizing n[1-2],g[1-2] 0-10 [Resizing]",
        "Resizing n1,g2 10-30 [Resizing]",
        "NodeFail g2 30-40 []",
    ];
    assert_eq!(records(&world, job), expected);
}

#[test]
fn only_a_step_with_the_option_outlives_its_node() {
    let mut world = World::new();
    let job = world.submit("N=2 no-kill");
    for words in ["overlap", "overlap no-kill", "overlap w=n2 no-kill", "overlap w=n1"] {
        start(&mut world, job, words).unwrap();
    }
    // The node itself reports the loss of the job's part, before that of any step's.
    world.report("n2", world.unit(job, None), ended_as(outcome::Kind::Lost));
    let steps = |world: &World| {
        let show = |it: StepView| (it.state(), it.stop.is_some(), it.lost_nodes.join(","));
        Vec::from_iter(world.view(job).steps.into_iter().map(show))
    };
    let expected = [
        (JobState::Running, true, String::new()),
        (JobState::Running, false, "n2".into()),
        (JobState::NodeFail, false, String::new()),
        (JobState::Running, false, String::new()),
    ];
    assert_eq!(steps(&world), expected);
    for step in [0, 1, 3] {
        world.report("n1", world.unit(job, Some(step)), exited(0));
    }
    assert_eq!(steps(&world)[1], (JobState::NodeFail, false, "n2".into()));
    world.finish(job, exited(0));
    assert_eq!(world.status(job), "Completed");
}

#[test]
fn a_part_that_never_ran_or_a_step_alone_outlives_nothing() {
    let mut world = World::new();
    let job = world.submit("N=2 no-kill");
    world.report("n2", world.unit(job, None), ended_as(outcome::Kind::PrologFailed));
    assert_eq!(world.status(job), "Completing");

    let job = world.submit("w=g[1-2]");
    start(&mut world, job, "no-kill").unwrap();
    world.set_nodes("g2", Change::Down);
    assert_eq!(world.status(job), "Completing");
}

#[test]
fn a_lost_node_stops_counting_for_usage_and_limits() {
    let mut world = World::with("AccountingStorageEnforce=limits,qos");
    let limits = [limit(GrpTres, "cpu", 8)];
    world.edit(ROOT, [account("lab", "root", 1, &limits), member(OWNER, "lab", 1, &[])]).unwrap();
    let job = world.submit("w=g[1-2] c=4 gpu=1 no-kill");
    let other = world.submit("c=4");
    assert_eq!(world.status(other), "AssocGrpCpuLimit");
    world.cancel(OWNER, other).unwrap();
    world.wait(10);
    world.set_nodes("g2", Change::Down);
    world.wait(5);
    let charge = world.view(job).allocation.unwrap().charge.unwrap();
    assert_eq!((charge.billing_millionths, charge.named["gres/gpu"]), (4_000_000, 1));
    let used = world.state.meters().used(&Payer::Qos("normal".into()), world.state.now());
    assert_eq!(used.get("cpu") / METERED_SECOND, 8 * 10 + 4 * 5);
    let other = world.submit("c=4");
    assert_eq!(world.status(other), "n1");
}

#[test]
fn a_lost_node_is_under_a_lease_and_kills_what_is_left_before_it_takes_jobs() {
    let mut world = World::new();
    let job = world.submit("N=2 no-kill attended");
    let unit = world.unit(job, None);
    let mut sessions = NodeSessions::default();
    sessions.expect(&world.state);
    sessions.open(&world.state, "n2", [unit].into_iter());
    let vitals = Vitals { uptime_ms: 7, ..Vitals::default() };
    let lease = sessions.renew(&world.state, "n2", vitals).unwrap().order;
    assert!(matches!(lease, order::Kind::Lease(grant) if grant.requeue[&job.0]));

    world.happen(decide::set_down_silent(&world.state, "n2"));
    let orders = sessions.open(&world.state, "n2", [unit].into_iter());
    let [order::Kind::Stop(StopOrder { stop: Some(stop), .. })] =
        &Vec::from_iter(orders.into_iter().map(|it| it.order))[..]
    else {
        panic!("the node is not told to stop the job")
    };
    assert_eq!(stop.cause(), stop::Cause::Superseded);
    assert!(!sessions.is_ready("n2") && sessions.renew(&world.state, "n2", vitals).is_none());
    world.report("n2", unit, exited(0));
    assert_eq!(world.status(job), "n1");
}

#[test]
fn both_options_wait_for_the_upgrade() {
    for (words, field) in [("no-kill", "JobSpec.no_kill"), ("expedite", "JobSpec.expedite")] {
        let refusal =
            decide::require(&Command { action: Some(submit(words)), ..<_>::default() }, 1);
        let expected = format!("{field} needs format 2; an administrator can run `muster upgrade`");
        assert_eq!(refusal.unwrap_err().detail, expected);
    }
}
