//! `muster retry`: chooses what of an ended job is submitted again, and drops what has gone stale.

use std::ffi::OsString;

use clap::Args;
use muster_client::console::Exit;
use muster_client::{ClusterConnection, console};
use muster_commands::host::users::current_uid;
use muster_commands::queries::refusals::{granted, refused};
use muster_commands::sbatch::Resubmission;
use muster_commands::views::states;
use muster_commands::views::target::JobSelector;
use muster_core::policy::sizing;
use muster_proto::v1::condition::Kind as Condition;
use muster_proto::v1::payload::Part;
use muster_proto::v1::query::Subject;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{JobSpec, JobState, JobView, Payload, job_spec};
use muster_slurm::refusal::{Code, refuse};
use muster_slurm::syntax::{array, counted, dependency};
use muster_slurm::tasks::TaskSet;

use super::attempts::{attempts_query, fold_attempts, last_attempt, tasks_of};
use super::job_id::parse_job_id;
use super::{PROGRAM_NAME, describe};

/// The variables that describe an array as a whole, and so differ for a retry of some tasks.
const ARRAY_VARIABLES: [&str; 4] = ["COUNT", "MAX", "MIN", "STEP"];

#[derive(Args)]
#[command(override_usage = "muster retry JOB [SBATCH OPTIONS]")]
pub struct RetryArgs {
    /// A job, an array or tasks, such as 12 or 13_4, and the options of sbatch to change, such as --mem=8G
    #[arg(
        required = true,
        trailing_var_arg = true,
        allow_hyphen_values = true,
        value_name = "JOB"
    )]
    words: Vec<OsString>,
}

/// How the last attempts of a job's parts stand.
#[derive(Default)]
struct Parts {
    /// The id of the part to copy, after whether it completed. So the least is a part that did not.
    model: Option<(bool, u64)>,
    failed: TaskSet,
    completed: TaskSet,
    /// Counts tasks, or components.
    live: u64,
    any_never_started: bool,
}

impl Parts {
    fn add(&mut self, job: &JobView) {
        if job.requeued {
            return;
        }
        let tasks = tasks_of(job);
        if states::LIVE.contains(&job.state()) {
            self.live += u64::from(tasks.len().max(1));
            return;
        }
        let is_completed = job.state() == JobState::Completed;
        self.model = self.model.into_iter().chain([(is_completed, job.id)]).min();
        self.any_never_started |= job.start_ms.is_none();
        if is_completed { self.completed.add(&tasks) } else { self.failed.add(&tasks) }
    }
}

impl RetryArgs {
    pub async fn run(self) -> Result<(), Exit> {
        let request = Resubmission::parse(self.words)?;
        let target = parse_job_id(&request.job.to_string_lossy())?;
        let mut connection = ClusterConnection::find()?;
        let parts: Parts =
            fold_attempts(&mut connection, attempts_query(&target, false), Parts::add).await?;
        let not_ended = || Exit::error(format_args!("job {target} has not ended yet"));
        let model = match parts.model {
            Some((_, id)) => last_attempt(&mut connection, id).await?,
            None if parts.live > 0 => return Err(not_ended()),
            None => return Err(refused(refuse(Code::InvalidJobId))),
        };
        let mut jobs = vec![];
        match model.spec.as_ref().and_then(|spec| spec.component) {
            None => jobs.push(model),
            Some(whole) => {
                for id in whole.first..whole.first + u64::from(whole.count) {
                    jobs.push(last_attempt(&mut connection, id).await?);
                }
            }
        }
        if jobs.iter().any(|job| states::LIVE.contains(&job.state())) {
            return Err(not_ended());
        }
        let first = jobs.first().ok_or_else(|| refused(refuse(Code::InvalidJobId)))?;
        check_retriable(&target, first, &request)?;
        let tasks = match first.tasks.is_some() && !request.changes("array") {
            true => Some(chosen_tasks(&target, &parts)?),
            false => None,
        };
        let (payload, now_ms) = stored_payload(&mut connection, &target, first.id).await?;

        let mut specs = Vec::from_iter(jobs.into_iter().flat_map(|job| job.spec).map(as_asked));
        for spec in &mut specs {
            drop_stale(spec, now_ms, parts.any_never_started, &request);
            if let Some(tasks) = tasks {
                narrow_array(spec, tasks, &payload.script);
            }
        }
        request.submit(connection, specs, payload).await
    }
}

fn check_retriable(
    target: &JobSelector,
    job: &JobView,
    request: &Resubmission,
) -> Result<(), Exit> {
    let obstacle = if job.owner.as_ref().is_none_or(|owner| owner.uid != current_uid()) {
        format!(
            "belongs to {}, and only its owner can retry it",
            describe::name(job.owner.as_ref())
        )
    } else if job.imported {
        "was imported from another scheduler, without its script".into()
    } else if job.spec.as_ref().is_none_or(|spec| spec.kind() != job_spec::Kind::Batch) {
        "is not a batch job, so it has no script; run its srun or salloc again".into()
    } else if job.stop.as_ref().is_some_and(|stop| stop.cause() == Cause::DependencyFailed)
        && !request.changes("dependency")
    {
        "ended because its dependency could never be met; give another with --dependency, \
         or none with --dependency=0"
            .into()
    } else {
        return Ok(());
    };
    Err(Exit::error(format_args!("job {target} {obstacle}")))
}

/// The tasks that ended in any state but COMPLETED, or the one task that was named.
fn chosen_tasks<'a>(target: &JobSelector, parts: &'a Parts) -> Result<&'a TaskSet, Exit> {
    let is_one_task = target.tasks.as_ref().is_some_and(|tasks| tasks.len() == 1);
    let live = counted(parts.live, "task");
    match (parts.failed.is_empty(), parts.live) {
        (true, _) if is_one_task => Ok(&parts.completed),
        (true, 0) => Err(Exit::error(format_args!(
            "no task of job {target} failed; --array names the tasks to run again"
        ))),
        (true, _) => Err(Exit::error(format_args!(
            "no task of job {target} has failed so far, with {live} still to end"
        ))),
        (false, 0) => Ok(&parts.failed),
        (false, _) => {
            console::notice(PROGRAM_NAME, format_args!("leaving out {live} still to end"));
            Ok(&parts.failed)
        }
    }
}

/// The payload has no environment if that is gone. Also gives the cluster's time.
async fn stored_payload(
    connection: &mut ClusterConnection,
    target: &JobSelector,
    id: u64,
) -> Result<(Payload, i64), Exit> {
    let mut answer = granted(connection.read(Subject::Payload(id)).await?)?;
    let mut payload = answer.payload.take().unwrap_or_default();
    let is_gone = |part| answer.erased().any(|erased| erased == part);
    if is_gone(Part::Script) || is_gone(Part::Invocation) {
        return Err(Exit::error(format_args!(
            "the script of job {target} was erased or is no longer kept; submit it with sbatch"
        )));
    }
    payload.environment.take_if(|_| is_gone(Part::Environment));
    Ok((payload, answer.now_ms))
}

/// Removes what the cluster or an administrator added to the owner's request.
fn as_asked(mut spec: JobSpec) -> JobSpec {
    sizing::restore(&mut spec);
    muster_core::view::as_its_owner_named_it(&mut spec);
    if !spec.qos_choices.is_empty() {
        spec.qos = spec.qos_choices.join(",");
    }
    if spec.is_drawn_in {
        spec.reservation.clear();
    }
    // A star marks the user's default.
    if spec.wckey.starts_with('*') {
        spec.wckey.clear();
    }
    JobSpec {
        hold: false,
        priority: None,
        nice: spec.nice.max(0),
        admin_comment: String::new(),
        association: 0,
        ..spec
    }
}

/// Drops the times that have passed, and a dependency that was met.
fn drop_stale(spec: &mut JobSpec, now_ms: i64, never_started: bool, request: &Resubmission) {
    spec.begin_ms.take_if(|begin| *begin <= now_ms);
    if spec.deadline_ms.take_if(|end| *end <= now_ms).is_some() && !request.changes("deadline") {
        console::notice(PROGRAM_NAME, "the job's deadline has passed, so the new job has none");
    }
    if !never_started {
        let awaited = dependency::parse(&spec.dependency).unwrap_or_default();
        let is_singleton = awaited.conditions.iter().any(|it| it.kind() == Condition::Singleton);
        spec.dependency = if is_singleton && !awaited.any { "singleton" } else { "" }.into();
    }
}

fn narrow_array(spec: &mut JobSpec, tasks: &TaskSet, script: &[u8]) {
    let (all, throttle) = array::parse(&spec.array).unwrap_or_default();
    spec.array = array::normal_form(tasks, throttle);
    let script = String::from_utf8_lossy(script);
    let mut names = ARRAY_VARIABLES.iter().map(|end| format!("SLURM_ARRAY_TASK_{end}"));
    if let Some(name) = names.find(|name| all != *tasks && script.contains(name)) {
        console::notice(
            PROGRAM_NAME,
            format_args!(
                "warning: the script reads {name}, which describes only the retried tasks"
            ),
        );
    }
}
