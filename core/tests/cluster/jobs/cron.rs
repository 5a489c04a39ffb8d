//! The jobs of crontabs.

use muster_core::view::crontab_text;
use muster_slurm::units::{JobId, Uid};

use crate::world::*;

fn install(world: &mut World, uid: u32, jobs: &[JobId]) -> Result<(), Code> {
    let entry = |(job, line): (&JobId, u32)| CronEntry {
        job: job.0,
        schedule: "*/5 * * * *".into(),
        first_line: line,
        last_line: line,
    };
    let crontab =
        Some(Crontab { entries: jobs.iter().zip(0..).map(entry).collect(), offsets: Vec::new() });
    let text = "entry\n".repeat(jobs.len()).into();
    world.ask(uid, Action::SetCrontab(SetCrontab { crontab, text })).map(drop)
}

#[test]
fn a_job_of_a_crontab_runs_again_under_its_id_however_it_ended() {
    let mut world = World::with("ScronParameters=enable\nMaxBatchRequeue=0");
    let job = world.submit("no-requeue");
    install(&mut world, OWNER, &[job]).unwrap();
    for (outcome, next_s) in
        [(exited(0), 300), (exited(3), 600), (ended_as(outcome::Kind::Lost), 900)]
    {
        world.finish(job, outcome);
        assert_eq!(
            (&*world.status(job), world.view(job).eligible_ms),
            ("BeginTime", Some(next_s * 1000))
        );
        world.wait(300);
    }
    assert_eq!((&*world.status(job), world.view(job).attempt), ("n1", 3));
}

#[test]
fn a_removed_crontab_cancels_its_waiting_jobs_and_lets_the_running_end() {
    let mut world = World::with("ScronParameters=enable");
    let jobs = ["", "begin=300"].map(|words| world.submit(words));
    install(&mut world, OWNER, &jobs).unwrap();
    install(&mut world, OWNER, &[]).unwrap();
    world.finish(jobs[0], exited(0));
    assert_eq!(world.statuses(jobs), ["Completed", "Cancelled"]);
}

#[test]
fn a_cancelled_job_is_disabled_and_a_site_may_guard_against_that() {
    let mut world = World::with("ScronParameters=enable,explicit_scancel");
    let jobs = ["begin=300"; 2].map(|words| world.submit(words));
    install(&mut world, OWNER, &jobs).unwrap();
    assert_eq!(world.cancel(OWNER, jobs[1]), Err(Code::CronJob));
    world
        .ask(OWNER, Action::Cancel(Cancel { filter: only(jobs[1]), cron: true, ..<_>::default() }))
        .unwrap();
    let crontab = world.state.crontab(Uid(OWNER)).unwrap();
    assert_eq!(crontab_text(&world.state, crontab, b"a\nb\n"), b"a\n#DISABLED: b\n");
}

#[test]
fn a_crontab_needs_the_sites_leave_and_holds_only_its_owners_plain_batch_jobs() {
    let mut world = World::new();
    let job = world.submit("");
    assert_eq!(install(&mut world, OWNER, &[job]), Err(Code::Disabled));
    let mut world = World::with("ScronParameters=enable");
    let [job, array] = ["", "a=1-2 hold"].map(|words| world.submit(words));
    assert_eq!(install(&mut world, OWNER + 1, &[job]), Err(Code::InvalidJobId));
    assert_eq!(install(&mut world, OWNER, &[array]), Err(Code::OnlyBatch));
}
