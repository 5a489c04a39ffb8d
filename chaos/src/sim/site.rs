//! The simulated site: its hosts, its users and its configuration.

use std::fmt;
use std::sync::LazyLock;
use std::time::Duration;

use muster_proto::v1::{Config, User};

pub const CONTROLLERS: [&str; 3] = ["c0", "c1", "c2"];
pub const NODES: [&str; 4] = ["n0", "n1", "n2", "n3"];
pub const NODE_MEMORY_MIB: u64 = 4000;
pub const NODE_TIMEOUT: Duration = Duration::from_secs(5);

pub const ROOT: u32 = 0;
/// The user that the controllers run as.
pub const OPERATOR: u32 = 900;
pub const USERS: [u32; 5] = [ROOT, OPERATOR, 1001, 1002, 1003];

/// A controller or a node, by its index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SimHost {
    Controller(usize),
    Node(usize),
}

impl fmt::Display for SimHost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::Controller(index) => CONTROLLERS[index],
            Self::Node(index) => NODES[index],
        })
    }
}

pub fn user(uid: u32) -> User {
    User { uid, gid: uid, name: format!("u{uid}"), group: format!("g{uid}"), groups: Vec::new() }
}

pub fn config() -> Config {
    static CONFIG: LazyLock<Config> = LazyLock::new(|| {
        let text = format!(
            "ClusterName=sim
            SelectType=select/cons_tres
            SelectTypeParameters=CR_CPU_Memory
            DefMemPerCPU=200
            KillWait=1
            InactiveLimit=4
            UnkillableStepTimeout=1
            MaxBatchRequeue=2
            SlurmdTimeout={}
            AccountingStorageEnforce=limits
            PriorityType=priority/multifactor
            PriorityWeightFairshare=1000
            PriorityWeightAge=100
            PriorityMaxAge=60
            PriorityCalcPeriod=1
            PreemptType=preempt/partition_prio
            MailProg=/mailer
            ScriptRetention=0:30
            RequeueExit=98
            RequeueExitHold=99
            Licenses=solver:2
            NodeName=DEFAULT CPUs=8 RealMemory={NODE_MEMORY_MIB}
            NodeName=n0
            NodeName=n1 Sockets=2 CoresPerSocket=2 ThreadsPerCore=2 Features=fast
            NodeName=n2 Gres=gpu:2,scratch:2 Features=fast
            NodeName=n3 Gres=gpu:2,scratch:3 Features=big CoreSpecCount=1 MemSpecLimit=200
            PartitionName=all Nodes=n[0-3] Default=YES GraceTime=1
            PartitionName=gpu Nodes=n[2-3] PriorityTier=2
            PartitionName=own Nodes=n[0-1] ExclusiveUser=YES MaxCPUsPerNode=6 DisableRootJobs=YES DefMemPerCPU=100",
            NODE_TIMEOUT.as_secs()
        );
        let parsed = muster_slurm::config::parse_alone("slurm.conf", &text);
        parsed.expect("the site's configuration is sound").config
    });
    CONFIG.clone()
}
