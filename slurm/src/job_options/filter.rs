//! The JSON forms in which a submit filter sees and sets a job's fields.
//!
//! Each `write_*` function gives the form that the parser after it reads. A parser returns `None`
//! for any other form.

use bytes::Bytes;
use muster_proto::v1::job_change::{CountedList, Field, Gres, MailTypes, NodeRange};
use muster_proto::v1::{Counted, GpuRequest, JobSpec, Memory, Resources, gpu_request, memory};
use serde::de::DeserializeOwned;
use serde_json::{Value as Json, json};

use crate::syntax::mail;

type FilterParser = Box<dyn Fn(&Json) -> Option<Field> + Send + Sync>;

/// A field of the job that a submit filter is given.
pub struct FilterField {
    pub name: &'static str,
    pub get: fn(&JobSpec) -> Json,
    /// Turns the filter's value into a change. It is `None` for a field that the filter cannot set.
    pub set: Option<FilterParser>,
}

/// A value that `null` cannot clear.
pub fn required<T: DeserializeOwned>(json: &Json) -> Option<T> {
    T::deserialize(json).ok()
}

/// A value that `null` clears.
pub fn nullable<T: DeserializeOwned + Default>(json: &Json) -> Option<T> {
    required(json).map(Option::unwrap_or_default)
}

/// An array of strings, joined with commas.
pub fn list(json: &Json) -> Option<String> {
    nullable(json).map(|words: Vec<String>| words.join(","))
}

pub fn write_path(path: &[u8]) -> Json {
    String::from_utf8_lossy(path).into()
}

pub fn path(json: &Json) -> Option<Bytes> {
    nullable::<String>(json).map(Into::into)
}

pub fn write_mail_types(spec: &JobSpec) -> Json {
    spec.mail_types().map(|kind| mail::format([kind].into_iter())).collect()
}

pub fn mail_types(json: &Json) -> Option<MailTypes> {
    let types = mail::parse(&list(json)?).ok()?.into_iter().map(i32::from).collect();
    Some(MailTypes { types })
}

pub fn write_nodes(resources: &Resources) -> Json {
    json!({"min": resources.min_nodes, "max": resources.max_nodes})
}

pub fn nodes(json: &Json) -> Option<NodeRange> {
    Some(NodeRange { min: nullable(json.get("min")?)?, max: required(&json["max"])? })
}

pub fn write_memory(resources: &Resources) -> Json {
    resources.memory.map_or(
        Json::Null,
        |memory| json!({"mib": memory.mib, "per": memory.per().as_str_name().to_ascii_lowercase()}),
    )
}

pub fn memory(json: &Json) -> Option<Memory> {
    let per = memory::Per::from_str_name(&json["per"].as_str()?.to_ascii_uppercase())?;
    Some(Memory { mib: required(&json["mib"])?, per: per.into() })
}

pub fn write_counted(list: &[Counted]) -> Json {
    let write =
        |entry: &Counted| json!({"name": entry.name, "type": entry.model, "count": entry.count});
    list.iter().map(write).collect()
}

fn counted(json: &Json) -> Option<Vec<Counted>> {
    let parse = |entry: &Json| {
        Some(Counted {
            name: required(&entry["name"])?,
            model: nullable(&entry["type"])?,
            count: required(&entry["count"])?,
        })
    };
    nullable::<Vec<Json>>(json)?.iter().map(parse).collect()
}

pub fn licenses(json: &Json) -> Option<CountedList> {
    Some(CountedList { counted: counted(json)? })
}

pub fn write_gres(resources: &Resources) -> Json {
    let gpus = resources.gpus.as_ref().map(|gpus| {
        let per = gpus.per().as_str_name().to_ascii_lowercase();
        json!({"count": gpus.count, "type": gpus.model, "per": per})
    });
    json!({"gpus": gpus, "others": write_counted(&resources.counted)})
}

pub fn gres(json: &Json) -> Option<Gres> {
    let gpus = match json.get("gpus")? {
        Json::Null => None,
        gpus => {
            let per = gpu_request::Per::from_str_name(&gpus["per"].as_str()?.to_ascii_uppercase())?;
            let count = required(&gpus["count"])?;
            Some(GpuRequest { count, per: per.into(), model: nullable(&gpus["type"])? })
        }
    };
    Some(Gres { gpus, counted: counted(&json["others"])? })
}
