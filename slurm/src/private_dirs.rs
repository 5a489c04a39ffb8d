//! What the lines of `job_container.conf` give each node.

use muster_proto::v1::{Config, JobContainerLine, PrivateDirs};
use prost::Message;

/// The `BasePath` of a node whose jobs get no private folders.
pub const NO_BASE_PATH: &str = "none";
const DEFAULT_DIRS: &str = "/tmp,/dev/shm";

/// Returns `None` if the node's jobs get no private folders.
pub fn of_node(config: &Config, node: &str) -> Option<PrivateDirs> {
    let lines =
        config.job_container.as_ref()?.lines.iter().filter(|JobContainerLine { nodes, .. }| {
            nodes.is_empty() || nodes.binary_search_by(|name| name.as_str().cmp(node)).is_ok()
        });
    let merged = merge(lines);
    (!["", NO_BASE_PATH].contains(&merged.base_path())).then_some(merged)
}

/// As in Slurm, a line with neither `NodeName` nor `BasePath` holds defaults, wherever it stands. Of
/// the other lines, a later one overrides the keys of an earlier one.
pub fn merge<'a>(lines: impl Iterator<Item = &'a JobContainerLine>) -> PrivateDirs {
    let (defaults, others): (Vec<_>, Vec<_>) =
        lines.partition(|line| line.nodes.is_empty() && !has_base_path(line));
    let settings = defaults.into_iter().chain(others).filter_map(|line| line.settings.as_ref());
    // Of a field that is encoded several times, protobuf keeps the last value.
    let encoded = Vec::from_iter(settings.flat_map(Message::encode_to_vec));
    PrivateDirs::decode(&encoded[..]).unwrap_or_default()
}

pub fn has_base_path(line: &JobContainerLine) -> bool {
    line.settings.as_ref().is_some_and(|settings| settings.base_path.is_some())
}

/// The folders that are private.
pub fn dirs(settings: &PrivateDirs) -> impl Iterator<Item = &str> {
    settings.dirs.as_deref().unwrap_or(DEFAULT_DIRS).split(',')
}

/// The name under which a private folder is kept, such as `_var_tmp`.
pub fn source_name(dir: &str) -> String {
    dir.replace('/', "_")
}
