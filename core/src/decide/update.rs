//! Changes what a live job asks for. A pending job is admitted again if that could change where it runs.

use std::collections::BTreeSet;

use bytes::Bytes;
use muster_proto::v1::event::Kind;
use muster_proto::v1::job_change::Field;
use muster_proto::v1::{ArrayThrottled, Dependency, JobSpec, JobUpdated, Refusal, UpdateJobs};
use muster_slurm::cost::{Work, charge};
use muster_slurm::lists;
use muster_slurm::refusal::{Code, refuse, refuse_with};
use muster_slurm::syntax::{dependency, filename};
use muster_slurm::units::{JobId, Minutes};

use super::select::{Asking, Change};
use super::{Decision, depend, sizes, submit};
use crate::access::{Act, permit};
use crate::policy::sizing;
use crate::state::Job;

/// More than there are fields.
const CHANGES: usize = 64;

/// What it takes to change a field.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reach {
    /// It may change at any time.
    Label,
    /// It may change at any time, and bears on where the job may run.
    Limit,
    Pending,
    /// It may change while the job is pending, and bears on where it may run.
    Placement,
}

pub(super) fn update(asking: Asking, request: UpdateJobs) -> Result<Decision, Refusal> {
    let fields: Option<Vec<_>> = request.changes.into_iter().map(|change| change.field).collect();
    let mut fields =
        fields.filter(|fields| fields.len() <= CHANGES).ok_or(refuse(Code::Malformed))?;
    keep_last_lists(&mut fields);
    let mut update =
        Update { asking, dependency: None, throttle: None, throttled: BTreeSet::new(), moved: 0 };
    for field in &mut fields {
        match field {
            Field::RequiredNodes(list) | Field::ExcludedNodes(list) => {
                asking.state.layout().normalise(list)
            }
            Field::Dependency(text) => {
                dependency::normal_form(text).into_iter().for_each(|normal| *text = normal);
                let dependency = depend::resolve(asking.state, asking.past, text)?;
                let ancestors = depend::ancestors(asking.state, &dependency);
                update.dependency = Some((dependency, ancestors));
            }
            Field::ArrayThrottle(throttle) => update.throttle = Some(*throttle),
            Field::Priority(0) => {
                return Err(refuse_with(Code::Malformed, "a priority is at least 1"));
            }
            _ => {}
        }
    }
    asking.change_jobs(request.filter, request.after, |job| update.change(job, &fields))
}

/// A list costs much to read, and only the last of its kind would count.
fn keep_last_lists(fields: &mut Vec<Field>) {
    let mut seen = Vec::new();
    fields.reverse();
    fields.retain(|field| {
        let is_list = matches!(
            field,
            Field::Dependency(_) | Field::RequiredNodes(_) | Field::ExcludedNodes(_)
        );
        let is_replaced = is_list && seen.contains(&std::mem::discriminant(field));
        seen.push(std::mem::discriminant(field));
        !is_replaced
    });
    fields.reverse();
}

struct Update<'a> {
    asking: Asking<'a>,
    /// With all that it waits for, directly or not.
    dependency: Option<(Dependency, BTreeSet<JobId>)>,
    throttle: Option<u32>,
    throttled: BTreeSet<JobId>,
    /// The tasks that it has given another account, QOS or partition so far.
    moved: u64,
}

impl Update<'_> {
    fn change(&mut self, job: &Job, fields: &[Field]) -> Change {
        if job.end().is_some() {
            return Err(Code::AlreadyEnded);
        }
        let mut spec = (*job.spec).clone();
        let takes_too_much = |it: &Field| matches!(it, Field::AddMinutes(more) if job.time_limit().0.saturating_add_signed(*more) == 0);
        if fields.iter().any(takes_too_much) {
            return Err(Code::InvalidTimeLimit);
        }
        let reaches: BTreeSet<_> =
            fields.iter().map(|field| set(&mut spec, field.clone())).collect();
        fields.iter().for_each(|field| replace_default(&mut spec, field));
        if reaches.last() >= Some(&Reach::Pending) && !job.is_pending() {
            return Err(Code::NotPending);
        }
        charge(Work::Item, (lists::weight(&spec) + lists::weight(&job.spec)) / 4);
        self.check(job, &mut spec, &reaches).map_err(|refusal| refusal.code())?;
        self.check_rights(job, &spec, fields).map_err(|refusal| refusal.code())?;
        if spec.name != job.spec.name {
            spec.owners_name = match self.permit(Act::EnterJob, job) {
                Ok(()) => None,
                Err(_) => spec.owners_name.or(Some(job.spec.name.clone())),
            };
        }

        let dependency = self.dependency.as_ref().map(|(dependency, _)| dependency.clone());
        let updated = (spec != *job.spec || dependency.is_some()).then(|| JobUpdated {
            job: job.id().0,
            spec: Some(spec),
            dependency,
            sizing: None,
        });
        let throttle = self.throttle.filter(|_| self.throttled.insert(job.family()));
        let throttled = throttle.map(|throttle| ArrayThrottled { array: job.family().0, throttle });
        Ok(updated
            .map(Kind::JobUpdated)
            .into_iter()
            .chain(throttled.map(Kind::ArrayThrottled))
            .collect())
    }

    fn check(
        &mut self,
        job: &Job,
        spec: &mut JobSpec,
        reaches: &BTreeSet<Reach>,
    ) -> Result<(), Refusal> {
        sizes::check_spec(spec)?;
        // A part of an array gets a copy of its own.
        let freed = if job.part.is_some() { 0 } else { lists::weight(&job.spec) };
        sizes::check_lists(
            self.asking.state,
            job.uid(),
            lists::weight(spec).saturating_sub(freed),
        )?;
        if let Some(((dependency, _), part)) = self.dependency.as_ref().zip(job.part.as_ref()) {
            depend::check_pairs(self.asking.state, dependency, &part.tasks)?;
        }
        if self.throttle.is_some() && job.part.is_none() {
            return Err(refuse(Code::InvalidArray));
        }
        if self.dependency.as_ref().is_some_and(|(_, ancestors)| ancestors.contains(&job.family()))
        {
            return Err(refuse(Code::CircularDependency));
        }
        let is_placed_anew = reaches.contains(&Reach::Limit) || reaches.contains(&Reach::Placement);
        if job.is_pending() && is_placed_anew {
            let payer = |it: &JobSpec| (it.account.clone(), it.qos.clone(), it.partitions.clone());
            self.moved += if payer(spec) == payer(&job.spec) { 0 } else { job.task_count().into() };
            let owner = self.asking.owner_today(job).map_err(refuse)?;
            submit::complete(self.asking, &owner, spec, self.moved)?;
        }
        Ok(())
    }

    fn permit(&self, act: Act, job: &Job) -> Result<(), Refusal> {
        permit(self.asking.state, self.asking.user, act, Some(job))
    }

    /// What it takes, beyond the right to change the job at all.
    fn check_rights(&self, job: &Job, spec: &JobSpec, fields: &[Field]) -> Result<(), Refusal> {
        let Asking { state, user, .. } = self.asking;
        // These are opened as the job's owner.
        let paths =
            |it: &JobSpec| [&it.work_dir, &it.stdin, &it.stdout, &it.stderr].map(Bytes::clone);
        let renames_files = spec.name != job.spec.name
            && (spec.name.contains('/') || paths(spec).iter().any(|it| filename::uses_name(it)));
        if paths(spec) != paths(&job.spec) || renames_files {
            self.permit(Act::EnterJob, job)?;
        }
        if spec.account != job.spec.account
            && !state.directory().coordinates(&user.name, &spec.account)
        {
            self.permit(Act::ChargeAnyAccount, job)?;
        }
        let reshapes = |field: &Field| {
            matches!(field, Field::DeadlineMs(_) | Field::TasksPerNode(_) | Field::Exclusive(_))
        };
        if fields.iter().any(reshapes) {
            self.permit(Act::Reshape, job)?;
        }
        // A default may be longer in another partition.
        let is_favour = !sizing::is_untimed(spec)
            && spec.time_limit_minutes > job.spec.time_limit_minutes
            || spec.priority != job.spec.priority
            || spec.nice < 0 && spec.nice != job.spec.nice;
        if is_favour {
            self.permit(Act::Favour, job)?;
        }
        Ok(())
    }
}

/// Sets a field of a job that is yet to be submitted, which checks it.
pub fn change(spec: &mut JobSpec, field: Field) {
    set(spec, field);
}

/// For a field that has just been set, if partitions have a say in it.
fn replace_default(spec: &mut JobSpec, field: &Field) {
    sizing::fix(
        spec,
        match field {
            Field::TimeLimitMinutes(_) | Field::AddMinutes(_) => {
                |sizing, new| sizing.time_limit_minutes = new.time_limit_minutes
            }
            Field::Memory(_) => |sizing, new| sizing.memory = new.memory,
            Field::CpusPerTask(_) => |sizing, new| sizing.cpus_per_task = new.cpus_per_task,
            Field::MinCpusPerNode(_) => {
                |sizing, new| sizing.min_cpus_per_node = new.min_cpus_per_node
            }
            _ => return,
        },
    );
}

/// The one table of the fields that can be updated.
fn set(spec: &mut JobSpec, field: Field) -> Reach {
    fn put<T>(reach: Reach, field: &mut T, value: T) -> Reach {
        *field = value;
        reach
    }
    use Reach::{Label, Limit, Pending, Placement};
    let count = |count: u32| Some(count).filter(|count| *count > 0);
    let time = |ms: i64| Some(ms).filter(|ms| *ms > 0);
    let minutes = |minutes: u32| count(minutes).or(Some(Minutes::UNLIMITED.0));
    let (limit, asked) =
        (Minutes(spec.time_limit_minutes()), spec.resources.get_or_insert_default());
    match field {
        Field::Name(name) => put(Label, &mut spec.name, name),
        Field::Comment(comment) => put(Label, &mut spec.comment, comment),
        Field::Wckey(wckey) => put(Label, &mut spec.wckey, wckey),
        Field::Requeue(requeue) => put(Label, &mut spec.requeue, Some(requeue)),
        Field::MailUser(user) => put(Label, &mut spec.mail_user, user),
        Field::MailTypes(mail) => put(Label, &mut spec.mail_types, mail.types),
        Field::ArrayThrottle(_) => Label,
        Field::TimeLimitMinutes(new) => put(Limit, &mut spec.time_limit_minutes, minutes(new)),
        Field::AddMinutes(_) if limit == Minutes::UNLIMITED => Limit,
        Field::AddMinutes(more) => {
            put(Limit, &mut spec.time_limit_minutes, Some(limit.0.saturating_add_signed(more)))
        }
        Field::Dependency(text) => put(Pending, &mut spec.dependency, text),
        Field::BeginMs(ms) => put(Pending, &mut spec.begin_ms, time(ms)),
        Field::Nice(nice) => put(Pending, &mut spec.nice, nice),
        Field::Priority(priority) => put(Pending, &mut spec.priority, Some(priority)),
        Field::WorkDir(path) => put(Pending, &mut spec.work_dir, path),
        Field::Stdin(path) => put(Pending, &mut spec.stdin, path),
        Field::Stdout(path) => put(Pending, &mut spec.stdout, path),
        Field::Stderr(path) => put(Pending, &mut spec.stderr, path),
        Field::DeadlineMs(ms) => put(Placement, &mut spec.deadline_ms, time(ms)),
        Field::Partitions(list) => {
            let names = list.split(',').filter(|name| !name.is_empty()).map(String::from);
            put(Placement, &mut spec.partitions, names.collect())
        }
        Field::Account(account) => put(Placement, &mut spec.account, account),
        Field::Qos(qos) => put(Placement, &mut spec.qos, qos),
        Field::Reservation(name) => put(Placement, &mut spec.reservation, name),
        Field::Licenses(licenses) => put(Placement, &mut spec.licenses, licenses.counted),
        Field::Nodes(range) => {
            asked.max_nodes = count(range.max.unwrap_or(range.min));
            put(Placement, &mut asked.min_nodes, count(range.min))
        }
        Field::Tasks(tasks) => put(Placement, &mut asked.tasks, count(tasks)),
        Field::TasksPerNode(tasks) => put(Placement, &mut asked.tasks_per_node, count(tasks)),
        Field::CpusPerTask(cpus) => put(Placement, &mut asked.cpus_per_task, count(cpus)),
        Field::MinCpusPerNode(cpus) => put(Placement, &mut asked.min_cpus_per_node, count(cpus)),
        Field::Cpus(cpus) => {
            let tasks = cpus.div_ceil(asked.cpus_per_task.unwrap_or(1));
            put(Placement, &mut asked.tasks, count(tasks))
        }
        Field::Memory(memory) => put(Placement, &mut asked.memory, Some(memory)),
        Field::Gres(gres) => {
            asked.gpus = gres.gpus;
            put(Placement, &mut asked.counted, gres.counted)
        }
        Field::Exclusive(exclusive) => put(Placement, &mut asked.exclusive, exclusive),
        Field::RequiredNodes(nodes) => put(Placement, &mut asked.required_nodes, nodes),
        Field::ExcludedNodes(nodes) => put(Placement, &mut asked.excluded_nodes, nodes),
        Field::Constraint(text) => put(Placement, &mut asked.constraint, text),
        Field::TmpDiskMib(mib) => put(Placement, &mut asked.tmp_disk_mib, mib),
    }
}
