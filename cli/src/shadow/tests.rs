//! Follows sightings that contradict each other, as those of a lagging or a rolled-back Slurm may.

use std::collections::BTreeSet;

use fastrand::Rng;
use muster_proto::v1::{
    Allocation, AttemptId, Hold, ImportedJob, JobSpec, JobState, Resources, Share, Tasks, User,
};
use muster_slurm::tasks::TaskSet;

use super::*;

const LOOK_MS: i64 = 4000;
/// Ids below this are of one array, whose own id is 1. The others are plain jobs.
const PLAIN: u64 = 6;

fn sighting(rng: &mut Rng, id: u64, now_ms: i64, is_accounted: bool) -> Sighting {
    use JobState::*;
    let live = [Pending, Pending, Running, Suspended, Completing];
    let ended = [Completed, Cancelled, Requeued, Preempted];
    let states = if is_accounted || rng.u8(..5) == 0 { &ended[..] } else { &live };
    let state = *rng.choice(states).unwrap();
    let has_run = state != Pending && (state != Cancelled || rng.bool());
    let mut times = [0; 3].map(|_| now_ms - 1000 * rng.i64(0..7));
    times.sort();
    let mut tasks = TaskSet::of(id as u32);
    if id == 1 && !has_run {
        (2..9).filter(|_| rng.bool()).for_each(|task| tasks.add(&TaskSet::of(task)));
    }
    let node = format!("n{}", rng.u8(1..4));
    let shares = vec![Share { node, cpus: vec![0, 1], ..Share::default() }];
    let partition = ["p", "gone"][rng.usize(..2)].to_owned();
    let resources = Some(Resources::default());
    let job = ImportedJob {
        attempt: Some(AttemptId { job: id, attempt: 0 }),
        owner: Some(User::default()),
        spec: Some(JobSpec { partitions: vec![partition.clone()], resources, ..<_>::default() }),
        tasks: (id < PLAIN).then(|| Tasks { array: 1, ranges: tasks.ranges() }),
        submit_ms: times[0],
        eligible_ms: rng.bool().then_some(times[1]),
        start_ms: has_run.then_some(times[1]),
        allocation: has_run.then_some(Allocation { partition, shares, charge: None }),
        end_ms: times[2],
        state: state.into(),
        ..ImportedJob::default()
    };
    let dependencies =
        ["afterok:1_*(unfulfilled)", "afterany:1_3", "afterok:7(failed)", "singleton", ""];
    let waits = state == Pending && id != 7 && id >= PLAIN;
    Sighting {
        job,
        is_accounted,
        hold: if state == Pending && rng.bool() { Hold::User } else { Hold::None },
        throttle: rng.u32(..3),
        dependency: rng.choice(dependencies).filter(|_| waits).unwrap_or_default().into(),
    }
}

#[test]
fn any_sightings_give_a_log_that_replays_and_keeps_no_job_that_slurm_has_lost() {
    for seed in 0..20 {
        let rng = &mut Rng::with_seed(seed);
        let folder = tempfile::tempdir().unwrap();
        let mut log = ShadowLog::open(folder.path()).unwrap();
        log.found(Time(0)).unwrap();
        let nodes = "NodeName=n1 CPUTot=2\nNodeName=n2 CPUTot=2";
        site::configure(&mut log, "", nodes, "PartitionName=p Nodes=n[1-2]").unwrap();
        for look in 2..=8 {
            let now_ms = look * LOOK_MS;
            let [accounted, queued] = [true, false].map(|is_accounted| {
                let ids = BTreeSet::from_iter((0..5).map(|_| rng.u64(1..10)).filter(|_| look < 8));
                Vec::from_iter(ids.into_iter().map(|id| sighting(rng, id, now_ms, is_accounted)))
            });
            let mut seen = SightingsByJob::new(&log, &accounted, &queued);
            seen.add_unrecorded_ends(&log);
            let mut follower = JobFollower::new(&mut log, &seen);
            let followed = follower.catch_up(Time(now_ms - 1000), Vec::new(), true);
            followed.and_then(|()| follower.compare()).unwrap_or_else(|it| panic!("{seed}: {it}"));
        }
        assert_eq!(log.state.job_count(), 0, "seed {seed}");
        log.commit().unwrap();
        let written = (log.state.endings(), log.state.now());
        drop(log);
        let again = ShadowLog::open(folder.path()).unwrap();
        assert_eq!((again.state.endings(), again.state.now()), written);
    }
}
