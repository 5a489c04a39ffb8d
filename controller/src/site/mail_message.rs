//! The text of a mail. It uses Slurm's words, since people sort their mail by them and mailers
//! parse them.

use std::collections::BTreeSet;
use std::time::Duration;

use muster_core::facts::Job;
use muster_core::policy::mail_address::check_address;
use muster_core::state::State;
use muster_proto::v1::{JobState, MailDue, MailType};
use muster_slurm::syntax::duration;
use muster_slurm::units::Time;

use super::job_variables::{self, exit, plain, state_name, task};

/// The arguments and environment for `MailProg`. No part holds a control character.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MailMessage {
    pub subject: String,
    pub address: String,
    pub variables: Vec<(&'static str, String)>,
}

/// How the jobs that one mail covers have ended.
#[derive(Default)]
pub struct ExitSummary {
    states: BTreeSet<JobState>,
    codes: BTreeSet<u32>,
    highest_signal: u32,
}

impl ExitSummary {
    /// An attempt that was requeued does not count.
    pub fn add(&mut self, job: &Job) {
        if let Some(end) = job.end().filter(|end| !end.requeued) {
            let (code, signal) = exit(job);
            self.states.insert(end.state);
            self.codes.insert(code);
            self.highest_signal = self.highest_signal.max(signal);
        }
    }

    fn state(&self) -> &'static str {
        let only = self.states.first().filter(|_| self.states.len() == 1);
        only.map_or("Mixed", |state| state_name(*state))
    }

    fn codes(&self) -> (u32, u32) {
        (*self.codes.first().unwrap_or(&0), *self.codes.last().unwrap_or(&0))
    }
}

impl MailMessage {
    /// `job` is the current record of the attempt that the mail names, and `mail_user` is empty
    /// for mail to its owner. Returns `None` if there is no valid address.
    pub fn new(
        state: &State,
        now: Time,
        mail: MailDue,
        job: &Job,
        mail_user: &str,
        exits: &ExitSummary,
    ) -> Option<Self> {
        let wording = MailWording { state, now, mail, job, exits };
        let variables = wording.variables().into_iter().map(|(name, text)| (name, plain(&text)));
        Some(Self {
            subject: plain(&wording.subject()),
            address: address(job, mail_user, &state.config().mail_domain)?,
            variables: variables.collect(),
        })
    }
}

fn address(job: &Job, mail_user: &str, domain: &str) -> Option<String> {
    let list = if mail_user.is_empty() { &job.owner.name } else { mail_user };
    let complete = |name: &str| match name.contains('@') || domain.is_empty() {
        true => name.to_owned(),
        false => format!("{name}@{domain}"),
    };
    let list = Vec::from_iter(list.split_terminator(',').map(complete)).join(",");
    check_address(&list).ok().map(|()| list)
}

struct MailWording<'a> {
    state: &'a State,
    now: Time,
    mail: MailDue,
    job: &'a Job,
    exits: &'a ExitSummary,
}

impl MailWording<'_> {
    fn subject(&self) -> String {
        let id = self.job.id();
        let name = self.job.labels.name();
        let what = self.what();
        let who = match (self.mail.array, task(self.job)) {
            (Some(array), _) => format!("Array Summary Job_id={array}_* ({array})"),
            (None, Some(task)) => {
                format!("Array Task Job_id={}_{task} ({id})", self.job.submitted_id())
            }
            (None, None) => format!("Job_id={id}"),
        };
        let time = self.time().map(|(words, _, time)| format!(", {words} {time}"));
        let state = self.exits.state();
        let (least, most) = self.exits.codes();
        let result = match (self.mail.array, self.exits.highest_signal) {
            _ if !self.is_last() => String::new(),
            (None, _) => format!(", {state}, ExitCode {most}"),
            (Some(_), 0) => format!(", {state}, ExitCode [{least}-{most}]"),
            (Some(_), signal) => format!(", {state}, MaxSignal [{signal}]"),
        };
        format!("Slurm {who} Name={name} {what}{}{result}", time.unwrap_or_default())
    }

    fn what(&self) -> &'static str {
        match self.mail.kind() {
            MailType::InvalidDepend => "Invalid dependency",
            MailType::Begin => "Began",
            MailType::End => "Ended",
            MailType::Fail => "Failed",
            MailType::Requeue => "Requeued",
            MailType::TimeLimit => "Reached time limit",
            MailType::TimeLimit90 => "Reached 90% of time limit",
            MailType::TimeLimit80 => "Reached 80% of time limit",
            MailType::TimeLimit50 => "Reached 50% of time limit",
            MailType::IdleGpus => "GPUs are idle",
            MailType::Unspecified | MailType::StageOut | MailType::ArrayTasks => "unknown",
        }
    }

    fn is_last(&self) -> bool {
        matches!(self.mail.kind(), MailType::End | MailType::Fail)
    }

    /// The time that the mail reports: its label in the subject, its variable's name, and its
    /// value.
    fn time(&self) -> Option<(&'static str, &'static str, String)> {
        let job = self.job;
        let end = self.job.end().map_or(self.now, |end| end.at);
        let text = |time: Option<Duration>| duration::padded(time.unwrap_or_default().as_secs());
        match self.mail.kind() {
            _ if self.mail.array.is_some() => None,
            MailType::InvalidDepend => None,
            MailType::Begin => {
                let queued = job.run().map(|run| run.started.since(job.submitted));
                Some(("Queued time", "SLURM_JOB_QUEUED_TIME", text(queued)))
            }
            _ => {
                let ran = job.run().map(|run| (end - run.suspension.total(end)).since(run.started));
                Some(("Run time", "SLURM_JOB_RUN_TIME", text(ran)))
            }
        }
    }

    /// The job's state at the moment that the mail fell due.
    fn job_state(&self) -> &'static str {
        match self.mail.kind() {
            _ if self.is_last() => self.exits.state(),
            MailType::InvalidDepend | MailType::Requeue => state_name(JobState::Pending),
            MailType::TimeLimit => state_name(JobState::Timeout),
            _ => state_name(JobState::Running),
        }
    }

    fn variables(&self) -> Vec<(&'static str, String)> {
        let id = self.mail.array.unwrap_or(self.job.id().0).to_string();
        let mut all = job_variables::common(self.state, self.job);
        all.extend([
            ("SLURM_JOBID", id.clone()),
            ("SLURM_JOB_ID", id),
            ("SLURM_JOB_MAIL_TYPE", self.what().into()),
            ("SLURM_JOB_STATE", self.job_state().into()),
        ]);
        all.extend(self.time().map(|(_, name, time)| (name, time)));
        if self.is_last() {
            let (least, most) = self.exits.codes();
            all.extend(job_variables::of_exit(self.job));
            all.extend([
                ("SLURM_JOB_EXIT_CODE_MIN", least.to_string()),
                ("SLURM_JOB_EXIT_CODE_MAX", most.to_string()),
                ("SLURM_JOB_TERM_SIGNAL_MAX", self.exits.highest_signal.to_string()),
            ]);
        }
        all.retain(|(_, value)| !value.is_empty());
        all
    }
}
