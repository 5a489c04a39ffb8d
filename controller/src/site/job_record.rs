//! The record of an ended attempt for `JobCompType`: a line for a file, or the variables of a script.

use std::sync::Arc;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use muster_core::facts::Job;
use muster_core::state::State;
use muster_proto::v1::JobState;
use muster_proto::v1::job_spec::Kind as JobKind;
use muster_slurm::syntax::{duration, hostlist, size};
use muster_slurm::tres::Tres;
use muster_slurm::units::{Mib, Time};

use super::job_variables::{
    Variables, constraint, derived_exit, exit, passable, path, plain, seconds, state_name, task,
};

/// What Slurm gives as the task of a job that is no array.
const NO_TASK: u32 = u32::MAX - 1;

/// The values that both forms have.
struct JobRecord {
    state: &'static str,
    /// A job that never ran starts when it ends.
    start: Time,
    end: Time,
    nodes: String,
    /// All that the job had, or nothing if it never ran.
    tres: Tres,
    exit: String,
    derived_exit: String,
}

impl JobRecord {
    fn of(job: &Job) -> Self {
        let end = job.end().map_or(job.submitted, |end| end.at);
        let status = |(code, signal): (u32, u32)| format!("{code}:{signal}");
        let state = match job.state() {
            state @ (JobState::NodeFail | JobState::Preempted) => state,
            _ if job.end().is_some_and(|end| end.requeued) => JobState::Pending,
            state => state,
        };
        Self {
            state: state_name(state),
            start: job.run().map_or(end, |run| run.started),
            end,
            nodes: job.run().map(|run| hostlist::fold(run.nodes())).unwrap_or_default(),
            tres: job.run().map(|run| Tres::of_allocation(&run.allocation)).unwrap_or_default(),
            exit: status(exit(job)),
            derived_exit: status(derived_exit(job)),
        }
    }
}

/// For `jobcomp/script`.
pub(super) fn variables(state: &State, job: &Job) -> Variables {
    let record = JobRecord::of(job);
    let spec = job.whole_spec();
    let limit = job.time_limit().duration().map(|limit| duration::padded(limit.as_secs()));
    let mut all = vec![
        ("ACCOUNT", spec.account.clone()),
        ("ARRAYJOBID", job.part.as_ref().map_or(0, |part| part.array.0).to_string()),
        ("ARRAYTASKID", task(job).unwrap_or(NO_TASK).to_string()),
        ("BATCH", if spec.kind() == JobKind::Batch { "yes" } else { "no" }.into()),
        ("CLUSTER", state.config().cluster_name.clone()),
        ("CONSTRAINTS", constraint(job)),
        ("DEPENDENCY", spec.dependency.clone()),
        ("DERIVED_EC", record.derived_exit),
        ("ELIGIBLE", seconds(job.eligible.unwrap_or_default())),
        ("END", seconds(record.end)),
        ("EXITCODE", record.exit),
        ("GID", job.owner.gid.to_string()),
        ("GROUPNAME", job.owner.group.clone()),
        ("JOBID", job.id().to_string()),
        ("JOBNAME", spec.name.clone()),
        ("JOBSTATE", record.state.into()),
        ("LIMIT", limit.unwrap_or("UNLIMITED".into())),
        ("NODECNT", record.tres.get("node").to_string()),
        ("NODES", record.nodes),
        ("PARTITION", job.partitions().join(",")),
        ("PROCS", record.tres.get("cpu").to_string()),
        ("QOS", spec.qos.clone()),
        ("RESERVATION", spec.reservation.clone()),
        ("START", seconds(record.start)),
        ("SUBMIT", seconds(job.submitted)),
        ("UID", job.owner.uid.to_string()),
        ("USERNAME", job.owner.name.clone()),
        ("WORK_DIR", path(&spec.work_dir)),
    ];
    let files = [("STDIN", &spec.stdin), ("STDOUT", &spec.stdout), ("STDERR", &spec.stderr)];
    all.extend(
        files.into_iter().filter(|(_, it)| !it.is_empty()).map(|(name, it)| (name, path(it))),
    );
    if let Some(component) = spec.component {
        all.extend([
            ("HETJOBID", component.first.to_string()),
            ("HETJOBOFFSET", component.offset.to_string()),
        ]);
    }
    passable(all)
}

/// For `jobcomp/filetxt`. Times are in the controller's zone.
pub(super) fn lines(state: &State, jobs: &[Arc<Job>]) -> String {
    let zone = TimeZone::system();
    jobs.iter().map(|job| line(state, job, &zone)).collect()
}

fn line(state: &State, job: &Job, zone: &TimeZone) -> String {
    let record = JobRecord::of(job);
    let spec = job.whole_spec();
    let time = |time: Time| {
        let local = zone.to_datetime(Timestamp::from_millisecond(time.0).unwrap_or_default());
        local.strftime("%Y-%m-%dT%H:%M:%S").to_string()
    };
    let owner = &job.owner;
    let limit = job.time_limit().duration().map(|_| job.time_limit().0.to_string());
    let amount = |(name, amount): (&str, u128)| match name {
        "mem" => format!("mem={}", size::format(Mib(amount as u64))),
        _ => format!("{name}={amount}"),
    };
    let mut pairs = vec![
        ("JobId", job.id().to_string()),
        ("UserId", format!("{}({})", owner.name, owner.uid)),
        ("GroupId", format!("{}({})", owner.group, owner.gid)),
        ("Name", spec.name.clone()),
        ("JobState", record.state.into()),
        ("Partition", job.partitions().join(",")),
        ("TimeLimit", limit.unwrap_or("UNLIMITED".into())),
        ("StartTime", time(record.start)),
        ("EndTime", time(record.end)),
        ("NodeList", if record.nodes.is_empty() { "(null)".into() } else { record.nodes }),
        ("NodeCnt", record.tres.get("node").to_string()),
        ("ProcCnt", record.tres.get("cpu").to_string()),
        ("WorkDir", path(&spec.work_dir)),
        ("ReservationName", spec.reservation.clone()),
        (
            "Tres",
            Vec::from_iter(
                record.tres.iter().filter(|(name, it)| *it > 0 && !name.is_empty()).map(amount),
            )
            .join(","),
        ),
        ("Account", spec.account.clone()),
        ("QOS", spec.qos.clone()),
        ("WcKey", spec.wckey.clone()),
        ("Cluster", state.config().cluster_name.clone()),
        ("SubmitTime", time(job.submitted)),
        ("EligibleTime", job.eligible.map_or("unknown".into(), time)),
    ];
    if let Some(task) = task(job) {
        pairs.extend([
            ("ArrayJobId", job.submitted_id().to_string()),
            ("ArrayTaskId", task.to_string()),
        ]);
    }
    if let Some(component) = spec.component {
        pairs.extend([
            ("HetJobId", component.first.to_string()),
            ("HetJobOffset", component.offset.to_string()),
        ]);
    }
    pairs.extend([("DerivedExitCode", record.derived_exit), ("ExitCode", record.exit)]);
    String::from_iter(pairs.iter().map(|(key, value)| format!("{key}={} ", plain(value)))) + "\n"
}
