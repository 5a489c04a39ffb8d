//! A job's variables: those that it inherits, and those that describe it, as Slurm 22.05 sets them.

use std::collections::BTreeMap;

use muster_core::syntax::hostlist::fold;
use muster_proto::v1::{Resources, Share, gpu_request, memory};

use super::job::Job;
use crate::cgroup::Tree;

/// Values by name. Neither need be UTF-8.
pub type Variables = BTreeMap<Vec<u8>, Vec<u8>>;

/// What an enclosing job or step may have set, beyond the names in `describe`. `*` ends a prefix.
const ENCLOSING: &str = "SLURM_ARRAY_* SLURM_CPU_BIND* SLURM_DISTRIBUTION SLURM_HET_* SLURM_JOB_* \
    SLURM_LAUNCH_NODE_IPADDR SLURM_MEM_BIND* SLURM_NTASKS_PER_* SLURM_PTY_* SLURM_SRUN_COMM_* \
    SLURM_STEPID SLURM_STEP_* SLURM_UMASK SLURM_WORKING_CLUSTER \
    PMI_FD PMI_JOBID PMI_RANK PMI_SIZE CUDA_VISIBLE_DEVICES GPU_DEVICE_ORDINAL ROCR_VISIBLE_DEVICES";

/// Reads `NAME=VALUE` entries. What has no name, or cannot be passed to a program, is left out.
pub fn parse<'a>(entries: impl IntoIterator<Item = &'a [u8]>) -> Variables {
    let split = |entry: &[u8]| {
        let equals = entry.iter().position(|&byte| byte == b'=').filter(|&at| at > 0)?;
        (!entry.contains(&0)).then(|| (entry[..equals].to_vec(), entry[equals + 1..].to_vec()))
    };
    entries.into_iter().filter_map(split).collect()
}

/// Variables by name, with `None` for those that are not to be set.
pub type Described = Vec<(&'static str, Option<String>)>;

/// The environment of the script, whose process is `pid`.
pub fn compose(job: &Job, cgroups: &Tree, mut variables: Variables, pid: u32) -> Variables {
    let mut described = describe(job, pid);
    described.extend(visible_gpus(&job.share.gpus, cgroups));
    if variables.contains_key(b"SLURM_JOB_ID".as_slice()) {
        forget_enclosing(&mut variables, &described);
    }
    lay_over(job, variables, described)
}

pub fn forget_enclosing(variables: &mut Variables, described: &Described) {
    let ours = described.iter().map(|&(name, _)| name);
    let patterns: Vec<_> = ours.chain(ENCLOSING.split(' ')).collect();
    variables.retain(|name, _| !patterns.iter().any(|pattern| matches(pattern, name)));
}

pub fn lay_over(job: &Job, mut variables: Variables, described: Described) -> Variables {
    let set = described.into_iter().filter_map(|(name, value)| Some((name.into(), value?.into())));
    variables.extend(set);
    variables.insert("SLURM_SUBMIT_DIR".into(), job.spec.submit_dir.to_vec());
    variables.extend(job.slurm_conf.clone().map(|path| ("SLURM_CONF".into(), path)));
    variables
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

pub fn unless_empty(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.into())
}

/// Chooses the GPUs at the node's `indexes`. Behind a fence, programs count only the job's, from 0.
pub fn visible_gpus(indexes: &[u32], cgroups: &Tree) -> Described {
    let place = |index: &u32| cgroups.visible_gpus.iter().position(|it| it == index);
    let mut seen = Vec::from_iter(indexes.iter().map(|it| place(it).map_or(*it, |at| at as u32)));
    seen.sort();
    let names = ["CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ROCR_VISIBLE_DEVICES"];
    names.map(|name| (name, list(&seen))).into()
}

/// Every other variable that describes a job, with `None` for those that this job does not get.
pub fn describe(job: &Job, pid: u32) -> Described {
    let Job { attempt, task, owner, spec, share, allocation, .. } = job;
    let asked = &spec.resources.clone().unwrap_or_default();
    let shares = &allocation.shares;
    let nodes = fold(shares.iter().map(|share| &share.node));
    let tasks = has_task_count(asked).then(|| shares.iter().map(|it| it.tasks).sum::<u32>());
    let gpus = list(&share.gpus);
    let memory = |per| asked.memory.filter(|it| it.per() == per && it.mib > 0).map(|it| it.mib);
    let gpus_asked = |per| {
        let request = asked.gpus.as_ref().filter(|it| it.per() == per)?;
        let separator = if request.model.is_empty() { "" } else { ":" };
        Some(format!("{}{separator}{}", request.model, request.count))
    };
    let licenses = spec.licenses.iter().map(|it| format!("{}:{}", it.name, it.count));
    vec![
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
        ("SLURM_CPUS_ON_NODE", always(share.cpus.len())),
        ("SLURM_CPUS_PER_GPU", maybe(asked.cpus_per_gpu)),
        ("SLURM_CPUS_PER_TASK", maybe(asked.cpus_per_task)),
        ("SLURM_GPUS", gpus_asked(gpu_request::Per::Job)),
        ("SLURM_GPUS_ON_NODE", maybe(gpus.is_some().then_some(share.gpus.len()))),
        ("SLURM_GPUS_PER_NODE", gpus_asked(gpu_request::Per::Node)),
        ("SLURM_GPUS_PER_TASK", gpus_asked(gpu_request::Per::Task)),
        ("SLURM_GTIDS", always(0)),
        ("SLURM_JOBID", always(attempt.job)),
        ("SLURM_JOB_ACCOUNT", always(&spec.account)),
        ("SLURM_JOB_CONSTRAINTS", unless_empty(&asked.constraint)),
        ("SLURM_JOB_CPUS_PER_NODE", always(runs(shares, |share| share.cpus.len() as u32))),
        ("SLURM_JOB_DEPENDENCY", unless_empty(&spec.dependency)),
        ("SLURM_JOB_GID", always(owner.gid)),
        ("SLURM_JOB_GPUS", gpus),
        ("SLURM_JOB_ID", always(attempt.job)),
        ("SLURM_JOB_LICENSES", unless_empty(&Vec::from_iter(licenses).join(","))),
        ("SLURM_JOB_NAME", always(&spec.name)),
        ("SLURM_JOB_NODELIST", always(&nodes)),
        ("SLURM_JOB_NUM_NODES", always(shares.len())),
        ("SLURM_JOB_PARTITION", always(&allocation.partition)),
        ("SLURM_JOB_QOS", always(&spec.qos)),
        ("SLURM_JOB_RESERVATION", unless_empty(&spec.reservation)),
        ("SLURM_JOB_UID", always(owner.uid)),
        ("SLURM_JOB_USER", always(&owner.name)),
        ("SLURM_LOCALID", always(0)),
        ("SLURM_MEM_PER_CPU", maybe(memory(memory::Per::Cpu))),
        ("SLURM_MEM_PER_GPU", maybe(memory(memory::Per::Gpu))),
        ("SLURM_MEM_PER_NODE", maybe(memory(memory::Per::Node))),
        ("SLURM_NNODES", always(shares.len())),
        ("SLURM_NODEID", always(0)),
        ("SLURM_NODELIST", always(&nodes)),
        ("SLURM_NODE_ALIASES", always("(null)")),
        ("SLURM_NPROCS", maybe(tasks)),
        ("SLURM_NTASKS", maybe(tasks)),
        ("SLURM_NTASKS_PER_NODE", maybe(asked.tasks_per_node)),
        ("SLURM_OPEN_MODE", maybe(spec.append.map(|append| if append { "a" } else { "t" }))),
        ("SLURM_PROCID", always(0)),
        ("SLURM_RESTART_COUNT", maybe((attempt.number > 0).then_some(attempt.number))),
        ("SLURM_SUBMIT_HOST", always(&spec.submit_host)),
        ("SLURM_TASKS_PER_NODE", always(runs(shares, |share| tasks_on(share, asked)))),
        ("SLURM_TASK_PID", always(pid)),
        ("SLURM_TOPOLOGY_ADDR", always(&share.node)),
        ("SLURM_TOPOLOGY_ADDR_PATTERN", always("node")),
    ]
}

/// `None` if it is empty.
pub fn list(numbers: &[u32]) -> Option<String> {
    (!numbers.is_empty()).then(|| Vec::from_iter(numbers.iter().map(u32::to_string)).join(","))
}

fn has_task_count(asked: &Resources) -> bool {
    asked.tasks.is_some() || asked.tasks_per_node.is_some()
}

/// A job that names no count of tasks is told how many would fit.
fn tasks_on(share: &Share, asked: &Resources) -> u32 {
    if has_task_count(asked) {
        return share.tasks;
    }
    (share.cpus.len() as u32 / asked.cpus_per_task.unwrap_or(1).max(1)).max(1)
}

/// A count for each node, as in `16(x2),4`.
pub fn runs<T>(shares: &[T], count: impl Fn(&T) -> u32) -> String {
    let counts: Vec<_> = shares.iter().map(count).collect();
    let runs = counts.chunk_by(u32::eq).map(|run| match run.len() {
        1 => run[0].to_string(),
        length => format!("{}(x{length})", run[0]),
    });
    Vec::from_iter(runs).join(",")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use muster_core::units::{Attempt, JobId};
    use muster_proto::v1::{Allocation, GpuRequest, JobSpec, Memory, User};

    use super::*;

    /// A job with these CPUs and tasks on `n1`, `n2` and so on.
    fn job(resources: Resources, shares: &[(u32, u32)]) -> Job {
        let share = |(&(cpus, tasks), number)| Share {
            node: format!("n{number}"),
            cpus: (0..cpus).collect(),
            tasks,
            ..Share::default()
        };
        let shares: Vec<_> = shares.iter().zip(1..).map(share).collect();
        Job {
            attempt: Attempt { job: JobId(7), number: 0 },
            step: None,
            task: None,
            commands: <_>::default(),
            site: <_>::default(),
            hooks: <_>::default(),
            owner: User::default(),
            spec: JobSpec { resources: Some(resources), ..JobSpec::default() },
            share: shares[0].clone(),
            allocation: Allocation { partition: "general".into(), shares, charge: None },
            cluster: "test".into(),
            slurm_conf: None,
            kill_wait: Duration::ZERO,
            unkillable_after: Duration::ZERO,
        }
    }

    /// The values of `names`, with `-` for one that is unset.
    fn values(job: &Job, inherited: &str, names: &str) -> String {
        let variables =
            compose(job, &Tree::default(), parse(inherited.split(' ').map(str::as_bytes)), 1);
        let value =
            |name: &str| variables.get(name.as_bytes()).map(|it| str::from_utf8(it).unwrap());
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
        let names = "CUDA_VISIBLE_DEVICES SLURM_GPUS SLURM_MEM_PER_GPU SLURM_MEM_PER_NODE";
        assert_eq!(values(&job, "CUDA_VISIBLE_DEVICES=0", names), "1,3 a100:2 1024 -");
    }

    #[test]
    fn a_fence_renumbers_gpus() {
        let mut cgroups = Tree::default();
        cgroups.visible_gpus = vec![3, 1, 2];
        assert_eq!(visible_gpus(&[1], &cgroups)[0].1.as_deref(), Some("1"));
        assert_eq!(visible_gpus(&[2, 3], &cgroups)[0].1.as_deref(), Some("0,2"));
    }

    #[test]
    fn an_enclosing_job_leaves_no_trace() {
        let job = job(Resources::default(), &[(1, 1)]);
        let own = "SLURM_NTASKS=5 SLURM_ARRAY_TASK_ID=3 CUDA_VISIBLE_DEVICES=2 SLURM_HINT=x A=b=c";
        let names =
            "SLURM_NTASKS SLURM_ARRAY_TASK_ID CUDA_VISIBLE_DEVICES SLURM_HINT A SLURM_JOB_ID";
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
