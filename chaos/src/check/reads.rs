//! Checks the answer to a query. Each job must be shown at least as far on as the log had it when the
//! query was sent, and no further than the log has it now. The queue and accounting therefore agree.

use std::collections::BTreeMap;

use muster_proto::v1::event::Kind;
use muster_proto::v1::payload::Part;
use muster_proto::v1::query::Subject;
use muster_proto::v1::refusal::Code;
use muster_proto::v1::{Answer, EventsQuery, JobFilter, JobSpec, JobState, JobView, StepView};
use muster_slurm::brief::brief;

use super::checker::ClusterChecker;
use super::log::{LoggedJob, LoggedStep};
use super::texts::{is_shown_as, restore_address};
use super::tree::{check_checkpoint, check_receipt};
use super::{RuleResult, require};

/// An attempt's number and its stage. A job's progress never decreases.
type AttemptProgress = (usize, u8);

fn stage(state: JobState) -> u8 {
    match state {
        JobState::Pending | JobState::SpecialExit => 0,
        JobState::Configuring | JobState::Running | JobState::Suspended => 1,
        JobState::Completing => 2,
        _ => 3,
    }
}

fn progress(logged_job: &LoggedJob) -> AttemptProgress {
    (logged_job.attempts.len() - 1, stage(logged_job.state()))
}

/// A query that has been sent, with the state of the log at that time. Only the `ids`, `components` and
/// `uids` of a filter are modelled.
pub struct PendingQuery {
    uid: u32,
    subject: Subject,
    before: BTreeMap<u64, AttemptProgress>,
    /// The revision of the accounts when the query was sent.
    revision: u64,
    /// The length of the log when the query was sent.
    entries: u64,
}

impl PendingQuery {
    pub fn new(checker: &ClusterChecker, uid: u32, subject: Subject) -> Self {
        let before =
            checker.audit.jobs.iter().map(|(&id, logged_job)| (id, progress(logged_job))).collect();
        Self {
            uid,
            subject,
            before,
            revision: checker.audit.accounts.revision,
            entries: checker.entries(),
        }
    }

    pub fn judge(&self, checker: &ClusterChecker, answer: &Answer) -> RuleResult {
        let may_be_refused = matches!(
            self.subject,
            Subject::Payload(_)
                | Subject::Trial(_)
                | Subject::Rehearsal(_)
                | Subject::Why(_)
                | Subject::Receipt(_)
                | Subject::Undo(_)
                | Subject::StepCommands(_)
                | Subject::IssueToken(_)
                | Subject::CheckToken(_)
                | Subject::Hosts(muster_proto::v1::HostsQuery { tokens: true })
        );
        if let Some(refusal) = &answer.refused
            && !may_be_refused
        {
            require!(Reads, refusal.code() == Code::Busy, "a query is refused: {refusal:?}");
            return Ok(());
        }
        match &self.subject {
            Subject::Queue(query) => {
                let filter = query.filter.clone().unwrap_or_default();
                let ended_too = query.recently_ended && !filter.ids.is_empty();
                self.check_jobs(checker, answer, &filter, ended_too, false)
            }
            Subject::History(query) => {
                let filter = query.filter.clone().unwrap_or_default();
                self.check_jobs(checker, answer, &filter, true, query.every_attempt)
            }
            Subject::Watch(query) if answer.is_still_busy => {
                let is_bare = query.room_for.is_some() && answer.jobs.is_empty();
                require!(Reads, is_bare, "{query:?} is answered {answer:?}");
                Ok(())
            }
            Subject::Watch(query) => {
                let filter = JobFilter { ids: vec![query.job], ..JobFilter::default() };
                self.check_jobs(checker, answer, &filter, true, false)
            }
            Subject::Trial(_) => {
                let start =
                    answer.jobs.first().and_then(|job| job.forecast.as_ref()).map(|it| it.start_ms);
                let is_sound = answer.refused.is_some() || start >= Some(answer.now_ms);
                require!(Reads, is_sound, "a trial is answered {answer:?}");
                Ok(())
            }
            Subject::Rehearsal(query) => {
                let replies = answer.rehearsal.as_ref().map(|it| it.replies.len());
                let is_sound = answer.refused.is_some() || replies == Some(query.commands.len());
                require!(Reads, is_sound, "a rehearsal is answered {answer:?}");
                Ok(())
            }
            Subject::Directory(_) => {
                let revision = answer.directory.as_ref().map(|directory| directory.revision);
                let first = self.revision;
                let last = checker.audit.accounts.revision;
                let is_between = revision.is_some_and(|it| (first..=last).contains(&it));
                require!(
                    Reads,
                    is_between,
                    "the directory is at {revision:?}, not {first} to {last}"
                );
                Ok(())
            }
            Subject::Usage(_) => self.check_usage(checker, answer),
            Subject::Goodput(query) => checker.audit.check_goodput(*query, answer),
            Subject::Periods(_) => checker.check_periods(answer),
            // `ClusterChecker::stated` judges the statement.
            Subject::Statement(_) => Ok(()),
            Subject::Suspects(_) => {
                let mut suspects = answer.suspects.iter().flat_map(|report| &report.suspects);
                require!(
                    Reads,
                    suspects.all(|it| it.users > 1),
                    "one user makes a suspect: {answer:?}"
                );
                Ok(())
            }
            Subject::Diagnostics(_) => {
                let started = answer.diagnostics.as_ref().map(|it| it.backfilled <= it.started);
                require!(
                    Reads,
                    started == Some(true),
                    "the diagnostics are {:?}",
                    answer.diagnostics
                );
                Ok(())
            }
            Subject::Events(query) => self.check_events(checker, query, answer),
            Subject::Head(_) => {
                let head = answer.head.clone().unwrap_or_default();
                let hash = checker
                    .positions
                    .get(head.index as usize)
                    .map(|it| blake3::Hash::from(it.hash));
                let is_true = hash.is_some_and(|hash| hash.to_string() == head.hash);
                require!(Reads, is_true && head.index + 1 >= self.entries, "the head is {head:?}");
                Ok(())
            }
            Subject::Checkpoint(_) => check_checkpoint(checker, self.entries, answer),
            Subject::Receipt(query) => self.check_receipt(checker, query.job, answer),
            Subject::Why(id) => {
                let Some(job) = answer.jobs.first() else {
                    require!(Reads, !self.before.contains_key(id), "job {id} has no explanation");
                    return Ok(());
                };
                let has_cause = answer.explanation.as_ref().is_some_and(|it| !it.causes.is_empty());
                require!(
                    Reads,
                    has_cause == (stage(job.state()) == 0),
                    "job {id} is explained as {answer:?}"
                );
                check_view(checker, job, false)
            }
            Subject::StepCommands(job) => {
                let steps = checker.audit.jobs.get(job).into_iter().flat_map(|it| &it.attempts);
                let started = Vec::from_iter(steps.flat_map(|attempt| attempt.steps.keys()));
                let is_sound = answer.step_commands.keys().all(|step| started.contains(&step));
                require!(
                    Reads,
                    is_sound,
                    "job {job} has the step commands {:?}",
                    answer.step_commands
                );
                Ok(())
            }
            Subject::IssueToken(_) => {
                require!(
                    Reads,
                    answer.refused.is_some() == answer.token.is_empty(),
                    "a token is answered {answer:?}"
                );
                Ok(())
            }
            Subject::CheckToken(_) => {
                require!(
                    Authority,
                    answer.refused.is_some(),
                    "a made-up token stands for {}",
                    answer.token_user
                );
                Ok(())
            }
            Subject::Hosts(query) => {
                let may = !query.tokens || checker.audit.may(self.uid, None);
                require!(Authority, may || answer.refused.is_some(), "{} lists tokens", self.uid);
                let has_nodes = answer.hosts.iter().any(|host| host.node == "n1");
                require!(Reads, has_nodes != query.tokens, "the hosts are {:?}", answer.hosts);
                Ok(())
            }
            Subject::Crontab(_) => {
                let own = format!("# of {}\n", self.uid);
                let is_own =
                    answer.crontab.as_ref().is_none_or(|text| text.starts_with(own.as_bytes()));
                require!(Authority, is_own, "user {} is shown {:?}", self.uid, answer.crontab);
                Ok(())
            }
            Subject::Undo(_) => {
                let has_steps = answer.undo.as_ref().is_some_and(|plan| !plan.steps.is_empty());
                require!(Reads, has_steps == answer.refused.is_none(), "the plan is {answer:?}");
                Ok(())
            }
            Subject::Cluster(_) => self.check_nodes(checker, answer),
            Subject::Payload(job) => self.check_payload(checker, *job, answer),
        }
    }

    fn check_receipt(&self, checker: &ClusterChecker, job: u64, answer: &Answer) -> RuleResult {
        let before = self.before.get(&job);
        if let Some(refusal) = &answer.refused {
            let is_due = before.is_some() && refusal.code() != Code::Busy;
            require!(Reads, !is_due, "job {job} has no receipt: {refusal:?}");
            return Ok(());
        }
        let (attempt, state) = check_receipt(checker, job, answer)?;
        let shown = (attempt, stage(JobState::from_str_name(&state).unwrap_or_default()));
        // A record does not say that its job was told to stop.
        let before = before.map(|&(attempt, stage)| (attempt, if stage == 2 { 1 } else { stage }));
        require!(Reads, before <= Some(shown), "job {job} is proven at {shown:?}, from {before:?}");
        Ok(())
    }

    fn check_jobs(
        &self,
        checker: &ClusterChecker,
        answer: &Answer,
        filter: &JobFilter,
        ended_too: bool,
        every_attempt: bool,
    ) -> RuleResult {
        let is_brief = matches!(&self.subject, Subject::Queue(query) if query.brief);
        let mut shown = BTreeMap::<u64, Vec<AttemptProgress>>::new();
        for view in answer.jobs.iter().filter(|view| !view.imported) {
            check_view(checker, view, is_brief)?;
            shown.entry(view.id).or_default().push((view.attempt as usize, stage(view.state())));
        }
        for (id, logged_job) in &checker.audit.jobs {
            let views = shown.remove(id).unwrap_or_default();
            let before = self.before.get(id);
            let component = logged_job.spec.component;
            let whole = component.map_or(logged_job.family, |it| it.first);
            let by_whole =
                !matches!(self.subject, Subject::Watch(_)) && filter.ids.contains(&whole);
            let by_place = filter.components.iter().any(|named| {
                component.is_some_and(|it| (it.first, it.offset) == (named.first, named.offset))
            });
            let names_none = filter.ids.is_empty() && filter.components.is_empty();
            let matches = (names_none || filter.ids.contains(id) || by_whole || by_place)
                && (filter.uids.is_empty() || filter.uids.contains(&logged_job.owner.uid));
            let Some(last) = views.last() else {
                let since = before.map_or(0, |(attempt, _)| attempt + 1);
                let was_away = logged_job.has_ended()
                    || logged_job.attempts[since..].iter().any(|it| it.is_revived);
                let is_due = matches && before.is_some() && (ended_too || !was_away);
                require!(Reads, !is_due, "job {id} is missing from {:?}", self.subject);
                continue;
            };
            require!(Reads, matches, "job {id} does not match {filter:?}");
            require!(Reads, before <= Some(last), "job {id} is shown at {last:?}, from {before:?}");
            let due = if every_attempt { last.0 + 1 } else { 1 };
            require!(Reads, views.len() == due, "job {id} is shown as {views:?}");
        }
        Ok(())
    }

    /// Each node must show at least the CPUs and GPUs of the jobs that ran throughout, and at most
    /// those of the jobs that ran at any time during the query.
    fn check_nodes(&self, checker: &ClusterChecker, answer: &Answer) -> RuleResult {
        let mut least = BTreeMap::new();
        let mut most = BTreeMap::new();
        for (id, logged_job) in &checker.audit.jobs {
            let before = self.before.get(id).copied().unwrap_or_default();
            for (number, attempt) in logged_job.attempts.iter().enumerate() {
                let throughout =
                    before > (number, 0) && attempt.end.is_none() && !attempt.was_suspended();
                let at_all = before < (number, stage(JobState::Completed));
                for share in attempt.allocations().take(1).flat_map(|first| &first.shares) {
                    let throughout = throughout && !attempt.has_lost(&share.node);
                    for (sums, counts) in [(&mut least, throughout), (&mut most, at_all)] {
                        let sum: &mut [usize; 2] = sums.entry(&share.node).or_default();
                        if counts {
                            let cpus = share.cpus.len() + share.system_cpus.len();
                            *sum = [sum[0] + cpus, sum[1] + share.gpus.len()];
                        }
                    }
                }
            }
        }
        for node in &answer.nodes {
            let [least, most] = [&least, &most].map(|it| it.get(&node.name).unwrap_or(&[0; 2]));
            let shown = [node.allocated_cpus as usize, node.allocated_gpus.len()];
            let is_between = (0..2).all(|unit| (least[unit]..=most[unit]).contains(&shown[unit]));
            let name = &node.name;
            require!(Reads, is_between, "{name} shows {shown:?} in use, not {least:?} to {most:?}");
        }
        Ok(())
    }

    /// Checks a usage report for all time. Each user must have at least the usage of the attempts that
    /// had ended before the query. If no job was live, the only other usage is that of reservations.
    fn check_usage(&self, checker: &ClusterChecker, answer: &Answer) -> RuleResult {
        let mut due = BTreeMap::<_, u64>::new();
        let mut was_quiet = true;
        for (id, logged_job) in &checker.audit.jobs {
            for (number, attempt) in logged_job.attempts.iter().enumerate() {
                let had_ended = self.before.get(id) >= Some(&(number, stage(JobState::Completed)));
                was_quiet &= had_ended;
                *due.entry((&logged_job.spec.account, &logged_job.owner.name)).or_default() +=
                    if had_ended { attempt.cpu_seconds() } else { 0 };
            }
        }
        let users = answer.usage.iter().flat_map(|usage| &usage.users);
        let shown = BTreeMap::from_iter(users.map(|usage| {
            ((&usage.account, &usage.user), usage.used.get("cpu").copied().unwrap_or(0))
        }));
        for (user, due) in due {
            let shown = shown.get(&user).copied().unwrap_or(0);
            let most = due + checker.audit.cpu_seconds_reserved_for(user.1);
            require!(
                Reads,
                shown >= due && (shown <= most || !was_quiet),
                "{user:?} is reported with {shown} CPU seconds, not {due}"
            );
        }
        Ok(())
    }

    /// An administrator's page must have every event between its ends. Another user's page may leave
    /// events out, but not add any.
    fn check_events(
        &self,
        checker: &ClusterChecker,
        query: &EventsQuery,
        answer: &Answer,
    ) -> RuleResult {
        let page = answer.page.clone().unwrap_or_default();
        let ends = (query.from_index, query.from_ordinal)..(page.next_index, page.next_ordinal);
        let due = Vec::from_iter(
            checker.events.iter().filter(|(place, _)| ends.contains(place)).cloned(),
        );
        let shown =
            page.events.into_iter().flat_map(|it| Some(((it.index, it.ordinal), it.event?.kind?)));
        let shown = Vec::from_iter(shown);
        let agree = |due: &((u64, u32), Kind), shown: &((u64, u32), Kind)| {
            due.0 == shown.0 && is_shown_as(&checker.audit, &due.1, &shown.1)
        };
        let is_true = match checker.audit.may(self.uid, None) {
            true => due.len() == shown.len() && due.iter().zip(&shown).all(|(a, b)| agree(a, b)),
            false => shown.iter().all(|shown| due.iter().any(|due| agree(due, shown))),
        };
        require!(Reads, is_true, "the events in {ends:?} are given as {shown:?}");
        require!(Reads, page.last_index + 1 >= self.entries, "the log ends at {}", page.last_index);
        Ok(())
    }

    fn check_payload(&self, checker: &ClusterChecker, job: u64, answer: &Answer) -> RuleResult {
        let uid = self.uid;
        let logged_job = checker.audit.jobs.get(&job);
        let may =
            logged_job.is_some_and(|logged_job| checker.audit.may(uid, Some(logged_job.owner.uid)));
        if let Some(payload) = &answer.payload {
            require!(Authority, may, "user {uid} reads the script of job {job}");
            let Some(logged_job) = logged_job else { return Ok(()) };
            let mut due =
                checker.payloads.get(&logged_job.submission()).cloned().unwrap_or_default();
            let is_lost = |part: Part| answer.erased().any(|it| it == part);
            let lost = [Part::Script, Part::Environment, Part::Invocation].map(is_lost);
            let was_erased =
                lost.iter().zip(logged_job.lost).all(|(shown, logged)| logged || !shown);
            require!(Erasure, was_erased, "job {job} lacks {:?}", answer.erased);
            due.script.truncate(if lost[0] { 0 } else { usize::MAX });
            due.environment = due.environment.filter(|_| !lost[1]);
            due.invocation = due.invocation.filter(|_| !lost[2]);
            require!(Reads, due == *payload, "job {job} has another script");
            let is_noted =
                uid == logged_job.owner.uid || checker.audit.readings.contains(&(uid, job));
            require!(
                Authority,
                is_noted || lost == [true; 3],
                "user {uid} reads job {job} unlogged"
            );
        } else {
            let is_due = may && self.before.contains_key(&job);
            require!(Reads, !is_due, "the script of job {job} is refused: {:?}", answer.refused);
        }
        Ok(())
    }
}

fn check_view(checker: &ClusterChecker, view: &JobView, is_brief: bool) -> RuleResult {
    let logged_job = checker.audit.jobs.get(&view.id);
    let logged = logged_job.and_then(|logged_job| logged_job.attempts.get(view.attempt as usize));
    let agrees = logged_job.zip(logged).is_some_and(|(logged_job, logged)| {
        let has_ended = view.end_ms.is_some();
        let is_shown = |spec: &JobSpec| {
            let mut spec = if is_brief { brief(spec) } else { spec.clone() };
            restore_address(&checker.audit, &mut spec, view.spec.as_ref());
            let mut remarks = logged_job.remarks.iter().filter(|_| has_ended);
            view.spec.as_ref() == Some(&spec)
                || remarks.any(|remarks| {
                    spec.extra = remarks.extra.clone().unwrap_or(spec.extra.clone());
                    spec.admin_comment =
                        remarks.admin_comment.clone().unwrap_or(spec.admin_comment.clone());
                    view.spec.as_ref() == Some(&spec)
                })
        };
        logged_job.earlier_specs.iter().chain([&logged_job.spec]).any(is_shown)
            && (!view.credited || logged.is_credited)
            && view.owner.as_ref() == Some(&logged_job.owner)
            && stage(view.state()) <= stage(logged.state())
            && (stage(view.state()) == 0
                || view.allocation.as_ref() == logged.allocations().nth(view.losses.len()))
            && has_ended == (stage(view.state()) == stage(JobState::Completed))
            && (!has_ended || view.state() == logged.state())
            && view
                .steps
                .iter()
                .all(|shown| logged.steps.get(&shown.id).is_some_and(|step| shows(shown, step)))
            && (!has_ended || view.outcome.as_ref() == logged.outcome())
    });
    require!(Reads, agrees, "a query shows {view:?}, and the log has {logged:?}");
    Ok(())
}

fn shows(view: &StepView, step: &LoggedStep) -> bool {
    let is_named = view.spec.as_ref().is_some_and(|spec| spec.name == step.spec.name);
    let has_its_end = step
        .end
        .as_ref()
        .is_some_and(|end| (end.state, &end.outcome) == (view.state, &view.outcome));
    is_named && (view.state() == JobState::Running || has_its_end)
}

/// Checks that a query gets the same answer when it is repeated as of its own moment. Pending reasons
/// and forecasts may differ, since they come from heartbeats and plans.
/// A mail address that has been erased since is gone from the past too.
pub fn check_repeated_query(checker: &ClusterChecker, then: &Answer, again: &Answer) -> RuleResult {
    let plain = |job: &JobView| {
        let mut job = JobView { reason: String::new(), forecast: None, ..job.clone() };
        let is_erased =
            |spec: &&mut JobSpec| checker.audit.erased.contains_key(&spec.mail_attachment);
        if let Some(spec) = job.spec.as_mut().filter(is_erased) {
            spec.mail_attachment.clear();
            spec.mail_user = super::MAIL_USER.into();
        }
        job
    };
    let logged = |answer: &Answer| Answer {
        jobs: answer.jobs.iter().map(plain).collect(),
        ..answer.clone()
    };
    require!(Reads, logged(then) == logged(again), "{then:?} is recalled as {again:?}");
    Ok(())
}
