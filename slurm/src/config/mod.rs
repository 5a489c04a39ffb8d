//! Reads `slurm.conf` and the files beside it into a `v1::Config`, and checks, shows and changes
//! one.
//!
//! [`inspect`] and [`parse`] do no I/O of their own: the caller supplies the files. `reader` splits
//! each file into `KEY=VALUE` pairs with `lexer`, applies each pair through a table in `keys`, and
//! ends with [`check`]. A key's row in its table holds its name, parser, default and display.
//! `change` serves `scontrol update` and `scontrol reconfigure`.

mod bounds;
mod change;
mod check;
mod error;
mod keys;
mod lexer;
mod node_values;
mod reader;
mod table;
#[cfg(test)]
mod tests;
mod writer;

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

pub use bounds::{
    CERTIFICATE_LIFETIME, ERRORS, FILE_BYTES, HOOK_LINES, INCLUDE_DEPTH, INCLUDES, MEMBERSHIPS,
    NODE_FEATURES, NODE_GPU_MODELS,
};
pub use change::{amend, changes, differences, keep_dynamic, keep_partitions, partition_change};
pub(crate) use check::ensure;
pub use check::{check, check_partitions, name};
pub use error::{ConfigError, FileLine};
pub use keys::cgroup::{describe as describe_cgroups, enforced, turned_off};
pub use keys::describe;
pub use keys::layout::interactive_options;
pub use keys::lua::{FILE_NAME as LUA_FILE_NAME, gres_prefix};
pub use keys::programs::named_programs;
pub use keys::trust::is_login_node;
pub use lexer::socket;
use muster_proto::v1;
pub use node_values::{available_features, node_addr, node_hostname, threads};
pub use reader::{ConfigFiles, ConfigNote, NoteKind, ParsedConfig};
pub use writer::{export, write};

/// The lifetime of certificates issued under `config`. An empty configuration gives the default.
pub fn certificate_lifetime(config: &v1::Config) -> Duration {
    Some(config.certificate_lifetime_s)
        .filter(|seconds| *seconds > 0)
        .map_or(CERTIFICATE_LIFETIME, Duration::from_secs)
}

/// The file that this configuration was read from, on the host where it was applied.
pub fn source(config: &v1::Config) -> Option<&Path> {
    (!config.source.is_empty()).then(|| Path::new(OsStr::from_bytes(&config.source)))
}

/// Records that the configuration was read from the absolute path `path`, and resolves each
/// relative `Prolog` and `Epilog` against that file's folder.
pub fn set_source(config: &mut v1::Config, path: &Path) {
    config.source = path.as_os_str().as_bytes().to_vec().into();
    config.ignored.get_or_insert_default();
    let Some(hooks) = &mut config.hooks else { return };
    let first = [&mut hooks.prolog, &mut hooks.epilog].into_iter();
    let all = first.chain(&mut hooks.more_prologs).chain(&mut hooks.more_epilogs);
    for hook in all.filter(|hook| !hook.is_empty()) {
        *hook = lexer::beside(path, hook.as_bytes()).to_string_lossy().into_owned();
    }
}

/// Reads the file at `path`, the `gres.conf`, `cgroup.conf`, `slurmdbd.conf`, `plugstack.conf`,
/// `topology.conf` and `job_container.conf` beside it, and the files that those include. The result
/// lists every error and note.
pub fn inspect<'a>(path: &'a Path, files: ConfigFiles<'a>) -> ParsedConfig {
    reader::ConfigReader::new(path, files).finish()
}

/// Like [`inspect`], but fails with the first error, or else with the first refused setting.
pub fn parse(
    path: &Path,
    read: &mut dyn FnMut(&Path) -> io::Result<Vec<u8>>,
) -> Result<ParsedConfig, ConfigError> {
    let mut parsed = inspect(path, ConfigFiles { read, glob: &|_| Vec::new() });
    if !parsed.errors.is_empty() {
        return Err(parsed.errors.swap_remove(0));
    }
    let refusal = parsed.refused().next().map(|note| note.place.error(note.verdict()));
    refusal.map_or(Ok(parsed), Err)
}

/// Reads a configuration that has no other file beside it.
pub fn parse_alone(name: &str, text: &str) -> Result<ParsedConfig, ConfigError> {
    parse(Path::new(name), &mut |path| {
        (path == Path::new(name)).then(|| text.into()).ok_or(io::ErrorKind::NotFound.into())
    })
}
