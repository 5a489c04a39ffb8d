//! The simulated site: its hosts, its users and its configuration.

use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;
use std::{fmt, io};

use fastrand::Rng;
use muster_proto::v1::{Config, User};

use super::pick;

pub const CONTROLLERS: [&str; 3] = ["c0", "c1", "c2"];
pub const NODES: [&str; 4] = ["n0", "n1", "n2", "n3"];
pub const NODE_MEMORY_MIB: u64 = 4000;
pub const NODE_TIMEOUT: Duration = Duration::from_secs(5);

pub const ROOT: u32 = 0;
/// The user that the controllers run as.
pub const OPERATOR: u32 = 900;
pub const USERS: [u32; 5] = [ROOT, OPERATOR, 1001, 1002, 1003];

/// A `TopologyPlugin` and its `topology.conf`.
type Network = (&'static str, &'static str);

const FLAT: Network = ("default", "");
const TREE: Network = (
    "tree",
    "SwitchName=s0 Nodes=n[0-1]
    SwitchName=s1 Nodes=n[2-3]
    SwitchName=top Switches=s[0-1]",
);
const BLOCK: Network = (
    "block",
    "BlockName=b0 Nodes=n[0-1]
    BlockName=b1 Nodes=n[2-3]
    BlockSizes=2,4",
);

/// What follows the other `Gres` of a node with GPUs.
const SHARDS: &str = ",shard:4";

/// The lines with which a site tunes its scheduler. Half of the sites have none.
const TUNINGS: [&str; 6] = [
    "",
    "",
    "",
    "SchedulerParameters=bf_window=2,bf_max_job_test=8,bf_max_job_user=3,bf_max_job_array_resv=1,max_array_tasks=3
    PriorityFlags=NO_FAIR_TREE,ACCRUE_ALWAYS,INCR_ONLY,MAX_TRES_GRES
    FairShareDampeningFactor=2
    CreditNodeFailures=YES
    CompleteWait=1",
    "SchedulerParameters=bf_min_age_reserve=5,bf_min_prio_reserve=300,bf_max_job_start=1,assoc_limit_stop,expedite_keep_time=2
    PriorityFlags=DEPTH_OBLIVIOUS,SMALL_RELATIVE_TO_TIME,CALCULATE_RUNNING
    PriorityWeightJobSize=500
    CreditNodeFailures=YES
    PriorityUsageResetPeriod=DAILY
    SuspectAvoidWidth=2 SuspectInterval=2
    OverTimeLimit=1",
    "SchedulerParameters=bf_max_job_part=4,bf_max_job_assoc=3,bf_max_job_user_part=2,reduce_completing_frag
    PriorityWeightTRES=CPU=500,Mem=-100,GRES/gpu=300,License/solver=50
    CompleteWait=2
    PartitionName=DEFAULT IdleGpuWarnTime=0:01 IdleGpuCancelTime=0:02
    ResvOverRun=1",
];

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
    User { uid, gid: uid, name: format!("u{uid}"), group: format!("g{uid}"), ..User::default() }
}

/// The configuration of a scenario.
pub fn config() -> Config {
    static CONFIG: LazyLock<Config> = LazyLock::new(|| parse("CR_CPU_Memory", FLAT, SHARDS, ""));
    CONFIG.clone()
}

/// The configuration of a random run. A site that `is_upgraded` gets its newer settings only after it
/// has accepted jobs, so it has none that could leave one of those without a place.
pub(super) fn varied_config(rng: &mut Rng, is_upgraded: bool, saves_power: bool) -> Config {
    let programs = if saves_power { super::programs::SETTINGS } else { "" };
    let selections = [
        "CR_CPU_Memory",
        "CR_Core_Memory",
        "CR_Core_Memory,CR_Pack_Nodes",
        "CR_Core_Memory,CR_ONE_TASK_PER_CORE",
        "CR_Socket_Memory",
    ];
    match is_upgraded {
        true => parse(pick(rng, &selections[..3]), pick(rng, &[FLAT, TREE]), "", ""),
        false => parse(
            pick(rng, &selections),
            pick(rng, &[FLAT, TREE, BLOCK]),
            SHARDS,
            &format!("{}\n{programs}", pick(rng, &TUNINGS)),
        ),
    }
}

fn parse(selection: &str, (plugin, topology): Network, shards: &str, more: &str) -> Config {
    let text = format!(
        "ClusterName=sim
        SelectType=select/cons_tres
        SelectTypeParameters={selection}
        AllowSpecResourcesUsage=YES
        TopologyPlugin=topology/{plugin}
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
        {more}
        NodeName=DEFAULT CPUs=8 RealMemory={NODE_MEMORY_MIB}
        NodeName=n0
        NodeName=n1 Sockets=2 CoresPerSocket=2 ThreadsPerCore=2 Features=fast
        NodeName=n2 Gres=gpu:2,scratch:2{shards} Features=fast
        NodeName=n3 Gres=gpu:2,scratch:3{shards} Features=big CoreSpecCount=1 MemSpecLimit=200
        PartitionName=all Nodes=n[0-3] Default=YES GraceTime=1
        PartitionName=gpu Nodes=n[2-3] PriorityTier=2
        PartitionName=own Nodes=n[0-1] ExclusiveUser=YES MaxCPUsPerNode=6 DisableRootJobs=YES DefMemPerCPU=100",
        NODE_TIMEOUT.as_secs()
    );
    let mut read = |path: &Path| match path.file_name().and_then(|name| name.to_str()) {
        Some("slurm.conf") => Ok(text.clone().into_bytes()),
        Some("topology.conf") if !topology.is_empty() => Ok(topology.into()),
        _ => Err(io::ErrorKind::NotFound.into()),
    };
    let parsed = muster_slurm::config::parse(Path::new("slurm.conf"), &mut read);
    parsed.expect("the site's configuration is sound").config
}
