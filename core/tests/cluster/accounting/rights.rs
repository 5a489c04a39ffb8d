//! The table of rights, as Slurm 24.11 has it for an owner, a coordinator, an operator and an administrator.

use muster_proto::v1::edit::Kind as Edit;
use muster_proto::v1::job_change::Field;
use muster_proto::v1::limit::Kind;
use muster_proto::v1::person::Level;
use muster_slurm::units::JobId;

use crate::accounting::directory::{ENFORCED, account, limit, member};
use crate::world::*;

const COORDINATOR: u32 = 2001;
const OPERATOR: u32 = 2002;
const ADMINISTRATOR: u32 = 2003;
const EVERYONE: [u32; 5] = [OWNER, COORDINATOR, OPERATOR, ADMINISTRATOR, ROOT];

fn person(uid: u32, default_account: &str, level: Level) -> Vec<Edit> {
    let default_account = default_account.into();
    vec![Edit::Person(Person {
        wckeys: Vec::new(),
        default_wckey: String::new(),
        name: user(uid).name,
        default_account,
        level: level.into(),
    })]
}

/// The owner is in three accounts, and the coordinator has `lab` and `team` below it.
fn site() -> World {
    let mut world = World::with(ENFORCED);
    let coordinators = vec![user(COORDINATOR).name];
    let edits = [
        account("lab", "root", 1, &[limit(Kind::MaxJobs, "", 5)]),
        account("team", "lab", 1, &[limit(Kind::MaxJobs, "", 3)]),
        account("empty", "lab", 1, &[]),
        account("other", "root", 1, &[]),
        member(OWNER, "other", 1, &[]),
        member(OWNER, "team", 1, &[]),
        member(OWNER, "lab", 1, &[]),
        member(COORDINATOR, "other", 1, &[]),
        person(OPERATOR, "", Level::Operator),
        person(ADMINISTRATOR, "", Level::Administrator),
        vec![Edit::Account(Account { name: "lab".into(), coordinators, ..<_>::default() })],
        vec![Edit::Qos(Qos { name: "spare".into(), ..Qos::default() })],
    ];
    world.edit(ROOT, edits).unwrap();
    world
}

/// The users who are allowed to do `act`. Each is tried on a fresh cluster.
fn who_may(act: impl Fn(&mut World, u32) -> Result<(), Code>) -> Vec<u32> {
    let may = |uid: &u32| match act(&mut site(), *uid) {
        Ok(()) => true,
        Err(Code::AccessDenied) => false,
        Err(other) => panic!("{uid}: {other:?}"),
    };
    EVERYONE.into_iter().filter(may).collect()
}

fn submit_with_output(world: &mut World, pattern: &'static str) -> JobId {
    let job = world.submit("hold J=mine");
    world.update(OWNER, only(job), Field::Stdout(pattern.into())).unwrap();
    job
}

#[test]
fn edits_to_accounts_take_the_level_that_slurm_asks() {
    let id = |name| site().association(name, None).id;
    let described = Account { name: "team".into(), description: "new".into(), ..<_>::default() };
    let administrators = &EVERYONE[3..];
    let operators = &EVERYONE[2..];
    let cases = [
        (vec![Edit::Qos(Qos { name: "new".into(), ..Qos::default() })], administrators),
        (
            vec![Edit::Qos(Qos { name: "spare".into(), priority: 9, ..<_>::default() })],
            administrators,
        ),
        (vec![Edit::RemoveQos("spare".into())], administrators),
        (vec![Edit::ResetQos("spare".into())], administrators),
        (vec![Edit::ResetAssociation(id("team"))], administrators),
        (vec![Edit::Account(described)], operators),
        (
            vec![Edit::RemoveAssociation(id("empty")), Edit::RemoveAccount("empty".into())],
            operators,
        ),
        (account("team", "lab", 1, &[]), operators),
        (account("team", "lab", 7, &[limit(Kind::MaxJobs, "", 5)]), &EVERYONE[1..]),
        (person(OWNER, "team", Level::None), &[OWNER, OPERATOR, ADMINISTRATOR, ROOT]),
    ];
    for (edits, expected) in cases {
        assert_eq!(who_may(|world, uid| world.edit(uid, [edits.clone()])), expected, "{edits:?}");
    }
}

#[test]
fn changes_to_a_job_take_the_level_that_slurm_asks() {
    let operators = &EVERYONE[2..];
    let cases = [
        (Field::DeadlineMs(1 << 40), operators),
        (Field::Exclusive(true), operators),
        (Field::TasksPerNode(2), operators),
        (Field::Nice(-1), operators),
        (Field::Account("team".into()), &EVERYONE),
        (Field::Account("other".into()), &[OWNER, OPERATOR, ADMINISTRATOR, ROOT]),
    ];
    for (field, expected) in cases {
        let allowed = who_may(|world, uid| {
            let job = world.submit("hold");
            world.update(uid, only(job), field.clone())
        });
        assert_eq!(allowed, expected, "{field:?}");
    }
}

#[test]
fn only_the_owner_and_root_change_where_a_job_writes() {
    let cases = [
        ("%x.out", Field::Name("/home/x/results/a".into())),
        ("logs/%j-%5x", Field::Name("results".into())),
        ("", Field::Name("../results".into())),
        ("", Field::Stdout("a".into())),
        ("", Field::Stderr("a".into())),
        ("", Field::Stdin("a".into())),
        ("", Field::WorkDir("/a".into())),
    ];
    for (pattern, field) in cases {
        let allowed = who_may(|world, uid| {
            let job = submit_with_output(world, pattern);
            world.update(uid, only(job), field.clone())
        });
        assert_eq!(allowed, [OWNER, ROOT], "{pattern} {field:?}");
    }
}

#[test]
fn a_job_that_another_renames_keeps_its_owners_name_on_its_nodes() {
    let mut world = site();
    let job = submit_with_output(&mut world, "%%x.out");
    let mut rename = |uid, name: &str| {
        world.update(uid, only(job), Field::Name(name.into())).unwrap();
        let spec = world.view(job).spec;
        let mut order =
            order::Kind::Launch(Box::new(Launch { spec: spec.clone(), ..Launch::default() }));
        muster_core::view::redact_order(&world.state, &mut order);
        let order::Kind::Launch(launch) = order else { unreachable!() };
        [spec.unwrap().name, launch.spec.unwrap().name]
    };
    assert_eq!(rename(COORDINATOR, "results"), ["results", "mine"]);
    assert_eq!(rename(OPERATOR, "again"), ["again", "mine"]);
    assert_eq!(rename(OWNER, "chosen"), ["chosen", "chosen"]);
}
