//! A job as a submit filter sees it. Sites' programs depend on these names and shapes: add, never change.

use std::mem::discriminant;

use muster_core::decide;
use muster_proto::v1::job_change::{CountedList, Field, Gres, MailTypes, NodeRange};
use muster_proto::v1::{Counted, GpuRequest, JobSpec, Memory, Resources, gpu_request, memory};
use muster_slurm::syntax::mail;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

pub type Object = Map<String, Value>;

/// A field's name, its value in a job, and the change that gives it a value.
type Row = (&'static str, fn(&JobSpec, &Resources) -> Value, fn(&Value) -> Option<Field>);

const FIELDS: &[Row] = &[
    ("name", |job, _| json!(job.name), |v| plain(v).map(Field::Name)),
    ("comment", |job, _| json!(job.comment), |v| plain(v).map(Field::Comment)),
    ("account", |job, _| json!(job.account), |v| plain(v).map(Field::Account)),
    ("qos", |job, _| json!(job.qos), |v| plain(v).map(Field::Qos)),
    ("wckey", |job, _| json!(job.wckey), |v| plain(v).map(Field::Wckey)),
    ("partitions", |job, _| json!(job.partitions), |v| words(v).map(Field::Partitions)),
    ("reservation", |job, _| json!(job.reservation), |v| plain(v).map(Field::Reservation)),
    ("dependency", |job, _| json!(job.dependency), |v| plain(v).map(Field::Dependency)),
    (
        "time_limit_minutes",
        |job, _| json!(job.time_limit_minutes),
        |v| given(v).map(Field::TimeLimitMinutes),
    ),
    ("begin_ms", |job, _| json!(job.begin_ms), |v| plain(v).map(Field::BeginMs)),
    ("deadline_ms", |job, _| json!(job.deadline_ms), |v| plain(v).map(Field::DeadlineMs)),
    ("nice", |job, _| json!(job.nice), |v| plain(v).map(Field::Nice)),
    ("priority", |job, _| json!(job.priority), |v| given(v).map(Field::Priority)),
    ("requeue", |job, _| json!(job.requeue), |v| given(v).map(Field::Requeue)),
    ("mail_user", |job, _| json!(job.mail_user), |v| plain(v).map(Field::MailUser)),
    ("mail_types", |job, _| show_mail_types(job), mail_types),
    ("work_dir", |job, _| text(&job.work_dir), |v| path(v).map(Field::WorkDir)),
    ("stdin", |job, _| text(&job.stdin), |v| path(v).map(Field::Stdin)),
    ("stdout", |job, _| text(&job.stdout), |v| path(v).map(Field::Stdout)),
    ("stderr", |job, _| text(&job.stderr), |v| path(v).map(Field::Stderr)),
    ("licenses", |job, _| show_counted(&job.licenses), licenses),
    ("nodes", |_, asks| json!({"min": asks.min_nodes, "max": asks.max_nodes}), nodes),
    ("tasks", |_, asks| json!(asks.tasks), |v| plain(v).map(Field::Tasks)),
    ("tasks_per_node", |_, asks| json!(asks.tasks_per_node), |v| plain(v).map(Field::TasksPerNode)),
    ("cpus_per_task", |_, asks| json!(asks.cpus_per_task), |v| plain(v).map(Field::CpusPerTask)),
    (
        "min_cpus_per_node",
        |_, asks| json!(asks.min_cpus_per_node),
        |v| plain(v).map(Field::MinCpusPerNode),
    ),
    ("memory", |_, asks| json!(asks.memory.map(show_memory)), memory),
    ("gres", |_, asks| show_gres(asks), gres),
    ("exclusive", |_, asks| json!(asks.exclusive), |v| plain(v).map(Field::Exclusive)),
    (
        "required_nodes",
        |_, asks| json!(asks.required_nodes),
        |v| plain(v).map(Field::RequiredNodes),
    ),
    (
        "excluded_nodes",
        |_, asks| json!(asks.excluded_nodes),
        |v| plain(v).map(Field::ExcludedNodes),
    ),
    ("constraint", |_, asks| json!(asks.constraint), |v| plain(v).map(Field::Constraint)),
    ("tmp_disk_mib", |_, asks| json!(asks.tmp_disk_mib), |v| plain(v).map(Field::TmpDiskMib)),
];

/// Every field, as it was asked for.
pub fn of_job(job: &JobSpec) -> Object {
    let asks = job.resources.clone().unwrap_or_default();
    let fixed = [
        ("kind", json!(job.kind().as_str_name().to_ascii_lowercase())),
        ("array", json!(job.array)),
        ("hold", json!(job.hold)),
        ("cpus_per_gpu", json!(asks.cpus_per_gpu)),
        ("command", text(&job.command)),
        ("submit_host", json!(job.submit_host)),
    ];
    let all = FIELDS.iter().map(|(name, get, _)| (*name, get(job, &asks))).chain(fixed);
    all.map(|(name, value)| (name.into(), value)).collect()
}

/// The field that an update changes, and its new value.
pub fn of_change(change: &Field) -> Option<(String, Value)> {
    let (name, value) = match change {
        Field::AddMinutes(more) => ("add_minutes", json!(more)),
        Field::Cpus(cpus) => ("cpus", json!(cpus)),
        Field::ArrayThrottle(most) => ("array_throttle", json!(most)),
        _ => {
            let mut job = JobSpec::default();
            decide::change(&mut job, change.clone());
            let asks = job.resources.clone().unwrap_or_default();
            FIELDS.iter().find_map(|(name, get, set)| {
                let value = get(&job, &asks);
                (discriminant(&set(&value)?) == discriminant(change)).then_some((*name, value))
            })?
        }
    };
    Some((name.into(), value))
}

pub fn change(name: &str, value: &Value) -> Result<Field, String> {
    let row = FIELDS.iter().find(|(known, ..)| *known == name);
    let (.., set) = row.ok_or_else(|| format!("{name:?} is no field that it can set"))?;
    set(value).ok_or_else(|| format!("its value for {name:?} has the wrong form"))
}

fn given<T: DeserializeOwned>(value: &Value) -> Option<T> {
    T::deserialize(value).ok()
}

/// `null` clears the field.
fn plain<T: DeserializeOwned + Default>(value: &Value) -> Option<T> {
    given(value).map(Option::unwrap_or_default)
}

fn words(value: &Value) -> Option<String> {
    plain(value).map(|words: Vec<String>| words.join(","))
}

fn path(value: &Value) -> Option<bytes::Bytes> {
    plain::<String>(value).map(Into::into)
}

pub fn text(bytes: &[u8]) -> Value {
    String::from_utf8_lossy(bytes).into()
}

fn show_mail_types(job: &JobSpec) -> Value {
    job.mail_types().map(|kind| mail::format([kind].into_iter())).collect()
}

fn mail_types(value: &Value) -> Option<Field> {
    let types = mail::parse(&words(value)?).ok()?.into_iter().map(i32::from).collect();
    Some(Field::MailTypes(MailTypes { types }))
}

fn nodes(value: &Value) -> Option<Field> {
    let (min, max) = (plain(value.get("min")?)?, given(&value["max"])?);
    Some(Field::Nodes(NodeRange { min, max }))
}

fn show_memory(memory: Memory) -> Value {
    json!({"mib": memory.mib, "per": memory.per().as_str_name().to_ascii_lowercase()})
}

fn memory(value: &Value) -> Option<Field> {
    let per = memory::Per::from_str_name(&value["per"].as_str()?.to_ascii_uppercase())?;
    Some(Field::Memory(Memory { mib: given(&value["mib"])?, per: per.into() }))
}

fn show_counted(all: &[Counted]) -> Value {
    all.iter().map(|it| json!({"name": it.name, "type": it.model, "count": it.count})).collect()
}

fn counted(value: &Value) -> Option<Vec<Counted>> {
    let one = |it: &Value| {
        let (name, model) = (given(&it["name"])?, plain(&it["type"])?);
        Some(Counted { name, model, count: given(&it["count"])? })
    };
    plain::<Vec<Value>>(value)?.iter().map(one).collect()
}

fn licenses(value: &Value) -> Option<Field> {
    Some(Field::Licenses(CountedList { counted: counted(value)? }))
}

fn show_gres(asks: &Resources) -> Value {
    let gpus = asks.gpus.as_ref().map(|gpus| {
        let per = gpus.per().as_str_name().to_ascii_lowercase();
        json!({"count": gpus.count, "type": gpus.model, "per": per})
    });
    json!({"gpus": gpus, "others": show_counted(&asks.counted)})
}

fn gres(value: &Value) -> Option<Field> {
    let gpus = match value.get("gpus")? {
        Value::Null => None,
        gpus => {
            let per = gpu_request::Per::from_str_name(&gpus["per"].as_str()?.to_ascii_uppercase())?;
            let (count, model) = (given(&gpus["count"])?, plain(&gpus["type"])?);
            Some(GpuRequest { count, per: per.into(), model })
        }
    };
    Some(Field::Gres(Gres { gpus, counted: counted(&value["others"])? }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_field_reads_back_as_it_was_set() {
        let values = json!({
            "name": "a", "comment": "b", "account": "c", "qos": "d", "wckey": "e",
            "partitions": ["f", "g"], "reservation": "h", "dependency": "afterok:1",
            "time_limit_minutes": 1, "begin_ms": 2, "deadline_ms": 3, "nice": -4, "priority": 5,
            "requeue": false, "mail_user": "i", "mail_types": ["BEGIN", "TIME_LIMIT_80"],
            "work_dir": "/j", "stdin": "k", "stdout": "l", "stderr": "m",
            "licenses": [{"name": "n", "type": "", "count": 6}], "nodes": {"min": 7, "max": 8},
            "tasks": 9, "tasks_per_node": 10, "cpus_per_task": 11, "min_cpus_per_node": 12,
            "memory": {"mib": 13, "per": "cpu"},
            "gres": {
                "gpus": {"count": 14, "type": "o", "per": "job"},
                "others": [{"name": "p", "type": "q", "count": 15}],
            },
            "exclusive": true, "required_nodes": "r", "excluded_nodes": "s", "constraint": "t",
            "tmp_disk_mib": 16,
        });
        for (name, ..) in FIELDS {
            let set = change(name, &values[name]).unwrap();
            assert_eq!(of_change(&set), Some((name.to_string(), values[name].clone())));
            assert!(change(name, &json!([[]])).is_err(), "{name}");
        }
        assert!(change("kind", &json!("batch")).is_err());
    }
}
