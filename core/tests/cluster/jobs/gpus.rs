//! Idle GPUs, the errors of GPUs, and the curves with which a job ends.

use std::time::Duration;

use muster_core::decide;
use muster_core::decide::IdleGpuWatch;
use muster_core::facts::Job;
use muster_proto::v1::event::Kind;
use muster_slurm::curves::{self, Curve};
use muster_slurm::units::JobId;
use prost::Message;

use crate::world::*;

const WATCHED: &str = "PartitionName=w Nodes=g[1-2] IdleGpuWarnTime=1 IdleGpuCancelTime=3";
const BOTH: &[(&str, &[u32])] = &[("g1", &[0, 1]), ("g2", &[0, 1])];

/// Lets time pass, in which these nodes report that these GPUs have always been idle.
fn idle(world: &mut World, watch: &mut IdleGpuWatch, seconds: u64, gpus: &[(&str, &[u32])]) {
    idle_but(world, watch, seconds, gpus, Trouble::None);
}

#[derive(Clone, Copy, PartialEq)]
enum Trouble<'a> {
    None,
    Silent(&'a str),
    /// The nodes repeat the reading that they had at first.
    HungLibrary,
}

fn idle_but(
    world: &mut World,
    watch: &mut IdleGpuWatch,
    seconds: u64,
    gpus: &[(&str, &[u32])],
    trouble: Trouble,
) {
    for beat in 0..seconds / 5 {
        let age_ms = if trouble == Trouble::HungLibrary { (beat + 1) * 5000 } else { 0 };
        for (node, idle) in gpus {
            let idle_ms = idle.iter().map(|gpu| (*gpu, u64::MAX)).collect();
            watch.hear(&world.state, node, &IdleGpus { idle_ms, age_ms });
        }
        world.wait(5);
        for attempt in watch.tick(&world.state, Duration::from_secs(5)) {
            let is_ready = |node: &str| trouble != Trouble::Silent(node);
            world.happen(watch.judge(&world.state, attempt, is_ready));
        }
    }
}

/// How often the job was warned, and its state.
fn fate(world: &World, job: JobId) -> (usize, JobState) {
    let view = world.view(job);
    (view.messages.len(), view.state())
}

#[test]
fn an_idle_job_is_warned_and_then_cancelled_where_that_is_asked_for() {
    let mut world = World::with(&format!("{WATCHED}\nMailProg=/mailer"));
    let watch = &mut IdleGpuWatch::default();
    let spec = JobSpec { mail_types: vec![MailType::End.into()], ..spec("p=w N=2 gpu=1") };
    let submit = Submit { spec: Some(spec), payload: Some(<_>::default()), ..Submit::default() };
    let Ok(reply::Result::Submitted(Submitted { job, .. })) =
        world.ask(OWNER, Action::Submit(submit))
    else {
        panic!("the job is refused")
    };
    let job = JobId(job);
    let others = ["p=all gpu=1", "p=w"].map(|words| world.submit(words));
    idle(&mut world, watch, 60, BOTH);
    assert_eq!(fate(&world, job), (0, JobState::Running));
    idle(&mut world, watch, 120, BOTH);
    let warning =
        "have been idle for 00:01:00. It will be cancelled unless it uses one within 00:02:00.";
    assert_eq!(world.view(job).messages, [format!("The GPUs of job {job} {warning}")]);
    assert_eq!(world.state.outbox().first_after(0).unwrap().kind(), MailType::IdleGpus);
    assert_eq!(world.view(job).state(), JobState::Running);
    idle(&mut world, watch, 5, BOTH);
    world.finish(job, Outcome { signal: 15, ..exited(0) });
    let view = world.view(job);
    assert_eq!((view.state(), &*view.reason), (JobState::Cancelled, "IdleGpus"));
    assert_eq!(others.map(|other| fate(&world, other)), [(0, JobState::Running); 2]);
}

#[test]
fn one_gpu_that_works_or_is_not_heard_of_saves_the_whole_job() {
    for words in ["p=w N=2 gpu=2", "p=w w=g1 gpu=2 : p=w w=g2 gpu=2"] {
        let mut world = World::with(WATCHED);
        let watch = &mut IdleGpuWatch::default();
        let job = world.submit(words);
        idle(&mut world, watch, 600, &[("g1", &[0, 1]), ("g2", &[0])]);
        idle(&mut world, watch, 600, &[("g1", &[0, 1])]);
        assert_eq!(fate(&world, job), (0, JobState::Running), "{words}");
        idle(&mut world, watch, 185, BOTH);
        assert_eq!(fate(&world, job), (1, JobState::Completing), "{words}");
    }
}

#[test]
fn work_and_suspension_start_the_count_again() {
    let mut world = World::with(WATCHED);
    let watch = &mut IdleGpuWatch::default();
    let job = world.submit("p=w w=g1 gpu=2");
    idle(&mut world, watch, 175, BOTH);
    let has_worked = IdleGpus { idle_ms: [(0, 1000), (1, u64::MAX)].into(), age_ms: 0 };
    watch.hear(&world.state, "g1", &has_worked);
    idle(&mut world, watch, 175, BOTH);
    assert_eq!(fate(&world, job), (2, JobState::Running));
    for (resume, seconds) in [(false, 600), (true, 175)] {
        let suspend = Suspend { filter: only(job), resume, ..Suspend::default() };
        world.ask(ROOT, Action::Suspend(suspend)).unwrap();
        idle(&mut world, watch, seconds, BOTH);
    }
    assert_eq!(fate(&world, job), (3, JobState::Running));
}

#[test]
fn a_hung_library_or_a_silent_node_starts_the_count_again() {
    for trouble in [Trouble::HungLibrary, Trouble::Silent("g1"), Trouble::Silent("n1")] {
        let mut world = World::with(WATCHED);
        let watch = &mut IdleGpuWatch::default();
        let job = world.submit("p=all w=n1 : p=w w=g1 gpu=2");
        idle(&mut world, watch, 180, BOTH);
        idle_but(&mut world, watch, 600, BOTH, trouble);
        idle(&mut world, watch, 175, BOTH);
        assert_eq!(fate(&world, job), (2, JobState::Running));
    }
}

#[test]
fn a_job_with_shards_is_never_idle() {
    let sharing = "GresTypes=gpu,shard\nNodeName=s1 CPUs=8 RealMemory=9000 Gres=gpu:2,shard:8\n\
        PartitionName=s Nodes=s1 IdleGpuCancelTime=1";
    for (words, expected) in [
        ("p=s gres=shard:1", (0, JobState::Running)),
        ("p=s gpu=1 : p=s gres=shard:1", (0, JobState::Running)),
        ("p=s gpu=1", (1, JobState::Completing)),
    ] {
        let mut world = World::with(sharing);
        let job = world.submit(words);
        idle(&mut world, &mut IdleGpuWatch::default(), 70, &[("s1", &[0, 1])]);
        assert_eq!(fate(&world, job), expected, "{words}");
    }
}

#[test]
fn a_job_is_warned_again_of_new_limits() {
    let mut world = World::with("PartitionName=w Nodes=g[1-2] IdleGpuWarnTime=1");
    let watch = &mut IdleGpuWatch::default();
    let job = world.submit("p=w w=g1 gpu=2");
    idle(&mut world, watch, 600, BOTH);
    assert_eq!(fate(&world, job), (1, JobState::Running));
    let old = world.state.layout().find_partition("w").unwrap().config.clone();
    world.happen(vec![Kind::PartitionUpdated(PartitionConfig { idle_gpu_cancel_s: 180, ..old })]);
    idle(&mut world, watch, 120, BOTH);
    assert_eq!(fate(&world, job), (2, JobState::Running));
    idle(&mut world, watch, 5, BOTH);
    assert_eq!(world.view(job).state(), JobState::Completing);
}

/// Has g1 report an error, and returns it as it is logged.
fn report(world: &mut World, error: GpuError) -> Option<GpuError> {
    let events = decide::gpu_error(&world.state, "g1", error);
    world.happen(events.clone());
    events.into_iter().find_map(|event| match event {
        Kind::GpuError(logged) => Some(logged),
        _ => None,
    })
}

#[test]
fn an_error_is_logged_once_and_programs_cannot_use_up_the_limit() {
    let mut world = World::new();
    let logged = |world: &mut World, xid, times: std::ops::Range<i64>| {
        let errors = times.map(|time_ms| GpuError { xid, time_ms, ..GpuError::default() });
        errors.filter_map(|error| report(world, error)).count()
    };
    assert_eq!([logged(&mut world, 31, 0..3), logged(&mut world, 31, 0..3)], [3, 0]);
    assert_eq!([logged(&mut world, 31, 3..99), logged(&mut world, 79, 0..99)], [13, 16]);
    world.wait(600);
    assert_eq!(logged(&mut world, 31, 100..101), 1);
}

#[test]
fn an_error_names_no_job_that_runs_elsewhere() {
    let mut world = World::new();
    let [here, ended, elsewhere] = ["w=g1", "w=g1", "w=g2"].map(|words| world.submit(words));
    world.finish(ended, exited(1));
    let named = [here, ended, elsewhere, JobId(99)].map(|job| {
        let attempt = Some(AttemptId { job: job.0, attempt: 0 });
        let error = GpuError { attempt, time_ms: job.0 as i64, ..GpuError::default() };
        report(&mut world, error).unwrap().attempt.is_some()
    });
    assert_eq!(named, [true, true, false, false]);
}

/// A run of `seconds` that kept one CPU busy.
fn busy(world: &World, seconds: u64, has_curves: bool) -> Outcome {
    let mut curves = UseCurves { period_s: 4, ..UseCurves::default() };
    curves::spread(&mut curves, Curve::Cpu, 0..seconds * 1000, seconds * 1000);
    let usage = Some(Usage { user_us: seconds * 1_000_000, ..Usage::default() });
    let curves = has_curves.then(|| Box::new(curves));
    Outcome { usage, curves, end_ms: world.state.now().0, ..exited(0) }
}

#[test]
fn a_jobs_end_has_the_sum_of_its_nodes_and_steps_in_a_bounded_size() {
    let mut world = World::new();
    let job = world.submit("w=n[1-2] N=2");
    for step in 0..100 {
        super::steps::start(&mut world, job, "N=2").unwrap();
        world.wait(20);
        for node in ["n1", "n2"] {
            world.report(node, world.unit(job, Some(step)), busy(&world, 20, step % 2 == 0));
        }
    }
    let unsound = UseCurves { cpu_ms: vec![1; 100_000], ..UseCurves::default() };
    world.report("n1", world.unit(job, None), busy(&world, 2000, true));
    let last = Outcome { curves: Some(unsound.into()), ..busy(&world, 0, false) };
    let ended = end_with(&mut world, "n2", job, None, last);
    let curves = curves_of(&ended);
    assert!(curves.encoded_len() < 128, "{curves:?}");
    assert_eq!(curves.cpu_ms.iter().sum::<u64>(), 6_000_000);
    assert!(Curve::Cpu.means(&curves).all(|(_, mean)| mean == 3000), "{curves:?}");
    assert_eq!(ended.used_cpu_time(), Some(Duration::from_secs(6000)));
    assert_eq!(ended.busy_gpu_time(), None);
}

#[test]
fn a_step_that_ends_with_its_job_is_in_the_jobs_curves() {
    for (has_own_curves, cpu_ms) in [(true, 40_000), (false, 20_000)] {
        let mut world = World::new();
        let job = world.submit("w=n1");
        super::steps::start(&mut world, job, "N=1").unwrap();
        world.wait(20);
        world.report("n1", world.unit(job, None), busy(&world, 20, has_own_curves));
        let last = busy(&world, 20, true);
        let ended = end_with(&mut world, "n1", job, Some(0), last);
        assert_eq!(curves_of(&ended).cpu_ms.iter().sum::<u64>(), cpu_ms);
    }
}

/// Reports the end of a job's last part, and returns the ended job.
fn end_with(world: &mut World, node: &str, job: JobId, step: Option<u32>, last: Outcome) -> Job {
    let events = decide::ended(&world.state, node, world.unit(job, step), last);
    let events = events.into_iter().map(|kind| Event { kind: Some(kind) }).collect();
    world.state.transact(&Transaction { origin: None, events }).unwrap().remove(0)
}

fn curves_of(ended: &Job) -> UseCurves {
    *ended.end().unwrap().outcome.clone().unwrap().curves.unwrap()
}
