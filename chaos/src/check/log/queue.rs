//! Checks the events that submit, split, update and revive jobs.

use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{
    AttemptId, Hold, JobRevived, JobState, JobSubmitted, JobUpdated, TasksSplit, reply,
};

use super::job::{LIVE, LoggedAttempt, LoggedJob, attachment_names, indexes};
use super::model::{LogModel, caller};
use crate::check::{Rule, RuleResult, require};

impl LogModel {
    pub(super) fn submit(
        &mut self,
        submitted: &JobSubmitted,
        origin: Option<&Origin>,
    ) -> RuleResult {
        let job = submitted.job;
        let Some(Origin::Request(request)) = origin else {
            return Err(Rule::ExactlyOnce.broken(format!("nobody asked for job {job}")));
        };
        let told = request.reply.as_ref().and_then(|reply| reply.result.as_ref());
        let spec = submitted.spec.clone().unwrap_or_default();
        let first = spec.component.map_or(job, |component| component.first);
        let is_told = matches!(told, Some(reply::Result::Submitted(told)) if told.job == first);
        require!(ExactlyOnce, is_told, "the request that made job {job} is answered {told:?}");
        let owner = caller(request);
        let is_own = submitted.owner.as_ref() == Some(&owner);
        require!(LegalTransitions, is_own, "job {job} is not its submitter's");
        let hold = if spec.hold { Hold::User } else { Hold::None };
        self.throttles.insert(job, submitted.throttle);
        let logged_job = LoggedJob {
            request: request.id.clone(),
            owner,
            submitted_ms: self.time_ms,
            spec,
            earlier_specs: Vec::new(),
            remarks: Vec::new(),
            family: job,
            tasks: indexes(&submitted.tasks),
            dependency: submitted.dependency.clone(),
            attachments: attachment_names(submitted.payload.as_ref()),
            lost: [false; 3],
            attempts: vec![LoggedAttempt { hold, ..LoggedAttempt::default() }],
        };
        self.add(job, logged_job)
    }

    /// Checks that every task of an array stays in exactly one job.
    pub(super) fn split(&mut self, split: &TasksSplit) -> RuleResult {
        let from = split.from;
        let tasks = indexes(&split.tasks);
        let hold = self.latest(from, &[JobState::Pending], "is split")?.hold;
        let logged_job = self.logged_job(from);
        let is_part =
            !tasks.is_empty() && tasks.is_subset(&logged_job.tasks) && tasks != logged_job.tasks;
        require!(
            ExactlyOnce,
            is_part,
            "job {from} has {:?}, and loses {tasks:?}",
            logged_job.tasks
        );
        logged_job.tasks.retain(|task| !tasks.contains(task));
        let is_known_to_others = logged_job.has_begun();
        let attempts = vec![LoggedAttempt {
            hold,
            is_revived: is_known_to_others,
            ..LoggedAttempt::default()
        }];
        let split_off = LoggedJob { tasks, attempts, ..logged_job.clone() };
        self.add(split.job, split_off)
    }

    fn add(&mut self, job: u64, logged_job: LoggedJob) -> RuleResult {
        let is_new = self.jobs.last_key_value().is_none_or(|(&last, _)| last < job);
        require!(ExactlyOnce, is_new, "job id {job} is not the highest so far");
        self.families.entry(logged_job.family).or_default().push(job);
        self.jobs.insert(job, logged_job);
        Ok(())
    }

    pub(super) fn update(&mut self, updated: &JobUpdated, origin: Option<&Origin>) -> RuleResult {
        let job = updated.job;
        let has_started = self.latest(job, LIVE, "is updated")?.allocation.is_some();
        let mut spec = updated.spec.clone().unwrap_or_else(|| self.logged_job(job).spec.clone());
        if let Some(sized) = updated.sizing {
            let asked = spec.resources.get_or_insert_default();
            asked.memory = sized.memory;
            asked.cpus_per_task = sized.cpus_per_task;
            asked.min_cpus_per_node = sized.min_cpus_per_node;
            asked.cpus_per_gpu = sized.cpus_per_gpu;
            spec.time_limit_minutes = sized.time_limit_minutes;
        }
        let is_administrator =
            matches!(origin, Some(Origin::Request(it)) if self.may(caller(it).uid, None));
        let is_asked = matches!(origin, Some(Origin::Request(_)));
        let is_default = spec.asked.is_some_and(|asked| asked.time_limit_minutes.is_none());
        let is_longer =
            !is_default && spec.time_limit_minutes > self.jobs[&job].spec.time_limit_minutes;
        if is_longer && !is_administrator {
            require!(Authority, !has_started, "job {job} is given more time by its owner");
            require!(
                Authority,
                !is_asked || self.allows_its_time(&spec),
                "job {job} is given more time by its owner than any of its partitions allows"
            );
        }
        let logged_job = self.logged_job(job);
        let is_moved = (&spec.resources, &spec.partitions)
            != (&logged_job.spec.resources, &logged_job.spec.partitions);
        require!(LegalTransitions, !(has_started && is_moved), "job {job} is reshaped as it runs");
        let is_kept = spec.component == logged_job.spec.component;
        require!(Together, is_kept, "job {job} becomes the component {:?}", spec.component);
        logged_job.earlier_specs.push(std::mem::replace(&mut logged_job.spec, spec));
        logged_job.dependency = updated.dependency.clone().or(logged_job.dependency.take());
        Ok(())
    }

    pub(super) fn revive(&mut self, revived: &JobRevived) -> RuleResult {
        let AttemptId { job, attempt } = revived.attempt.unwrap_or_default();
        let logged_job = self
            .jobs
            .get_mut(&job)
            .filter(|known| known.has_ended() && known.attempts.len() == attempt as usize);
        let unfit =
            || Rule::LegalTransitions.broken(format!("job {job} is revived as attempt {attempt}"));
        let logged_job = logged_job.ok_or_else(unfit)?;
        let tasks = revived.tasks.clone().unwrap_or_default();
        let spec = revived.spec.clone();
        let is_same = (&revived.owner, indexes(&tasks.ranges))
            == (&Some(logged_job.owner.clone()), logged_job.tasks.clone());
        require!(
            LegalTransitions,
            is_same && logged_job.spec.requeue(),
            "job {job} is revived as {revived:?}"
        );
        logged_job
            .earlier_specs
            .push(std::mem::replace(&mut logged_job.spec, spec.unwrap_or_default()));
        require!(Erasure, logged_job.lost == [false; 3], "job {job} is revived after an erasure");
        logged_job.dependency = None;
        logged_job.attempts.push(LoggedAttempt { is_revived: true, ..LoggedAttempt::default() });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::{Caller, JobSpec, PartitionConfig, Request, User};

    use super::*;

    const OWNER: u32 = 1001;

    /// Updates a pending job that has 20 minutes, where `short` allows 10 and `long` allows 30.
    fn is_allowed(uid: u32, partitions: &[&str], minutes: u32) -> bool {
        let spec = |minutes| JobSpec {
            partitions: partitions.iter().map(|&name| name.into()).collect(),
            time_limit_minutes: Some(minutes),
            ..JobSpec::default()
        };
        let mut model = LogModel::default();
        for (name, max_time_minutes) in [("short", 10), ("long", 30)] {
            let partition =
                PartitionConfig { name: name.into(), max_time_minutes, ..<_>::default() };
            model.config.partitions.push(partition);
        }
        let attempts = vec![LoggedAttempt::default()];
        model.jobs.insert(1, LoggedJob { spec: spec(20), attempts, ..LoggedJob::default() });
        let caller = Caller { user: Some(User { uid, ..User::default() }), ..Caller::default() };
        let origin = Origin::Request(Request { caller: Some(caller), ..Request::default() });
        let updated = JobUpdated { job: 1, spec: Some(spec(minutes)), ..JobUpdated::default() };
        model.update(&updated, Some(&origin)).is_ok()
    }

    #[test]
    fn an_owner_raises_a_time_limit_only_within_max_time() {
        assert!(is_allowed(OWNER, &["long"], 30));
        assert!(!is_allowed(OWNER, &["long"], 31));
        assert!(is_allowed(OWNER, &["short", "long"], 30));
        assert!(!is_allowed(OWNER, &["short"], 21));
        assert!(is_allowed(OWNER, &["short"], 19));
        assert!(is_allowed(0, &["long"], 31));
    }
}
