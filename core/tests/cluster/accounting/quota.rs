//! What one user may store, and what is taken on a full disk.

use muster_core::policy::quota::{ControllerDiskSpace, LoggedBytes};
use muster_proto::v1::event::Kind;
use muster_proto::v1::transaction::Origin;
use muster_slurm::units::Uid;

use crate::world::*;

const MIB: u64 = 1 << 20;

fn admits(
    world: &World,
    logged: &LoggedBytes,
    room: &ControllerDiskSpace,
    uid: u32,
    mib: u64,
) -> bool {
    logged.admit(&world.state, room, &user(uid), mib * MIB).is_ok()
}

#[test]
fn an_attachment_counts_until_it_is_erased_and_the_rest_for_a_day_at_most() {
    let mut world = World::with("MusterUserStorage=10");
    let mut logged = LoggedBytes::default();
    let room = ControllerDiskSpace::default();
    let request = Request {
        caller: Some(Caller { user: Some(user(OWNER)), ..Caller::default() }),
        id: vec![0; 16].into(),
        reply: Some(Reply::default()),
        attached: vec![Attached { name: vec![1; 32].into(), bytes: 4 * MIB }],
        ..Request::default()
    };
    world
        .state
        .transact(&Transaction { origin: Some(Origin::Request(request)), events: Vec::new() })
        .unwrap();
    logged.add(&world.state, Uid(OWNER), 5 * MIB);
    let most = |world: &World, uid| (0..=20).rfind(|mib| admits(world, &logged, &room, uid, *mib));
    assert_eq!([OWNER, OWNER + 1, ROOT].map(|uid| most(&world, uid)), [1, 10, 20].map(Some));
    world.wait(86_400);
    assert_eq!(most(&world, OWNER), Some(6));
    world.happen(vec![Kind::Erased(Erased {
        attachments: vec![vec![1; 32].into()],
        ..<_>::default()
    })]);
    assert_eq!(most(&world, OWNER), Some(10));
}

#[test]
fn nobody_stores_more_than_is_left_for_the_others() {
    let world = World::new();
    let mut logged = LoggedBytes::default();
    logged.add(&world.state, Uid(OWNER), 100 * MIB);
    let room =
        ControllerDiskSpace { free_bytes: Some(100 * MIB), ..ControllerDiskSpace::default() };
    assert_eq!([OWNER, OWNER + 1].map(|uid| admits(&world, &logged, &room, uid, 1)), [false, true]);
}

#[test]
fn the_reserve_is_for_ending_work_and_for_administrators() {
    let world = World::new();
    let room = ControllerDiskSpace { full: vec!["ctl1".into()], free_bytes: Some(0) };
    let takes = |uid, action: Action| room.admit(&world.state, &user(uid), &action).is_ok();
    assert!(takes(OWNER, Action::Cancel(Cancel::default())));
    assert!(
        takes(ROOT, Action::Erase(Erase::default()))
            && takes(ROOT, Action::EditDirectory(<_>::default()))
    );
    assert!(!takes(OWNER, Action::SetHold(SetHold::default())) && !takes(ROOT, submit("")));
}
