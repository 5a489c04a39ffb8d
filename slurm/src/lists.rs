//! The lists in a job's specification: array indexes, dependency and host lists. Only these parts
//! can be large, so long lists are kept once for a whole array.

use muster_proto::v1::JobSpec;

/// Lists up to this total size are kept as typed, and are copied along with their job.
pub const LONG_BYTES: usize = 4096;
/// The bytes of memory that a parsed dependency takes for each byte of its text.
const DEPENDENCY_FACTOR: usize = 20;

fn all(spec: &JobSpec) -> [&str; 4] {
    let asked = spec.resources.as_ref();
    let (required, excluded) =
        asked.map_or(("", ""), |asked| (&asked.required_nodes, &asked.excluded_nodes));
    [&spec.array, &spec.dependency, required, excluded]
}

fn bytes(spec: &JobSpec) -> usize {
    all(spec).map(str::len).iter().sum()
}

pub fn are_same(one: &JobSpec, other: &JobSpec) -> bool {
    all(one) == all(other)
}

pub fn are_long(spec: &JobSpec) -> bool {
    bytes(spec) > LONG_BYTES
}

/// The bytes of memory that the lists take while the job is live, or 0 if that is at most
/// [`LONG_BYTES`].
pub fn weight(spec: &JobSpec) -> usize {
    let weight = bytes(spec) + spec.dependency.len() * (DEPENDENCY_FACTOR - 1);
    if weight > LONG_BYTES { weight } else { 0 }
}

/// Empties the lists if they are long.
pub fn leave_out(spec: &mut JobSpec) {
    if are_long(spec) {
        spec.array = String::new();
        spec.dependency = String::new();
        if let Some(asked) = &mut spec.resources {
            asked.required_nodes = String::new();
            asked.excluded_nodes = String::new();
        }
    }
}
