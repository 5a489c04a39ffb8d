//! A large cluster, its thousand users, and the jobs that they submit.

use fastrand::Rng;
use muster_proto::v1::{GpuRequest, JobSpec, Payload, Resources, Submit, User};

pub const USERS: u32 = 1000;
const ACCOUNTS: u32 = 50;
/// How many kinds of job each user has.
const HABITS: u32 = 4;

pub fn node(index: u32) -> String {
    format!("n{index:06}")
}

/// A tenth of the nodes have GPUs.
pub fn conf(nodes: u32) -> String {
    let (plain, last) = (nodes - nodes / 10, nodes - 1);
    format!(
        "ClusterName=bench\nDefMemPerCPU=2000\nSlurmdParameters=config_overrides\n\
         AccountingStorageEnforce=associations,limits\nPriorityType=priority/multifactor\n\
         PriorityWeightFairshare=10000\nPriorityWeightAge=1000\n\
         NodeName=DEFAULT CPUs=64 RealMemory=256000\nNodeName=n[000000-{:06}]\n\
         NodeName=n[{plain:06}-{last:06}] Gres=gpu:4\nPartitionName=main Nodes=ALL Default=YES\n",
        plain - 1
    )
}

/// For `sacctmgr load`. Each account may have a twentieth of the CPUs.
pub fn accounts(nodes: u32) -> String {
    let mut text = String::from("Cluster - 'bench'\n");
    for account in 0..ACCOUNTS {
        let cpus = (nodes * 64 / 20).max(1024);
        text += &format!(
            "Parent - 'root'\nAccount - 'a{account}':GrpTRES=cpu={cpus}\nParent - 'a{account}'\n"
        );
        for index in (account..USERS).step_by(ACCOUNTS as usize) {
            text +=
                &format!("User - '{}':DefaultAccount='a{account}':MaxJobs=200\n", user(index).name);
        }
    }
    text
}

pub fn user(index: u32) -> User {
    let (uid, name) = (100_000 + index, format!("user{index}"));
    User { uid, gid: 100, name, group: "users".into(), groups: Vec::new() }
}

/// One in ten takes a GPU, and one in a hundred takes 16 whole nodes.
pub fn job(rng: &mut Rng) -> (User, Submit) {
    let index = rng.u32(..USERS);
    let mut habit = Rng::with_seed((index * HABITS + rng.u32(..HABITS)).into());
    let resources = match habit.u32(..100) {
        0 => Resources { min_nodes: Some(16), exclusive: true, ..<_>::default() },
        1..=10 => Resources {
            cpus_per_task: Some(8),
            gpus: Some(GpuRequest { count: 1, ..<_>::default() }),
            ..<_>::default()
        },
        _ => Resources { cpus_per_task: habit.choice([1, 4, 8, 16, 32, 64]), ..<_>::default() },
    };
    let home = format!("/home/user{index}/project");
    let spec = JobSpec {
        name: format!("run-{}", rng.u32(..1000)),
        resources: Some(resources),
        time_limit_minutes: habit.choice([60, 240, 1440]),
        command: format!("{home}/job.sh").into(),
        work_dir: home.clone().into(),
        submit_dir: home.into(),
        submit_host: "login".into(),
        ..JobSpec::default()
    };
    let payload = Payload { script: "#!/bin/sh\n./simulate\n".into(), ..Payload::default() };
    (user(index), Submit { spec: Some(spec), payload: Some(payload), ..Submit::default() })
}
