//! The variables that describe a job to `MailProg`, `PrologSlurmctld` and `EpilogSlurmctld`.

use muster_core::facts::Job;
use muster_core::state::State;
use muster_proto::v1::JobState;
use muster_slurm::outline::outline_job;
use muster_slurm::syntax::{gres, hostlist};
use muster_slurm::units::Time;

pub(super) type Variables = Vec<(&'static str, String)>;

/// The longest value that a program is given, which is half of the kernel's limit.
const VALUE_BYTES: usize = 64 << 10;

/// What every program is told of a job, but for its id.
pub(super) fn common(state: &State, job: &Job) -> Variables {
    let spec = job.whole_spec();
    let owner = &job.owner;
    let mut all = vec![
        ("SLURM_CLUSTER_NAME", state.config().cluster_name.clone()),
        ("SLURM_JOB_NAME", spec.name.clone()),
        ("SLURM_JOB_ACCOUNT", spec.account.clone()),
        ("SLURM_JOB_COMMENT", spec.comment.clone()),
        ("SLURM_JOB_PARTITION", job.partitions().join(",")),
        ("SLURM_JOB_USER", owner.name.clone()),
        ("SLURM_JOB_UID", owner.uid.to_string()),
        ("SLURM_JOB_GROUP", owner.group.clone()),
        ("SLURM_JOB_GID", owner.gid.to_string()),
        ("SLURM_JOB_WORK_DIR", path(&spec.work_dir)),
        ("SLURM_JOB_STDIN", path(&spec.stdin)),
        ("SLURM_JOB_STDOUT", path(&spec.stdout)),
        ("SLURM_JOB_STDERR", path(&spec.stderr)),
        ("SLURM_JOB_RESTART_COUNT", job.restarts().to_string()),
    ];
    all.extend(job.part.as_ref().map(|part| ("SLURM_ARRAY_JOB_ID", part.array.to_string())));
    all.extend(task(job).map(|task| ("SLURM_ARRAY_TASK_ID", task.to_string())));
    if let Some(run) = job.run() {
        all.push(("SLURM_JOB_NODELIST", hostlist::fold(run.nodes())));
        all.push(("SLURM_JOB_NUM_NODES", run.nodes().count().to_string()));
    }
    all
}

/// How a job has ended.
pub(super) fn of_exit(job: &Job) -> Variables {
    let (code, signal) = exit(job);
    let wait_status = |(code, signal): (u32, u32)| (code << 8 | signal).to_string();
    vec![
        ("SLURM_JOB_EXIT_CODE", wait_status((code, signal))),
        ("SLURM_JOB_EXIT_CODE2", format!("{code}:{signal}")),
        ("SLURM_JOB_DERIVED_EC", wait_status(derived_exit(job))),
    ]
}

/// The environment of `PrologSlurmctld` or `EpilogSlurmctld`.
pub(super) fn for_hook(state: &State, job: &Job, context: &str) -> Variables {
    let spec = &job.spec;
    let mut all = common(state, job);
    let licenses = Vec::from_iter(spec.licenses.iter().map(gres::format_counted));
    let end = job.end().map(|end| end.at).or(job.expiry(state.now()));
    all.extend([
        ("SLURM_JOBID", job.id().to_string()),
        ("SLURM_JOB_ID", job.id().to_string()),
        ("SLURM_JOB_CONSTRAINTS", constraint(job)),
        ("SLURM_JOB_END_TIME", end.map(seconds).unwrap_or_default()),
        ("SLURM_JOB_EXTRA", spec.extra.clone()),
        ("SLURM_JOB_LICENSES", licenses.join(",")),
        ("SLURM_JOB_OVERSUBSCRIBE", oversubscribe(state, job).into()),
        ("SLURM_JOB_QOS", spec.qos.clone()),
        ("SLURM_JOB_RESERVATION", spec.reservation.clone()),
        ("SLURM_SCRIPT_CONTEXT", context.into()),
        ("SLURM_WCKEY", spec.wckey.clone()),
    ]);
    if let Some(run) = job.run() {
        let cpus = outline_job(spec, &run.allocation.shares).cpus_per_node;
        all.extend([
            ("SLURM_JOB_CPUS_PER_NODE", path(&cpus)),
            ("SLURM_JOB_START_TIME", seconds(run.started)),
        ]);
    }
    let of_ended = job.end().and_then(|end| end.array_outcome.as_ref());
    if let Some(array) = state.array(job.submitted_id()).or(of_ended) {
        let shape = [
            ("SLURM_ARRAY_TASK_COUNT", Some(array.tasks.len())),
            ("SLURM_ARRAY_TASK_MIN", array.tasks.first()),
            ("SLURM_ARRAY_TASK_MAX", array.tasks.last()),
            ("SLURM_ARRAY_TASK_STEP", Some(array.step)),
        ];
        all.extend(shape.into_iter().filter_map(|(name, value)| Some((name, value?.to_string()))));
    }
    if let Some(component) = spec.component {
        all.push(("SLURM_HET_JOB_ID", component.first.to_string()));
        all.push(("SLURM_HET_JOB_OFFSET", component.offset.to_string()));
    }
    all.extend(job.end().map(|_| of_exit(job)).unwrap_or_default());
    all.retain(|(_, value)| !value.is_empty());
    passable(all)
}

/// Leaves out what `execve` would refuse, with which a user could make a program fail.
pub(super) fn passable(mut all: Variables) -> Variables {
    all.retain(|(_, value)| !value.contains('\0') && value.len() <= VALUE_BYTES);
    all
}

/// Whether the job shares its nodes, in the words of `scontrol show job`.
pub(super) fn oversubscribe(state: &State, job: &Job) -> &'static str {
    let partition = job.partitions().first().and_then(|name| state.layout().find_partition(name));
    let takes_whole =
        state.config().whole_nodes || partition.is_some_and(|it| it.config.whole_nodes);
    match &job.spec.resources {
        Some(asked) if asked.exclusive || takes_whole => "NO",
        Some(asked) if asked.exclusive_user => "USER",
        Some(asked) if asked.oversubscribe => "YES",
        _ => "OK",
    }
}

pub(super) fn constraint(job: &Job) -> String {
    job.spec.resources.as_ref().map(|asked| asked.constraint.clone()).unwrap_or_default()
}

pub(super) fn task(job: &Job) -> Option<u32> {
    job.part.as_ref()?.tasks.only()
}

pub(super) fn exit(job: &Job) -> (u32, u32) {
    let outcome = job.end().and_then(|end| end.outcome.as_ref());
    outcome.map_or((0, 0), |outcome| (outcome.exit_code, outcome.signal))
}

pub(super) fn derived_exit(job: &Job) -> (u32, u32) {
    job.run().map_or((0, 0), |run| run.derived_exit())
}

pub(super) fn state_name(state: JobState) -> &'static str {
    state.as_str_name().trim_start_matches("JOB_STATE_")
}

pub(super) fn seconds(time: Time) -> String {
    (time.0 / 1000).to_string()
}

pub(super) fn path(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// Text that cannot end a line or a header.
pub(super) fn plain(text: &str) -> String {
    text.replace(char::is_control, "?")
}
