//! Checks the programs that are due, the jobs that wait for them or for nodes, and crontabs.

use muster_proto::v1::node_power::Phase;
use muster_proto::v1::{AttemptId, CrontabSet, JobState, ProgramDue, ProgramEnded, ProgramKind};

use super::model::LogModel;
use crate::check::{Rule, RuleResult, require};

impl LogModel {
    pub(super) fn add_program(&mut self, due: &ProgramDue) -> RuleResult {
        self.last_program += 1;
        require!(Programs, due.serial == self.last_program, "{due:?} is out of turn");
        self.programs.insert(due.serial, due.clone());
        Ok(())
    }

    pub(super) fn end_program(&mut self, ended: &ProgramEnded) -> RuleResult {
        let due = self.programs.remove(&ended.serial).filter(|due| due.kind == ended.kind);
        let due = due.ok_or_else(|| Rule::Programs.broken(format!("{ended:?} was not due")))?;
        if due.kind() == ProgramKind::Prolog && ended.failure.is_empty() {
            let AttemptId { job, attempt } = due.attempt.unwrap_or_default();
            let setup = &mut self.logged_job(job).attempts[attempt as usize].setup;
            setup.iter_mut().for_each(|setup| setup.awaits_prolog = false);
        }
        Ok(())
    }

    pub(super) fn make_ready(&mut self, id: AttemptId) -> RuleResult {
        let now = self.time_ms;
        let attempt = self.attempt(Some(id), &[JobState::Running], "is ready")?;
        let setup = attempt.setup.take();
        require!(
            Programs,
            setup.is_some_and(|it| !it.awaits_prolog),
            "{id:?} is ready after {setup:?}"
        );
        if setup.is_some_and(|setup| setup.boots) {
            attempt.started_ms = now;
        }
        for node in Vec::from_iter(attempt.nodes().map(String::from)) {
            require!(Power, self.power.phase(&node) == Phase::On, "{id:?} is ready before {node}");
        }
        Ok(())
    }

    pub(super) fn set_crontab(&mut self, set: &CrontabSet) -> RuleResult {
        let uid = set.owner.as_ref().map_or(0, |owner| owner.uid);
        let jobs =
            Vec::from_iter(set.crontab.iter().flat_map(|it| &it.entries).map(|entry| entry.job));
        let is_own =
            |id| self.jobs.get(id).is_some_and(|job| job.owner.uid == uid && !job.has_ended());
        require!(Authority, jobs.iter().all(is_own), "user {uid} puts {jobs:?} in a crontab");
        match set.crontab {
            Some(_) => self.crontabs.insert(uid, jobs),
            None => self.crontabs.remove(&uid),
        };
        Ok(())
    }
}
