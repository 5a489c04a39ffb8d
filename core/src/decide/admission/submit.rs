//! Decides a submission. Sizes are checked and defaults are filled in here, so that the log holds
//! the whole job.

use muster_proto::v1::event::Kind;
use muster_proto::v1::job_spec::Kind as JobKind;
use muster_proto::v1::memory::Per;
use muster_proto::v1::{
    Event, JobSpec, JobSubmitted, Payload, Refusal, Resources, Submit, Submitted, Transaction,
    User, reply,
};
use muster_slurm::limits::{NAME_BYTES, PARTITIONS};
use muster_slurm::lists;
use muster_slurm::refusal::{Code, refuse, refuse_with};
use muster_slurm::syntax::array;
use muster_slurm::syntax::gres::SHARD;
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{JobId, Uid};

use super::{admit, advice, associate, components, depend};
use crate::decide::select::CommandContext;
use crate::decide::{Decision, sizes};
use crate::facts::PayloadNames;
use crate::index::Partition;
use crate::policy::access::{Permission, permit};
use crate::policy::signal::check_signal;
use crate::policy::sizing;
use crate::schedule::blocked;
use crate::state::State;

pub(in crate::decide) fn submit(
    context: CommandContext,
    request: Submit,
    attach: impl FnOnce(Payload) -> PayloadNames,
) -> Result<Decision, Refusal> {
    let CommandContext { state, user, .. } = context;
    let (Some(first), Some(mut payload)) = (request.spec, request.payload) else {
        return Err(refuse_with(Code::Malformed, "a job needs a specification and a script"));
    };
    sizes::check_payload(&payload)?;
    if let most @ 1.. = state.config().scheduler.unwrap_or_default().max_script_bytes {
        sizes::check(&[("the script", payload.script.len(), most as usize)])?;
    }
    let mut specs = Vec::from_iter([first].into_iter().chain(request.components));
    specs.iter_mut().for_each(clear_leaders_fields);
    components::link(state, &mut specs)?;
    let allows_core_spec = state.config().selection.is_some_and(|it| it.allows_core_spec);
    let resources = specs.iter_mut().flat_map(|spec| &mut spec.resources);
    let dropped = resources.filter_map(|asked| asked.system_cores.take_if(|_| !allows_core_spec));
    let ignored_core_spec = dropped.count() > 0;
    let accepted = specs.into_iter().zip(0..).map(|(spec, offset)| accept(context, spec, offset));
    let mut jobs = accepted.collect::<Result<Vec<_>, _>>()?;
    components::check_room(state, &jobs)?;

    if !request.keep_all_limits {
        keep_configured_limits(state, &mut payload);
    }
    let names = attach(payload);
    jobs.iter_mut().for_each(|job| job.payload = Some(names.into()));
    let blocked_by = jobs.iter().find_map(|job| blocked_by(state, Uid(user.uid), job));
    let blocked_by = blocked_by.unwrap_or_default();
    let job = state.next_job_id().0;
    Ok(Decision {
        events: jobs.into_iter().map(Box::new).map(Kind::JobSubmitted).collect(),
        result: reply::Result::Submitted(Submitted {
            job,
            blocked_by,
            ignored_core_spec,
            ..Submitted::default()
        }),
    })
}

fn clear_leaders_fields(spec: &mut JobSpec) {
    spec.owners_name = None;
    spec.asked = None;
    spec.sizings.clear();
    spec.component = None;
    spec.qos_choices.clear();
    spec.is_drawn_in = false;
    spec.mail_attachment.clear();
    spec.former_mail_attachments.clear();
    spec.undone_attempts = 0;
    spec.undone_part = 0;
}

/// The event for a job, without its payload. `offset` jobs of the same request come before it.
fn accept(
    context: CommandContext,
    mut spec: JobSpec,
    offset: u64,
) -> Result<JobSubmitted, Refusal> {
    let CommandContext { state, past, user } = context;
    sizes::check_spec(&spec)?;
    spec.warning.iter().flat_map(|warning| &warning.signal).try_for_each(check_signal)?;
    #[cfg(feature = "planted-faults")]
    crate::schedule::planted::trigger("submit", &spec);
    let (tasks, throttle) = array(state, &spec)?;
    normalise_lists(state, &mut spec, &tasks, throttle);
    let copies = spec.component.map_or(1, |component| component.count as usize);
    sizes::check_lists(state, Uid(user.uid), copies * lists::weight(&spec))?;
    let count = offset + u64::from(tasks.len().max(1));
    has_room(state, count)?;
    spec.hold |= spec.priority.take_if(|priority| *priority == 0).is_some();
    if (spec.nice < 0 || spec.priority.is_some()) && !past.filtered.grants_priority {
        permit(state, user, Permission::RaisePriorityOrTime, None)?;
    }
    if !spec.admin_comment.is_empty() && !past.filtered.grants_admin_comment {
        permit(state, user, Permission::ChangeShape, None)?;
    }
    associate::settle_wckey(state, user, &mut spec)?;
    let is_timed = spec.time_limit_minutes.is_some();
    complete_spec(context, user, &mut spec, count).map_err(|mut refusal| {
        refusal.advice.extend(advice::advise(state, user, &spec, is_timed, refusal.code()));
        refusal
    })?;
    let dependency = depend::resolve(state, past, &spec.dependency)?;
    depend::check_pairs(state, &dependency, &tasks)?;
    Ok(JobSubmitted {
        job: state.next_job_id().0 + offset,
        owner: Some(User { groups: Vec::new(), limit: None, ..user.clone() }),
        spec: Some(spec),
        payload: None,
        tasks: tasks.ranges(),
        throttle,
        dependency: Some(dependency).filter(|dependency| !dependency.conditions.is_empty()),
    })
}

/// A list that cannot be parsed is left alone, and is refused later.
fn normalise_lists(state: &State, spec: &mut JobSpec, tasks: &TaskSet, throttle: u32) {
    if spec.array.len() > lists::LONG_BYTES {
        let normal = array::normal_form(tasks, throttle);
        spec.array = std::cmp::min_by_key(std::mem::take(&mut spec.array), normal, String::len);
    }
    if let Some(normal) = muster_slurm::syntax::dependency::normal_form(&spec.dependency) {
        spec.dependency = normal;
    }
    if let Some(asked) = &mut spec.resources {
        state.layout().normalise(&mut asked.required_nodes);
        state.layout().normalise(&mut asked.excluded_nodes);
    }
}

/// The pending reason of a new job that can never start as it stands.
fn blocked_by(state: &State, owner: Uid, submitted: &JobSubmitted) -> Option<String> {
    if let Some(blocked) = blocked(state, owner, submitted.spec.as_ref()?) {
        return blocked.first().map(|first| first.reason());
    }
    // A dependency is judged by array outcomes that come with the event, so the event is applied to
    // a copy.
    submitted.dependency.as_ref()?;
    let events = vec![Event { kind: Some(Kind::JobSubmitted(Box::new(submitted.clone()))) }];
    let mut state = state.clone();
    state.transact(&Transaction { origin: None, events }).ok()?;
    let is_never_satisfied = state.is_never_satisfied(state.job(JobId(submitted.job))?);
    is_never_satisfied.then(|| "DependencyNeverSatisfied".to_owned())
}

/// Fills in a job's defaults, and refuses the job unless `owner` could run it and may add `tasks`
/// more tasks.
pub(in crate::decide) fn complete_spec(
    context: CommandContext,
    owner: &User,
    spec: &mut JobSpec,
    tasks: u64,
) -> Result<(), Refusal> {
    sizing::restore(spec);
    let state = context.state;
    check_counts(spec.resources.get_or_insert_default())?;
    let mut partitions = partitions(state, spec)?;
    associate::keep_open_partitions(state, owner, &mut partitions)?;
    if partitions.iter().any(|partition| partition.config.root_only) {
        permit(state, context.user, Permission::UseRootOnlyPartition, None)?;
    }
    associate::associate(state, owner, spec, &partitions[0].config.name)?;
    fill_defaults(state, owner, &partitions, spec);
    if spec.least_minutes > spec.time_limit_minutes {
        return Err(refuse(Code::InvalidTimeMin));
    }
    // The job is queued under each of its QOS, so each must be its owner's to use.
    for qos in spec.qos_choices.iter().skip(1) {
        let other = JobSpec { qos: qos.clone(), ..spec.clone() };
        associate::check_qos(state, &other)?;
    }
    admit::admit(state, owner, spec, &partitions, tasks)
}

pub(in crate::decide) fn has_room(state: &State, tasks: u64) -> Result<(), Refusal> {
    let fits = state.task_count() + tasks <= state.config().max_job_count.into();
    if fits { Ok(()) } else { Err(refuse(Code::QueueFull)) }
}

/// Parses `--array` into the tasks and the throttle. A job that is not an array has no tasks.
fn array(state: &State, spec: &JobSpec) -> Result<(TaskSet, u32), Refusal> {
    if spec.array.is_empty() {
        return Ok(Default::default());
    }
    let parsed = array::parse(&spec.array).ok().filter(|_| spec.kind() == JobKind::Batch);
    let fits = |(tasks, _): &(TaskSet, u32)| tasks.last() < Some(state.config().max_array_size);
    let most = state.config().scheduler.unwrap_or_default().max_array_tasks;
    let parsed = parsed.filter(|(tasks, _)| most == 0 || tasks.len() <= most);
    parsed.filter(fits).ok_or_else(|| refuse(Code::InvalidArray))
}

pub(in crate::decide) fn keep_configured_limits(state: &State, payload: &mut Payload) {
    if let Some(environment) = &mut payload.environment {
        environment.limits.retain(|limit| state.config().propagated_limits.contains(&limit.name));
    }
}

fn check_counts(asked: &Resources) -> Result<(), Refusal> {
    sizes::check_counts([
        asked.min_nodes,
        asked.max_nodes,
        asked.tasks,
        asked.tasks_per_node,
        asked.cpus_per_task,
        asked.threads_per_core,
        asked.tasks_per_core,
        asked.tasks_per_socket,
        asked.tasks_per_gpu,
        asked.segment,
    ])?;
    if !asked.node_counts.is_sorted() {
        return Err(refuse_with(Code::Malformed, "the node counts must ascend"));
    }
    sizes::check_layout(&asked.distribution, &asked.task_nodes)?;
    if asked.gpus.is_some() && asked.counted.iter().any(|counted| counted.name == SHARD) {
        return Err(refuse_with(
            Code::InvalidGres,
            "a job may ask for GPUs or for shards, not both",
        ));
    }
    let per_gpu =
        asked.cpus_per_gpu.is_some() || asked.memory.is_some_and(|memory| memory.per() == Per::Gpu);
    if per_gpu && asked.gpus.as_ref().is_none_or(|gpus| gpus.count == 0) {
        return Err(refuse_with(
            Code::InvalidGres,
            "--cpus-per-gpu and --mem-per-gpu need a request for GPUs",
        ));
    }
    Ok(())
}

/// The job's partitions, each once, in the order asked. There is at least one.
fn partitions<'a>(state: &'a State, spec: &JobSpec) -> Result<Vec<&'a Partition>, Refusal> {
    let layout = state.layout();
    if spec.partitions.len() > PARTITIONS {
        return Err(refuse_with(Code::TooLarge, format!("a job may name {PARTITIONS} partitions")));
    }
    let mut found: Vec<&Partition> = Vec::new();
    for name in &spec.partitions {
        let unknown = || {
            refuse_with(
                Code::InvalidPartition,
                format!("invalid partition specified: {name:.NAME_BYTES$}"),
            )
        };
        let partition = layout.find_partition(name).ok_or_else(unknown)?;
        if found.iter().all(|other| other.index != partition.index) {
            found.push(partition);
        }
    }
    if found.is_empty() {
        let default = layout.partitions().iter().find(|partition| partition.config.is_default);
        found.push(default.ok_or_else(|| refuse(Code::NoDefaultPartition))?);
    }
    Ok(found)
}

fn fill_defaults(state: &State, owner: &User, partitions: &[&Partition], spec: &mut JobSpec) {
    spec.partitions = partitions.iter().map(|partition| partition.config.name.clone()).collect();
    let requeue = spec.requeue.unwrap_or(state.config().requeue_by_default);
    spec.requeue = Some(spec.kind() == JobKind::Batch && requeue);
    sizing::fill(state, Uid(owner.uid), partitions, spec);
}
