//! The lists in a job's specification: its array's indexes, its dependency and its host lists. They are
//! the only parts that can be large, so a long one is kept once for a whole array.

use muster_proto::v1::JobSpec;

/// Lists up to this size are kept as they were typed, and go wherever their job does.
pub const LONG_BYTES: usize = 4096;
/// What a dependency takes in memory for each byte of its text.
const DEPENDENCY_FACTOR: usize = 20;

fn all(spec: &JobSpec) -> [&str; 4] {
    let asked = spec.resources.as_ref();
    let (required, excluded) =
        asked.map_or(("", ""), |it| (&it.required_nodes, &it.excluded_nodes));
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

/// What they take in memory while the job is live, or 0 if that is too little to count.
pub fn weight(spec: &JobSpec) -> usize {
    let weight = bytes(spec) + spec.dependency.len() * (DEPENDENCY_FACTOR - 1);
    if weight > LONG_BYTES { weight } else { 0 }
}

/// Empties them if they are long.
pub fn leave_out(spec: &mut JobSpec) {
    if are_long(spec) {
        (spec.array, spec.dependency) = Default::default();
        if let Some(asked) = &mut spec.resources {
            (asked.required_nodes, asked.excluded_nodes) = Default::default();
        }
    }
}
