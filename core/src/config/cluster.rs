//! The keys that concern the whole cluster.

use std::collections::BTreeSet;

use muster_proto::v1::memory::Per;
use muster_proto::v1::{Config, Hooks, PartitionLimits, Privacy};

use super::key::{Fault, Key, Table, key, put, unsupported};
use super::value::{
    YES_OR_NO, boolean, either, is_any, joined, list, memory, numbers, positive, program,
    show_memory, whole,
};
use super::{CERTIFICATE_LIFETIME, check, sharing};
use crate::syntax::{Expected, array, gres, look_up, rlimit};

pub fn defaults() -> Config {
    Config {
        cluster_name: "cluster".into(),
        first_job_id: 1,
        max_job_count: 2_000_000,
        min_job_age_s: 300,
        kill_wait_s: 30,
        unkillable_timeout_s: 60,
        node_timeout_s: 300,
        return_to_service: true,
        memory_is_allocated: true,
        requeue_by_default: true,
        max_requeues: 5,
        inactive_limit_s: 60,
        max_step_count: 40_000,
        max_array_size: 1001,
        backfill: true,
        submit_filter_timeout_s: 5,
        head_interval_s: 3600,
        certificate_lifetime_s: CERTIFICATE_LIFETIME.as_secs(),
        priorities: Some(sharing::default_priorities()),
        privacy: Some(Privacy::default()),
        hooks: Some(Hooks::default()),
        propagated_limits: rlimit::NAMES.map(String::from).into(),
        ..Config::default()
    }
}

/// The keys that are in force and their values, by name, as `scontrol show config` lists them.
pub fn describe(config: &Config) -> Vec<(&'static str, String)> {
    let mut shown =
        Vec::from_iter(TABLE.keys().filter_map(|key| Some((key.name, key.show?(config)?))));
    shown.sort_by_key(|(name, _)| name.to_ascii_lowercase());
    shown
}

pub const TABLE: Table<Config> = Table {
    place: "slurm.conf",
    supported: &[SUPPORTED, sharing::KEYS, super::programs::KEYS],
    not_needed: NOT_NEEDED,
    unsupported: UNSUPPORTED,
};

const SUPPORTED: &[Key<Config>] = &[
    key("ClusterName", |c: &mut Config, v| {
        put(&mut c.cluster_name, check::name(v).map(str::to_lowercase))
    })
    .shown(|c| Some(c.cluster_name.clone())),
    key("DefMemPerCPU", |c: &mut Config, v| memory(&mut c.default_memory, Per::Cpu, v))
        .shown(|c| show_memory(c.default_memory, Per::Cpu)),
    key("DefMemPerNode", |c: &mut Config, v| memory(&mut c.default_memory, Per::Node, v))
        .shown(|c| show_memory(c.default_memory, Per::Node)),
    key("DependencyParameters", dependency_parameters)
        .shown(|c| either(c.kill_on_invalid_dependency, KILL_INVALID, "(null)")),
    key("EnforcePartLimits", partition_limits).shown(show_partition_limits),
    key("Epilog", |c: &mut Config, v| put(&mut hooks(c).epilog, program(v)))
        .shown(|c| show_hook(c, |hooks| &hooks.epilog)),
    key("FirstJobId", |c: &mut Config, v| put(&mut c.first_job_id, positive(v).map(u64::from)))
        .shown(|c| Some(c.first_job_id.to_string())),
    // The nodes' own lines say which there are.
    key("GresTypes", |_: &mut Config, _| Ok(())).shown(show_resource_names),
    key("HealthCheckInterval", |c: &mut Config, v| {
        put(&mut hooks(c).health_check_interval_s, whole(v))
    })
    .shown(|c| seconds(c.hooks.as_ref().map_or(0, |hooks| hooks.health_check_interval_s))),
    key("HealthCheckNodeState", health_check_states).shown(show_health_check_states),
    key("HealthCheckProgram", |c: &mut Config, v| put(&mut hooks(c).health_check, program(v)))
        .shown(|c| show_hook(c, |hooks| &hooks.health_check)),
    key("InactiveLimit", |c: &mut Config, v| put(&mut c.inactive_limit_s, whole(v)))
        .shown(|c| seconds(c.inactive_limit_s)),
    key("JobRequeue", |c: &mut Config, v| put(&mut c.requeue_by_default, boolean(v)))
        .shown(|c| either(c.requeue_by_default, "1", "0")),
    key("KillWait", |c: &mut Config, v| put(&mut c.kill_wait_s, whole(v)))
        .shown(|c| seconds(c.kill_wait_s)),
    key("Licenses", |c: &mut Config, v| put(&mut c.licenses, gres::parse_licenses(v)))
        .shown(|c| joined(c.licenses.iter().map(gres::format_counted))),
    key("MaxArraySize", |c: &mut Config, v| put(&mut c.max_array_size, whole(v)))
        .shown(|c| Some(c.max_array_size.to_string())),
    key("MaxBatchRequeue", |c: &mut Config, v| put(&mut c.max_requeues, whole(v)))
        .shown(|c| Some(c.max_requeues.to_string())),
    key("MaxJobCount", |c: &mut Config, v| put(&mut c.max_job_count, positive(v)))
        .shown(|c| Some(c.max_job_count.to_string())),
    key("MaxMemPerCPU", |c: &mut Config, v| memory(&mut c.max_memory, Per::Cpu, v))
        .shown(|c| show_memory(c.max_memory, Per::Cpu)),
    key("MaxMemPerNode", |c: &mut Config, v| memory(&mut c.max_memory, Per::Node, v))
        .shown(|c| show_memory(c.max_memory, Per::Node)),
    key("MaxStepCount", |c: &mut Config, v| put(&mut c.max_step_count, positive(v)))
        .shown(|c| Some(c.max_step_count.to_string())),
    key("MinJobAge", min_job_age).shown(|c| seconds(c.min_job_age_s)),
    key("Prolog", |c: &mut Config, v| put(&mut hooks(c).prolog, program(v)))
        .shown(|c| show_hook(c, |hooks| &hooks.prolog)),
    key("PrologEpilogTimeout", |c: &mut Config, v| put(&mut hooks(c).timeout_s, whole(v)))
        .shown(|c| Some(c.hooks.as_ref().map_or(0, |hooks| hooks.timeout_s).to_string())),
    key("PrologFlags", |_, v| {
        unsupported(list(v).filter(|flag| !is_any(flag, &["Alloc", "Contain"])))
    }),
    key("PropagateResourceLimits", |c: &mut Config, v| propagate(c, v, true))
        .shown(show_propagated),
    key("PropagateResourceLimitsExcept", |c, v| propagate(c, v, false)),
    key("RequeueExit", |c: &mut Config, v| put(&mut c.requeue_exits, numbers(v, EXIT_CODES)))
        .shown(|c| show_numbers(&c.requeue_exits)),
    key("RequeueExitHold", |c: &mut Config, v| {
        put(&mut c.requeue_hold_exits, numbers(v, EXIT_CODES))
    })
    .shown(|c| show_numbers(&c.requeue_hold_exits)),
    key("ReturnToService", return_to_service).shown(|c| either(c.return_to_service, "1", "0")),
    key("SchedulerParameters", scheduler_parameters)
        .shown(|c| either(c.no_hold_on_prolog_failure, NO_HOLD, "(null)")),
    key("SchedulerType", scheduler_type).shown(|c| either(c.backfill, BACKFILL, BUILTIN)),
    key("SelectType", select_type)
        .shown(|c| either(c.whole_nodes, "select/linear", "select/cons_tres")),
    key("SelectTypeParameters", select_parameters)
        .shown(|c| either(c.memory_is_allocated, "CR_CPU_MEMORY", "CR_CPU")),
    key("SlurmdParameters", agent_parameters)
        .shown(|c| either(c.config_overrides, "config_overrides", "(null)")),
    key("SlurmdTimeout", |c: &mut Config, v| put(&mut c.node_timeout_s, whole(v)))
        .shown(|c| seconds(c.node_timeout_s)),
    key("TaskEpilog", |c: &mut Config, v| put(&mut hooks(c).task_epilog, program(v)))
        .shown(|c| show_hook(c, |hooks| &hooks.task_epilog)),
    key("TaskProlog", |c: &mut Config, v| put(&mut hooks(c).task_prolog, program(v)))
        .shown(|c| show_hook(c, |hooks| &hooks.task_prolog)),
    key("UnkillableStepTimeout", |c: &mut Config, v| put(&mut c.unkillable_timeout_s, positive(v)))
        .shown(|c| seconds(c.unkillable_timeout_s)),
];

const NOT_NEEDED: &str = "
    AccountingStorageBackupHost AccountingStorageExternalHost AccountingStorageHost AccountingStorageLoc
    AccountingStorageParameters AccountingStoragePass AccountingStoragePort AccountingStorageType
    AccountingStorageUser AccountingStoreFlags AccountingStoreJobComment AuthAltParameters AuthAltTypes AuthInfo
    AuthType BackupAddr BackupController BatchStartTimeout CacheGroups CertgenParameters CertgenType
    CertmgrParameters CertmgrType CommunicationParameters ControlAddr ControlMachine CredType CryptoType
    DataParserParameters DebugFlags EioTimeout EpilogMsgTime FastSchedule GetEnvTimeout GroupUpdateForce
    GroupUpdateTime HashPlugin JobAcctGatherFrequency JobAcctGatherParams JobAcctGatherType
    JobCredentialPrivateKey JobCredentialPublicCertificate KeepAliveTime LaunchType LogTimeFormat MaxDBDMsgs
    MaxJobId MaxNodeCount MessageTimeout PluginDir PrEpParameters PrEpPlugins ProctrackType ReconfigFlags
    RoutePlugin SchedulerPort SlurmctldAddr SlurmctldDebug SlurmctldHost SlurmctldLogFile SlurmctldParameters
    SlurmctldPidFile SlurmctldPlugstack SlurmctldPort SlurmctldSyslogDebug SlurmctldTimeout SlurmdDebug
    SlurmdLogFile SlurmdPidFile SlurmdPort SlurmdSpoolDir SlurmdSyslogDebug SlurmdUser SlurmSchedLogFile
    SlurmSchedLogLevel SlurmUser SrunPortRange StateSaveLocation TaskPlugin TCPTimeout TLSParameters TLSType
    TreeWidth";

const UNSUPPORTED: &str = "
    AcctGatherEnergyType=acct_gather_energy/none AcctGatherFilesystemType=acct_gather_filesystem/none
    AcctGatherInterconnectType=acct_gather_interconnect/none AcctGatherNodeFreq=0
    AcctGatherProfileType=acct_gather_profile/none AllowSpecResourcesUsage=NO|0 BcastExclude BcastParameters
    BurstBufferType=burst_buffer/none CliFilterPlugins CompleteWait=0 CoreSpecPlugin=core_spec/none CpuFreqDef
    CpuFreqGovernors DefCpuPerGPU DefMemPerGPU=0 DisableRootJobs=NO|0 EpilogSlurmctld EpilogTimeout
    ExtSensorsFreq=0 ExtSensorsType=ext_sensors/none FairShareDampeningFactor FederationParameters GpuFreqDef
    InteractiveStepOptions JobCompHost JobCompLoc JobCompParams JobCompPass JobCompPort JobCompType=jobcomp/none
    JobCompUser JobContainerType=job_container/none JobFileAppend=0 JobSubmitPlugins KillOnBadExit=0
    LaunchParameters MaxTasksPerNode MCSParameters MCSPlugin=mcs/none MpiDefault=none
    MpiParams NodeFeaturesPlugins OverTimeLimit=0 PlugStackConfig PowerParameters PowerPlugin=power/none
    PreemptExemptTime PreemptParameters PriorityParameters PrioritySiteFactorParameters
    PrioritySiteFactorPlugin=site_factor/none PriorityUsageResetPeriod=NONE PriorityWeightTRES PrologSlurmctld
    PrologTimeout PropagatePrioProcess=0 RebootProgram ResumeFailProgram ResumeProgram ResumeRate ResumeTimeout
    ResvEpilog ResvOverRun=0 ResvProlog SchedulerTimeSlice ScronParameters SlurmctldPrimaryOffProg
    SlurmctldPrimaryOnProg SrunEpilog SrunProlog SuspendExcNodes SuspendExcParts SuspendExcStates SuspendProgram
    SuspendRate SuspendTime=-1|INFINITE|NONE SuspendTimeout SwitchParameters SwitchType=switch/none
    TaskPluginParam TmpFS=/tmp TopologyParam TopologyPlugin=topology/none|topology/default TrackWCKey=NO|0
    UnkillableStepProgram UsePAM=NO|0 VSizeFactor=0 WaitTime=0 X11Parameters";

const EXIT_CODES: u32 = 256;
const BACKFILL: &str = "sched/backfill";
const BUILTIN: &str = "sched/builtin";
const NO_HOLD: &str = "nohold_on_prolog_fail";
const KILL_INVALID: &str = "kill_invalid_depend";

fn show_numbers(numbers: &[u32]) -> Option<String> {
    joined([array::format(&numbers.iter().copied().collect())])
}

fn show_resource_names(config: &Config) -> Option<String> {
    let has_gpus = config.nodes.iter().any(|node| !node.gpus.is_empty());
    let others = config.nodes.iter().flat_map(|node| &node.resources).flat_map(|it| &it.has);
    let names = others.map(|has| &*has.name).chain(has_gpus.then_some(gres::GPU));
    joined(BTreeSet::from_iter(names).into_iter().map(String::from))
}

fn hooks(config: &mut Config) -> &mut Hooks {
    config.hooks.get_or_insert_default()
}

fn show_hook(config: &Config, path: fn(&Hooks) -> &String) -> Option<String> {
    joined(config.hooks.iter().map(path).cloned())
}

fn health_check_states(config: &mut Config, text: &str) -> Result<(), Fault> {
    let names = |states: &[&str]| list(text).any(|state| is_any(state, states));
    let (busy, idle) = (names(&["ANY", "ALLOC", "MIXED"]), names(&["ANY", "IDLE"]));
    let hooks = hooks(config);
    (hooks.health_check_skips_busy, hooks.health_check_skips_idle) = (idle && !busy, busy && !idle);
    unsupported(
        list(text).filter(|state| !is_any(state, &["ANY", "ALLOC", "MIXED", "IDLE", "CYCLE"])),
    )
}

fn show_health_check_states(config: &Config) -> Option<String> {
    let hooks = config.hooks.as_ref()?;
    match (hooks.health_check_skips_busy, hooks.health_check_skips_idle) {
        (false, false) => Some("ANY".into()),
        (only_idle, _) => either(only_idle, "IDLE", "ALLOC,MIXED"),
    }
}

fn scheduler_type(config: &mut Config, text: &str) -> Result<(), Fault> {
    let backfill = look_up(&[(BACKFILL, true), (BUILTIN, false)], text);
    put(&mut config.backfill, backfill.ok_or(Expected("sched/backfill or sched/builtin")))
}

fn dependency_parameters(config: &mut Config, text: &str) -> Result<(), Fault> {
    config.kill_on_invalid_dependency |= list(text).any(|word| is_any(word, &[KILL_INVALID]));
    unsupported(list(text).filter(|word| !is_any(word, &[KILL_INVALID])))
}

fn scheduler_parameters(config: &mut Config, text: &str) -> Result<(), Fault> {
    let no_hold = |word: &str| is_any(word, &[NO_HOLD]);
    config.no_hold_on_prolog_failure = list(text).any(no_hold);
    dependency_parameters(
        config,
        &Vec::from_iter(list(text).filter(|word| !no_hold(word))).join(","),
    )
}

fn seconds(count: u32) -> Option<String> {
    Some(format!("{count} sec"))
}

const PARTITION_LIMITS: [(&str, PartitionLimits); 3] =
    [("NO", PartitionLimits::Wait), ("ANY", PartitionLimits::Any), ("ALL", PartitionLimits::All)];

fn partition_limits(config: &mut Config, text: &str) -> Result<(), Fault> {
    let old_form = look_up(&YES_OR_NO, text)
        .map(|yes| if yes { PartitionLimits::Any } else { PartitionLimits::Wait });
    config.set_partition_limits(
        look_up(&PARTITION_LIMITS, text).or(old_form).ok_or(Expected("NO, ANY or ALL"))?,
    );
    Ok(())
}

fn show_partition_limits(config: &Config) -> Option<String> {
    PARTITION_LIMITS
        .iter()
        .find(|(_, limits)| *limits == config.partition_limits())
        .map(|&(name, _)| name.into())
}

/// Slurm takes 0 for never forgetting a job, which would let memory follow history.
fn min_job_age(config: &mut Config, text: &str) -> Result<(), Fault> {
    match whole(text)? {
        0 => unsupported([text]),
        age => put(&mut config.min_job_age_s, Ok(age)),
    }
}

fn propagate(config: &mut Config, text: &str, keep_named: bool) -> Result<(), Fault> {
    let named = rlimit::parse(text)?;
    let kept = rlimit::NAMES.into_iter().filter(|name| named.contains(name) == keep_named);
    put(&mut config.propagated_limits, Ok(kept.map(String::from).collect()))
}

fn show_propagated(config: &Config) -> Option<String> {
    Some(match &config.propagated_limits[..] {
        [] => "NONE".into(),
        all if all == rlimit::NAMES => "ALL".into(),
        some => some.join(","),
    })
}

/// With 2, Slurm also returns a node that is down for another reason than its silence.
fn return_to_service(config: &mut Config, text: &str) -> Result<(), Fault> {
    config.return_to_service =
        look_up(&[("0", false), ("1", true), ("2", true)], text).ok_or(Expected("0, 1 or 2"))?;
    unsupported((text == "2").then_some(text))
}

fn select_type(config: &mut Config, text: &str) -> Result<(), Fault> {
    config.whole_nodes = is_any(text, &["select/linear"]);
    unsupported(
        (!config.whole_nodes && !is_any(text, &["select/cons_tres", "select/cons_res"]))
            .then_some(text),
    )
}

fn select_parameters(config: &mut Config, text: &str) -> Result<(), Fault> {
    let names = |words: &[&str]| list(text).any(|word| is_any(word, words));
    config.memory_is_allocated =
        names(&["CR_CPU_Memory", "CR_Core_Memory", "CR_Socket_Memory", "CR_Memory"])
            || !names(&["CR_CPU", "CR_Core", "CR_Socket"]);
    unsupported(list(text).filter(|word| {
        !is_any(word, &["CR_CPU", "CR_CPU_Memory", "CR_Core", "CR_Core_Memory", "CR_Memory"])
    }))
}

fn agent_parameters(config: &mut Config, text: &str) -> Result<(), Fault> {
    let overrides = |word: &str| is_any(word, &["config_overrides"]);
    config.config_overrides = list(text).any(overrides);
    unsupported(list(text).filter(|word| !overrides(word)))
}
