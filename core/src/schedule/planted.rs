//! Faults that a test can plant with a job's comment or name. Release builds do not include them.

use muster_proto::v1::JobSpec;

use crate::facts::Job;

/// Acts on a comment such as `planted hang in start`.
pub fn trigger(place: &str, spec: &JobSpec) {
    match spec.comment.strip_prefix("planted ").and_then(|rest| rest.split_once(" in ")) {
        Some(("panic", named)) if named == place => panic!("a planted fault in {place}"),
        Some(("hang", named)) if named == place => loop {
            std::thread::park();
        },
        _ => {}
    }
}

/// The points of priority that a job gets for nothing, if it is named `planted favour`.
pub fn favour(job: &Job) -> i64 {
    if job.labels.name() == "planted favour" { 1_000_000 } else { 0 }
}
