//! The resource limits that a job can inherit, as `--propagate` and `PropagateResourceLimits` name them.

use super::ExpectedSyntax;

/// The limits' names in C, without the prefix `RLIMIT_`.
pub const NAMES: [&str; 10] =
    ["AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "RSS", "STACK"];
const FORMS: ExpectedSyntax = ExpectedSyntax(
    "ALL, NONE, or a list of AS, CORE, CPU, DATA, FSIZE, MEMLOCK, NOFILE, NPROC, RSS and STACK",
);

/// The limits that `list` names, in the order of [`NAMES`].
pub fn parse(list: &str) -> Result<Vec<&'static str>, ExpectedSyntax> {
    let list = list.to_ascii_uppercase();
    let named: Vec<_> = match list.as_str() {
        "ALL" => NAMES.into(),
        "NONE" => Vec::new(),
        _ => list.split(',').map(|name| name.trim().trim_start_matches("RLIMIT_")).collect(),
    };
    if !named.iter().all(|name| NAMES.contains(name)) {
        return Err(FORMS);
    }
    Ok(NAMES.into_iter().filter(|name| named.contains(name)).collect())
}
