//! A job's variables: those that it inherits, and those that describe it, as Slurm 24.11 sets them.

use std::collections::BTreeMap;

use muster_proto::v1::GpuVariables;
use muster_slurm::shape;
pub use muster_slurm::variables::Described;
use muster_slurm::variables::{mpi_launchers, of_component, of_components, of_request};

use super::job::LaunchedJob;
use crate::cgroup::CgroupTree;

/// Maps names to values. Neither has to be UTF-8.
pub type Variables = BTreeMap<Vec<u8>, Vec<u8>>;

/// What an enclosing job or step may have set, beyond the names in `describe`. `*` ends a prefix.
const ENCLOSING: &str = "SLURM_ARRAY_* SLURM_CPU_BIND* SLURM_DIST* SLURM_HET_* SLURM_JOB_* \
    SLURM_LABELIO SLURM_LAUNCH_NODE_IPADDR SLURM_MEM_BIND* SLURM_NTASKS_PER_* SLURM_OVERCOMMIT \
    SLURM_PTY_* SLURM_SRUN_COMM_* SLURM_STEPID SLURM_STEP_* SLURM_UMASK SLURM_WORKING_CLUSTER \
    SLURMD_DEBUG SLURMD_TRES_BIND PMI_FD PMI_JOBID PMI_RANK PMI_SIZE \
    CUDA_VISIBLE_DEVICES GPU_DEVICE_ORDINAL ROCR_VISIBLE_DEVICES ZE_AFFINITY_MASK";

/// Parses `NAME=VALUE` entries, and skips any that has no name or holds a NUL byte.
pub fn parse<'a>(entries: impl IntoIterator<Item = &'a [u8]>) -> Variables {
    let split = |entry: &[u8]| {
        let equals = entry.iter().position(|&byte| byte == b'=').filter(|&at| at > 0)?;
        (!entry.contains(&0)).then(|| (entry[..equals].to_vec(), entry[equals + 1..].to_vec()))
    };
    entries.into_iter().filter_map(split).collect()
}

/// The environment of the script, whose process is `pid`.
pub fn compose(
    job: &LaunchedJob,
    cgroups: &CgroupTree,
    mut variables: Variables,
    pid: u32,
) -> Variables {
    let described = describe(job, pid);
    if variables.contains_key(b"SLURM_JOB_ID".as_slice()) {
        forget_enclosing(&mut variables, &described, "");
    }
    for (name, value) in
        mpi_launchers(job.site.skips_hydra, |name| variables.get(name.as_bytes()).cloned())
    {
        variables.insert(name.into(), value.into());
    }
    variables.extend(
        of_components(&job.components).into_iter().map(|(name, it)| (name.into(), it.into())),
    );
    choose_gpus(job, cgroups, &shape::visible_gpus(&job.share), &mut variables);
    overlay(job, variables, described)
}

/// Removes the variables of an enclosing job, except those that match a pattern in `kept`.
pub fn forget_enclosing(variables: &mut Variables, described: &Described, kept: &str) {
    let ours = described.iter().map(|&(name, _)| name);
    let patterns: Vec<_> = ours.chain(ENCLOSING.split(' ')).collect();
    let of_any_component = of_component("", 0);
    let of_any_component = of_any_component.trim_end_matches('0');
    variables.retain(|name, _| {
        let name = str::from_utf8(name)
            .ok()
            .and_then(|it| it.split_once(of_any_component))
            .map_or(&name[..], |(own, _)| own.as_bytes());
        let is_match = |pattern: &str| matches(pattern, name);
        kept.split_whitespace().any(is_match) || !patterns.iter().copied().any(is_match)
    });
}

pub fn overlay(job: &LaunchedJob, mut variables: Variables, described: Described) -> Variables {
    let set = described.into_iter().filter_map(|(name, value)| Some((name.into(), value?.into())));
    variables.extend(set);
    variables.insert("SLURM_SUBMIT_DIR".into(), job.spec.submit_dir.to_vec());
    variables.extend(job.slurm_conf.clone().map(|path| ("SLURM_CONF".into(), path)));
    variables
}

/// Puts Muster's commands at the head of `PATH`.
pub fn find_commands_first(job: &LaunchedJob, variables: &mut Variables) {
    let path = job.commands.before(variables.get(b"PATH".as_slice()).map(Vec::as_slice));
    variables.insert("PATH".into(), path);
}

pub fn matches(pattern: &str, name: &[u8]) -> bool {
    match pattern.strip_suffix('*') {
        Some(prefix) => name.starts_with(prefix.as_bytes()),
        None => name == pattern.as_bytes(),
    }
}

pub fn always(value: impl ToString) -> Option<String> {
    Some(value.to_string())
}

pub fn maybe(value: Option<impl ToString>) -> Option<String> {
    value.and_then(always)
}

pub fn text(bytes: &[u8]) -> Option<String> {
    always(String::from_utf8_lossy(bytes))
}

pub fn unless_empty(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.into())
}

/// Sets the vendors' variables, such as `CUDA_VISIBLE_DEVICES`, to the GPUs at the node's
/// `indexes`, or removes them if there are none. Under a `GpuFilter`, programs see only the job's
/// GPUs, numbered from 0.
pub fn choose_gpus(
    job: &LaunchedJob,
    cgroups: &CgroupTree,
    indexes: &[u32],
    variables: &mut Variables,
) {
    let node = job.site.node.as_ref();
    if !job.outline.has_gpus && node.is_none_or(|node| node.gpus.is_empty()) {
        return;
    }
    let place = |index: &u32| cgroups.visible_gpus.iter().position(|visible| visible == index);
    let mut seen =
        Vec::from_iter(indexes.iter().map(|index| place(index).map_or(*index, |at| at as u32)));
    seen.sort();
    let all = GpuVariables { nvidia: true, amd: true, intel: true, opencl: true };
    let vendors = node.and_then(|node| node.gpu_variables).unwrap_or(all);
    let names = [
        ("CUDA_VISIBLE_DEVICES", vendors.nvidia),
        ("GPU_DEVICE_ORDINAL", vendors.opencl),
        ("ROCR_VISIBLE_DEVICES", vendors.amd),
        ("ZE_AFFINITY_MASK", vendors.intel),
    ];
    for (name, _) in names.into_iter().filter(|&(_, is_wanted)| is_wanted) {
        variables.remove(name.as_bytes());
        variables.extend(list(&seen).map(|list| (name.into(), list.into())));
    }
    let names =
        indexes.iter().filter_map(|index| job.gpus.get(*index as usize)?.instance.as_deref());
    if let instances @ [_, ..] = &Vec::from_iter(names)[..]
        && vendors.nvidia
        && instances.len() == indexes.len()
    {
        variables.insert("CUDA_VISIBLE_DEVICES".into(), instances.join(",").into());
    }
    if vendors.nvidia && !seen.is_empty() {
        // By default CUDA counts from the fastest GPU.
        variables.entry("CUDA_DEVICE_ORDER".into()).or_insert_with(|| "PCI_BUS_ID".into());
    }
}

/// Lists the other variables that describe a job, with `None` for each that this job does not get.
pub fn describe(job: &LaunchedJob, pid: u32) -> Described {
    let LaunchedJob { task, owner, spec, share, outline, .. } = job;
    let asked = &spec.resources.clone().unwrap_or_default();
    let tasks = shape::counts_tasks(asked).then_some(outline.tasks);
    let gpus = list(&shape::visible_gpus(share));
    let path = &job.site.network_path;
    let levels = if job.site.has_blocks { "block." } else { "switch." }.repeat(path.len());
    let [start_s, end_s] = [job.start_ms, job.end_ms].map(|time| time.map(|ms| ms / 1000));
    let licenses =
        spec.licenses.iter().map(|license| format!("{}:{}", license.name, license.count));
    let mut described = vec![
        ("ENVIRONMENT", always("BATCH")),
        ("HOSTNAME", always(&share.node)),
        ("SLURMD_NODENAME", always(&share.node)),
        ("SLURM_ARRAY_JOB_ID", maybe(task.map(|task| task.array))),
        ("SLURM_ARRAY_TASK_COUNT", maybe(task.map(|task| task.count))),
        ("SLURM_ARRAY_TASK_ID", maybe(task.map(|task| task.index))),
        ("SLURM_ARRAY_TASK_MAX", maybe(task.map(|task| task.max))),
        ("SLURM_ARRAY_TASK_MIN", maybe(task.map(|task| task.min))),
        ("SLURM_ARRAY_TASK_STEP", maybe(task.map(|task| task.step))),
        ("SLURM_CLUSTER_NAME", always(&job.cluster)),
        ("SLURM_CPUS_ON_NODE", always(shape::usable_cpus(share))),
        ("SLURM_GPUS_ON_NODE", maybe(Some(share.gpus.len()).filter(|count| *count > 0))),
        ("SLURM_GTIDS", always(0)),
        ("SLURM_JOBID", always(job.shared_id())),
        ("SLURM_JOB_ACCOUNT", always(&spec.account)),
        ("SLURM_JOB_CONSTRAINTS", unless_empty(&asked.constraint)),
        ("SLURM_JOB_CPUS_PER_NODE", text(&outline.cpus_per_node)),
        ("SLURM_JOB_DEPENDENCY", unless_empty(&spec.dependency)),
        ("SLURM_JOB_END_TIME", maybe(end_s)),
        ("SLURM_JOB_GID", always(owner.gid)),
        ("SLURM_JOB_GPUS", gpus),
        ("SLURM_JOB_ID", always(job.shared_id())),
        ("SLURM_JOB_LICENSES", unless_empty(&Vec::from_iter(licenses).join(","))),
        ("SLURM_JOB_NAME", always(&spec.name)),
        ("SLURM_JOB_NODELIST", text(&outline.nodes)),
        ("SLURM_JOB_NUM_NODES", always(outline.node_count)),
        ("SLURM_JOB_PARTITION", always(&job.partition)),
        ("SLURM_JOB_QOS", always(&spec.qos)),
        ("SLURM_JOB_RESERVATION", unless_empty(&spec.reservation)),
        ("SLURM_JOB_START_TIME", maybe(start_s)),
        ("SLURM_JOB_UID", always(owner.uid)),
        ("SLURM_JOB_USER", always(&owner.name)),
        ("SLURM_LOCALID", always(0)),
        ("SLURM_NNODES", always(outline.node_count)),
        ("SLURM_NODEID", always(0)),
        ("SLURM_NODELIST", text(&outline.nodes)),
        ("SLURM_NODE_ALIASES", always("(null)")),
        ("SLURM_NPROCS", maybe(tasks)),
        ("SLURM_NTASKS", maybe(tasks)),
        ("SLURM_OOM_KILL_STEP", always(u8::from(job.oom_kills_step()))),
        ("SLURM_OPEN_MODE", maybe(spec.append.map(|append| if append { "a" } else { "t" }))),
        ("SLURM_PROCID", always(0)),
        ("SLURM_RESTART_COUNT", maybe(Some(job.restarts()).filter(|count| *count > 0))),
        ("SLURM_SHARDS_ON_NODE", maybe(share.shared_gpu.map(|_| shape::shards(share)))),
        ("SLURM_SUBMIT_HOST", always(&spec.submit_host)),
        ("SLURM_TASKS_PER_NODE", text(&outline.tasks_per_node)),
        ("SLURM_TASK_PID", always(pid)),
        (
            "SLURM_TOPOLOGY_ADDR",
            always([&path[..], std::slice::from_ref(&share.node)].concat().join(".")),
        ),
        ("SLURM_TOPOLOGY_ADDR_PATTERN", always(levels + "node")),
    ];
    described.extend(of_request(spec));
    described
}

/// Joins the numbers with commas. Returns `None` if there are none.
pub fn list(numbers: &[u32]) -> Option<String> {
    (!numbers.is_empty()).then(|| Vec::from_iter(numbers.iter().map(u32::to_string)).join(","))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use muster_proto::v1::{
        GpuRequest, JobSpec, Memory, NodeConfig, Resources, Share, User, gpu_request, memory,
    };
    use muster_slurm::units::{Attempt, JobId};

    use super::*;

    /// A job with these CPUs and tasks on `n1`, `n2` and so on.
    fn job(resources: Resources, shares: &[(u32, u32)]) -> LaunchedJob {
        let share = |(&(cpus, tasks), number)| Share {
            node: format!("n{number}"),
            cpus: (0..cpus).collect(),
            tasks,
            ..Share::default()
        };
        let shares: Vec<_> = shares.iter().zip(1..).map(share).collect();
        let spec = JobSpec { resources: Some(resources), ..JobSpec::default() };
        LaunchedJob {
            owner_groups: None,
            attempt: Attempt { job: JobId(7), number: 0 },
            step: None,
            task: None,
            commands: <_>::default(),
            site: <_>::default(),
            hooks: <_>::default(),
            owner: User::default(),
            outline: muster_slurm::outline::outline_job(&spec, &shares),
            spec,
            share: shares[0].clone(),
            partition: "general".into(),
            cluster: "test".into(),
            slurm_conf: None,
            spool: <_>::default(),
            gpus: Vec::new(),
            components: Vec::new(),
            start_ms: None,
            end_ms: None,
            kill_wait: Duration::ZERO,
            over_time: muster_slurm::units::Minutes(0),
            unkillable_after: Duration::ZERO,
        }
    }

    /// The values of `names`, with `-` for one that is unset.
    fn values(job: &LaunchedJob, inherited: &str, names: &str) -> String {
        let variables =
            compose(job, &CgroupTree::default(), parse(inherited.split(' ').map(str::as_bytes)), 1);
        let value =
            |name: &str| variables.get(name.as_bytes()).map(|value| str::from_utf8(value).unwrap());
        Vec::from_iter(names.split(' ').map(|name| value(name).unwrap_or("-"))).join(" ")
    }

    const SHAPE: &str = "SLURM_NODELIST SLURM_JOB_CPUS_PER_NODE SLURM_TASKS_PER_NODE SLURM_NTASKS";

    #[test]
    fn the_shape_of_a_job() {
        let shape = |resources, shares| values(&job(resources, shares), "", SHAPE);
        let none = Resources::default;
        assert_eq!(shape(none(), &[(1, 1)]), "n1 1 1 -");
        assert_eq!(shape(none(), &[(16, 1), (16, 1)]), "n[1-2] 16(x2) 16(x2) -");
        let threads = Resources { cpus_per_task: Some(3), ..none() };
        assert_eq!(shape(threads, &[(3, 1), (3, 1)]), "n[1-2] 3(x2) 1(x2) -");
        let tasks = Resources { tasks: Some(36), ..none() };
        assert_eq!(shape(tasks, &[(16, 16), (16, 16), (4, 4)]), "n[1-3] 16(x2),4 16(x2),4 36");
        let per_node = Resources { tasks_per_node: Some(3), ..none() };
        assert_eq!(shape(per_node, &[(3, 3), (3, 3)]), "n[1-2] 3(x2) 3(x2) 6");
    }

    #[test]
    fn gpus_and_memory() {
        let gpus = GpuRequest { count: 2, per: gpu_request::Per::Job.into(), model: "a100".into() };
        let memory = Memory { mib: 1024, per: memory::Per::Gpu.into() };
        let resources = Resources { gpus: Some(gpus), memory: Some(memory), ..<_>::default() };
        let mut job = job(resources, &[(1, 1)]);
        job.share.gpus = vec![1, 3];
        job.outline.has_gpus = true;
        let names = "CUDA_VISIBLE_DEVICES SLURM_GPUS SLURM_MEM_PER_GPU SLURM_MEM_PER_NODE";
        assert_eq!(values(&job, "CUDA_VISIBLE_DEVICES=0", names), "1,3 a100:2 1024 -");
    }

    #[test]
    fn a_fence_renumbers_gpus() {
        let mut cgroups = CgroupTree::default();
        cgroups.visible_gpus = vec![3, 1, 2];
        let job = on_gpu_node(&[1, 2, 3], None);
        let seen = |indexes: &[u32]| {
            let mut variables = Variables::new();
            choose_gpus(&job, &cgroups, indexes, &mut variables);
            variables.remove(b"CUDA_VISIBLE_DEVICES".as_slice()).unwrap()
        };
        assert_eq!(seen(&[1]), b"1");
        assert_eq!(seen(&[2, 3]), b"0,2");
    }

    fn on_gpu_node(gpus: &[u32], gpu_variables: Option<GpuVariables>) -> LaunchedJob {
        let mut job = job(Resources::default(), &[(1, 1)]);
        job.share.gpus = gpus.into();
        job.site.node =
            Some(NodeConfig { gpus: vec![<_>::default()], gpu_variables, ..<_>::default() });
        job
    }

    #[test]
    fn only_the_vendors_variables_name_the_gpus() {
        let names = "CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES ZE_AFFINITY_MASK GPU_DEVICE_ORDINAL \
                     CUDA_DEVICE_ORDER";
        let seen = |gpus, vendors, inherited| values(&on_gpu_node(gpus, vendors), inherited, names);
        let none = GpuVariables::default();
        assert_eq!(seen(&[1], None, ""), "1 1 1 1 PCI_BUS_ID");
        assert_eq!(
            seen(&[1], Some(GpuVariables { nvidia: true, ..none }), ""),
            "1 - - - PCI_BUS_ID"
        );
        assert_eq!(seen(&[1], Some(GpuVariables { amd: true, ..none }), ""), "- 1 - - -");
        assert_eq!(seen(&[1], Some(none), "CUDA_VISIBLE_DEVICES=7"), "7 - - - -");
        assert_eq!(seen(&[], None, "CUDA_VISIBLE_DEVICES=7"), "- - - - -");
    }

    #[test]
    fn an_enclosing_job_leaves_no_trace() {
        let job = job(Resources::default(), &[(1, 1)]);
        let own = "SLURM_NTASKS=5 SLURM_ARRAY_TASK_ID=3 CUDA_VISIBLE_DEVICES=2 SLURM_WAIT=x A=b=c";
        let names =
            "SLURM_NTASKS SLURM_ARRAY_TASK_ID CUDA_VISIBLE_DEVICES SLURM_WAIT A SLURM_JOB_ID";
        assert_eq!(values(&job, &format!("SLURM_JOB_ID=1 {own}"), names), "- - - x b=c 7");
        assert_eq!(values(&job, own, names), "5 3 2 x b=c 7");
    }

    #[test]
    fn only_a_later_attempt_has_a_restart_count() {
        let mut job = job(Resources::default(), &[(1, 1)]);
        assert_eq!(values(&job, "", "SLURM_RESTART_COUNT"), "-");
        job.attempt.number = 2;
        assert_eq!(values(&job, "", "SLURM_RESTART_COUNT"), "2");
    }

    #[test]
    fn entries_are_bytes_and_must_have_a_name() {
        let entries: [&[u8]; 5] = [b"BASH_FUNC_f%%=() { :\n}", b"\xff=\xfe", b"=x", b"y", b"z=\0"];
        let names: Vec<_> = parse(entries).into_keys().collect();
        assert_eq!(names, [b"BASH_FUNC_f%%".as_slice(), b"\xff"]);
    }
}
