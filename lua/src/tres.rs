//! The fields of `job_desc` that name GPUs and other generic resources, such as `gres/gpu:a100:2`.

use muster_proto::v1::gpu_request::Per;
use muster_proto::v1::{Counted, GpuRequest, Resources};
use muster_slurm::shape;
use muster_slurm::syntax::gres::{self, GPU};
use muster_slurm::syntax::number;

use crate::value::Rejection;

pub const INVALID_GRES: Rejection = Rejection::Invalid(2072);

/// The fields that count GPUs.
pub const FIELDS: [(&str, Per); 4] = [
    ("tres_per_node", Per::Node),
    ("tres_per_job", Per::Job),
    ("tres_per_task", Per::Task),
    ("tres_per_socket", Per::Socket),
];

/// The text of one of [`FIELDS`], with the prefix `gres/`.
pub fn format(asked: &Resources, per: Per) -> String {
    if per == Per::Task {
        return shape::tres_per_task(asked).unwrap_or_default();
    }
    // A count for each socket implies the count for each node, which the user did not give.
    let is_implied = per == Per::Node && shape::gpus_per(asked, Per::Socket).is_some();
    let gpus = shape::gpus_per(asked, per).filter(|_| !is_implied).map(gres::format_request);
    let others = asked.counted.iter().filter(|_| per == Per::Node);
    let others = others.map(|counted| format!("gres/{}", gres::format_counted(counted)));
    Vec::from_iter(gpus.into_iter().chain(others)).join(",")
}

/// Gives each entry of a list this prefix, whichever it has. `cpu=N` is no generic resource.
pub fn with_prefix(list: &str, prefix: &str) -> String {
    let entry = |entry: &str| match entry.strip_prefix("gres/").or(entry.strip_prefix("gres:")) {
        None if entry.starts_with("cpu") => entry.to_owned(),
        // The releases that write `gres:` have no `=` before a count.
        rest if prefix == "gres:" => format!("{prefix}{}", rest.unwrap_or(entry).replace('=', ":")),
        rest => format!("{prefix}{}", rest.unwrap_or(entry)),
    };
    Vec::from_iter(list.split(',').filter(|entry| !entry.is_empty()).map(entry)).join(",")
}

/// What one of [`FIELDS`] asks for.
#[derive(Default)]
pub struct TresRequest {
    pub gpus: Option<GpuRequest>,
    pub others: Vec<Counted>,
    pub cpus: Option<u32>,
}

pub fn parse(name: &str, list: &str, per: Per) -> Result<TresRequest, Rejection> {
    let unsupported = |what: &str| Rejection::Unsupported(format!("job_desc.{name} with {what}"));
    let mut request = TresRequest::default();
    for entry in list.replace('=', ":").split(',') {
        if let Some(count) = entry.strip_prefix("cpu:").filter(|_| per == Per::Task) {
            request.cpus = Some(number(count).ok_or(INVALID_GRES)?);
            continue;
        }
        let parsed = gres::parse(entry).or(Err(INVALID_GRES))?;
        let Some(&entry) = parsed.iter().find(|entry| entry.count > 0) else { continue };
        match entry.name {
            GPU if request.gpus.is_some() => return Err(unsupported("GPUs of several types")),
            GPU => {
                let count = entry.count.try_into().or(Err(INVALID_GRES))?;
                let model = entry.model.into();
                request.gpus = Some(GpuRequest { count, per: per.into(), model });
            }
            _ if per == Per::Node => request.others.push(entry.into()),
            other => return Err(unsupported(other)),
        }
    }
    Ok(request)
}

/// The number in a text such as `gres/gpu:4`, as `cpus_per_tres` and `mem_per_tres` have it.
pub fn amount_per_gpu(name: &str, text: &str) -> Result<Option<u32>, Rejection> {
    match parse(name, text, Per::Job)?.gpus {
        Some(gpus) if !gpus.model.is_empty() => {
            Err(Rejection::Unsupported(format!("job_desc.{name} with a type of GPU")))
        }
        gpus => Ok(gpus.map(|gpus| gpus.count)),
    }
}
