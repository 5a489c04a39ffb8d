//! The rows of the options that place a job's tasks: on sockets, cores, GPUs and switches.

use muster_proto::v1::gpu_request::Per;
use prost::Message;
use serde_json::json;

use super::change::{variant, while_pending};
use super::parse::put;
use super::row::{CommandSideOption, OptionRow, flag, optional, value};
use super::table::asked_mut;
use super::table::{asked, gpus_per};
use super::update;
use super::{display, layout, parse};
use crate::limits::{NAME_BYTES, TASK_NODES_BYTES};
use crate::shape;
use crate::syntax::{distribution, duration};
use muster_proto::v1::job_change::Field;

pub(super) fn sockets_and_cores() -> Vec<OptionRow> {
    vec![
        value("hint", "TYPE")
            .help("With nomultithread, compute_bound or memory_bound, use one thread of each core")
            .sbatch("SBATCH_HINT")
            .sbatch("SLURM_HINT")
            .salloc("SALLOC_HINT")
            .salloc("SLURM_HINT")
            .srun("SLURM_HINT")
            .hook("hint", CommandSideOption::Hint)
            .exports("SLURM_HINT", |spec| layout::hint_name(asked(spec).hint())),
        value("threads-per-core", "N")
            .help("Use this many threads of each core")
            .sbatch("SBATCH_THREADS_PER_CORE")
            .salloc("SALLOC_THREADS_PER_CORE")
            .srun_outside_job("SLURM_THREADS_PER_CORE")
            .requests("threads_per_core", |asked, v| {
                put(&mut asked.threads_per_core, layout::least_count(v))
            })
            .exports("SLURM_THREADS_PER_CORE", |spec| text(shape::threads_per_core(asked(spec))))
            .filter_reads("threads_per_core", |spec| json!(shape::threads_per_core(asked(spec)))),
        value("cores-per-socket", "N")
            .help("Use sockets with this many free cores")
            .requests("cores_per_socket", |asked, v| {
                put(&mut asked.cores_per_socket, layout::least_count(v))
            }),
        value("sockets-per-node", "N")
            .help("Use nodes with this many sockets that have room")
            .requests("sockets_per_node", |asked, v| {
                put(&mut asked.sockets_per_node, layout::least_count(v))
            }),
        value("extra-node-info", "S[:C[:T]]")
            .short('B')
            .help("Short for --sockets-per-node, --cores-per-socket and --threads-per-core")
            .hook("", CommandSideOption::ExtraNodeInfo),
        value("ntasks-per-core", "N")
            .help("Put at most this many tasks on a core")
            .srun_outside_job("SLURM_NTASKS_PER_CORE")
            .requests("tasks_per_core", |asked, v| put(&mut asked.tasks_per_core, parse::count(v)))
            .exports("SLURM_NTASKS_PER_CORE", |spec| text(asked(spec).tasks_per_core)),
        value("ntasks-per-socket", "N")
            .help("Put at most this many tasks on a socket")
            .requests("tasks_per_socket", |asked, v| {
                put(&mut asked.tasks_per_socket, parse::count(v))
            })
            .exports("SLURM_NTASKS_PER_SOCKET", |spec| text(asked(spec).tasks_per_socket))
            .filter_reads("tasks_per_socket", |spec| json!(asked(spec).tasks_per_socket)),
        value("core-spec", "N")
            .short('S')
            .help("Take whole nodes, and leave this many cores of each to the system")
            .sbatch("SBATCH_CORE_SPEC")
            .salloc("SALLOC_CORE_SPEC")
            .requests("system_cores", |asked, v| {
                let cores = crate::syntax::number::<u32>(&v.text());
                put(&mut asked.system_cores, cores.ok_or_else(|| v.invalid("expected a number")))
            }),
        flag("overcommit")
            .short('O')
            .help("Run more tasks than there are CPUs")
            .sbatch("SBATCH_OVERCOMMIT")
            .salloc("SALLOC_OVERCOMMIT")
            .srun("SLURM_OVERCOMMIT")
            .requests("overcommit", |asked, _| put(&mut asked.overcommit, Ok(true)))
            .exports("SLURM_OVERCOMMIT", |spec| asked(spec).overcommit.then(|| "1".into())),
        value("distribution", "METHOD")
            .short('m')
            .help("Deal ranks by block, cyclic, plane=N or arbitrary, then :SOCKETS:CORES")
            .sbatch("SBATCH_DISTRIBUTION")
            .srun("SLURM_DISTRIBUTION")
            .requests("distribution task_nodes", layout::distribution)
            .limit("the distribution", NAME_BYTES, |spec| asked(spec).distribution.len())
            .limit("the tasks' nodes", TASK_NODES_BYTES, |spec| asked(spec).task_nodes.len())
            .exports("SLURM_DISTRIBUTION", |spec| distribution::variable(&asked(spec).distribution))
            .exports("SLURM_DIST_PLANESIZE", |spec| {
                text(distribution::parse(&asked(spec).distribution).ok()?.plane_size())
            })
            .exports("SLURM_ARBITRARY_NODELIST", |spec| unless_empty(&asked(spec).task_nodes)),
        value("mem-bind", "TYPE")
            .help("Bind memory: none, local, rank, map_mem:LIST or mask_mem:LIST; prefer, verbose")
            .sbatch("SBATCH_MEM_BIND")
            .salloc("SALLOC_MEM_BIND")
            .srun("SLURM_MEM_BIND")
            .sets("mem_bind", layout::mem_bind)
            .limit("the memory binding", NAME_BYTES, |spec| spec.mem_bind.len())
            .exports("SLURM_MEM_BIND", |spec| unless_empty(&spec.mem_bind)),
    ]
}

pub(super) fn tasks_and_gpus() -> Vec<OptionRow> {
    vec![
        value("gpus-per-socket", "[TYPE:]N")
            .help("Take this many GPUs for each of --sockets-per-node")
            .sbatch("SBATCH_GPUS_PER_SOCKET")
            .salloc("SALLOC_GPUS_PER_SOCKET")
            .hook("same_gpus", CommandSideOption::Gpus(Per::Socket))
            .exports("SLURM_GPUS_PER_SOCKET", |spec| gpus_per(spec, Per::Socket))
            .limit("the options for GPUs", 4 * NAME_BYTES, |spec| {
                asked(spec).same_gpus.iter().map(|gpus| 1 + gpus.encoded_len()).sum()
            }),
        value("ntasks-per-gpu", "N")
            .help("Run this many tasks on each GPU")
            .srun_outside_job("SLURM_NTASKS_PER_GPU")
            .requests("tasks_per_gpu", |asked, v| put(&mut asked.tasks_per_gpu, parse::count(v)))
            .exports("SLURM_NTASKS_PER_GPU", |spec| text(asked(spec).tasks_per_gpu)),
        value("ntasks-per-tres", "N")
            .requests("tasks_per_gpu", |asked, v| put(&mut asked.tasks_per_gpu, parse::count(v))),
        value("tres-per-task", "cpu=N,gres/gpu=N")
            .help("The same as --cpus-per-task and --gpus-per-task")
            .sbatch("SBATCH_TRES_PER_TASK")
            .salloc("SALLOC_TRES_PER_TASK")
            .hook("", CommandSideOption::TresPerTask),
        value("tres-bind", "gres/gpu:TYPE")
            .help("The same as --gpu-bind")
            .sbatch("SBATCH_TRES_BIND")
            .salloc("SALLOC_TRES_BIND")
            .srun_outside_job("SLURM_TRES_BIND")
            .sets("gpu_bind", layout::tres_bind),
        value("gpu-bind", "TYPE")
            .help("Bind GPUs: none, closest, single:N, per_task:N, map_gpu:LIST or mask_gpu:LIST")
            .sbatch("SBATCH_GPU_BIND")
            .salloc("SALLOC_GPU_BIND")
            .srun("SLURM_GPU_BIND")
            .sets("gpu_bind", layout::gpu_bind)
            .limit("the GPU binding", NAME_BYTES, |spec| spec.gpu_bind.len())
            .shows("TresBind", |spec| display::formatted(crate::variables::tres_bind(spec))),
        value("gres-flags", "FLAGS")
            .help("With enforce-binding, take only CPUs that are near the GPUs")
            .sbatch("SBATCH_GRES_FLAGS")
            .salloc("SALLOC_GRES_FLAGS")
            .srun("SLURM_GRES_FLAGS")
            .requests("near_gpus", layout::gres_flags)
            .shows("GresEnforceBind", |spec| {
                let near_gpus = asked(spec).near_gpus;
                display::formatted(near_gpus.map(|near| if near { "Yes" } else { "No" }.into()))
            }),
    ]
}

pub(super) fn nodes_and_network() -> Vec<OptionRow> {
    vec![
        flag("spread-job")
            .help("Use as many nodes as possible")
            .sbatch("SBATCH_SPREAD_JOB")
            .salloc("SALLOC_SPREAD_JOB")
            .srun("SLURM_SPREAD_JOB")
            .requests("spread", |asked, _| put(&mut asked.spread, Ok(true))),
        flag("use-min-nodes")
            .help("Of a range of nodes, take the fewest that will do")
            .sbatch("SBATCH_USE_MIN_NODES")
            .salloc("SALLOC_USE_MIN_NODES")
            .srun("SLURM_USE_MIN_NODES")
            .requests("prefers_min_nodes", |asked, _| put(&mut asked.prefers_min_nodes, Ok(true))),
        flag("contiguous")
            .help("Use nodes that follow each other in the configuration")
            .requests("contiguous", |asked, _| put(&mut asked.contiguous, Ok(true)))
            .change(
                while_pending(variant!(Contiguous), |spec, new| asked_mut(spec).contiguous = new)
                    .readmits()
                    .key("Contiguous", 3, update::switch)
                    .filter_reads("contiguous"),
            )
            .shows("Contiguous", |spec| display::number(Some(asked(spec).contiguous))),
        value("switches", "N[@TIME]")
            .help("Wait, for at most this time, for nodes under N leaf switches")
            .sbatch("SBATCH_REQ_SWITCH")
            .salloc("SALLOC_REQ_SWITCH")
            .srun("SLURM_REQ_SWITCH")
            .requests("switches", layout::switches)
            .filter_reads("switches", |spec| json!(asked(spec).switches.map(|it| it.count)))
            .shows("Switches", |spec| {
                display::formatted(asked(spec).switches.map(|switches| {
                    format!("{}@{}", switches.count, duration::padded(switches.wait_s().into()))
                }))
            }),
        value("segment", "N")
            .help("Place the nodes in groups of N, each within a block")
            .requests("segment", |asked, v| put(&mut asked.segment, parse::count(v)))
            .shows("SegmentSize", |spec| display::number(asked(spec).segment)),
        value("network", "TEXT")
            .help("Pass this on to the job in SLURM_NETWORK; no network is set up")
            .sbatch("SBATCH_NETWORK")
            .salloc("SALLOC_NETWORK")
            .sets("network", |spec, v| put(&mut spec.network, parse::name(v)))
            .limit("the network", NAME_BYTES, |spec| spec.network.len())
            .exports("SLURM_NETWORK", |spec| unless_empty(&spec.network))
            .shows("Network", |spec| display::text(&spec.network)),
        optional("no-kill", "off")
            .short('k')
            .help("Run on with the other nodes if one is lost")
            .sbatch("SBATCH_NO_KILL")
            .salloc("SALLOC_NO_KILL")
            .srun("SLURM_NO_KILL")
            .sets("no_kill", |spec, v| put(&mut spec.no_kill, parse::no_kill(v)))
            .shows("NoKill", |spec| display::formatted(spec.no_kill.then(|| "Yes".into()))),
    ]
}

fn text(count: Option<u32>) -> Option<String> {
    count.map(|count| count.to_string())
}

fn unless_empty(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.into())
}
