//! Decides `UpdateJobs`, which changes what live jobs ask for. The table in
//! [`muster_slurm::job_options`] says what each change does and when it is allowed. A pending job is
//! admitted again if a change bears on where it may run.

use std::collections::BTreeSet;

use bytes::Bytes;
use muster_proto::v1::event::Kind;
use muster_proto::v1::job_change::Field;
use muster_proto::v1::{ArrayThrottled, Dependency, JobSpec, JobUpdated, Refusal, UpdateJobs};
use muster_slurm::cost::{Work, charge};
use muster_slurm::job_options::change_rule;
use muster_slurm::lists;
use muster_slurm::refusal::{Code, refuse, refuse_with};
use muster_slurm::syntax::{dependency, filename};
use muster_slurm::units::JobId;

use super::admission::{associate, depend, submit};
use super::select::{Change, CommandContext};
use super::{Decision, sizes};
use crate::facts::Job;
use crate::policy::access::{Permission, permit};
use crate::policy::sizing;

/// The most changes in one request. It is more than there are fields.
const MAX_CHANGES: usize = 64;

pub(super) fn update(asking: CommandContext, request: UpdateJobs) -> Result<Decision, Refusal> {
    let fields: Option<Vec<_>> = request.changes.into_iter().map(|change| change.field).collect();
    let mut fields =
        fields.filter(|fields| fields.len() <= MAX_CHANGES).ok_or(refuse(Code::Malformed))?;
    keep_last_lists(&mut fields);
    let mut update = JobUpdater {
        asking,
        dependency: None,
        throttle: None,
        throttled: BTreeSet::new(),
        moved: 0,
    };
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
    asking.change_picked_jobs(request.filter, request.after, |picked, job| {
        update.change(job, &asking.past.filtered.changes(picked, &fields))
    })
}

/// Drops each dependency or host list that a later change replaces, since lists are costly to parse.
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

/// What one request carries from job to job.
struct JobUpdater<'a> {
    asking: CommandContext<'a>,
    /// The new dependency, and every job that the dependency waits for, directly or not.
    dependency: Option<(Dependency, BTreeSet<JobId>)>,
    throttle: Option<u32>,
    /// The arrays that already have an event for the new throttle.
    throttled: BTreeSet<JobId>,
    /// The tasks that this request has moved to another account, QOS or partition so far.
    moved: u64,
}

impl JobUpdater<'_> {
    fn change(&mut self, job: &Job, fields: &[Field]) -> Change {
        if job.end().is_some() {
            return Err(Code::AlreadyEnded);
        }
        let old = job.whole_spec();
        let mut spec = old.clone();
        let leaves_no_time = |field: &Field| match field {
            Field::AddMinutes(more) => job.time_limit().0.saturating_add_signed(*more) == 0,
            _ => false,
        };
        if fields.iter().any(leaves_no_time) {
            return Err(Code::InvalidTimeLimit);
        }
        for field in fields {
            change(&mut spec, field.clone());
        }
        let rules = || fields.iter().map(change_rule);
        for copy in rules().filter_map(|rule| rule.replace_default) {
            sizing::fix(&mut spec, copy);
        }
        if !job.is_pending() && rules().any(|rule| rule.needs_pending_job) {
            return Err(Code::NotPending);
        }
        charge(Work::Item, (lists::weight(&spec) + lists::weight(&job.spec)) / 4);
        let readmits = rules().any(|rule| rule.readmits);
        self.check(job, &mut spec, readmits).map_err(|refusal| refusal.code())?;
        self.check_rights(job, &old, &spec, fields).map_err(|refusal| refusal.code())?;
        if spec.name != old.name {
            spec.owners_name = match self.permit(Permission::EnterJob, job) {
                Ok(()) => None,
                Err(_) => spec.owners_name.or(Some(old.name.clone())),
            };
        }

        let dependency = self.dependency.as_ref().map(|(dependency, _)| dependency.clone());
        let updated = (spec != old || dependency.is_some()).then(|| JobUpdated {
            job: job.id().0,
            spec: Some(spec),
            dependency,
            sizing: None,
        });
        let throttle = self.throttle.filter(|_| self.throttled.insert(job.submitted_id()));
        let throttled =
            throttle.map(|throttle| ArrayThrottled { array: job.submitted_id().0, throttle });
        Ok(updated
            .map(Box::new)
            .map(Kind::JobUpdated)
            .into_iter()
            .chain(throttled.map(Kind::ArrayThrottled))
            .collect())
    }

    fn check(&mut self, job: &Job, spec: &mut JobSpec, readmits: bool) -> Result<(), Refusal> {
        sizes::check_spec(spec)?;
        // Some tasks of an array get their own copy of the lists, so the old copy is not freed.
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
        // Components start together, so none can wait for another.
        let mut own = job.component_ids().chain([job.submitted_id()]);
        if self.dependency.as_ref().is_some_and(|(_, all)| own.any(|id| all.contains(&id))) {
            return Err(refuse(Code::CircularDependency));
        }
        if spec.wckey != job.spec.wckey {
            associate::settle_wckey(self.asking.state, &job.owner, spec)?;
        }
        if job.is_pending() && readmits {
            let payer =
                |spec: &JobSpec| (spec.account.clone(), spec.qos.clone(), spec.partitions.clone());
            self.moved += if payer(spec) == payer(&job.spec) { 0 } else { job.task_count().into() };
            let owner = self.asking.owner_today(job).map_err(refuse)?;
            submit::complete_spec(self.asking, &owner, spec, self.moved)?;
        }
        Ok(())
    }

    fn permit(&self, act: Permission, job: &Job) -> Result<(), Refusal> {
        permit(self.asking.state, self.asking.user, act, Some(job))
    }

    /// Checks the rights that these changes need beyond the right to update the job.
    fn check_rights(
        &self,
        job: &Job,
        old: &JobSpec,
        spec: &JobSpec,
        fields: &[Field],
    ) -> Result<(), Refusal> {
        let CommandContext { state, user, .. } = self.asking;
        // Nodes open these paths with the rights of the job's owner.
        let paths = |spec: &JobSpec| {
            [&spec.work_dir, &spec.stdin, &spec.stdout, &spec.stderr].map(Bytes::clone)
        };
        let renames_files = spec.name != old.name
            && (spec.name.contains('/')
                || paths(spec).iter().any(|path| filename::uses_name(path)));
        if paths(spec) != paths(old) || renames_files {
            self.permit(Permission::EnterJob, job)?;
        }
        if spec.account != job.spec.account
            && !state.directory().coordinates(&user.name, &spec.account)
        {
            self.permit(Permission::ChargeAnyAccount, job)?;
        }
        if fields.iter().any(|field| change_rule(field).needs_operator) {
            self.permit(Permission::ChangeShape, job)?;
        }
        // A job with no limit of its own may get a longer default in another partition. That is allowed.
        let allows = |name: &String| {
            let partition = state.layout().find_partition(name);
            partition.is_some_and(|it| spec.time_limit_minutes() <= it.config.max_time_minutes)
        };
        let is_favour = !sizing::is_untimed(spec)
            && spec.time_limit_minutes > job.spec.time_limit_minutes
            && !(job.is_pending() && spec.partitions.iter().any(allows))
            || spec.priority != job.spec.priority
            || spec.nice < 0 && spec.nice != job.spec.nice;
        if is_favour {
            self.permit(Permission::RaisePriorityOrTime, job)?;
        }
        Ok(())
    }
}

/// Makes one change to a specification, without checking the new value or the caller's rights.
pub fn change(spec: &mut JobSpec, field: Field) {
    change_rule(&field).apply(spec, field);
}
