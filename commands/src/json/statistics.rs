//! The figures of `sdiag`. A pass is Slurm's main scheduler, and a plan is its backfill.

use muster_proto::v1::{Diagnostics, Timing};
use serde_json::Value as Json;

use super::values::{NO_LIST, record};
use super::{number, time};
use crate::host::users;
use crate::views::diagnostics::{EndedCounts, mean_us, passes_per_minute};

/// What Muster has no counterpart of.
const ALWAYS_0: &str = "agent_count agent_queue_size agent_thread_count bf_backfilled_het_jobs \
    bf_depth_mean bf_depth_mean_try bf_depth_sum bf_depth_try_sum bf_exit.bf_max_job_start \
    bf_exit.bf_max_job_test bf_exit.bf_max_time bf_exit.bf_node_space_size bf_exit.state_changed \
    bf_last_depth bf_last_depth_try bf_queue_len_mean bf_queue_len_sum bf_table_size \
    bf_table_size_mean bf_table_size_sum dbd_agent_queue_size gettimeofday_latency \
    schedule_cycle_depth schedule_cycle_mean_depth schedule_exit.default_queue_depth \
    schedule_exit.licenses schedule_exit.max_job_start schedule_exit.max_rpc_cnt \
    schedule_exit.max_sched_time";

pub fn statistics(figures: &Diagnostics, now_ms: i64) -> Json {
    let [passes, plans] = [figures.passes, figures.plans].map(Option::unwrap_or_default);
    let ended = EndedCounts::of(figures);
    let calls = figures.calls.iter().zip(1_u32..).map(|((name, timing), id)| {
        record!(
            "average_time" => number(mean_us(timing)),
            "count" => timing.count,
            "cycle_last" => timing.last_us,
            "cycle_max" => timing.longest_us,
            "dropped" => 0,
            "message_type" => &**name,
            "queued" => 0,
            "total_time" => timing.total_us,
            "type_id" => id,
        )
    });
    let callers = figures.callers.iter().map(|(uid, timing): (&u32, &Timing)| {
        record!(
            "average_time" => number(mean_us(timing)),
            "count" => timing.count,
            "total_time" => timing.total_us,
            "user" => users::user_name(*uid).unwrap_or_else(|| uid.to_string()),
            "user_id" => *uid,
        )
    });
    let mut statistics = record!(
        "bf_active" => false,
        "bf_backfilled_jobs" => figures.backfilled,
        "bf_cycle_counter" => plans.count,
        "bf_cycle_last" => plans.last_us,
        "bf_cycle_max" => plans.longest_us,
        "bf_cycle_mean" => mean_us(&plans),
        "bf_cycle_sum" => plans.total_us,
        "bf_exit.end_job_queue" => plans.count,
        "bf_last_backfilled_jobs" => figures.backfilled,
        "bf_queue_len" => figures.pending,
        "bf_when_last_cycle" => time(None),
        "job_states_ts" => time(now_ms),
        "jobs_canceled" => ended.cancelled,
        "jobs_completed" => ended.completed,
        "jobs_failed" => ended.failed,
        "jobs_pending" => figures.pending,
        "jobs_running" => figures.running,
        "jobs_started" => figures.started,
        "jobs_submitted" => figures.submitted,
        "parts_packed" => 1,
        "pending_rpcs" => NO_LIST,
        "pending_rpcs_by_hostlist" => NO_LIST,
        "req_time" => time(now_ms),
        "req_time_start" => time(figures.since_ms),
        "rpcs_by_message_type" => Vec::from_iter(calls),
        "rpcs_by_user" => Vec::from_iter(callers),
        "schedule_cycle_last" => passes.last_us,
        "schedule_cycle_max" => passes.longest_us,
        "schedule_cycle_mean" => mean_us(&passes),
        "schedule_cycle_per_minute" => passes_per_minute(figures, now_ms),
        "schedule_cycle_sum" => passes.total_us,
        "schedule_cycle_total" => passes.count,
        "schedule_exit.end_job_queue" => passes.count,
        "schedule_queue_length" => figures.pending,
        "server_thread_count" => 1,
    );
    for path in ALWAYS_0.split_whitespace() {
        *path.split('.').fold(&mut statistics, |outer, key| &mut outer[key]) = 0.into();
    }
    record!("statistics" => statistics)
}
