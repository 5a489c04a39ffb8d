//! Shows the record in a receipt's leaf, in the units of `sacct`.

use jiff::tz::TimeZone;
use muster_core::view::receipt::LeafLines;
use muster_slurm::syntax::{duration, hostlist, size};
use muster_slurm::tres::decimal_of_millionths as decimal;
use muster_slurm::units::Mib;

use crate::describe::limit;
use crate::log_time;

/// Such as `12`, `12_3` or `12_[4-9]`.
pub fn job_name(leaf: &LeafLines) -> String {
    let text = |key| leaf.text(key).unwrap_or_default();
    match (text("array"), text("task-count"), text("tasks")) {
        ("", ..) => text("job").into(),
        (array, "1", task) => format!("{array}_{task}"),
        (array, count, "") => format!("{count} tasks of {array}"),
        (array, _, tasks) => format!("{array}_[{tasks}]"),
    }
}

/// Returns a name and a value for each line that the record has a value for.
pub fn facts(leaf: &LeafLines, zone: &TimeZone) -> Vec<(&'static str, String)> {
    let text = |key| leaf.text(key).map(String::from);
    let number = |key| leaf.number::<u64>(key);
    let time = |key| leaf.number(key).map(|time_ms| log_time::format(time_ms, zone));
    let used = |key| Some(i128::from(number(key)?) * i128::from(number("elapsed-s")?));
    let user = text("uid").map(|uid| format!("{}({uid})", text("user").unwrap_or_default()));
    let suspended_s = number("suspended-ms").filter(|ms| *ms > 0).map(|ms| ms / 1000);
    let earlier = |key| number(key).map(i128::from);
    let earlier = usage(earlier("earlier-cpu-s"), earlier("earlier-billing-millionths-s"));
    let when_used = match leaf.text("lost-nodes") {
        Some(_) => ", before it last lost a node",
        None => ", in earlier attempts",
    };
    let as_of = text("entry").zip(time("time-ms")).map(|(entry, time)| format!("#{entry} {time}"));
    let facts = [
        ("job", Some(job_name(leaf))),
        ("id", text("job").filter(|_| leaf.text("array").is_some())),
        ("attempt", text("attempt").filter(|attempt| attempt != "0")),
        ("imported", text("imported").map(|_| "yes: another scheduler ran this job".into())),
        ("name", text("name")),
        ("user", user),
        ("account", text("account")),
        ("qos", text("qos")),
        ("partition", text("partition")),
        ("state", text("state")),
        ("submit", time("submit-ms")),
        ("start", time("start-ms")),
        ("end", time("end-ms")),
        ("elapsed", number("elapsed-s").map(duration::padded)),
        ("suspended", suspended_s.map(duration::padded)),
        ("time limit", leaf.number("limit-minutes").map(limit)),
        ("nodes", leaf.text("node-list").map(nodes)),
        ("nodes lost", text("lost-nodes")),
        ("resources", resources(leaf)),
        ("billing", leaf.number("billing-millionths").map(decimal)),
        ("usage factor", leaf.number("usage-factor-millionths").map(decimal)),
        ("used", usage(used("cpus"), used("billing-millionths"))),
        ("used before", earlier.map(|usage| usage + when_used)),
        ("as of", as_of),
    ];
    facts.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

/// A list that was cut may end with a part of a name.
fn nodes(list: &str) -> String {
    match list.strip_suffix("...").and_then(|cut| cut.rsplit_once(',')) {
        Some((whole, _)) => hostlist::fold(whole.split(',')) + ",...",
        None => hostlist::fold(list.split(',')),
    }
}

fn resources(leaf: &LeafLines) -> Option<String> {
    let mut all = vec![
        format!("cpu={}", leaf.text("cpus")?),
        format!("mem={}", size::format(Mib(leaf.number("memory-mib")?))),
        format!("node={}", leaf.text("nodes")?),
    ];
    all.extend(
        leaf.text("gpus").filter(|gpus| *gpus != "0").map(|gpus| format!("gres/gpu={gpus}")),
    );
    all.extend(leaf.text("other-tres").map(String::from));
    Some(all.join(","))
}

fn usage(cpu_s: Option<i128>, billing_millionths_s: Option<i128>) -> Option<String> {
    Some(format!("{} CPU-seconds, {} billing-seconds", cpu_s?, decimal(billing_millionths_s?)))
}
