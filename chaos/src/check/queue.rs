//! The audit's model of how jobs enter the queue and change there.

use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{
    AttemptId, Hold, JobRevived, JobState, JobSubmitted, JobUpdated, TasksSplit, reply,
};

use super::erasure::names;
use super::log::{Attempt, Audit, Story, caller};
use super::order::indexes;
use super::{Rule, Verdict, require};

pub(super) const LIVE: &[JobState] =
    &[JobState::Pending, JobState::Running, JobState::Suspended, JobState::Completing];

impl Audit {
    pub(super) fn submit(&mut self, submitted: &JobSubmitted, origin: Option<&Origin>) -> Verdict {
        let job = submitted.job;
        let Some(Origin::Request(request)) = origin else {
            return Err(Rule::ExactlyOnce.broken(format!("nobody asked for job {job}")));
        };
        let told = request.reply.as_ref().and_then(|reply| reply.result.as_ref());
        let is_told = matches!(told, Some(reply::Result::Submitted(told)) if told.job == job);
        require!(ExactlyOnce, is_told, "the request that made job {job} is answered {told:?}");
        let (owner, spec) = (caller(request), submitted.spec.clone().unwrap_or_default());
        let is_own = submitted.owner.as_ref() == Some(&owner);
        require!(LegalTransitions, is_own, "job {job} is not its submitter's");
        let hold = if spec.hold { Hold::User } else { Hold::None };
        self.throttles.insert(job, submitted.throttle);
        let story = Story {
            request: request.id.clone(),
            owner,
            spec,
            earlier_specs: Vec::new(),
            family: job,
            tasks: indexes(&submitted.tasks),
            dependency: submitted.dependency.clone(),
            secrets: names(submitted.payload.as_ref()),
            lost: [false; 3],
            attempts: vec![Attempt { hold, ..Attempt::default() }],
        };
        self.add(job, story)
    }

    /// So every task of an array is in exactly one job.
    pub(super) fn split(&mut self, split: &TasksSplit) -> Verdict {
        let (from, tasks) = (split.from, indexes(&split.tasks));
        let hold = self.latest(from, &[JobState::Pending], "is split")?.hold;
        let story = self.story(from);
        let is_part = !tasks.is_empty() && tasks.is_subset(&story.tasks) && tasks != story.tasks;
        require!(ExactlyOnce, is_part, "job {from} has {:?}, and loses {tasks:?}", story.tasks);
        story.tasks.retain(|task| !tasks.contains(task));
        let is_known_to_others = story.has_begun();
        let attempts = vec![Attempt { hold, is_revived: is_known_to_others, ..Attempt::default() }];
        let offshoot = Story { tasks, attempts, ..story.clone() };
        self.add(split.job, offshoot)
    }

    fn add(&mut self, job: u64, story: Story) -> Verdict {
        let is_new = self.jobs.last_key_value().is_none_or(|(&last, _)| last < job);
        require!(ExactlyOnce, is_new, "job id {job} is not the highest so far");
        self.families.entry(story.family).or_default().push(job);
        self.jobs.insert(job, story);
        Ok(())
    }

    pub(super) fn update(&mut self, updated: &JobUpdated, origin: Option<&Origin>) -> Verdict {
        let job = updated.job;
        let has_started = self.latest(job, LIVE, "is updated")?.allocation.is_some();
        let mut spec = updated.spec.clone().unwrap_or_else(|| self.story(job).spec.clone());
        if let Some(sized) = updated.sizing {
            let asked = spec.resources.get_or_insert_default();
            (asked.memory, asked.cpus_per_task) = (sized.memory, sized.cpus_per_task);
            (asked.min_cpus_per_node, asked.cpus_per_gpu) =
                (sized.min_cpus_per_node, sized.cpus_per_gpu);
            spec.time_limit_minutes = sized.time_limit_minutes;
        }
        let is_administrator =
            matches!(origin, Some(Origin::Request(it)) if self.may(caller(it).uid, None));
        let story = self.story(job);
        let is_default = spec.asked.is_some_and(|asked| asked.time_limit_minutes.is_none());
        let is_longer = !is_default && spec.time_limit_minutes > story.spec.time_limit_minutes;
        require!(
            Authority,
            !is_longer || is_administrator,
            "job {job} is given more time by its owner"
        );
        let is_moved =
            (&spec.resources, &spec.partitions) != (&story.spec.resources, &story.spec.partitions);
        require!(LegalTransitions, !(has_started && is_moved), "job {job} is reshaped as it runs");
        story.earlier_specs.push(std::mem::replace(&mut story.spec, spec));
        story.dependency = updated.dependency.clone().or(story.dependency.take());
        Ok(())
    }

    pub(super) fn revive(&mut self, revived: &JobRevived) -> Verdict {
        let AttemptId { job, attempt } = revived.attempt.unwrap_or_default();
        let story = self
            .jobs
            .get_mut(&job)
            .filter(|it| it.has_ended() && it.attempts.len() == attempt as usize);
        let unfit =
            || Rule::LegalTransitions.broken(format!("job {job} is revived as attempt {attempt}"));
        let story = story.ok_or_else(unfit)?;
        let (tasks, spec) = (revived.tasks.clone().unwrap_or_default(), revived.spec.clone());
        let is_same = (&revived.owner, indexes(&tasks.ranges))
            == (&Some(story.owner.clone()), story.tasks.clone());
        require!(
            LegalTransitions,
            is_same && story.spec.requeue(),
            "job {job} is revived as {revived:?}"
        );
        story.earlier_specs.push(std::mem::replace(&mut story.spec, spec.unwrap_or_default()));
        require!(Erasure, story.lost == [false; 3], "job {job} is revived after an erasure");
        story.dependency = None;
        story.attempts.push(Attempt { is_revived: true, ..Attempt::default() });
        Ok(())
    }

    /// Of a job that is known to be there.
    pub(super) fn story(&mut self, job: u64) -> &mut Story {
        self.jobs.get_mut(&job).expect("the job has an attempt")
    }

    /// A job's last attempt, which must be in one of the states `from`.
    pub(super) fn latest(
        &mut self,
        job: u64,
        from: &[JobState],
        happens: &str,
    ) -> Verdict<&mut Attempt> {
        let attempt = self.jobs.get(&job).map_or(0, |story| story.attempts.len() as u32 - 1);
        self.attempt(Some(AttemptId { job, attempt }), from, happens)
    }
}
