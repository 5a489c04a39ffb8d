//! Jobs, steps, nodes and reservations as Slurm shows them. Each type borrows from an answer, and
//! derives the values that several commands print.

pub(crate) mod array;
#[cfg(test)]
pub mod builders;
pub(crate) mod controllers;
pub(crate) mod diagnostics;
pub mod job;
mod job_files;
pub(crate) mod license;
pub mod node;
pub(crate) mod partition;
pub mod reservation;
pub(crate) mod settings;
pub mod states;
pub mod step;
pub mod target;
pub mod tres;

use muster_proto::v1::JobFilter;

/// A filter that matches no job. An empty filter would match every job, and no job has the id 0.
pub fn no_job() -> JobFilter {
    JobFilter { ids: vec![0], ..JobFilter::default() }
}

/// Folds ascending indexes into ranges, such as `0-5,7`.
pub fn ranges(indexes: &[u32]) -> String {
    let runs = indexes.chunk_by(|&low, &high| low.checked_add(1) == Some(high));
    let written = runs.map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    written.collect::<Vec<_>>().join(",")
}
