//! `PrologSlurmctld`, `EpilogSlurmctld` and `JobCompType`.

use muster_core::decide;
use muster_slurm::units::JobId;

use crate::world::*;

const PROGRAMS: &str =
    "PrologSlurmctld=/a\nEpilogSlurmctld=/b\nJobCompType=jobcomp/filetxt\nMaxBatchRequeue=1";

fn due(world: &World, kind: ProgramKind) -> Vec<u64> {
    world.state.programs().after(kind, 0).map(|due| due.attempt.unwrap().job).collect()
}

fn end_prolog(world: &mut World, job: JobId, failure: &str) {
    let serial = world.state.programs().after(ProgramKind::Prolog, 0).next().unwrap().serial;
    let ended = ProgramEnded { kind: ProgramKind::Prolog.into(), serial, failure: failure.into() };
    world.happen(decide::programs::ended(&world.state, ended));
    let ready =
        world.state.job(job).map(|job| decide::launch_if_ready(&world.state, job, |_| true));
    world.happen(ready.unwrap_or_default());
}

#[test]
fn a_job_is_launched_after_its_prolog_and_each_end_has_its_programs() {
    let mut world = World::with(PROGRAMS);
    let [job, held] = ["", "hold"].map(|words| world.submit(words));
    assert!(
        decide::launch_if_ready(&world.state, world.state.job(job).unwrap(), |_| true).is_empty()
    );
    world.wait(5);
    end_prolog(&mut world, job, "");
    assert_eq!((&*world.status(job), world.view(job).start_ms), ("n1", Some(0)));
    world.finish(job, exited(0));
    world.cancel(OWNER, held).unwrap();
    assert_eq!(due(&world, ProgramKind::Epilog), [job.0]);
    assert_eq!(due(&world, ProgramKind::Completion), [job.0, held.0]);
}

#[test]
fn a_failed_prolog_requeues_a_batch_job_for_later_and_cancels_any_other() {
    let mut world = World::with(PROGRAMS);
    let jobs = ["", "attended"].map(|words| world.submit(words));
    jobs.iter().for_each(|job| end_prolog(&mut world, *job, "exit status: 1"));
    assert_eq!(world.statuses(jobs), ["BeginTime", "Cancelled"]);
    assert_eq!(world.view(jobs[1]).outcome.unwrap().detail, "PrologSlurmctld failed, job killed");
    world.wait(120);
    end_prolog(&mut world, jobs[0], "exit status: 1");
    assert_eq!(world.status(jobs[0]), "JobHoldMaxRequeue");
}
