//! The cluster-wide keys of `slurm.conf` that Muster supports.
//!
//! To add a key, add its row to `SUPPORTED`, and delete the key from `unbuilt.rs` if it is listed
//! there.

use std::collections::BTreeSet;

use muster_proto::v1::memory::Per;
use muster_proto::v1::{Config, Hooks, PartitionLimits, Privacy};

use super::accounting;
use super::layout::steps;
use super::scheduler::KILL_INVALID;
use super::unbuilt::UNBUILT;
use crate::config::bounds::CERTIFICATE_LIFETIME;
use crate::config::check;
use crate::config::table::key::{ConfigKey, KeyTable, key, put, unsupported};
use crate::config::table::value::{
    ValueError, YES_OR_NO, boolean, either, is_any, joined, list, memory, numbers, positive,
    program, short_text, show_memory, storage, whole,
};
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
        super::job_container::KEYS,
        super::containers::KEYS,
        super::job_programs::KEYS,
        super::layout::KEYS,
        super::lua::KEYS,
        super::power::KEYS,
        super::power::EXCLUSIONS,
        super::priority::KEYS,
        super::programs::KEYS,
        super::launch::KEYS,
        super::scheduler::KEYS,
        super::suspects::KEYS,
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
    let implies_alloc = ["Alloc", "Contain", "DeferBatch", "ForceRequeueOnFail", "RunInJob", "X11"];
    steps(config).waits_for_prologs = names(&implies_alloc) && !names(&["NoHold"]);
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
