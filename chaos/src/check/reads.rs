//! Judges the answer to a query. It must show each job no less far on than the log had it when the
//! query was sent, and no further than the log has it now. So the queue and accounting agree.

use std::collections::BTreeMap;

use muster_proto::v1::payload::Part;
use muster_proto::v1::query::Subject;
use muster_proto::v1::refusal::Code;
use muster_proto::v1::{Answer, EventsQuery, JobFilter, JobState, JobView, StepView};

use super::log::Story;
use super::steps::Step;
use super::witness::Witness;
use super::{Verdict, require};

/// An attempt's number and its stage. It never falls.
type Progress = (usize, u8);

fn stage(state: JobState) -> u8 {
    match state {
        JobState::Pending | JobState::SpecialExit => 0,
        JobState::Running | JobState::Suspended => 1,
        JobState::Completing => 2,
        _ => 3,
    }
}

fn progress(story: &Story) -> Progress {
    (story.attempts.len() - 1, stage(story.state()))
}

/// A query on its way. Of a filter, only `ids` and `uids` are understood.
pub struct Question {
    uid: u32,
    subject: Subject,
    before: BTreeMap<u64, Progress>,
    /// Of the directory.
    revision: u64,
    /// Of the log.
    entries: u64,
}

impl Question {
    pub fn new(witness: &Witness, uid: u32, subject: Subject) -> Self {
        let before = witness.audit.jobs.iter().map(|(&id, story)| (id, progress(story))).collect();
        Self {
            uid,
            subject,
            before,
            revision: witness.audit.accounts.revision,
            entries: witness.entries(),
        }
    }

    pub fn judge(&self, witness: &Witness, answer: &Answer) -> Verdict {
        if let (Some(refusal), false) = (
            &answer.refused,
            matches!(self.subject, Subject::Payload(_) | Subject::Trial(_) | Subject::Why(_)),
        ) {
            require!(Reads, refusal.code() == Code::Busy, "a query is refused: {refusal:?}");
            return Ok(());
        }
        match &self.subject {
            Subject::Queue(query) => {
                let filter = query.filter.clone().unwrap_or_default();
                let ended_too = query.recently_ended && !filter.ids.is_empty();
                self.judge_jobs(witness, answer, &filter, ended_too, false)
            }
            Subject::History(query) => {
                let filter = query.filter.clone().unwrap_or_default();
                self.judge_jobs(witness, answer, &filter, true, query.every_attempt)
            }
            Subject::Watch(query) if answer.is_still_busy => {
                let is_bare = query.room_for.is_some() && answer.jobs.is_empty();
                require!(Reads, is_bare, "{query:?} is answered {answer:?}");
                Ok(())
            }
            Subject::Watch(query) => {
                let filter = JobFilter { ids: vec![query.job], ..JobFilter::default() };
                self.judge_jobs(witness, answer, &filter, true, false)
            }
            Subject::Trial(_) => {
                let start =
                    answer.jobs.first().and_then(|job| job.forecast.as_ref()).map(|it| it.start_ms);
                let is_sound = answer.refused.is_some() || start >= Some(answer.now_ms);
                require!(Reads, is_sound, "a trial is answered {answer:?}");
                Ok(())
            }
            Subject::Directory(_) => {
                let revision = answer.directory.as_ref().map(|directory| directory.revision);
                let (first, last) = (self.revision, witness.audit.accounts.revision);
                let is_between = revision.is_some_and(|it| (first..=last).contains(&it));
                require!(
                    Reads,
                    is_between,
                    "the directory is at {revision:?}, not {first} to {last}"
                );
                Ok(())
            }
            Subject::Usage(_) => self.judge_usage(witness, answer),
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
            Subject::Events(query) => self.judge_events(witness, query, answer),
            Subject::Head(_) => {
                let head = answer.head.clone().unwrap_or_default();
                let hash = witness
                    .positions
                    .get(head.index as usize)
                    .map(|it| blake3::Hash::from(it.hash));
                let is_true = hash.is_some_and(|hash| hash.to_string() == head.hash);
                require!(Reads, is_true && head.index + 1 >= self.entries, "the head is {head:?}");
                Ok(())
            }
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
                judge_view(witness, job)
            }
            Subject::Cluster(_) => self.judge_nodes(witness, answer),
            Subject::Payload(job) => self.judge_payload(witness, *job, answer),
        }
    }

    fn judge_jobs(
        &self,
        witness: &Witness,
        answer: &Answer,
        filter: &JobFilter,
        ended_too: bool,
        every_attempt: bool,
    ) -> Verdict {
        let mut shown = BTreeMap::<u64, Vec<Progress>>::new();
        for view in &answer.jobs {
            judge_view(witness, view)?;
            shown.entry(view.id).or_default().push((view.attempt as usize, stage(view.state())));
        }
        for (id, story) in &witness.audit.jobs {
            let (views, before) = (shown.remove(id).unwrap_or_default(), self.before.get(id));
            let by_array =
                !matches!(self.subject, Subject::Watch(_)) && filter.ids.contains(&story.family);
            let matches = (filter.ids.is_empty() || filter.ids.contains(id) || by_array)
                && (filter.uids.is_empty() || filter.uids.contains(&story.owner.uid));
            let Some(last) = views.last() else {
                let since = before.map_or(0, |(attempt, _)| attempt + 1);
                let was_away =
                    story.has_ended() || story.attempts[since..].iter().any(|it| it.is_revived);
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
    fn judge_nodes(&self, witness: &Witness, answer: &Answer) -> Verdict {
        let (mut least, mut most) = (BTreeMap::new(), BTreeMap::new());
        for (id, story) in &witness.audit.jobs {
            let before = self.before.get(id).copied().unwrap_or_default();
            for (number, attempt) in story.attempts.iter().enumerate() {
                let throughout =
                    before > (number, 0) && attempt.end.is_none() && !attempt.was_suspended();
                let at_all = before < (number, stage(JobState::Completed));
                for share in attempt.allocation.iter().flat_map(|allocation| &allocation.shares) {
                    for (sums, counts) in [(&mut least, throughout), (&mut most, at_all)] {
                        let sum: &mut [usize; 2] = sums.entry(&share.node).or_default();
                        if counts {
                            *sum = [sum[0] + share.cpus.len(), sum[1] + share.gpus.len()];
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

    /// For all time. Each user has at least the attempts that had ended before the query. If nothing was
    /// live, the only other use is what reservations kept for them.
    fn judge_usage(&self, witness: &Witness, answer: &Answer) -> Verdict {
        let (mut due, mut was_quiet) = (BTreeMap::<_, u64>::new(), true);
        for (id, story) in &witness.audit.jobs {
            for (number, attempt) in story.attempts.iter().enumerate() {
                let had_ended = self.before.get(id) >= Some(&(number, stage(JobState::Completed)));
                was_quiet &= had_ended;
                *due.entry((&story.spec.account, &story.owner.name)).or_default() +=
                    if had_ended { attempt.cpu_seconds() } else { 0 };
            }
        }
        let users = answer.usage.iter().flat_map(|usage| &usage.users);
        let shown = BTreeMap::from_iter(
            users.map(|it| ((&it.account, &it.user), it.used.get("cpu").copied().unwrap_or(0))),
        );
        for (user, due) in due {
            let shown = shown.get(&user).copied().unwrap_or(0);
            let most = due + witness.audit.cpu_seconds_reserved_for(user.1);
            require!(
                Reads,
                shown >= due && (shown <= most || !was_quiet),
                "{user:?} is reported with {shown} CPU seconds, not {due}"
            );
        }
        Ok(())
    }

    /// A page must have every event between its ends, for root, and for others none but those.
    fn judge_events(&self, witness: &Witness, query: &EventsQuery, answer: &Answer) -> Verdict {
        let page = answer.page.clone().unwrap_or_default();
        let ends = (query.from_index, query.from_ordinal)..(page.next_index, page.next_ordinal);
        let due = Vec::from_iter(
            witness.events.iter().filter(|(place, _)| ends.contains(place)).cloned(),
        );
        let shown =
            page.events.into_iter().flat_map(|it| Some(((it.index, it.ordinal), it.event?.kind?)));
        let shown = Vec::from_iter(shown);
        let is_true = match witness.audit.may(self.uid, None) {
            true => shown == due,
            false => shown.iter().all(|event| due.contains(event)),
        };
        require!(Reads, is_true, "the events in {ends:?} are given as {shown:?}");
        require!(Reads, page.last_index + 1 >= self.entries, "the log ends at {}", page.last_index);
        Ok(())
    }

    fn judge_payload(&self, witness: &Witness, job: u64, answer: &Answer) -> Verdict {
        let (uid, story) = (self.uid, witness.audit.jobs.get(&job));
        let may = story.is_some_and(|story| witness.audit.may(uid, Some(story.owner.uid)));
        if let Some(payload) = &answer.payload {
            require!(Authority, may, "user {uid} reads the script of job {job}");
            let Some(story) = story else { return Ok(()) };
            let mut due = witness.payloads.get(&story.submission()).cloned().unwrap_or_default();
            let is_lost = |part: Part| answer.erased().any(|it| it == part);
            let lost = [Part::Script, Part::Environment, Part::Invocation].map(is_lost);
            let was_erased = lost.iter().zip(story.lost).all(|(shown, logged)| logged || !shown);
            require!(Erasure, was_erased, "job {job} lacks {:?}", answer.erased);
            due.script.truncate(if lost[0] { 0 } else { usize::MAX });
            (due.environment, due.invocation) =
                (due.environment.filter(|_| !lost[1]), due.invocation.filter(|_| !lost[2]));
            require!(Reads, due == *payload, "job {job} has another script");
            let is_noted = uid == story.owner.uid || witness.audit.readings.contains(&(uid, job));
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

fn judge_view(witness: &Witness, view: &JobView) -> Verdict {
    let story = witness.audit.jobs.get(&view.id);
    let logged = story.and_then(|story| story.attempts.get(view.attempt as usize));
    let agrees = story.zip(logged).is_some_and(|(story, logged)| {
        let has_ended = view.end_ms.is_some();
        story.earlier_specs.iter().chain([&story.spec]).any(|spec| view.spec.as_ref() == Some(spec))
            && view.owner.as_ref() == Some(&story.owner)
            && stage(view.state()) <= stage(logged.state())
            && (stage(view.state()) == 0 || view.allocation == logged.allocation)
            && has_ended == (stage(view.state()) == stage(JobState::Completed))
            && (!has_ended || view.state() == logged.state())
            && view.steps.iter().all(|shown| {
                logged.steps.get(shown.id as usize).is_some_and(|step| shows(shown, step))
            })
            && (!has_ended || view.outcome.as_ref() == logged.outcome())
    });
    require!(Reads, agrees, "a query shows {view:?}, and the log has {logged:?}");
    Ok(())
}

fn shows(view: &StepView, step: &Step) -> bool {
    let is_named = view.spec.as_ref().is_some_and(|spec| spec.name == step.spec.name);
    let has_its_end = step
        .end
        .as_ref()
        .is_some_and(|end| (end.state, &end.outcome) == (view.state, &view.outcome));
    is_named && (view.state() == JobState::Running || has_its_end)
}

/// An answer must be the same when it is asked for again as of its own moment, but for what comes of
/// heartbeats and plans.
pub fn judge_recollection(then: &Answer, again: &Answer) -> Verdict {
    let logged = |answer: &Answer| {
        let plain =
            |job: &JobView| JobView { reason: String::new(), forecast: None, ..job.clone() };
        Answer { jobs: answer.jobs.iter().map(plain).collect(), ..answer.clone() }
    };
    require!(Reads, logged(then) == logged(again), "{then:?} is recalled as {again:?}");
    Ok(())
}
