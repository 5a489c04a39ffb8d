//! Jobs that wait for others, live or long gone.

use muster_core::decide;
use muster_core::decide::EndedJobs;
use muster_core::facts::PayloadNames;
use muster_proto::v1::job_change::Field;

use crate::world::*;

const NEVER: &str = "DependencyNeverSatisfied";

#[test]
fn each_kind_is_settled_alike_before_and_after_the_other_has_ended() {
    let kinds = ["after", "afterany", "afterok", "afternotok"];
    for (code, expected) in [(0, ["n1", "n1", "n1", NEVER]), (1, ["n1", "n1", NEVER, "n1"])] {
        for is_late in [false, true] {
            let mut world = World::new();
            let other = world.submit("w=g1");
            if is_late {
                world.finish(other, exited(code));
                world.wait(86_400 * 365);
            }
            let jobs = kinds.map(|kind| world.submit(&format!("d={kind}:{other}")));
            if !is_late {
                assert_eq!(world.statuses(jobs), ["n1", "Dependency", "Dependency", "Dependency"]);
                world.finish(other, exited(code));
            }
            assert_eq!(world.statuses(jobs), expected);
            jobs.into_iter().for_each(|job| world.cancel(OWNER, job).unwrap());
            assert!(
                world.state.array_outcome(other).is_none(),
                "a tally outlives all that need it"
            );
        }
    }
}

#[test]
fn what_never_existed_is_refused() {
    let mut world = World::new();
    let plain = world.submit("hold");
    let array = world.submit("a=1-3 hold");
    let mixed = format!("after:{plain},after:{plain}?after:{plain}");
    for text in [
        "afterok:999",
        "afterok:0",
        &format!("after:{plain}_0"),
        &format!("after:{array}_4"),
        &mixed,
    ] {
        assert_eq!(
            world.ask(OWNER, submit(&format!("d={text}"))),
            Err(Code::InvalidDependency),
            "{text}"
        );
    }
}

#[test]
fn history_that_was_read_too_early_is_not_used() {
    let mut world = World::new();
    let other = world.submit("");
    world.finish(other, exited(0));
    let action = submit(&format!("d=afterok:{other}"));
    let decided =
        decide::command(&world.state, &EndedJobs::default(), &user(OWNER), action, |_| {
            PayloadNames::default()
        });
    assert_eq!(decided.err().map(|refusal| refusal.code()), Some(Code::Busy));
}

#[test]
fn all_or_any_and_a_delay() {
    let mut world = World::new();
    let [a, b] = ["w=g1", "w=g1"].map(|words| world.submit(words));
    let texts =
        [format!("afterok:{a}:{b}"), format!("afterok:{a}?afterok:{b}"), format!("after:{a}+2")];
    let jobs = texts.map(|text| world.submit(&format!("d={text}")));
    world.finish(a, exited(1));
    assert_eq!(world.statuses(jobs), [NEVER, "Dependency", "Dependency"]);
    assert_eq!(
        world.view(jobs[1]).dependency,
        format!("afterok:{a}(failed)?afterok:{b}(unfulfilled)")
    );
    world.finish(b, exited(0));
    world.wait(120);
    assert_eq!(world.statuses(jobs), [NEVER, "n1", "n1"]);
}

#[test]
fn aftercorr_pairs_tasks_and_a_task_can_be_named_by_its_own_id() {
    let mut world = World::new();
    let first = world.submit("a=1-3");
    let second = world.submit(&format!("a=1-4 d=aftercorr:{first}"));
    let by_id = world.submit(&format!("d=afterok:{}", world.task(first, 2)));
    assert_eq!(world.view(by_id).dependency, format!("afterok:{first}_2(unfulfilled)"));
    world.finish(world.task(first, 2), exited(0));
    assert_eq!((&*world.tasks(second, JobState::Running), &*world.status(by_id)), ("2", "n1"));
    world.finish(world.task(first, 1), exited(1));
    world.finish(world.task(first, 3), exited(0));
    assert_eq!((&*world.tasks(second, JobState::Running), &*world.status(second)), ("2-3", NEVER));

    world.cancel(OWNER, second).unwrap();
    let third = world.submit(&format!("a=1-3 d=aftercorr:{first}"));
    assert_eq!(world.tasks(third, JobState::Running), "2-3");
}

#[test]
fn a_hopeless_job_is_cancelled_if_it_asked_and_so_are_those_behind_it() {
    let mut world = World::with("DependencyParameters=kill_invalid_depend");
    let first = world.submit("");
    let second = world.submit(&format!("d=afterok:{first}"));
    let third = world.submit(&format!("d=afterok:{second}"));
    world.finish(first, exited(1));
    assert_eq!(world.statuses([second, third]), ["Cancelled", "Cancelled"]);
}

#[test]
fn singletons_take_turns_by_owner_and_name() {
    let mut world = World::new();
    let jobs =
        ["J=a", "J=a d=singleton", "J=a d=singleton", "J=b d=singleton"].map(|it| world.submit(it));
    assert_eq!(world.statuses(jobs), ["n1", "Dependency", "Dependency", "n1"]);
    world.finish(jobs[0], exited(1));
    assert_eq!(world.statuses(jobs), ["Failed", "n1", "Dependency", "n1"]);
    world.update(OWNER, only(jobs[2]), Field::Name("c".into())).unwrap();
    assert_eq!(world.status(jobs[2]), "n1");
}

#[test]
fn a_circle_is_refused() {
    let mut world = World::new();
    let first = world.submit("hold");
    let second = world.submit(&format!("d={first}"));
    let third = world.submit(&format!("d={second}"));
    let circle = Field::Dependency(format!("afterany:{third}"));
    assert_eq!(world.update(OWNER, only(first), circle), Err(Code::CircularDependency));
}

#[test]
fn a_delay_counts_from_the_named_tasks_own_start() {
    let mut world = World::new();
    let array = world.submit("a=1-2%1");
    let job = world.submit(&format!("d=after:{array}_1+2"));
    world.wait(100);
    world.finish(world.task(array, 1), exited(0));
    world.wait(20);
    assert_eq!(world.status(job), "n1");
}

#[test]
fn aftercorr_on_two_arrays_takes_both_or_either() {
    let mut world = World::new();
    let [a, b] = ["a=1-2 w=g1", "a=1-2 w=g2"].map(|words| world.submit(words));
    let [both, either] =
        [",", "?"].map(|joint| world.submit(&format!("a=1-2 d=aftercorr:{a}{joint}aftercorr:{b}")));
    let running = |world: &World| [both, either].map(|array| world.tasks(array, JobState::Running));
    world.finish(world.task(a, 2), exited(0));
    world.finish(world.task(a, 1), exited(1));
    assert_eq!(running(&world), ["", "2"]);
    world.finish(world.task(b, 2), exited(0));
    assert_eq!(
        (running(&world), world.statuses([both, either])),
        (["2", "2"].map(String::from), [NEVER, "Dependency"].map(String::from))
    );
    world.finish(world.task(b, 1), exited(1));
    assert_eq!(world.status(either), NEVER);
}
