//! The job options that a row cannot apply alone, because they read a file or depend on other options.

use muster_client::console::Exit;
use muster_proto::v1::{GpuRequest, gpu_request, job_change};
use muster_slurm::job_options::{CommandSideOption, parse};

use super::JobRequest;
use super::value::{host_file, hosts, option_input, refuse};
use crate::options::OptionValue;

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
        CommandSideOption::NodeList => request.resources.required_nodes = hosts(value)?,
        CommandSideOption::NodeFile => request.resources.required_nodes = host_file(value)?,
        CommandSideOption::ExcludedNodes => request.resources.excluded_nodes = hosts(value)?,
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
