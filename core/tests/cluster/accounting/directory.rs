//! Builders for edits to accounts, users and QOS, and tests of who may make each edit.

use muster_proto::v1::edit::Kind as Edit;
use muster_proto::v1::limit::Kind;
use muster_proto::v1::person::Level;

use crate::world::*;

pub const ENFORCED: &str = "AccountingStorageEnforce=limits,qos\n";

pub fn limit(kind: Kind, tres: &str, value: u64) -> Limit {
    Limit { kind: kind.into(), tres: tres.into(), value }
}

pub fn account(name: &str, parent: &str, shares: u32, limits: &[Limit]) -> Vec<Edit> {
    let account = name.into();
    let parent = parent.into();
    let limits = limits.into();
    vec![
        Edit::Account(Account { name: name.into(), ..Account::default() }),
        Edit::Association(Association {
            account,
            parent,
            shares: Some(shares),
            limits,
            ..<_>::default()
        }),
    ]
}

/// The account becomes the user's default.
pub fn member(uid: u32, account: &str, shares: u32, limits: &[Limit]) -> Vec<Edit> {
    let user = user(uid).name;
    let account = account.to_owned();
    let limits = limits.into();
    vec![
        Edit::Person(Person {
            name: user.clone(),
            default_account: account.clone(),
            ..Person::default()
        }),
        Edit::Association(Association {
            account,
            user,
            shares: Some(shares),
            limits,
            ..<_>::default()
        }),
    ]
}

impl World {
    pub fn edit<const N: usize>(&mut self, uid: u32, edits: [Vec<Edit>; N]) -> Result<(), Code> {
        let edits =
            edits.concat().into_iter().map(|kind| muster_proto::v1::Edit { kind: Some(kind) });
        let edits = Edits { revision: self.state.directory().revision, edits: edits.collect() };
        self.ask(uid, Action::EditDirectory(edits)).map(drop)
    }

    /// Adds a QOS, and lets everyone use it.
    pub fn add_qos(&mut self, qos: Qos) {
        let mut root = self.state.directory().own("root").unwrap().clone();
        root.qos.push(qos.name.clone());
        self.edit(ROOT, [vec![Edit::Qos(qos), Edit::Association(root)]]).unwrap();
    }

    pub fn association(&self, account: &str, uid: Option<u32>) -> Association {
        let name = uid.map(|uid| user(uid).name).unwrap_or_default();
        self.state.directory().find(account, &name, "").unwrap().clone()
    }
}

fn lab() -> World {
    let mut world = World::with(ENFORCED);
    let cap = [limit(Kind::MaxJobs, "", 5)];
    world
        .edit(
            ROOT,
            [
                account("lab", "root", 1, &cap),
                account("other", "root", 1, &[]),
                member(OWNER, "lab", 1, &[]),
            ],
        )
        .unwrap();
    world
}

#[test]
fn an_unsound_batch_changes_nothing() {
    let mut world = lab();
    let own = world.association("lab", Some(OWNER));
    let circle = |name: &str, other: &str| {
        Edit::Qos(Qos { name: name.into(), preempt: vec![other.into()], ..Qos::default() })
    };
    let unsound = [
        account("orphan", "absent", 1, &[]),
        account("Upper", "root", 1, &[]),
        account("a:b", "root", 1, &[]),
        [account("lab", "other", 1, &[]), account("other", "lab", 1, &[])].concat(),
        account("root", "lab", 1, &[]),
        member(7, "absent", 1, &[]),
        member(7, "lab", 1, &[limit(Kind::MinTres, "cpu", 1)]),
        member(7, "lab", 1, &[limit(Kind::GrpTres, "energy", 1)]),
        vec![Edit::RemoveAccount("lab".into())],
        vec![Edit::RemoveAssociation(own.id)],
        vec![Edit::RemoveQos("normal".into())],
        vec![circle("a", "b"), circle("b", "a")],
    ];
    for edits in unsound {
        assert_eq!(world.edit(ROOT, [edits.clone()]), Err(Code::InvalidEdit), "{edits:?}");
    }
    assert_eq!(
        world.ask(ROOT, Action::EditDirectory(Edits::default())),
        Err(Code::DirectoryChanged)
    );
    world.submit("hold");
    let leave = vec![Edit::RemoveAssociation(own.id), Edit::RemovePerson(own.user)];
    assert_eq!(world.edit(ROOT, [leave]), Err(Code::InUseByJobs));
    assert_eq!(world.state.directory().revision, 1);
}

#[test]
fn a_coordinator_manages_what_is_below_their_account_and_no_more() {
    const HEAD: u32 = 2000;
    let mut world = lab();
    let coordinated = |name: &str| {
        vec![Edit::Account(Account {
            name: name.into(),
            coordinators: vec![user(HEAD).name],
            ..<_>::default()
        })]
    };
    world
        .edit(ROOT, [member(HEAD, "lab", 1, &[]), member(9, "other", 1, &[]), coordinated("lab")])
        .unwrap();
    world.add_qos(Qos { name: "fast".into(), ..Qos::default() });
    let own = Association { qos: vec!["-fast".into()], ..world.association("lab", None) };
    world.edit(ROOT, [vec![Edit::Association(own)]]).unwrap();

    world
        .edit(
            HEAD,
            [account("team", "lab", 1, &[]), member(7, "team", 1, &[limit(Kind::MaxJobs, "", 5)])],
        )
        .unwrap();
    let faster = Association { qos: vec!["+fast".into()], ..world.association("team", Some(7)) };
    let promoted = Person {
        wckeys: Vec::new(),
        default_wckey: String::new(),
        name: user(7).name,
        default_account: "team".into(),
        level: Level::Operator.into(),
    };
    let denied = [
        account("lab", "root", 99, &[]),
        account("team", "other", 1, &[]),
        account("other", "lab", 1, &[]),
        [account("other", "lab", 1, &[]), member(8, "other", 1, &[])].concat(),
        member(8, "other", 1, &[]),
        member(9, "lab", 1, &[]),
        member(8, "team", 1, &[limit(Kind::MaxJobs, "", 6)]),
        coordinated("other"),
        vec![Edit::Association(faster)],
        vec![Edit::Person(promoted)],
        vec![Edit::ResetAssociation(world.association("team", None).id)],
    ];
    for edits in denied {
        assert_eq!(world.edit(HEAD, [edits.clone()]), Err(Code::AccessDenied), "{edits:?}");
    }
    assert_eq!(world.edit(OWNER, [member(8, "lab", 1, &[])]), Err(Code::AccessDenied));
    let [theirs, others] = [7, 9].map(|uid| world.submit_as(uid, ""));
    assert_eq!(
        [theirs, others].map(|job| world.cancel(HEAD, job)),
        [Ok(()), Err(Code::AccessDenied)]
    );
}

#[test]
fn no_level_lets_anyone_act_as_another_user_or_as_root() {
    let mut world = lab();
    let person = |level: Level| {
        vec![Edit::Person(Person {
            wckeys: Vec::new(),
            default_wckey: String::new(),
            name: user(5).name,
            default_account: String::new(),
            level: level.into(),
        })]
    };
    let [running, held] = ["", "hold"].map(|words| world.submit(words));
    world.edit(ROOT, [person(Level::Operator)]).unwrap();
    assert_eq!(world.edit(5, [person(Level::Administrator)]), Err(Code::AccessDenied));
    world.update(5, only(running), job_change::Field::AddMinutes(5)).unwrap();
    world.edit(ROOT, [person(Level::Administrator)]).unwrap();

    let step = StartStep {
        job: running.0,
        spec: Some(<_>::default()),
        payload: Some(<_>::default()),
        ..<_>::default()
    };
    assert_eq!(world.ask(5, Action::StartStep(step)), Err(Code::AccessDenied));
    assert_eq!(
        world.update(5, only(held), job_change::Field::Stdout("/x".into())),
        Err(Code::AccessDenied)
    );
    assert_eq!(world.ask(5, Action::Configure(parse("Prolog=/x"))), Err(Code::AccessDenied));
}

#[test]
fn partitions_admit_accounts_groups_and_qos() {
    let partitions = "PartitionName=owned Nodes=n2 AllowAccounts=lab\nPartitionName=staff Nodes=g1 AllowGroups=g1000\nPartitionName=slow Nodes=g2 DenyQos=normal";
    let mut world = lab();
    world.ask(ROOT, Action::Configure(parse(&format!("{ENFORCED}{partitions}")))).unwrap();
    world
        .edit(
            ROOT,
            [account("team", "lab", 1, &[]), member(7, "team", 1, &[]), member(9, "other", 1, &[])],
        )
        .unwrap();
    let refused = [
        (9, "p=owned", Code::InvalidAccount),
        (9, "p=staff", Code::GroupNotAllowed),
        (9, "p=slow", Code::InvalidQos),
        (9, "A=lab", Code::InvalidAccount),
        (3, "", Code::InvalidAccount),
    ];
    for (uid, words, code) in refused {
        assert_eq!(world.ask(uid, submit(words)), Err(code), "{words}");
    }
    let jobs = [(7, "p=owned"), (OWNER, "p=staff"), (9, "p=owned,staff,all t=5")]
        .map(|(uid, words)| world.submit_as(uid, words));
    assert_eq!(world.statuses(jobs), ["n2", "g1", "n1"]);
}

#[test]
fn private_data_hides_the_jobs_and_accounts_of_others() {
    let mut world = lab();
    world.edit(ROOT, [member(9, "other", 1, &[])]).unwrap();
    world.ask(ROOT, Action::Configure(parse("PrivateData=jobs,users,usage"))).unwrap();
    let job = world.submit("");
    let seen = [ROOT, OWNER, 9].map(|uid| {
        let user = user(uid);
        let privacy =
            muster_core::policy::privacy::PrivacyFilter::new(&world.state, &world.state, &user);
        (
            privacy.sees_job(world.state.job(job).unwrap()),
            privacy.directory().people.len(),
            privacy.shares(world.state.now()).len(),
        )
    });
    assert_eq!(seen, [(true, 3, 6), (true, 1, 3), (false, 1, 3)]);
}
