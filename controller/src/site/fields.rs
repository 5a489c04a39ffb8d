//! A job and its changes as a submit filter sees them. The rows of [`muster_slurm::job_options`]
//! give each field's name and form.

use muster_proto::v1::JobSpec;
use muster_proto::v1::job_change::Field;
use muster_slurm::job_options::{change_rule, filter_fields};
use serde_json::{Map, Value};

pub type JsonObject = Map<String, Value>;

/// Every field of the job, as it was asked for.
pub fn of_job(job: &JobSpec) -> JsonObject {
    filter_fields().iter().map(|field| (field.name.into(), (field.get)(job))).collect()
}

/// The field that an update changes, and its new value.
pub fn of_change(change: &Field) -> Option<(String, Value)> {
    let (name, value) = change_rule(change).for_filter(change.clone())?;
    Some((name.into(), value))
}

/// The change that gives a field the filter's value, or the reason why there is none.
pub fn change(name: &str, value: &Value) -> Result<Field, String> {
    let field = filter_fields().iter().find(|field| field.name == name);
    let set = field.and_then(|field| field.set.as_ref());
    let set = set.ok_or_else(|| format!("{name:?} is no field that it can set"))?;
    set(value).ok_or_else(|| format!("its value for {name:?} has the wrong form"))
}

pub fn text(bytes: &[u8]) -> Value {
    String::from_utf8_lossy(bytes).into()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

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
            "tmp_disk_mib": 16, "admin_comment": "u", "extra": "v", "time_min_minutes": 17, "prefer": "w",
        });
        let settable = filter_fields().iter().filter(|field| field.set.is_some());
        for name in settable.map(|field| field.name) {
            let set = change(name, &values[name]).unwrap();
            assert_eq!(of_change(&set), Some((name.to_string(), values[name].clone())));
            assert!(change(name, &json!([[]])).is_err(), "{name}");
        }
        assert!(change("kind", &json!("batch")).is_err());
    }
}
