//! Parsers for the options that place a job's tasks: on sockets, cores, GPUs and switches.

use muster_proto::v1::{Hint, JobSpec, Resources, Switches};

use super::parse::{self, put};
use super::value::{OptionError, OptionInput};
use crate::syntax::{binding, distribution, duration, look_up, number, without_prefix};

const HINTS: [(&str, Hint); 4] = [
    ("compute_bound", Hint::ComputeBound),
    ("memory_bound", Hint::MemoryBound),
    ("multithread", Hint::Multithread),
    ("nomultithread", Hint::Nomultithread),
];

/// Of a list of hints, the last counts.
pub fn hint(asked: &mut Resources, value: OptionInput) -> Result<(), OptionError> {
    for word in value.text().split(',') {
        asked.set_hint(look_up(&HINTS, word).ok_or_else(|| {
            OptionError::new(format_args!("unrecognized --hint argument \"{word}\""))
                .advise("expected compute_bound, memory_bound, multithread or nomultithread")
        })?);
    }
    Ok(())
}

pub(super) fn hint_name(hint: Hint) -> Option<String> {
    HINTS.iter().find(|(_, known)| *known == hint).map(|(name, _)| name.to_string())
}

/// A least count of sockets, cores or threads. `*` is any, and a range's upper end is not used.
fn least(text: &str) -> Option<Option<u32>> {
    let least = text.split_once('-').map_or(text, |(least, _)| least);
    if least == "*" { Some(None) } else { number(least).filter(|count| *count > 0).map(Some) }
}

pub(super) fn least_count(value: OptionInput) -> Result<Option<u32>, OptionError> {
    least(&value.text()).ok_or_else(|| value.invalid("expected a number from 1, or *"))
}

/// `SOCKETS[:CORES[:THREADS]]`.
pub fn extra_node_info(asked: &mut Resources, value: OptionInput) -> Result<(), OptionError> {
    let levels: Option<Vec<_>> = value.text().split(':').map(least).collect();
    let levels = levels.filter(|levels| levels.len() <= 3);
    let levels = levels.ok_or_else(|| value.invalid("expected SOCKETS[:CORES[:THREADS]]"))?;
    let fields =
        [&mut asked.sockets_per_node, &mut asked.cores_per_socket, &mut asked.threads_per_core];
    fields.into_iter().zip(levels).for_each(|(field, level)| *field = level);
    Ok(())
}

/// A bare `plane` takes its size from `SLURM_DIST_PLANESIZE`.
pub(super) fn distribution(asked: &mut Resources, value: OptionInput) -> Result<(), OptionError> {
    let mut text = parse::name(value)?.to_ascii_lowercase();
    if text == "plane" {
        text = format!("plane={}", (value.environment.variable)("SLURM_DIST_PLANESIZE"));
    }
    distribution::parse(&text).map_err(|expected| value.invalid(expected))?;
    put(&mut asked.distribution, Ok(text))
}

/// `COUNT[@TIME]`.
pub(super) fn switches(asked: &mut Resources, value: OptionInput) -> Result<(), OptionError> {
    let text = value.text();
    let (count, wait) = text.split_once('@').map_or((&*text, None), |(n, wait)| (n, Some(wait)));
    let count = number(count).ok_or_else(|| value.invalid("expected COUNT[@TIME]"))?;
    let variables = ["SBATCH_WAIT4SWITCH", "SALLOC_WAIT4SWITCH", "SLURM_WAIT4SWITCH"];
    let inherited = variables.map(value.environment.variable).into_iter().find(|it| !it.is_empty());
    let wait = wait.or(inherited.as_deref());
    let wait = wait.map(duration::parse_seconds).transpose().map_err(|it| value.invalid(it))?;
    let wait_s = wait.map(|seconds| seconds.try_into().unwrap_or(u32::MAX));
    asked.switches = (count > 0).then_some(Switches { count, wait_s });
    Ok(())
}

/// Every task can open all its job's GPUs, and a job's shards on a node are on one GPU. So only
/// the flags for binding leave a choice.
pub(super) fn gres_flags(asked: &mut Resources, value: OptionInput) -> Result<(), OptionError> {
    for flag in parse::comma_list(&value.text().to_ascii_lowercase()) {
        match flag.as_str() {
            "enforce-binding" => asked.near_gpus = Some(true),
            "disable-binding" => asked.near_gpus = Some(false),
            "allow-task-sharing" | "multiple-tasks-per-sharing" => {}
            "one-task-per-sharing" => {
                return Err(OptionError::new(format_args!("--gres-flags={flag} is not supported")));
            }
            _ => return Err(value.invalid(format_args!("{flag} is not a flag"))),
        }
    }
    Ok(())
}

pub(super) fn mem_bind(spec: &mut JobSpec, value: OptionInput) -> Result<(), OptionError> {
    let text = parse::name(value)?;
    binding::parse_memory(&text).map_err(|word| unknown(value, word))?;
    put(&mut spec.mem_bind, Ok(text))
}

pub(super) fn gpu_bind(spec: &mut JobSpec, value: OptionInput) -> Result<(), OptionError> {
    let text = parse::name(value)?;
    binding::parse_gpus(&text).map_err(|word| unknown(value, word))?;
    put(&mut spec.gpu_bind, Ok(text))
}

/// `gres/gpu:BINDING`. No other resource has devices to bind.
pub(super) fn tres_bind(spec: &mut JobSpec, value: OptionInput) -> Result<(), OptionError> {
    for entry in parse::name(value)?.split('+') {
        let text = without_prefix(entry, "gres/gpu:").ok_or_else(|| {
            OptionError::new(format_args!(
                "--tres-bind={entry} is not supported: only GPUs are bound"
            ))
        })?;
        gpu_bind(spec, OptionInput { given: Some(text.as_ref()), ..value })?;
    }
    Ok(())
}

fn unknown(value: OptionInput, word: &str) -> OptionError {
    value.invalid(format_args!("\"{word}\" is not understood"))
}
