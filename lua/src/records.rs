//! What a script can only read: `job_rec`, and the records of `part_list`.

use muster_proto::v1::memory::Per;
use muster_proto::v1::partition_config::State;
use muster_proto::v1::{JobSpec, JobState, LuaPartition, LuaUpdate, Memory, User};
use muster_slurm::syntax::hostlist;

use crate::job_desc::{Values, values_of};
use crate::value::{INFINITE, NICE_OFFSET, NO_VAL, Value};

/// The job that an update is for.
pub fn job(spec: &JobSpec, owner: &User, update: &LuaUpdate, gres_prefix: &str) -> Values {
    let mut values = values_of(spec, gres_prefix);
    // A job's record has a number where a request has none.
    let defaults = [
        ("max_nodes", 0),
        ("min_nodes", 1),
        ("pn_min_cpus", 1),
        ("reboot", 0),
        ("req_switch", 0),
        ("site_factor", 0),
        ("time_min", 0),
        ("wait4switch", 0),
    ];
    for (name, default) in defaults {
        if crate::fields::find(name).is_some_and(|row| values[name] == row.form.unset()) {
            values.insert(name, Value::Integer(default));
        }
    }
    let state = match update.state() {
        JobState::Pending | JobState::SpecialExit => 0,
        JobState::Suspended => 2,
        _ => 1,
    };
    // A priority is worked out only when the queue is read, so 1 stands for any computed one.
    let priority = if update.is_held { 0 } else { spec.priority.unwrap_or(1) };
    let component = spec.component.unwrap_or_default();
    values.extend([
        ("array_job_id", Value::integer(update.array)),
        ("array_task_id", Value::Integer(update.task.map_or(NO_VAL, i64::from))),
        ("direct_set_prio", Value::integer(spec.priority.is_some())),
        ("group_id", Value::integer(owner.gid)),
        ("het_job_id", Value::integer(component.first)),
        ("het_job_offset", Value::integer(component.offset)),
        ("job_id", Value::integer(update.job)),
        ("job_state", Value::Integer(state)),
        ("nice", Value::Integer(NICE_OFFSET + i64::from(spec.nice))),
        ("nodes", Value::text(&update.nodes)),
        ("orig_dependency", Value::text(&spec.dependency)),
        ("priority", Value::integer(priority)),
        ("restart_cnt", Value::integer(update.attempt)),
        ("resv_name", Value::text(&spec.reservation)),
        ("start_time", Value::Integer(update.start_ms / 1000)),
        ("submit_time", Value::Integer(update.submit_ms / 1000)),
        ("user_id", Value::integer(owner.uid)),
        ("user_name", Value::text(&owner.name)),
    ]);
    values
}

pub fn partition(LuaPartition { config, cpus }: LuaPartition) -> Values {
    let config = config.unwrap_or_default();
    let list = |names: &[String]| Value::text(names.join(","));
    let limit = |count: Option<u32>| Value::Integer(count.map_or(INFINITE, i64::from));
    // A partition with no value of its own has 0 for each node.
    let mib = |memory: Option<Memory>, per| {
        let own = Some(memory.unwrap_or_default()).filter(|memory| memory.per() == per);
        own.map_or(Value::Nil, |memory| Value::integer(memory.mib))
    };
    let state = match config.state() {
        State::Inactive => 0,
        State::Down => 1,
        State::Drain => 2,
        State::Up => 3,
    };
    let flags = [(config.is_default, 1), (config.hidden, 2), (config.root_only, 8)];
    let flags = flags.iter().filter(|(is_set, _)| *is_set).map(|(_, bit)| bit).sum();
    Values::from([
        ("allow_accounts", list(&config.allow_accounts)),
        ("allow_alloc_nodes", Value::text(&config.submit_hosts)),
        ("allow_groups", list(&config.allow_groups)),
        ("allow_qos", list(&config.allow_qos)),
        ("billing_weights_str", Value::text(&config.billing_weights)),
        ("def_mem_per_cpu", mib(config.default_memory, Per::Cpu)),
        ("def_mem_per_node", mib(config.default_memory, Per::Node)),
        ("default_time", Value::Integer(config.default_time_minutes.map_or(NO_VAL, i64::from))),
        ("deny_accounts", list(&config.deny_accounts)),
        ("deny_qos", list(&config.deny_qos)),
        ("flag_default", Value::integer(config.is_default)),
        ("flags", Value::Integer(flags)),
        ("max_cpus_per_node", limit(config.max_cpus_per_node)),
        ("max_cpus_per_socket", limit(None)),
        ("max_mem_per_cpu", mib(config.max_memory, Per::Cpu)),
        ("max_mem_per_node", mib(config.max_memory, Per::Node)),
        ("max_nodes", limit(config.max_nodes)),
        ("max_nodes_orig", limit(config.max_nodes)),
        ("max_oversubscribe", Value::integer(!config.whole_nodes)),
        ("max_share", Value::integer(!config.whole_nodes)),
        ("max_time", Value::integer(config.max_time_minutes)),
        ("min_nodes", Value::integer(config.min_nodes)),
        ("min_nodes_orig", Value::integer(config.min_nodes)),
        ("name", Value::text(&config.name)),
        ("nodes", Value::text(hostlist::fold(&config.nodes))),
        ("priority_job_factor", Value::integer(config.priority_factor)),
        ("priority_tier", Value::integer(config.priority_tier)),
        ("qos", Value::text(&config.qos)),
        ("state_up", Value::Integer(state)),
        ("total_cpus", Value::integer(cpus)),
        ("total_nodes", Value::integer(config.nodes.len())),
    ])
}
