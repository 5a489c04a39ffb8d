//! The forms that recur in the schema: nested records, numbers that may be unset, flags and TRES.

use std::collections::BTreeMap;

use muster_proto::v1::limit::Kind;
use muster_proto::v1::{Answer, Limit};
use muster_slurm::syntax::signal;
use serde_json::Value as Json;

use crate::table::CellValue;
use crate::views::job::{DisplayedJob, JobExitCode};
use crate::views::node::site_tres_names;
use crate::views::tres::{DisplayedTres, STANDARD};

/// Builds a JSON object: `record!("key" => value, ...)`. Dots in a key nest objects.
macro_rules! record {
    ($($key:expr => $value:expr),* $(,)?) => {{
        let mut record = serde_json::Value::Object(serde_json::Map::new());
        $(*$key.split('.').fold(&mut record, |outer, key| &mut outer[key]) = $value.into();)*
        record
    }};
}

pub(crate) use record;

pub const NO_LIST: Json = Json::Array(Vec::new());

/// A number that may be unset.
pub fn number(value: impl Into<Json>) -> Json {
    match value.into() {
        Json::Null => record!("set" => false, "infinite" => false, "number" => 0),
        value => record!("set" => true, "infinite" => false, "number" => value),
    }
}

pub fn unset() -> Json {
    number(Json::Null)
}

/// A limit, which is infinite if there is none.
pub fn limit(value: Option<impl Into<Json>>) -> Json {
    value.map_or_else(|| record!("set" => false, "infinite" => true, "number" => 0), number)
}

pub fn infinite() -> Json {
    limit(None::<u32>)
}

/// Seconds since 1970, or 0 for no time.
pub fn seconds(time_ms: impl Into<Option<i64>>) -> i64 {
    time_ms.into().unwrap_or(0).div_euclid(1000)
}

/// As [`seconds`], in the form of a [`number`].
pub fn time(time_ms: impl Into<Option<i64>>) -> Json {
    number(seconds(time_ms))
}

pub fn text<'a>(value: impl Into<CellValue<'a>>) -> String {
    value.into().plain()
}

/// The names whose conditions hold.
pub fn flags<'a>(all: impl IntoIterator<Item = (bool, &'a str)>) -> Json {
    all.into_iter().filter_map(|(is_set, name)| is_set.then_some(name)).collect()
}

/// Adds `imported` to the record of a job that another scheduler ran. The schema has no flag for
/// that, and a generated client would refuse an unknown flag where it skips an unknown key.
pub fn with_origin(job: &DisplayedJob, mut record: Json) -> Json {
    if job.view.imported {
        record["imported"] = true.into();
    }
    record
}

pub fn exit_code(code: Option<JobExitCode>) -> Json {
    let JobExitCode { status, signal } = code.unwrap_or_default();
    let outcome = match (status, signal) {
        (0, 0) => "SUCCESS",
        (_, 0) => "ERROR",
        _ => "SIGNALED",
    };
    let signal = (signal > 0).then_some(signal);
    record!(
        "status" => vec![outcome],
        "return_code" => number(signal.is_none().then_some(status)),
        "signal.id" => number(signal),
        "signal.name" => signal.map(signal::format).unwrap_or_default().trim_start_matches("SIG"),
    )
}

/// The ids of a cluster's trackable resources. Those of Slurm's own are fixed, and the site's count
/// from 1001.
#[derive(Default)]
pub struct TresIds(Vec<String>);

impl TresIds {
    const FIRST_OF_SITE: usize = 1001;

    /// `cluster` must have the configuration.
    pub fn of(cluster: &Answer) -> Self {
        let with_measures = |name: String| match &*name {
            "gres/gpu" => vec![name, "gres/gpumem".into(), "gres/gpuutil".into()],
            _ => vec![name],
        };
        Self(site_tres_names(cluster).into_iter().flat_map(with_measures).collect())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        STANDARD.into_iter().chain(self.0.iter().map(String::as_str))
    }

    /// 0 for a resource that the cluster no longer has.
    pub fn id(&self, name: &str) -> usize {
        let of_site = || Some(Self::FIRST_OF_SITE + self.0.iter().position(|it| it == name)?);
        STANDARD
            .iter()
            .position(|it| *it == name)
            .map(|index| index + 1)
            .or_else(of_site)
            .unwrap_or(0)
    }

    /// The resource and value of each limit of one kind, in the order of the ids. Of two limits on
    /// one resource, the first counts.
    pub fn limits<'a>(&self, limits: &[&'a Limit], kind: Kind) -> Vec<(&'a str, u64)> {
        let of_kind = limits.iter().rev().filter(|it| it.kind() == kind);
        let by_id =
            BTreeMap::from_iter(of_kind.map(|it| ((self.id(&it.tres), &*it.tres), it.value)));
        by_id.into_iter().map(|((_, name), value)| (name, value)).collect()
    }

    pub fn amount(&self, full_name: &str, count: u64) -> Json {
        let (kind, name) = full_name.split_once('/').unwrap_or((full_name, ""));
        record!("type" => kind, "name" => name, "id" => self.id(full_name), "count" => count)
    }

    pub fn list(&self, tres: &DisplayedTres) -> Json {
        let amounts = tres.amounts().filter(|(_, count)| *count > 0);
        amounts.map(|(name, count)| self.amount(name, count)).collect()
    }
}
