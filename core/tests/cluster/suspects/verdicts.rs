//! What counts against a node or a GPU, and what does not.

use muster_core::decide;
use muster_slurm::units::JobId;

use super::{NODES, USERS, report_for, run, suspects, try_nodes};
use crate::world::*;

#[test]
fn a_node_that_fails_two_users_jobs_is_named_with_the_evidence() {
    let mut world = World::new();
    try_nodes(&mut world, &USERS[..2], &["n2"]);
    let report = report_for(&world, ROOT);
    let [found] = &report.suspects[..] else { panic!("{report:?}") };
    assert_eq!((&*found.node, found.jobs, found.failures, found.users), ("n2", 12, 12, 2));
    assert_eq!((report.jobs, found.expected_failures), (48, 0.0));
    let examples =
        Vec::from_iter(found.examples.iter().map(|it| format!("{} {}", it.job, it.user)));
    assert_eq!(examples, ["46 u1001", "22 u1000", "42 u1001", "18 u1000", "38 u1001"]);
}

#[test]
fn jobs_that_fail_everywhere_neither_make_a_suspect_nor_hide_one() {
    let mut world = World::new();
    try_nodes(&mut world, &[2000, 2001, 2002], &NODES);
    for uid in [2000, 2001, 2002].repeat(10) {
        run(&mut world, uid, "w=n1", true);
    }
    try_nodes(&mut world, &USERS, &[]);
    assert_eq!(suspects(&world), "");
    try_nodes(&mut world, &USERS, &["g2"]);
    assert_eq!(suspects(&world), "g2");
}

#[test]
fn one_user_can_neither_make_a_suspect_nor_clear_one() {
    let mut world = World::new();
    try_nodes(&mut world, &USERS, &["g2"]);
    run(&mut world, USERS[0], "w=n1 J=unlucky", true);
    try_nodes(&mut world, &[2000; 4], &["n1"]);
    assert_eq!(suspects(&world), "g2");
}

#[test]
fn the_buggy_arrays_of_several_users_are_not_held_against_the_node_that_got_them() {
    let mut world = World::new();
    for uid in USERS {
        try_nodes(&mut world, &[uid], &[]);
        let array = world.submit_as(uid, "a=0-19%1");
        (0..20).for_each(|task| world.finish(world.task(array, task), exited(1)));
    }
    assert_eq!(suspects(&world), "");
}

#[test]
fn a_wide_jobs_failure_is_not_held_against_the_neighbours_of_a_bad_node() {
    let mut world = World::new();
    let run_pairs = |world: &mut World, pairs: &[&str]| {
        for (uid, pair) in USERS.iter().flat_map(|uid| pairs.iter().map(move |pair| (uid, pair))) {
            run(world, *uid, &format!("w={pair}"), pair.contains("n2"));
        }
    };
    run_pairs(&mut world, &["n1,n2", "g1,g2"].repeat(15));
    assert_eq!((&*suspects(&world), &*report_for(&world, ROOT).entangled), ("", "n[1-2]"));
    run_pairs(&mut world, &["n1,g1", "n2,g2"].repeat(3));
    assert_eq!((&*suspects(&world), &*report_for(&world, ROOT).entangled), ("n2", ""));

    // The failures that a repaired node caused do not pass to its neighbours.
    world.set_nodes("n2", update_nodes::Change::Drain);
    world.set_nodes("n2", update_nodes::Change::Resume);
    assert_eq!((&*suspects(&world), &*report_for(&world, ROOT).entangled), ("", ""));
}

#[test]
fn a_new_fault_is_found_behind_a_long_good_record() {
    let mut world = World::new();
    for uid in USERS {
        for (turn, node) in NODES.repeat(16).into_iter().enumerate() {
            run(&mut world, uid, &format!("w={node}"), node != "n1" && turn % 8 < 4);
        }
    }
    world.wait(10 * 86_400);
    try_nodes(&mut world, &USERS, &["n1"]);
    let [found] = &report_for(&world, ROOT).suspects[..] else { panic!("{}", suspects(&world)) };
    assert_eq!((&*found.node, found.jobs, found.failures), ("n1", 18, 18));
}

fn crash(world: &mut World, node: &str) {
    world.wait(1);
    world.happen(decide::set_down_silent(&world.state, node));
    for job in Vec::from_iter(world.state.running().map(|job| job.id())) {
        world.finish(job, exited(0));
    }
    world.happen(decide::return_to_service(&world.state, node));
}

#[test]
fn one_crash_makes_no_suspect_and_many_name_the_node_that_was_lost() {
    let mut world =
        World::with("NodeName=big CPUs=64 RealMemory=9000\nNodeName=m[1-8] CPUs=1 RealMemory=99");
    for uid in 2000..2012 {
        for node in NODES {
            run(&mut world, uid, &format!("w={node}"), false);
        }
        world.submit_as(uid, "w=big no-requeue J=last");
    }
    crash(&mut world, "big");
    assert_eq!(suspects(&world), "");
    for uid in USERS.repeat(4) {
        world.submit_as(uid, "w=m[1-8] no-requeue");
        crash(&mut world, "m3");
    }
    assert_eq!(suspects(&world), "m3");
}

#[test]
fn a_node_that_jobs_outlive_is_named_although_they_complete() {
    let mut world = World::new();
    for uid in USERS.repeat(5) {
        let job = world.submit_as(uid, "N=4 no-kill");
        crash(&mut world, "g1");
        assert_eq!(world.status(job), "Completed");
    }
    assert_eq!(suspects(&world), "g1");
}

#[test]
fn a_bad_gpu_is_named_and_not_its_node() {
    let mut world = World::new();
    for uid in USERS.repeat(6) {
        let jobs = [(); 4].map(|()| world.submit_as(uid, "gpu=1"));
        for job in jobs {
            let share = &world.view(job).allocation.unwrap().shares[0];
            world.finish(job, exited((share.node == "g2" && share.gpus == [1]).into()));
        }
    }
    assert_eq!(suspects(&world), "g2:1");
}

/// Jobs that have every GPU fail, and `node` reports this Xid on its first GPU for each.
fn fail_with_xid(world: &mut World, node: &str, xid: u32) {
    for uid in USERS.repeat(5) {
        let JobId(job) = run(world, uid, "N=2 gpu=2", true);
        let (attempt, time_ms) = (Some(AttemptId { job, attempt: 0 }), world.state.now().0);
        let error = GpuError { gpu: Some(0), xid, attempt, time_ms, ..GpuError::default() };
        world.happen(decide::gpu_error(&world.state, node, error));
        world.wait(60);
    }
}

#[test]
fn a_hardware_xid_shows_which_gpu_failed_a_wide_job() {
    for (node, xid, named) in [("g2", 79, "g2:0"), ("g2", 31, ""), ("n1", 79, "")] {
        let mut world = World::new();
        fail_with_xid(&mut world, node, xid);
        assert_eq!(suspects(&world), named, "Xid {xid} from {node}");
    }
}

#[test]
fn private_data_hides_other_users_jobs_and_the_errors() {
    let mut world = World::with("PrivateData=jobs");
    fail_with_xid(&mut world, "g1", 48);
    let [whole, own] = [ROOT, USERS[1]].map(|uid| report_for(&world, uid).suspects.remove(0));
    assert_eq!(whole.xids, [SuspectXid { gpu: Some(0), xid: 48, count: 15 }]);
    assert!(own.xids.is_empty() && own.failures == 15);
    assert_eq!(Vec::from_iter(own.examples.iter().map(|it| &*it.user)), ["u1001"; 5]);
}
