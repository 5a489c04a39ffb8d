//! Whom a compute node speaks for, and who may join with a reusable token.

use muster_core::decide::{self, EndedJobs, HistoryLookup};
use muster_core::facts::PayloadNames;
use muster_core::policy::access::{Permission, permit, permit_command, permit_query};
use muster_core::policy::trust;
use muster_proto::v1::edit::Kind as Edit;
use muster_proto::v1::job_change::Field;
use muster_proto::v1::query::Subject;
use muster_proto::v1::step_caller_verdict::Access;
use muster_slurm::units::JobId;

use crate::accounting::directory::{account, member};
use crate::world::*;

const OTHER: u32 = 1001;
const DENIED: Result<(), Code> = Err(Code::AccessDenied);

fn on(world: &World, host: &str, user: User) -> Caller {
    let mut caller = Caller { user: Some(user), host: host.into(), console: false };
    trust::vouch(&world.state, &mut caller);
    caller
}

/// Decides a command from a host that is no console, and applies nothing.
fn tries(world: &World, host: &str, uid: u32, action: Action) -> Result<(), Code> {
    let state = &world.state;
    let caller = on(world, host, user(uid));
    permit_command(state, &caller, &action).map_err(|it| it.code())?;
    let past = EndedJobs { lookup: HistoryLookup::new(state, &action), ..EndedJobs::default() };
    let attach = |_| PayloadNames::default();
    let decision = decide::command(state, &past, &caller.user.unwrap(), action, attach);
    match decision.map_err(|it| it.code())?.result {
        reply::Result::JobsChanged(it) if !it.refusals.is_empty() => Err(it.refusals[0].code()),
        _ => Ok(()),
    }
}

fn may_read(world: &World, host: &str, uid: u32, subject: Subject) -> bool {
    permit_query(&world.state, &on(world, host, user(uid)).user.unwrap(), &subject).is_ok()
}

fn cancel(job: JobId) -> Action {
    Action::Cancel(Cancel { filter: only(job), ..Cancel::default() })
}

fn drain(nodes: &str) -> Action {
    let change = update_nodes::Change::Drain.into();
    Action::UpdateNodes(UpdateNodes { nodes: nodes.into(), change, ..UpdateNodes::default() })
}

#[test]
fn a_node_speaks_for_a_user_until_its_part_of_their_job_has_ended() {
    let mut world = World::new();
    let job = world.submit("N=2 w=n[1-2]");
    let speakers = |world: &World| {
        let speaks = |host: &&str| tries(world, host, OWNER, submit("")).is_ok();
        Vec::from_iter(["n1", "n2", "g1", "desk"].into_iter().filter(speaks))
    };
    assert_eq!(speakers(&world), ["n1", "n2", "desk"]);
    assert_eq!(tries(&world, "n1", OTHER, submit("")), DENIED);
    assert!(!may_read(&world, "n1", OTHER, Subject::Queue(<_>::default())));
    assert!(!may_read(&world, "n1", OWNER, Subject::IssueToken(<_>::default())));

    world.cancel(OWNER, job).unwrap();
    assert_eq!(speakers(&world), ["n1", "n2", "desk"]);
    world.report("n1", world.unit(job, None), exited(0));
    assert_eq!(speakers(&world), ["n2", "desk"]);
}

#[test]
fn an_administrator_and_a_coordinator_are_ordinary_users_on_a_node() {
    let mut world = World::new();
    let name = user(OWNER).name;
    let level = person::Level::Administrator.into();
    let coordinators = vec![name.clone()];
    let edits = [
        account("lab", "root", 1, &[]),
        member(OWNER, "lab", 1, &[]),
        vec![Edit::Person(Person { name, level, default_account: "lab".into(), ..<_>::default() })],
        vec![Edit::Account(Account { name: "lab".into(), coordinators, ..<_>::default() })],
    ];
    world.edit(ROOT, edits).unwrap();
    let own = world.submit("w=n1");
    let others = world.submit_as(OTHER, "w=n1");
    let edits = member(OTHER, "lab", 1, &[])
        .into_iter()
        .map(|it| muster_proto::v1::Edit { kind: Some(it) });
    let revision = world.state.directory().revision;
    let enrol = Action::EditDirectory(Edits { revision, edits: edits.collect() });
    for action in [cancel(others), drain("n1"), submit("nice=-1"), enrol] {
        assert_eq!(tries(&world, "desk", OWNER, action.clone()), Ok(()));
        assert_eq!(tries(&world, "n1", OWNER, action), DENIED);
    }
    assert_eq!(tries(&world, "n1", OWNER, cancel(own)), Ok(()));
}

#[test]
fn a_nodes_root_reads_and_changes_only_that_node_and_its_jobs() {
    let mut world = World::with("PrivateData=jobs");
    let here = world.submit("w=n1");
    let there = world.submit("w=n2");
    let roots = world.submit_as(ROOT, "w=n2");
    let actions = |job: JobId, node: &str| {
        let filter = only(job);
        let changes = vec![JobChange { field: Some(Field::AdminComment("seen".into())) }];
        let settings = vec![Setting { key: "Weight".into(), value: "3".into() }];
        [
            cancel(job),
            Action::UpdateJobs(UpdateJobs { filter: filter.clone(), changes, after: 0 }),
            Action::Suspend(Suspend { filter: filter.clone(), ..Suspend::default() }),
            Action::Requeue(Requeue { filter, ..Requeue::default() }),
            drain(node),
            Action::Amend(Amend {
                subject: Some(amend::Subject::UpdateNodes(node.into())),
                settings,
            }),
        ]
    };
    for action in actions(here, "n1") {
        assert_eq!(tries(&world, "n1", ROOT, action.clone()), Ok(()), "{action:?}");
    }
    let wider = [submit(""), Action::Unreserve("r".into()), Action::Erase(<_>::default())];
    let others = [actions(there, "n[1-2]"), actions(roots, "ALL")];
    for action in others.into_iter().flatten().chain(wider) {
        assert_eq!(tries(&world, "n1", ROOT, action.clone()), DENIED, "{action:?}");
    }

    let root = on(&world, "n1", user(ROOT)).user.unwrap();
    let may = |act| {
        [here, there, roots]
            .map(|id| permit(&world.state, &root, act, world.state.job(id).map(|it| &**it)).is_ok())
    };
    assert_eq!(may(Permission::SeePrivate), [true; 3]);
    assert_eq!(may(Permission::ReadPayload), [true, false, false]);
    assert_eq!(may(Permission::EnterJob), [true, false, false]);
    assert!(may_read(&world, "n1", ROOT, Subject::Events(<_>::default())));
    for subject in [
        Subject::IssueToken(<_>::default()),
        Subject::Events(EventsQuery { whole: true, ..<_>::default() }),
        Subject::Diagnostics(DiagnosticsQuery { reset: true }),
        Subject::Hosts(HostsQuery { tokens: true }),
    ] {
        assert!(!may_read(&world, "n1", ROOT, subject.clone()), "{subject:?}");
    }
}

#[test]
fn a_node_chooses_neither_a_users_name_nor_their_groups() {
    let mut world = World::new();
    world.submit("w=n1");
    let known = User {
        group_ids: Some(GroupIds { gids: vec![OWNER, 7] }),
        groups: vec!["g1000".into(), "lab".into()],
        ..user(OWNER)
    };
    let confirmed = |gid, known| {
        let claimed = User { uid: OWNER, gid, groups: vec!["wheel".into()], ..user(OTHER) };
        let mut user = on(&world, "n1", claimed).user.unwrap();
        let done = trust::confirm_groups(&world.state, &mut user, known).ok();
        done.map(|()| format!("{} {} {}", user.name, user.group, user.groups.join(",")))
    };
    assert_eq!(confirmed(OWNER, None).unwrap(), "u1000 g1000 g1000");
    assert_eq!(confirmed(7, Some(&known)).unwrap(), "u1000 lab lab,g1000");
    assert_eq!([confirmed(7, None), confirmed(0, Some(&known))], [None, None]);
}

#[test]
fn a_node_reaches_the_steps_of_its_own_jobs_and_of_their_owners() {
    let mut world = World::new();
    let shared = world.submit("N=2 w=n[1-2]");
    let owners = world.submit("w=n2");
    let others = world.submit_as(OTHER, "w=n2");
    let access = |host: &str, uid, job: JobId| {
        trust::step_access(&world.state, &StepCaller { host: host.into(), uid, job: job.0 })
    };
    assert_eq!([access("n1", OWNER, shared), access("n1", ROOT, shared)], [Access::Lasting; 2]);
    assert_eq!(access("desk", OTHER, others), Access::Lasting);
    assert_eq!(access("n1", OWNER, owners), Access::ForNow);
    for (host, uid, job) in [("n1", ROOT, owners), ("n1", OTHER, others), ("g1", OWNER, shared)] {
        assert_eq!(access(host, uid, job), Access::Denied, "{host} {uid} {job}");
    }
}

#[test]
fn only_the_configuration_or_a_new_admission_gives_a_node_more_trust() {
    let mut world = World::with("MusterLoginNodes=g1\nNodeName=x NodeHostname=far.example");
    let limited = |world: &World| {
        let hosts = ["n1", "g1", "far", "desk"].into_iter();
        Vec::from_iter(hosts.filter(|host| trust::limited_node(&world.state, host).is_some()))
    };
    assert_eq!(limited(&world), ["n1", "far"]);
    world.ask(ROOT, Action::Configure(parse("MusterLoginNodes=g1"))).unwrap();
    assert_eq!(limited(&world), ["n1", "far"]);
    invite(&mut world, "once", "far", None).unwrap();
    join(&mut world, "once", "far", "10.0.0.1").unwrap();
    assert_eq!(limited(&world), ["n1"]);
    let of_format_1 = Config { login_nodes: None, ..parse("") };
    world.ask(ROOT, Action::Configure(of_format_1)).unwrap();
    assert!(limited(&world).is_empty());
}

fn invite(world: &mut World, secret: &str, hosts: &str, network: Option<&str>) -> Result<(), Code> {
    let reuse = network.map(|it| Reuse { networks: vec![it.into()] });
    let proof = decide::proof(secret.as_bytes());
    let invite = Invite { proof, hosts: hosts.into(), lifetime_s: 60, reuse, role: 0 };
    world.ask(ROOT, Action::Invite(invite)).map(drop)
}

/// Joins with a new key. Returns the time of admission, or why the host is refused.
fn join(world: &mut World, secret: &'static str, host: &str, from: &str) -> Result<i64, String> {
    world.wait(1);
    let request = JoinRequest {
        secret: secret.into(),
        host: host.into(),
        agent_key: world.state.now().0.to_string().into(),
        address: from.into(),
        ..JoinRequest::default()
    };
    let (joined, events) = decide::join(&world.state, &request).map_err(|it| it.detail)?;
    world.happen(events);
    Ok(joined.admitted_ms)
}

#[test]
fn a_reusable_token_is_judged_at_each_use() {
    let mut world = World::with("MusterLoginNodes=g1");
    invite(&mut world, "once", "desk", None).unwrap();
    join(&mut world, "once", "desk", "10.9.0.1").unwrap();
    for host in ["g1", "desk"] {
        assert_eq!(invite(&mut world, "boot", host, Some("10.1.0.0/16")), Err(Code::InvalidHost));
    }
    assert_eq!(invite(&mut world, "boot", "n1", Some("10.1.0.0/33")), Err(Code::Malformed));
    invite(&mut world, "boot", "n[1-3],g2", Some("10.1.0.0/16")).unwrap();
    world.wait(400 * 86_400);

    let first = join(&mut world, "boot", "n1", "10.1.0.1").unwrap();
    let revision = world.state.hosts().revision();
    let second = join(&mut world, "boot", "n1", "10.1.7.7").unwrap();
    let admits = |time| world.state.hosts().admits("n1", muster_slurm::units::Time(time));
    assert_eq!([first, second].map(admits), [false, true]);
    assert_eq!(world.state.hosts().revocations_since(revision).since, Some(revision));
    assert_eq!(world.state.hosts().revocations_since(-1).since, None);

    let is_refused = |world: &mut World, host, from, cause| {
        let refusal = join(world, "boot", host, from).unwrap_err();
        assert!(refusal.contains(cause), "{refusal}");
    };
    is_refused(&mut world, "n1", "10.2.0.1", "neither the address");
    is_refused(&mut world, "g1", "10.1.0.1", "not for g1");
    is_refused(&mut world, "n3", "10.1.0.1", "not a configured node");
    world.ask(ROOT, Action::Configure(parse("NodeName=n3\nMusterLoginNodes=g2,n1"))).unwrap();
    join(&mut world, "boot", "n3", "10.1.0.1").unwrap();
    is_refused(&mut world, "g2", "10.1.0.1", "a login host");
    assert_eq!(trust::limited_node(&world.state, "n1"), Some("n1"));
    world.ask(ROOT, Action::Revoke("n3".into())).unwrap();
    is_refused(&mut world, "n3", "10.1.0.1", "n3 has been revoked");
    let id = decide::invitation_id(&decide::proof(b"boot"));
    world.ask(ROOT, Action::RevokeInvitation(id)).unwrap();
    is_refused(&mut world, "n2", "10.1.0.1", "expired or been revoked");
}
