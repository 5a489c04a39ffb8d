//! Faults that a test can plant with a job's comment. Release builds do not include them.

use muster_proto::v1::JobSpec;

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
