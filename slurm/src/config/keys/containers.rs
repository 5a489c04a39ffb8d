//! `ContainerParameters`, whose options are also those of pyxis in `plugstack.conf`.

use muster_proto::v1::{Config, ContainerParameters};

use crate::config::table::key::{ConfigKey, shown_key, unsupported};
use crate::config::table::value::{ValueError, joined, list, program};
use crate::job_options::container::switch;
use crate::syntax::ExpectedSyntax;

pub const KEYS: &[ConfigKey<Config>] = &[shown_key("ContainerParameters", set, show)];

fn set(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let mut parameters = ContainerParameters::default();
    let unknown = read(&mut parameters, list(text))?;
    config.containers = Some(parameters);
    unsupported(unknown)
}

/// Applies the options, and returns those that Muster does not have.
pub fn read<'a>(
    parameters: &mut ContainerParameters,
    options: impl Iterator<Item = &'a str>,
) -> Result<Vec<&'a str>, ExpectedSyntax> {
    let mut unknown = Vec::new();
    for option in options {
        match option.split_once('=').unwrap_or((option, "1")) {
            ("container_scope", scope @ ("job" | "global")) => {
                parameters.keeps_named = scope == "global"
            }
            ("container_scope", _) => return Err(ExpectedSyntax("container_scope=job or global")),
            ("execute_entrypoint", text) => parameters.runs_entrypoints = switch(text)?,
            ("data_path", path) => parameters.data_path = program(path)?,
            ("cdi_path", path) => parameters.cdi_path = program(path)?,
            _ => unknown.push(option),
        }
    }
    Ok(unknown)
}

fn show(config: &Config) -> Option<String> {
    let ContainerParameters { keeps_named, runs_entrypoints, data_path, cdi_path } =
        config.containers.as_ref()?;
    let options = [
        Some(format!("container_scope={}", if *keeps_named { "global" } else { "job" })),
        runs_entrypoints.then(|| "execute_entrypoint=1".into()),
        (!data_path.is_empty()).then(|| format!("data_path={data_path}")),
        (!cdi_path.is_empty()).then(|| format!("cdi_path={cdi_path}")),
    ];
    joined(options.into_iter().flatten())
}
