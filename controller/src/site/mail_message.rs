//! The text of a mail. It uses Slurm's words, since people sort their mail by them and mailers
//! parse them.

use std::collections::BTreeSet;
use std::time::Duration;

use muster_core::facts::Job;
use muster_core::policy::mail_address::check_address;
use muster_core::state::State;
use muster_proto::v1::{JobState, MailDue, MailType};
use muster_slurm::syntax::{duration, hostlist};
use muster_slurm::units::Time;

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
    /// `job` is the current record of the attempt that the mail names. Returns `None` if there is
    /// no valid address.
    pub fn new(
        state: &State,
        now: Time,
        mail: MailDue,
        job: &Job,
        exits: &ExitSummary,
    ) -> Option<Self> {
        let wording = MailWording { state, now, mail, job, exits };
        let variables = wording.variables().into_iter().map(|(name, text)| (name, plain(&text)));
        Some(Self {
            subject: plain(&wording.subject()),
            address: address(job, &state.config().mail_domain)?,
            variables: variables.collect(),
        })
    }
}

fn address(job: &Job, domain: &str) -> Option<String> {
    let list = if job.spec.mail_user.is_empty() { &job.owner.name } else { &job.spec.mail_user };
    let complete = |name: &str| match name.contains('@') || domain.is_empty() {
        true => name.to_owned(),
        false => format!("{name}@{domain}"),
    };
    let list = Vec::from_iter(list.split_terminator(',').map(complete)).join(",");
    check_address(&list).ok().map(|()| list)
}

fn plain(text: &str) -> String {
    text.replace(char::is_control, "?")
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
        let who = match (self.mail.array, self.task()) {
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
            MailType::Unspecified | MailType::StageOut | MailType::ArrayTasks => "unknown",
        }
    }

    fn is_last(&self) -> bool {
        matches!(self.mail.kind(), MailType::End | MailType::Fail)
    }

    fn task(&self) -> Option<u32> {
        self.job.part.as_ref()?.tasks.only()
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
        let job = self.job;
        let spec = job.whole_spec();
        let owner = &self.job.owner;
        let id = self.mail.array.unwrap_or(job.id().0).to_string();
        let path = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let mut all = vec![
            ("SLURM_CLUSTER_NAME", self.state.config().cluster_name.clone()),
            ("SLURM_JOBID", id.clone()),
            ("SLURM_JOB_ID", id),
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
            ("SLURM_JOB_RESTART_COUNT", job.attempt.number.to_string()),
            ("SLURM_JOB_MAIL_TYPE", self.what().into()),
            ("SLURM_JOB_STATE", self.job_state().into()),
        ];
        all.extend(self.time().map(|(_, name, time)| (name, time)));
        all.extend(job.part.as_ref().map(|part| ("SLURM_ARRAY_JOB_ID", part.array.to_string())));
        all.extend(self.task().map(|task| ("SLURM_ARRAY_TASK_ID", task.to_string())));
        if let Some(run) = job.run() {
            all.push(("SLURM_JOB_NODELIST", hostlist::fold(run.nodes())));
            all.push(("SLURM_JOB_NUM_NODES", run.nodes().count().to_string()));
        }
        if self.is_last() {
            let (code, signal) = exit(job);
            let (least, most) = self.exits.codes();
            let derived = job.run().map_or((0, 0), |run| run.derived_exit());
            let wait_status = |(code, signal): (u32, u32)| (code << 8 | signal).to_string();
            all.extend([
                ("SLURM_JOB_EXIT_CODE", wait_status((code, signal))),
                ("SLURM_JOB_EXIT_CODE2", format!("{code}:{signal}")),
                ("SLURM_JOB_DERIVED_EC", wait_status(derived)),
                ("SLURM_JOB_EXIT_CODE_MIN", least.to_string()),
                ("SLURM_JOB_EXIT_CODE_MAX", most.to_string()),
                ("SLURM_JOB_TERM_SIGNAL_MAX", self.exits.highest_signal.to_string()),
            ]);
        }
        all.retain(|(_, value)| !value.is_empty());
        all
    }
}

fn exit(job: &Job) -> (u32, u32) {
    let outcome = job.end().and_then(|end| end.outcome.as_ref());
    outcome.map_or((0, 0), |outcome| (outcome.exit_code, outcome.signal))
}

fn state_name(state: JobState) -> &'static str {
    state.as_str_name().trim_start_matches("JOB_STATE_")
}
