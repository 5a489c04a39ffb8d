//! Arrays: one event, split as their tasks start or are changed.

use muster_core::decide;
use muster_core::decide::EndedJobs;
use muster_core::facts::PayloadNames;
use muster_proto::v1::job_change::Field;

use crate::world::*;

#[test]
fn a_million_tasks_are_one_small_event() {
    let mut world = World::with("MaxArraySize=4000001");
    for indexes in ["0-999999", "1-1999999:2%3"] {
        let action = submit(&format!("a={indexes}"));
        let decided =
            decide::command(&world.state, &EndedJobs::default(), &user(OWNER), action, |_| {
                PayloadNames::default()
            });
        let events = decided.ok().unwrap().events;
        assert!(events.len() == 1 && events[0].encoded_len() < 300, "{events:?}");
    }
    let array = world.submit("a=0-999999");
    assert_eq!((world.state.job_count(), world.state.task_count()), (17, 1_000_000));
    assert_eq!(world.tasks(array, JobState::Pending), "16-999999");
    assert_eq!(world.ask(OWNER, submit("a=0-1000000")), Err(Code::QueueFull));
}

#[test]
fn the_last_task_keeps_the_arrays_id() {
    let mut world = World::new();
    let array = world.submit("a=3,5,9");
    let ids = world
        .state
        .jobs(..)
        .map(|job| (job.id().0 - array.0, job.part.as_ref().unwrap().tasks.only()));
    assert_eq!(Vec::from_iter(ids), [(0, Some(9)), (1, Some(3)), (2, Some(5))]);
}

#[test]
fn a_paged_requeue_leaves_alone_the_tasks_that_it_has_revived() {
    let mut world = World::new();
    let array = world.submit("a=0-3 hold");
    world.cancel(OWNER, array).unwrap();
    let before = world.state.next_job_id().0;
    let first = Requeue { filter: only(array), ..Requeue::default() };
    world.ask(OWNER, Action::Requeue(first.clone())).unwrap();
    assert_eq!(world.tasks(array, JobState::Running), "0-3");

    let mut changed = |before| {
        let next = Requeue { after: array.0, before, ..first.clone() };
        match world.ask(OWNER, Action::Requeue(next)) {
            Ok(reply::Result::JobsChanged(changed)) => changed.count,
            other => panic!("{other:?}"),
        }
    };
    assert_eq!([changed(before), changed(0)], [0, 3]);
}

#[test]
fn a_throttle_holds_and_can_be_changed() {
    let mut world = World::new();
    let array = world.submit("a=1-9%2");
    assert_eq!(
        (&*world.tasks(array, JobState::Running), &*world.status(array)),
        ("1-2", "JobArrayTaskLimit")
    );
    world.finish(world.task(array, 1), exited(0));
    assert_eq!(world.tasks(array, JobState::Running), "2-3");
    world.update(OWNER, only(array), Field::ArrayThrottle(4)).unwrap();
    assert_eq!(world.tasks(array, JobState::Running), "2-5");
}

#[test]
fn some_tasks_are_cancelled_held_and_updated() {
    let mut world = World::new();
    let array = world.submit("a=0-9 begin=5");
    let cancel = |list| Action::Cancel(Cancel { filter: some(array, list), ..Cancel::default() });
    world.ask(OWNER, cancel("2,5-7")).unwrap();
    assert_eq!(world.ask(OWNER, cancel("2")), Err(Code::AlreadyEnded));
    assert_eq!(world.ask(OWNER, cancel("77")), Err(Code::InvalidJobId));
    assert_eq!(world.ask(OWNER + 1, cancel("3")), Err(Code::AccessDenied));
    let hold = SetHold { filter: some(array, "0-1"), hold: Hold::User.into(), after: 0 };
    world.ask(OWNER, Action::SetHold(hold)).unwrap();
    world.update(OWNER, some(array, "9"), Field::RequiredNodes("g2".into())).unwrap();
    world.wait(5);
    assert_eq!(world.tasks(array, JobState::Running), "3-4,8-9");
    assert_eq!(world.statuses([0, 9].map(|task| world.task(array, task))), ["JobHeldUser", "g2"]);
}

#[test]
fn what_is_no_array_is_refused() {
    let mut world = World::new();
    for words in ["a=1001", "a=5-1", "a=1-3:0", "a=1%", "a=0-99999999999", "a=1 attended"] {
        assert_eq!(world.ask(OWNER, submit(words)), Err(Code::InvalidArray), "{words}");
    }
}
