//! What a job inherits from the process that submits it: variables, umask and resource limits.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use muster_client::console::Exit;
use muster_proto::v1::{Environment, ResourceLimit};
use muster_slurm::limits::ENVIRONMENT_BYTES;
use muster_slurm::syntax::{number, rlimit};
use muster_slurm::variables::Described;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::sys::stat::{Mode, umask};

use super::value::read_file;
use crate::options::{Opt, OptionValue, put};

/// In the order of [`rlimit::NAMES`].
const RESOURCES: [Resource; rlimit::NAMES.len()] = {
    use Resource::*;
    [
        RLIMIT_AS,
        RLIMIT_CORE,
        RLIMIT_CPU,
        RLIMIT_DATA,
        RLIMIT_FSIZE,
        RLIMIT_MEMLOCK,
        RLIMIT_NOFILE,
        RLIMIT_NPROC,
        RLIMIT_RSS,
        RLIMIT_STACK,
    ]
};

/// The variable that passes a job's `--export` on to the `srun` commands within the job.
const EXPORT: &str = "SLURM_EXPORT_ENV";

/// The variables are ordered by name, so that equal environments are equal bytes and are stored once.
type VariableMap = BTreeMap<Vec<u8>, Vec<u8>>;

/// The options that choose which variables and resource limits a job or a step inherits.
#[derive(Clone, Debug, Default)]
pub struct ExportOptions {
    /// `--export`.
    pub export: Option<OsString>,
    /// `--export-file`.
    pub file: Option<OsString>,
    /// `--get-user-env`.
    pub login: bool,
    /// `--propagate`.
    pub limits: Option<Vec<&'static str>>,
}

impl ExportOptions {
    pub fn options<S: AsMut<Self>>() -> [Opt<S>; 2] {
        [
            Opt::<S>::value("export", "LIST")
                .does("Pass on ALL variables, NONE, or these, each NAME or NAME=VALUE", |s, v| {
                    put(&mut s.as_mut().export, Ok(Some(v.os().into())))
                }),
            Opt::<S>::optional("propagate", "LIMITS")
                .does("Pass on these resource limits, or all", |s, v| s.as_mut().propagate(v)),
        ]
    }

    fn propagate(&mut self, value: OptionValue) -> Result<(), Exit> {
        let list = if value.given.is_some() { value.text() } else { "ALL".into() };
        let not_valid = |expected| {
            Exit::error(format_args!("--propagate={list} is not valid.")).and_advice(expected)
        };
        put(&mut self.limits, rlimit::parse(&list).map(Some).map_err(not_valid))
    }

    /// What a batch job inherits. `own` is the environment of this process.
    pub fn for_job(
        &self,
        own: impl Iterator<Item = (OsString, OsString)>,
    ) -> Result<Environment, Exit> {
        let mut environment = self.for_step(own)?;
        let export = self.export.as_ref().filter(|list| !list.is_empty());
        let is_plain =
            |list: &OsString| ["ALL", "NIL"].iter().any(|word| list.eq_ignore_ascii_case(word));
        environment.login = self.login || export.is_some_and(|list| !is_plain(list));
        // A job that is submitted from within another must not inherit the other's `--export`.
        let is_within_job =
            environment.variables.iter().any(|entry| entry.starts_with(b"SLURM_JOB_ID="));
        let export = export.filter(|list| !list.eq_ignore_ascii_case("ALL"));
        if export.is_some() || is_within_job {
            set(&mut environment, EXPORT, export.map(|list| list.as_bytes()));
        }
        let login = environment.login.then_some(&b"1"[..]);
        set(&mut environment, "SLURM_GET_USER_ENV", login);
        Ok(environment)
    }

    /// What tasks inherit. They get no login environment, and `--export` does not reach a later `srun`.
    pub fn for_step(
        &self,
        own: impl Iterator<Item = (OsString, OsString)>,
    ) -> Result<Environment, Exit> {
        let mut own: VariableMap =
            own.map(|(name, value)| (name.into_vec(), value.into_vec())).collect();
        // SAFETY: getpriority takes no pointer. It cannot fail for the calling process.
        let nice = unsafe { libc::getpriority(libc::PRIO_PROCESS, 0) };
        own.insert("SLURM_PRIO_PROCESS".into(), nice.to_string().into());
        let umask = job_umask(own.get(&b"SLURM_UMASK"[..]))?;
        if let Some(file) = &self.file {
            own.retain(|name, _| is_slurm_variable(name));
            own.extend(read_variables(file)?);
        }
        let variables = match self.export.as_ref().filter(|list| !list.is_empty()) {
            Some(list) => select(own, list.as_bytes()),
            None => own,
        };
        if variables.iter().map(|(name, value)| name.len() + 1 + value.len()).sum::<usize>()
            > ENVIRONMENT_BYTES
        {
            return Err(Exit::error(format_args!(
                "the environment is larger than {} MiB",
                ENVIRONMENT_BYTES >> 20
            )));
        }
        let variables =
            variables.into_iter().map(|(name, value)| [name, value].join(&b'=').into()).collect();
        Ok(Environment { variables, umask, limits: self.soft_limits(), login: false })
    }

    fn soft_limits(&self) -> Vec<ResourceLimit> {
        let all = rlimit::NAMES.into_iter().zip(RESOURCES);
        all.filter(|(name, _)| self.limits.as_ref().is_none_or(|named| named.contains(name)))
            .map(|(name, resource)| ResourceLimit {
                name: name.into(),
                soft: getrlimit(resource)
                    .ok()
                    .map(|(soft, _)| soft)
                    .filter(|&soft| soft != RLIM_INFINITY),
            })
            .collect()
    }
}

/// Sets each variable, or removes it if it has no value.
pub fn set_variables(environment: &mut Environment, described: Described) {
    for (name, value) in described {
        set(environment, name, value.as_ref().map(String::as_bytes));
    }
}

fn set(environment: &mut Environment, name: &str, value: Option<&[u8]>) {
    let prefix = format!("{name}=").into_bytes();
    let entries = &mut environment.variables;
    entries.retain(|entry| !entry.starts_with(&prefix));
    if let Some(value) = value {
        let index = entries.partition_point(|entry| **entry < *prefix);
        entries.insert(index, [&prefix, value].concat().into());
    }
}

/// A job inherits Slurm's variables whatever `--export` says.
fn is_slurm_variable(name: &[u8]) -> bool {
    name.starts_with(b"SLURM_")
}

/// Returns the variables that the list of `--export` lets through or assigns.
fn select(own: VariableMap, list: &[u8]) -> VariableMap {
    let entries = split_outside_quotes(list);
    let all = entries.iter().any(|entry| entry.eq_ignore_ascii_case(b"ALL"));
    let mut chosen: VariableMap = own
        .into_iter()
        .filter(|(name, _)| all || is_slurm_variable(name) || entries.contains(&&name[..]))
        .collect();
    chosen.extend(entries.iter().copied().filter_map(assignment));
    chosen
}

/// As in Slurm, the quotes that protect a comma stay in the value.
fn split_outside_quotes(list: &[u8]) -> Vec<&[u8]> {
    let mut quote = None;
    let entries = list.split(|&byte| {
        match (quote, byte) {
            (None, b'"' | b'\'') => quote = Some(byte),
            (Some(open), _) if open == byte => quote = None,
            _ => {}
        }
        quote.is_none() && byte == b','
    });
    entries.collect()
}

fn assignment(entry: &[u8]) -> Option<(Vec<u8>, Vec<u8>)> {
    let equals = entry.iter().position(|&byte| byte == b'=').filter(|&at| at > 0)?;
    Some((entry[..equals].into(), entry[equals + 1..].into()))
}

/// `NAME=VALUE` entries between NUL bytes, from a file or from a descriptor given by its number.
fn read_variables(name: &OsStr) -> Result<VariableMap, Exit> {
    let descriptor = name.to_str().and_then(number::<u32>).filter(|&descriptor| descriptor > 2);
    let path = descriptor
        .map_or(name.into(), |descriptor| OsString::from(format!("/proc/self/fd/{descriptor}")));
    let name = name.display();
    let file = File::open(path).map_err(|error| {
        Exit::error(format_args!("Could not open user environment file {name}")).and_advice(error)
    })?;
    let bytes = read_file(file, ENVIRONMENT_BYTES)
        .map_err(|error| Exit::error(format_args!("cannot read {name}: {error}")))?;
    let entries = bytes.split(|&byte| byte == 0).filter(|entry| !entry.trim_ascii().is_empty());
    let variables: Option<_> = entries.map(assignment).collect();
    variables.ok_or_else(|| {
        Exit::error(format_args!("{name} must hold NAME=VALUE entries between NUL bytes"))
    })
}

fn job_umask(variable: Option<&Vec<u8>>) -> Result<u32, Exit> {
    let Some(text) = variable else {
        // The only call that reads the umask also sets it, so a second call restores it.
        let own = umask(Mode::empty());
        umask(own);
        return Ok(own.bits());
    };
    let mask =
        u32::from_str_radix(&String::from_utf8_lossy(text), 8).ok().filter(|&mask| mask <= 0o777);
    mask.ok_or_else(|| Exit::error("SLURM_UMASK must be an octal number up to 0777"))
}
