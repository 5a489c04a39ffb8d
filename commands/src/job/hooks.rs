//! The job options that a row cannot apply alone, because they read a file or depend on other options.

use std::ffi::OsStr;

use muster_client::console::Exit;
use muster_proto::v1::{GpuRequest, gpu_request, job_change};
use muster_slurm::job_options::{CommandSideOption, OptionInput, layout, parse};
use muster_slurm::refusal;
use muster_slurm::syntax::{hostlist, number, without_prefix};

use super::value::{each_once, host_file, hosts, option_input, refuse};
use super::{JobRequest, OptionOrigin};
use crate::options::{OptionValue, switches_on};

pub fn apply(
    hook: CommandSideOption,
    request: &mut JobRequest,
    value: OptionValue,
) -> Result<(), Exit> {
    let argument = option_input(value);
    match hook {
        CommandSideOption::JobName => request.name = Some(parse::name(argument).map_err(refuse)?),
        CommandSideOption::WorkDir => request.work_dir = Some(value.os().into()),
        CommandSideOption::Clusters => request.clusters = value.list(),
        CommandSideOption::Memory(per) => {
            let mib = parse::mebibytes(argument).map_err(refuse)?;
            request.memory.insert(per, (mib, request.origin));
        }
        CommandSideOption::Gres => set_gres(request, parse::gres(argument).map_err(refuse)?),
        CommandSideOption::Gpus(per) => {
            let gpus = parse::gpus(argument, per).map_err(refuse)?;
            request.declines_gpus = gpus.is_none();
            request.gres_has_gpus &= per != gpu_request::Per::Node;
            replace_gpus(request, per, gpus);
        }
        CommandSideOption::NodeList if !value.bytes().contains(&b'/') => {
            request.resources.required_nodes = value.text().into();
            request.layout.listed_hosts = value.text().into();
        }
        CommandSideOption::NodeList | CommandSideOption::NodeFile => {
            let hosts = host_file(value)?;
            request.layout.listed_hosts = hostlist::fold(&hosts);
            request.resources.required_nodes = each_once(hosts);
        }
        CommandSideOption::Hint => {
            layout::hint(&mut request.resources, argument).map_err(refuse)?;
            request.layout.hint_origin = request.origin;
        }
        CommandSideOption::ExtraNodeInfo => {
            layout::extra_node_info(&mut request.resources, argument).map_err(refuse)?;
            request.layout.extra_node_levels = value.text().split(':').count();
        }
        CommandSideOption::TresPerTask => set_tres_per_task(request, value)?,
        CommandSideOption::Requeue => set_requeue(request, argument)?,
        CommandSideOption::ExcludedNodes => request.resources.excluded_nodes = hosts(value)?,
    }
    Ok(())
}

/// Slurm's release notes spell the value `expedite`, and its manual `expedited`. Any other value of
/// `SBATCH_REQUEUE` is read as that of a flag.
fn set_requeue(request: &mut JobRequest, value: OptionInput) -> Result<(), Exit> {
    let expedite = ["expedite", "expedited"].contains(&&*value.text().to_ascii_lowercase());
    match request.origin {
        _ if expedite || value.os().is_empty() => {}
        OptionOrigin::Variable if switches_on(value.os()) => {}
        OptionOrigin::Variable => return Ok(()),
        _ => return Err(refuse(value.invalid("give it no value, or expedite"))),
    }
    request.spec.requeue = Some(true);
    request.spec.expedite = expedite;
    Ok(())
}

/// Parses `cpu=N,gres/gpu[:TYPE]=N`. A colon may stand for `=`.
fn set_tres_per_task(request: &mut JobRequest, value: OptionValue) -> Result<(), Exit> {
    for entry in value.text().split(',') {
        let entry = entry.replace('=', ":");
        let given = |text| OptionInput { given: Some(OsStr::new(text)), ..option_input(value) };
        if let Some(count) = without_prefix(&entry, "cpu:") {
            let fatal =
                || Exit::silent(1).and_named(format!("fatal: Invalid --tres-per-task=cpu={count}"));
            request.tres_cpus = Some(number(count).filter(|count| *count > 0).ok_or_else(fatal)?);
        } else if let Some(gpus) = without_prefix(&entry, "gres/gpu:") {
            let per = gpu_request::Per::Task;
            replace_gpus(request, per, parse::gpus(given(gpus), per).map_err(refuse)?);
        } else {
            let exit = Exit::error(refusal::message(refusal::Code::InvalidGres));
            return Err(exit.and_advice("only cpu and gres/gpu can be asked for per task"));
        }
    }
    Ok(())
}

/// `--gres` replaces an earlier `--gres`. It replaces `--gpus-per-node` only if it names GPUs.
fn set_gres(request: &mut JobRequest, gres: job_change::Gres) {
    request.resources.counted = gres.counted;
    // As in Slurm, a step that lists its resources gets only those.
    request.declines_gpus = gres.gpus.is_none();
    if gres.gpus.is_some() || request.gres_has_gpus {
        request.gres_has_gpus = gres.gpus.is_some();
        replace_gpus(request, gpu_request::Per::Node, gres.gpus);
    }
}

fn replace_gpus(request: &mut JobRequest, per: gpu_request::Per, gpus: Option<GpuRequest>) {
    match gpus {
        Some(gpus) => request.gpus.insert(per, gpus),
        None => request.gpus.remove(&per),
    };
}
