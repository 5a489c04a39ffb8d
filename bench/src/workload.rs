//! A large cluster, its thousand users, and the jobs that they submit.

use std::sync::LazyLock;

use fastrand::Rng;
use muster_proto::v1::command::Action;
use muster_proto::v1::edit::Kind;
use muster_proto::v1::{
    Account, Association, Edit, Edits, Environment, GpuRequest, JobSpec, Limit, Payload, Person,
    Resources, Submit, User, limit,
};

pub const USERS: u32 = 1000;
const ACCOUNTS: u32 = 50;
/// How many kinds of job each user has.
const HABITS: u32 = 4;
const ENVIRONMENT_VARIABLES: usize = 64;

pub fn node(index: u32) -> String {
    format!("n{index:06}")
}

/// A tenth of the nodes have GPUs.
pub fn conf(nodes: u32) -> String {
    let plain = nodes - nodes / 10;
    let last = nodes - 1;
    format!(
        "ClusterName=bench\nDefMemPerCPU=2000\nSlurmdParameters=config_overrides\n\
         AccountingStorageEnforce=associations,limits\nPriorityType=priority/multifactor\n\
         PriorityWeightFairshare=10000\nPriorityWeightAge=1000\n\
         NodeName=DEFAULT CPUs=64 RealMemory=256000\nNodeName=n[000000-{:06}]\n\
         NodeName=n[{plain:06}-{last:06}] Gres=gpu:4\nPartitionName=main Nodes=ALL Default=YES\n",
        plain - 1
    )
}

/// Makes the accounts of a new cluster. Each account may have a fifth of the CPUs, and each user 200
/// jobs.
pub fn accounts(nodes: u32, revision: u64) -> Action {
    let association = |account: u32, kind: limit::Kind, tres: &str, value: u32| Association {
        account: format!("a{account}"),
        shares: Some(1),
        limits: vec![Limit { kind: kind.into(), tres: tres.into(), value: value.into() }],
        ..<_>::default()
    };
    let accounts = (0..ACCOUNTS).flat_map(|index| {
        let own = association(index, limit::Kind::GrpTres, "cpu", (nodes * 64 / 5).max(1024));
        let account = Account { name: own.account.clone(), ..<_>::default() };
        [Kind::Account(account), Kind::Association(Association { parent: "root".into(), ..own })]
    });
    let users = (0..USERS).flat_map(|index| {
        let name = user(index).name;
        let own = association(index % ACCOUNTS, limit::Kind::MaxJobs, "", 200);
        let person = Person {
            name: name.clone(),
            default_account: own.account.clone(),
            ..Person::default()
        };
        [Kind::Person(person), Kind::Association(Association { user: name, ..own })]
    });
    let edits = accounts.chain(users).map(|kind| Edit { kind: Some(kind) }).collect();
    Action::EditDirectory(Edits { revision, edits })
}

pub fn user(index: u32) -> User {
    let uid = 100_000 + index;
    let name = format!("user{index}");
    User { uid, gid: 100, name, group: "users".into(), ..User::default() }
}

/// A user's own environment, of 4 KiB.
fn environment(user: u32) -> Environment {
    static ALL: LazyLock<Vec<Environment>> = LazyLock::new(|| {
        let of = |user: u32| {
            let variable =
                |index| format!("VARIABLE_{index:02}=/home/user{user:04}/{:x<37}", "").into();
            Environment {
                variables: (0..ENVIRONMENT_VARIABLES).map(variable).collect(),
                ..<_>::default()
            }
        };
        (0..USERS).map(of).collect()
    });
    ALL[user as usize].clone()
}

/// Makes a random job, with a name and a script of its own. One in ten takes a GPU, one in a hundred
/// 16 whole nodes, and one in two thousand a tenth of the cluster's `nodes`.
pub fn job(rng: &mut Rng, nodes: u32) -> (User, Submit) {
    let index = rng.u32(..USERS);
    let mut habit = Rng::with_seed((index * HABITS + rng.u32(..HABITS)).into());
    let whole = |count| Resources { min_nodes: Some(count), exclusive: true, ..<_>::default() };
    let resources = match habit.u32(..100) {
        _ if rng.u32(..2000) == 0 => whole(nodes / 10),
        0 => whole(16),
        1..=10 => Resources {
            cpus_per_task: Some(8),
            gpus: Some(GpuRequest { count: 1, ..<_>::default() }),
            ..<_>::default()
        },
        _ => Resources { cpus_per_task: habit.choice([1, 4, 8, 16, 32, 64]), ..<_>::default() },
    };
    let home = format!("/home/user{index}/project");
    let seed = rng.u32(..);
    let spec = JobSpec {
        name: format!("run-{seed}"),
        resources: Some(resources),
        time_limit_minutes: habit.choice([60, 240, 1440]),
        command: format!("{home}/job.sh").into(),
        work_dir: home.clone().into(),
        submit_dir: home.into(),
        submit_host: "login".into(),
        ..JobSpec::default()
    };
    let payload = Payload {
        script: format!("#!/bin/sh\nmodule load solver\nsrun ./simulate --seed {seed}\n").into(),
        environment: Some(environment(index)),
        invocation: None,
    };
    (user(index), Submit { spec: Some(spec), payload: Some(payload), ..Submit::default() })
}
