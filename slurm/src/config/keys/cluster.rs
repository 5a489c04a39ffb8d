//! The cluster-wide keys of `slurm.conf`: first those that Muster supports, then those that it does
//! not.
//!
//! To add a key, add its row to `SUPPORTED`, and delete the key from `UNBUILT` if it is listed
//! there.

use std::collections::BTreeSet;

use muster_proto::v1::memory::Per;
use muster_proto::v1::{Config, Hooks, PartitionLimits, PreemptType, Privacy};

use super::accounting;
use super::layout::steps;
use super::losses::{LEAST_LOADED, OVER_TIME, POWER, SUSPENSION, never_preempts};
use crate::config::bounds::CERTIFICATE_LIFETIME;
use crate::config::check;
use crate::config::table::key::{ConfigKey, KeyTable, key, put, unsupported};
use crate::config::table::unbuilt::{
    FinalSettings, UnbuiltRule, changes, met, not_needed, restricts, warns,
};
use crate::config::table::value::{
    ValueError, YES_OR_NO, boolean, either, is_any, joined, list, memory, numbers, positive,
    program, short_text, show_memory, storage, whole,
};
use crate::limits::SCRIPT_BYTES;
use crate::syntax::{ExpectedSyntax, array, gres, look_up, rlimit};

/// The configuration of an empty file. Most defaults come from the keys' rows. The others are here,
/// because they have no row in `TABLE` or are used elsewhere too.
pub fn defaults() -> Config {
    let mut config = Config {
        unkillable_timeout_s: 60,
        return_to_service: true,
        memory_is_allocated: true,
        certificate_lifetime_s: CERTIFICATE_LIFETIME.as_secs(),
        privacy: Some(Privacy::default()),
        hooks: Some(Hooks::default()),
        ..Config::default()
    };
    TABLE.set_defaults(&mut config);
    config
}

pub const TABLE: KeyTable<Config> = KeyTable {
    place: "slurm.conf",
    supported: &[
        SUPPORTED,
        accounting::KEYS,
        super::layout::KEYS,
        super::lua::KEYS,
        super::programs::KEYS,
        super::launch::KEYS,
        super::trust::KEYS,
    ],
    unbuilt: UNBUILT,
};

const SUPPORTED: &[ConfigKey<Config>] = &[
    key("ClusterName", |c: &mut Config, v| {
        put(&mut c.cluster_name, check::name(v).map(str::to_lowercase))
    })
    .shown(|c| Some(c.cluster_name.clone()))
    .defaults_to("cluster"),
    key("DefMemPerCPU", |c: &mut Config, v| memory(&mut c.default_memory, Per::Cpu, v))
        .shown(|c| show_memory(c.default_memory, Per::Cpu)),
    key("DefMemPerNode", |c: &mut Config, v| memory(&mut c.default_memory, Per::Node, v))
        .shown(|c| show_memory(c.default_memory, Per::Node)),
    key("DependencyParameters", dependency_parameters)
        .shown(|c| either(c.kill_on_invalid_dependency, KILL_INVALID, "(null)")),
    key("TrackWCKey", |c: &mut Config, v| put(&mut c.tracks_wckeys, boolean(v)))
        .shown(|c| either(c.tracks_wckeys, "Yes", "No")),
    key("DisableRootJobs", |c: &mut Config, v| put(&mut c.disables_root_jobs, boolean(v)))
        .shown(|c| either(c.disables_root_jobs, "Yes", "No")),
    key("EnforcePartLimits", partition_limits).shown(show_partition_limits),
    key("Epilog", epilog).shown(|c| {
        joined(c.hooks.iter().flat_map(|h| [&h.epilog].into_iter().chain(&h.more_epilogs)).cloned())
    }),
    key("FirstJobId", |c: &mut Config, v| put(&mut c.first_job_id, positive(v).map(u64::from)))
        .shown(|c| Some(c.first_job_id.to_string()))
        .defaults_to("1"),
    // The value is ignored, because the `NodeName` lines declare the types.
    key("GresTypes", |_: &mut Config, _| Ok(())).shown(show_resource_names),
    key("HealthCheckInterval", |c: &mut Config, v| {
        put(&mut hooks(c).health_check_interval_s, whole(v))
    })
    .shown(|c| seconds(c.hooks.as_ref().map_or(0, |hooks| hooks.health_check_interval_s))),
    key("HealthCheckNodeState", health_check_states).shown(show_health_check_states),
    key("HealthCheckProgram", |c: &mut Config, v| put(&mut hooks(c).health_check, program(v)))
        .shown(|c| show_hook(c, |hooks| &hooks.health_check)),
    key("InactiveLimit", |c: &mut Config, v| put(&mut c.inactive_limit_s, whole(v)))
        .shown(|c| seconds(c.inactive_limit_s))
        .defaults_to("60"),
    key("JobAcctGatherFrequency", gather_frequency)
        .shown(|c| either(c.sample_interval_s > 0, &c.sample_interval_s.to_string(), "(null)")),
    key("JobRequeue", |c: &mut Config, v| put(&mut c.requeue_by_default, boolean(v)))
        .shown(|c| either(c.requeue_by_default, "1", "0"))
        .defaults_to("1"),
    key("KillOnBadExit", |c: &mut Config, v| put(&mut steps(c).kill_on_bad_exit, boolean(v)))
        .shown(|c| either(c.step_defaults.as_ref().is_some_and(|s| s.kill_on_bad_exit), "1", "0")),
    key("KillWait", |c: &mut Config, v| put(&mut c.kill_wait_s, whole(v)))
        .shown(|c| seconds(c.kill_wait_s))
        .defaults_to("30"),
    key("Licenses", |c: &mut Config, v| put(&mut c.licenses, gres::parse_licenses(v)))
        .shown(|c| joined(c.licenses.iter().map(gres::format_counted))),
    key("MaxArraySize", |c: &mut Config, v| put(&mut c.max_array_size, whole(v)))
        .shown(|c| Some(c.max_array_size.to_string()))
        .defaults_to("1001"),
    key("MaxBatchRequeue", |c: &mut Config, v| put(&mut c.max_requeues, whole(v)))
        .shown(|c| Some(c.max_requeues.to_string()))
        .defaults_to("5"),
    key("MaxJobCount", |c: &mut Config, v| put(&mut c.max_job_count, positive(v)))
        .shown(|c| Some(c.max_job_count.to_string()))
        .defaults_to("2000000"),
    key("MaxMemPerCPU", |c: &mut Config, v| memory(&mut c.max_memory, Per::Cpu, v))
        .shown(|c| show_memory(c.max_memory, Per::Cpu)),
    key("MaxMemPerNode", |c: &mut Config, v| memory(&mut c.max_memory, Per::Node, v))
        .shown(|c| show_memory(c.max_memory, Per::Node)),
    key("MaxStepCount", |c: &mut Config, v| put(&mut c.max_step_count, positive(v)))
        .shown(|c| Some(c.max_step_count.to_string()))
        .defaults_to("40000"),
    key("MaxTasksPerNode", |c: &mut Config, v| put(&mut c.max_tasks_per_node, positive(v)))
        .shown(|c| Some(c.max_tasks_per_node).filter(|most| *most > 0).map(|it| it.to_string()))
        .defaults_to("512"),
    key("MinJobAge", min_job_age).shown(|c| seconds(c.min_job_age_s)).defaults_to("300"),
    key("MusterUserStorage", |c: &mut Config, v| put(&mut c.user_storage_mib, storage(v)))
        .shown(|c| (c.user_storage_mib > 0).then(|| format!("{}M", c.user_storage_mib))),
    key("Prolog", prolog).shown(|c| {
        joined(c.hooks.iter().flat_map(|h| [&h.prolog].into_iter().chain(&h.more_prologs)).cloned())
    }),
    key("PrologEpilogTimeout", |c: &mut Config, v| put(&mut hooks(c).timeout_s, whole(v)))
        .shown(|c| Some(c.hooks.as_ref().map_or(0, |hooks| hooks.timeout_s).to_string())),
    key("PrologFlags", prolog_flags).shown(show_prolog_flags),
    key("PropagateResourceLimits", |c: &mut Config, v| propagate(c, v, true))
        .shown(show_propagated)
        .defaults_to("ALL"),
    key("PropagateResourceLimitsExcept", |c, v| propagate(c, v, false)),
    key("ReconfigFlags", reconfig_flags).shown(show_reconfig_flags),
    key("RequeueExit", |c: &mut Config, v| put(&mut c.requeue_exits, numbers(v, EXIT_CODES)))
        .shown(|c| show_numbers(&c.requeue_exits)),
    key("RequeueExitHold", |c: &mut Config, v| {
        put(&mut c.requeue_hold_exits, numbers(v, EXIT_CODES))
    })
    .shown(|c| show_numbers(&c.requeue_hold_exits)),
    key("ReturnToService", return_to_service).shown(show_return_to_service),
    key("SchedulerParameters", scheduler_parameters).shown(show_scheduler_parameters),
    key("SchedulerType", scheduler_type)
        .shown(|c| either(c.backfill, BACKFILL, BUILTIN))
        .defaults_to("sched/backfill"),
    key("SelectType", select_type)
        .shown(|c| either(c.whole_nodes, "select/linear", "select/cons_tres")),
    key("SlurmdParameters", agent_parameters)
        .shown(|c| either(c.config_overrides, "config_overrides", "(null)")),
    key("SlurmdTimeout", |c: &mut Config, v| put(&mut c.node_timeout_s, whole(v)))
        .shown(|c| seconds(c.node_timeout_s))
        .defaults_to("300"),
    key("SlurmUser", |c: &mut Config, v| put(&mut c.slurm_user, short_text(v)))
        .shown(|c| joined([c.slurm_user.clone()])),
    key("TaskEpilog", |c: &mut Config, v| put(&mut hooks(c).task_epilog, program(v)))
        .shown(|c| show_hook(c, |hooks| &hooks.task_epilog)),
    key("TaskProlog", |c: &mut Config, v| put(&mut hooks(c).task_prolog, program(v)))
        .shown(|c| show_hook(c, |hooks| &hooks.task_prolog)),
    key("WaitTime", |c: &mut Config, v| put(&mut steps(c).wait_s, whole(v)))
        .shown(|c| seconds(c.step_defaults.as_ref().map_or(0, |steps| steps.wait_s))),
];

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
    let others =
        config.nodes.iter().flat_map(|node| &node.resources).flat_map(|resource| &resource.has);
    let names = others.map(|has| &*has.name).chain(has_gpus.then_some(gres::GPU));
    joined(BTreeSet::from_iter(names).into_iter().map(String::from))
}

fn hooks(config: &mut Config) -> &mut Hooks {
    config.hooks.get_or_insert_default()
}

fn prolog(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let hooks = hooks(config);
    add_hook(&mut hooks.prolog, &mut hooks.more_prologs, text)
}

fn epilog(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let hooks = hooks(config);
    add_hook(&mut hooks.epilog, &mut hooks.more_epilogs, text)
}

/// Each `Prolog` or `Epilog` line adds a program.
fn add_hook(first: &mut String, more: &mut Vec<String>, text: &str) -> Result<(), ValueError> {
    // `set_source` makes a relative path absolute, once the path of `slurm.conf` is known.
    program(&format!("/{text}"))?;
    match text.to_owned() {
        path if path.is_empty() => {}
        path if first.is_empty() => *first = path,
        path => more.push(path),
    }
    Ok(())
}

fn prolog_flags(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let names = |flags: &[&str]| list(text).any(|flag| is_any(flag, flags));
    let implies_alloc = ["Alloc", "Contain", "DeferBatch", "ForceRequeueOnFail", "RunInJob"];
    steps(config).waits_for_prologs =
        (names(&implies_alloc) || names(&["X11"])) && !names(&["NoHold"]);
    let hooks = hooks(config);
    hooks.defers_batch = names(&["DeferBatch"]);
    hooks.forces_requeue = names(&["ForceRequeueOnFail"]);
    hooks.runs_in_job = names(&["RunInJob"]);
    hooks.is_serial = names(&["Serial"]);
    let is_met = |flag| is_any(flag, &implies_alloc) || is_any(flag, &["NoHold", "Serial"]);
    unsupported(list(text).filter(|flag| !is_met(flag)))
}

fn show_prolog_flags(config: &Config) -> Option<String> {
    let hooks = config.hooks.clone().unwrap_or_default();
    let flags = [
        (config.step_defaults.as_ref().is_some_and(|steps| steps.waits_for_prologs), "Alloc"),
        (hooks.defers_batch, "DeferBatch"),
        (hooks.forces_requeue, "ForceRequeueOnFail"),
        (hooks.runs_in_job, "RunInJob"),
        (hooks.is_serial, "Serial"),
    ];
    joined(flags.into_iter().filter(|(is_set, _)| *is_set).map(|(_, name)| name.into()))
}

/// Parses a number of seconds, or a list such as `task=30,energy=0`. Intervals other than `task`
/// are for profiling, and are ignored.
fn gather_frequency(config: &mut Config, text: &str) -> Result<(), ValueError> {
    config.sample_interval_s = 0;
    for entry in list(text) {
        let (kind, interval) = entry.split_once('=').unwrap_or(("task", entry));
        if is_any(kind, &["task"]) {
            config.sample_interval_s = whole(interval)?;
        }
    }
    Ok(())
}

fn reconfig_flags(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let names = |flag| list(text).any(|word| is_any(word, &[flag]));
    config.keeps_partition_info = names("KeepPartInfo");
    config.keeps_partition_state = names("KeepPartState");
    unsupported(list(text).filter(|flag| !is_any(flag, &["KeepPartInfo", "KeepPartState"])))
}

fn show_reconfig_flags(config: &Config) -> Option<String> {
    let info = config.keeps_partition_info.then_some("KeepPartInfo");
    let state = config.keeps_partition_state.then_some("KeepPartState");
    joined(info.into_iter().chain(state).map(String::from))
}

fn show_hook(config: &Config, path: fn(&Hooks) -> &String) -> Option<String> {
    joined(config.hooks.iter().map(path).cloned())
}

fn health_check_states(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let names = |states: &[&str]| list(text).any(|state| is_any(state, states));
    let busy = names(&["ANY", "ALLOC", "MIXED"]);
    let idle = names(&["ANY", "IDLE", "NONDRAINED_IDLE"]);
    let hooks = hooks(config);
    hooks.health_check_skips_busy = idle && !busy;
    hooks.health_check_skips_idle = busy && !idle;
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

fn scheduler_type(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let backfill = look_up(&[(BACKFILL, true), (BUILTIN, false)], text);
    put(&mut config.backfill, backfill.ok_or(ExpectedSyntax("sched/backfill or sched/builtin")))
}

fn dependency_parameters(config: &mut Config, text: &str) -> Result<(), ValueError> {
    config.kill_on_invalid_dependency |= list(text).any(|word| is_any(word, &[KILL_INVALID]));
    unsupported(list(text).filter(|word| !is_any(word, &[KILL_INVALID])))
}

const BACKFILL_RESERVATIONS: &str = "bf_job_part_count_reserve";
const USER_TOP: &str = "enable_user_top";
const MAX_SWITCH_WAIT: &str = "max_switch_wait";

fn scheduler_parameters(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let mut others = Vec::new();
    config.no_hold_on_prolog_failure = false;
    config.allows_user_top = false;
    config.backfill_reservations = 0;
    for word in list(text) {
        match word.split_once('=') {
            Some((name, count)) if is_any(name, &[BACKFILL_RESERVATIONS]) => {
                let count = count.parse().ok().filter(|count| *count <= 100_000);
                config.backfill_reservations =
                    count.ok_or(ExpectedSyntax("bf_job_part_count_reserve from 0 to 100000"))?;
            }
            Some((name, seconds)) if is_any(name, &[MAX_SWITCH_WAIT]) => {
                config.topology.get_or_insert_default().max_switch_wait_s = Some(whole(seconds)?);
            }
            _ if is_any(word, &[USER_TOP]) => config.allows_user_top = true,
            _ if is_any(word, &[NO_HOLD]) => config.no_hold_on_prolog_failure = true,
            _ => others.push(word),
        }
    }
    dependency_parameters(config, &others.join(","))
}

fn show_scheduler_parameters(config: &Config) -> Option<String> {
    let count = config.backfill_reservations;
    let reservations = (count > 0).then(|| format!("{BACKFILL_RESERVATIONS}={count}"));
    let no_hold = config.no_hold_on_prolog_failure.then(|| NO_HOLD.to_owned());
    let wait = config.topology.as_ref().and_then(|topology| topology.max_switch_wait_s);
    let wait = wait.map(|seconds| format!("{MAX_SWITCH_WAIT}={seconds}"));
    let user_top = config.allows_user_top.then(|| USER_TOP.to_owned());
    joined([reservations, user_top, wait, no_hold].into_iter().flatten())
}

fn seconds(count: u32) -> Option<String> {
    Some(format!("{count} sec"))
}

const PARTITION_LIMITS: [(&str, PartitionLimits); 3] =
    [("NO", PartitionLimits::Wait), ("ANY", PartitionLimits::Any), ("ALL", PartitionLimits::All)];

fn partition_limits(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let old_form = look_up(&YES_OR_NO, text)
        .map(|yes| if yes { PartitionLimits::Any } else { PartitionLimits::Wait });
    config.set_partition_limits(
        look_up(&PARTITION_LIMITS, text).or(old_form).ok_or(ExpectedSyntax("NO, ANY or ALL"))?,
    );
    Ok(())
}

fn show_partition_limits(config: &Config) -> Option<String> {
    PARTITION_LIMITS
        .iter()
        .find(|(_, limits)| *limits == config.partition_limits())
        .map(|&(name, _)| name.into())
}

/// In Slurm, 0 keeps ended jobs for ever. That is unsupported, because memory would grow with the
/// history.
fn min_job_age(config: &mut Config, text: &str) -> Result<(), ValueError> {
    match whole(text)? {
        0 => unsupported([text]),
        age => put(&mut config.min_job_age_s, Ok(age)),
    }
}

fn propagate(config: &mut Config, text: &str, keep_named: bool) -> Result<(), ValueError> {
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

fn return_to_service(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let levels = [("", None), ("0", Some(0)), ("1", Some(1)), ("2", Some(2))];
    config.return_to_service_level = look_up(&levels, text).ok_or(ExpectedSyntax("0, 1 or 2"))?;
    config.return_to_service = config.return_to_service_level != Some(0);
    Ok(())
}

/// Without the key, Muster's behaviour matches none of Slurm's three levels, so `(null)` is shown.
fn show_return_to_service(config: &Config) -> Option<String> {
    let level = config.return_to_service_level.or((!config.return_to_service).then_some(0));
    joined(level.map(|level| level.to_string()))
}

fn select_type(config: &mut Config, text: &str) -> Result<(), ValueError> {
    config.whole_nodes = is_any(text, &["select/linear"]);
    unsupported(
        (!config.whole_nodes && !is_any(text, &["", "select/cons_tres", "select/cons_res"]))
            .then_some(text),
    )
}

fn agent_parameters(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let overrides = |word: &str| is_any(word, &["config_overrides"]);
    config.config_overrides = list(text).any(overrides);
    unsupported(list(text).filter(|word| !overrides(word)))
}

/// The number in an option such as `max_array_tasks=1000`.
fn amount(option: &str) -> Option<u64> {
    option.split_once('=')?.1.parse().ok()
}

/// The cluster-wide settings that Muster does not act on, and what is lost with each.
pub const UNBUILT: &[UnbuiltRule] = &[
    restricts("CliFilterPlugins", "the site's filter would neither amend nor refuse any command"),
    restricts("FrontendName", "scripts would run on compute nodes, for any user"),
    restricts("JobContainerType NamespaceType", "jobs would share /tmp and /dev/shm"),
    restricts(
        "JobSubmitPlugins",
        "the site's plugins would neither amend nor refuse any job; job_submit.lua or a SubmitFilter can take their place",
    ),
    restricts("MCSPlugin", "jobs with different security labels would share nodes"),
    restricts("PrivateData=all|nodes|partitions", "every user would see nodes and partitions"),
    restricts("SchedulerParameters=max_array_tasks", "only MaxArraySize would limit an array")
        .unless(|FinalSettings { config, .. }, option| amount(option) >= Some(config.max_array_size.into())),
    restricts("SchedulerParameters=max_script_size", "a script could have 4 MiB, and no more")
        .unless(|_, option| amount(option) == Some(SCRIPT_BYTES as u64)),
    restricts("VSizeFactor", "virtual memory would not be limited")
        .unless(|settings, _| !settings.polls_memory),
    changes("BurstBufferType", "no burst buffer would be made, and no file staged"),
    changes("CpuFreqDef GpuFreqDef", "steps would run at whatever frequency the node has"),
    changes("JobFileAppend", "a job would overwrite its output files, not append to them"),
    changes(
        "LaunchParameters=enable_nss_slurm",
        "a job's user and groups would have names only where the node's own name service has them",
    ),
    changes("LaunchParameters=disable_send_gids", "a job would not take its groups from its node"),
    changes("LaunchParameters=cray_net_exclusive SwitchType", "no network would be set up for a job"),
    changes("MpiDefault", "srun would start the tasks of an MPI program as separate worlds"),
    changes("NodeFeaturesPlugins", "no node would be rebooted into the features that a job asks for"),
    changes("PreemptMode=SUSPEND|GANG", SUSPENSION).unless(never_preempts),
    changes("PreemptMode=WITHIN", "no job would displace another of its own QOS")
        .unless(|FinalSettings { config, .. }, _| config.preempt_type() != PreemptType::Qos),
    changes("PreemptParameters=min_exempt_priority", "jobs of any priority would be displaced")
        .unless(never_preempts),
    changes("PreemptParameters=reclaim_licenses", "no job would be displaced for its licences")
        .unless(never_preempts),
    changes("PreemptParameters=send_user_signal", "a displaced job would not get its --signal")
        .unless(never_preempts),
    changes("PrEpPlugins TaskPlugin SelectType", "Muster cannot load this plugin"),
    changes("PrioritySiteFactorPlugin", "priorities would lack the site's factor"),
    changes("PropagatePrioProcess", "tasks would not take the nice value of their submitter"),
    changes("ResvEpilog ResvProlog SrunEpilog SrunProlog", "the program would not run"),
    changes("SallocDefaultCommand", "salloc would start a shell on the host where it is run"),
    changes("SchedulerParameters=extra_constraints", "--extra would not choose nodes"),
    changes("SchedulerParameters=spec_cores_first", "CoreSpecCount would keep the last cores")
        .unless(|FinalSettings { config, .. }, _| config.nodes.iter().all(|node| node.system_cpus.is_empty())),
    changes("SelectTypeParameters=CR_LLN", LEAST_LOADED),
    changes("TopologyPlugin", "nodes would be chosen without regard to the network"),
    warns(
        "AccountingStorageEnforce=nojobs|nosteps AccountingStoreFlags",
        "every job and step is recorded in full",
    ),
    warns(
        "AccountingStorageTRES AcctGatherEnergyType AcctGatherFilesystemType AcctGatherInfinibandType
         AcctGatherInterconnectType AcctGatherProfileType ExtSensorsType",
        "it is not measured",
    ),
    warns("BcastExclude BcastParameters SbcastParameters", "files are sent as they are without it"),
    warns("CliFilterPlugins=syslog|cli_filter/syslog", "submissions are in the log, not in syslog"),
    warns("CompleteWait", "jobs start while others are completing"),
    warns("EpilogSlurmctld PrologSlurmctld UnkillableStepProgram", "the program does not run"),
    warns("EpilogTimeout PrologTimeout", "PrologEpilogTimeout limits both"),
    warns(
        "FairShareDampeningFactor PriorityFlags PriorityWeightTRES",
        "priorities are worked out without it",
    ),
    warns("FastSchedule=2", "SlurmdParameters=config_overrides takes its place"),
    warns("FederationParameters", "there are no federations"),
    warns("HealthCheckNodeState", "the health check runs on drained nodes too"),
    warns("JobAcctGatherParams", "MaxRSS counts shared pages in full"),
    warns(
        "JobCompType JobSubmitPlugins=logging|job_submit/logging",
        "jobs are recorded only in the log",
    ),
    warns("LaunchParameters MpiParams", "tasks start as they do without it"),
    warns("MinJobAge", "squeue shows an ended job for 300 s"),
    warns("OverTimeLimit", OVER_TIME),
    warns("PreemptExemptTime", "a job can be displaced as soon as it has started"),
    warns("PreemptParameters", "the jobs to displace are chosen as they are without it"),
    warns("PriorityUsageResetPeriod", "usage only decays"),
    warns("PrologFlags=X11 X11Parameters", "there is no --x11"),
    warns("RebootProgram", "there is no scontrol reboot"),
    warns(
        "PowerPlugin PrivateData=cloud ReconfigFlags ResumeFailProgram ResumeProgram SuspendProgram
         SuspendTime",
        POWER,
    ),
    warns("ResvOverRun", "a job ends with its reservation"),
    warns("SchedulerParameters", "jobs are scheduled as they are without it"),
    warns("ScronParameters", "there is no scrontab"),
    warns(
        "SelectTypeParameters=LL_SHARED_GRES|MULTIPLE_SHARING_GRES_PJ|ONE_TASK_PER_SHARING_GRES",
        "a job's shards on a node are on one GPU, the fullest that has room",
    ),
    warns("SlurmctldParameters=node_reg_mem_percent", "a node needs all of its RealMemory"),
    warns("SlurmctldParameters=user_resv_delete", "only operators delete reservations"),
    warns("SlurmctldPrimaryOffProg SlurmctldPrimaryOnProg", "a failover runs no program"),
    warns(
        "SlurmdParameters=l3cache_as_socket|numa_node_as_socket",
        "a machine's sockets are its packages",
    ),
    warns("TaskPluginParam", "tasks are bound as they are without it"),
    warns("TopologyParam", "nodes are chosen and ordered as they are without it"),
    not_needed(
        "AccountingStorageBackupHost AccountingStorageExternalHost AccountingStorageHost
         AccountingStorageLoc AccountingStorageParameters AccountingStoragePass AccountingStoragePort
         AccountingStorageType AccountingStorageUser AccountingStoreJobComment AuthAltParameters
         AuthAltTypes AuthInfo AuthType BackupAddr BackupController BatchStartTimeout CacheGroups
         CertgenParameters CertgenType CertmgrParameters CertmgrType CommunicationParameters
         ControlAddr ControlMachine CoreSpecPlugin CredType CryptoType DataParserParameters DebugFlags
         DependencyParameters EioTimeout EpilogMsgTime FastSchedule GetEnvTimeout GroupUpdateForce
         GroupUpdateTime HashPlugin JobAcctGatherType JobCredentialPrivateKey
         JobCredentialPublicCertificate KeepAliveTime LaunchType LogTimeFormat MaxDBDMsgs MaxJobId
         MaxNodeCount MessageTimeout PluginDir ProctrackType RoutePlugin SchedulerPort SlurmctldAddr
         SlurmctldDebug SlurmctldHost SlurmctldLogFile SlurmctldParameters SlurmctldPidFile
         SlurmctldPlugstack SlurmctldPort SlurmctldSyslogDebug SlurmctldTimeout SlurmdDebug
         SlurmdLogFile SlurmdParameters SlurmdPidFile SlurmdPort SlurmdSpoolDir SlurmdSyslogDebug
         SlurmdUser SlurmSchedLogFile SlurmSchedLogLevel SrunPortRange StateSaveLocation TCPTimeout
         TLSParameters TLSType TmpFS TreeWidth
         LaunchParameters=lustre_no_flush|mpir_use_nodeaddr|send_gids|slurmstepd_memlock
         LaunchParameters=slurmstepd_memlock_all|ulimit_pam_adopt
         TaskPluginParam=SlurmdOffSpec TopologyParam=RoutePart|RouteTree",
    ),
    // Each of these only tunes another setting, which has a rule of its own.
    not_needed(
        "AcctGatherNodeFreq BurstBufferParameters CliFilterParameters CpuFreqGovernors ExtSensorsFreq
         JobCompHost JobCompLoc JobCompParams JobCompPass JobCompPort JobCompUser MCSParameters
         PowerParameters PrEpParameters PriorityParameters PrioritySiteFactorParameters ResumeRate
         ResumeTimeout SchedulerTimeSlice SuspendExcNodes SuspendExcParts SuspendExcStates SuspendRate
         SuspendTimeout SwitchParameters LaunchParameters=batch_step_set_cpu_freq",
    ),
    // These only pace Slurm's own loops, or concern what Slurm does while nodes boot.
    not_needed(
        "SchedulerParameters=batch_sched_delay|bb_array_stage_cnt|bf_continue|bf_interval|bf_max_time
         SchedulerParameters=bf_node_space_size|bf_resolution|bf_window_linear|bf_yield_interval
         SchedulerParameters=bf_yield_sleep|build_queue_timeout|correspond_after_task_cnt
         SchedulerParameters=default_queue_depth|defer|defer_batch|enable_job_state_cache|Ignore_NUMA
         SchedulerParameters=max_depend_depth|max_rpc_cnt|max_sched_time|max_submit_line_size
         SchedulerParameters=no_backup_scheduling|partition_job_depth|salloc_wait_nodes
         SchedulerParameters=sbatch_wait_nodes|sched_interval|sched_max_job_start|sched_min_interval
         SchedulerParameters=step_retry_count|step_retry_time",
    ),
    warns("SchedulerParameters=bf_interval=-1", "SchedulerType=sched/builtin turns off backfill"),
    met("AcctGatherEnergyType=acct_gather_energy/none AcctGatherProfileType=acct_gather_profile/none
         AcctGatherFilesystemType=acct_gather_filesystem/none
         AcctGatherInfinibandType=acct_gather_infiniband/none
         AcctGatherInterconnectType=acct_gather_interconnect/none
         BurstBufferType=burst_buffer/none CliFilterPlugins=none|cli_filter/none CompleteWait=0
         CpuFreqDef=Unknown ExtSensorsType=ext_sensors/none
         FairShareDampeningFactor=1 JobCompType=jobcomp/none JobContainerType=job_container/none
         JobFileAppend=NO|FALSE|0 JobSubmitPlugins=none|job_submit/none
         MCSPlugin=mcs/none NamespaceType=namespace/none OverTimeLimit=0 PlugStackConfig
         PowerPlugin=power/none PreemptExemptTime=0|-1|00:00:00 PrEpPlugins=script|prep/script
         PrioritySiteFactorPlugin=site_factor/none PriorityUsageResetPeriod=NONE
         PropagatePrioProcess=0 ResvOverRun=0 SchedulerParameters=disable_job_shrink
         SlurmdParameters=allow_ecores SuspendTime=-1|INFINITE|NONE SwitchType=switch/none
         VSizeFactor=0"),
];
