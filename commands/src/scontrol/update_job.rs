//! `scontrol update` for jobs. Most of its keys come from [`muster_slurm::job_options`].

use muster_client::console;
use muster_client::console::Exit;
use muster_proto::v1::command::Action;
use muster_proto::v1::job_change::Field;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{
    Answer, Hold, JobChange, JobFilter, JobsChanged, QueueQuery, SetHold, UpdateJobs,
};
use muster_slurm::job_options::{self, OptionInput, UpdateKey};
use muster_slurm::syntax::duration;
use muster_slurm::units::Minutes;

use super::job_control::{by_id, change, finished, id_filter, invalid_id, refusal_line};
use super::words::{KeyAssignment, Keyword, aborted, find, no_changes, unsupported};
use super::{NAME, ScontrolShell};
use crate::host::users;
use crate::job;
use crate::table::MemoryUnits;
use crate::views::job::DisplayedJob;
use crate::views::target;
use crate::views::target::JobSelector;

const CALL: &str = "slurm_update";

#[derive(Clone, Copy)]
enum JobKey {
    Id,
    Name,
    User,
    TimeLimit,
    EndTime,
    Option(&'static UpdateKey),
}

/// The keys that select jobs or take a relative value, and then those of the job options.
fn keys() -> Vec<Keyword<JobKey>> {
    let mut keys = vec![
        ("JobId", 3, JobKey::Id),
        ("JobName", 4, JobKey::Name),
        ("Name", 2, JobKey::Name),
        ("UserID", 3, JobKey::User),
        ("TimeLimit", 5, JobKey::TimeLimit),
        ("EndTime", 2, JobKey::EndTime),
    ];
    let of_options = job_options::update_keys().iter();
    keys.extend(of_options.map(|key| (key.name, key.shortest, JobKey::Option(key))));
    keys
}

/// What one `scontrol update` asks of the jobs that it selects.
#[derive(Debug, Default, PartialEq)]
pub struct JobUpdateRequest {
    pub filter: JobFilter,
    pub changes: Vec<Field>,
    /// `Priority=0`.
    pub hold: bool,
    pub end_ms: Option<i64>,
}

pub fn parse(words: &[String]) -> Result<JobUpdateRequest, Exit> {
    let keys = keys();
    let mut update = JobUpdateRequest::default();
    let mut ids = None;
    let mut name = None;
    let mut uid = None;
    for word in words {
        let word = if word.eq_ignore_ascii_case("nice") { "Nice=100" } else { word };
        let KeyAssignment { key, sign, value } = KeyAssignment::of(word)
            .ok_or_else(|| aborted(format_args!("Invalid input: {word}")))?;
        let takes_sign =
            |(_, key): &(_, JobKey)| sign.is_none() || matches!(key, JobKey::TimeLimit);
        let (title, key) = find(&keys, key).filter(takes_sign).ok_or_else(|| unsupported(word))?;
        let invalid = || Exit::error(format_args!("Invalid {title} value: {value}"));
        match key {
            JobKey::Id => ids = Some(id_filter(value).ok_or_else(|| invalid_id(value))?),
            JobKey::Name => name = Some(value.to_owned()),
            JobKey::User => uid = Some(users::uid(value).ok_or_else(invalid)?),
            JobKey::EndTime => {
                update.end_ms = Some(job::future_time(value).map_err(|_| invalid())?)
            }
            JobKey::TimeLimit => update.add(
                time_limit(sign, value).ok_or_else(|| Exit::error("Invalid TimeLimit value"))?,
            ),
            JobKey::Option(key) => {
                let given = Some(value.as_ref());
                let value = OptionInput { option: title, given, environment: &job::ENVIRONMENT };
                update.add((key.parse)(value).ok_or_else(invalid)?);
            }
        }
    }
    // With a JobId, JobName is the job's new name. Without one, JobName selects the jobs.
    let by_name = name.take_if(|_| ids.is_none());
    update.changes.extend(name.map(Field::Name));
    let by_name = by_name.map(|name| JobFilter { names: vec![name], ..JobFilter::default() });
    let filter = ids.or(by_name).ok_or_else(|| Exit::error("a JobId or a JobName is needed"))?;
    update.filter = JobFilter { uids: Vec::from_iter(uid), ..filter };
    if update.changes.is_empty() && !update.hold && update.end_ms.is_none() {
        return Err(no_changes());
    }
    Ok(update)
}

impl JobUpdateRequest {
    fn add(&mut self, field: Field) {
        match field {
            Field::Priority(0) => self.hold = true,
            field => self.changes.push(field),
        }
    }
}

pub(super) fn run(session: &mut ScontrolShell, words: &[String]) -> Result<(), Exit> {
    let JobUpdateRequest { filter, changes, hold, end_ms } = parse(words)?;
    let filters = by_id(session, filter.clone())?;
    if let ([name], []) = (&filter.names[..], &filters[..]) {
        return Err(Exit::error(format_args!("No jobs with name '{name}'")));
    }
    session.client()?.begin_command()?;
    let mut results = Vec::new();
    for filter in &filters {
        if !changes.is_empty() {
            results.push(send(session, filter, &changes)?);
        }
        if hold {
            let filter = Some(filter.clone());
            let command = SetHold { filter, hold: Hold::Admin.into(), after: 0 };
            let command = |after| Action::SetHold(SetHold { after, ..command.clone() });
            results.push(change(session, CALL, command)?);
        }
        if let Some(end_ms) = end_ms {
            results.extend(end_at(session, filter, end_ms)?);
        }
    }
    let refusals = Vec::from_iter(results.iter().flat_map(|result| &result.refusals));
    for refusal in &refusals {
        console::complain(NAME, &refusal_line(refusal, finished(refusal.code())));
    }
    if refusals.is_empty() { Ok(()) } else { Err(Exit::silent(1)) }
}

fn send(
    session: &mut ScontrolShell,
    filter: &JobFilter,
    fields: &[Field],
) -> Result<JobsChanged, Exit> {
    let changes = fields.iter().map(|field| JobChange { field: Some(field.clone()) }).collect();
    let command = UpdateJobs { filter: Some(filter.clone()), changes, after: 0 };
    change(session, CALL, |after| Action::UpdateJobs(UpdateJobs { after, ..command.clone() }))
}

fn live(session: &mut ScontrolShell, filter: &JobFilter) -> Result<Answer, Exit> {
    let query = QueueQuery { filter: Some(filter.clone()), ..QueueQuery::default() };
    session.load(CALL, Subject::Queue(query))
}

/// Sets `EndTime`. Each job needs a time limit of its own for that, so each gets its own command.
fn end_at(
    session: &mut ScontrolShell,
    filter: &JobFilter,
    end_ms: i64,
) -> Result<Vec<JobsChanged>, Exit> {
    let answer = live(session, filter)?;
    if answer.jobs.is_empty() && filter.names.is_empty() {
        return Err(Exit::silent(1).and_bare("Job is not running"));
    }
    let limits = DisplayedJob::all(&answer, MemoryUnits::Fitting).map(|job| {
        Ok((target::filter([&JobSelector::of(job.view)]), minutes_until(&job, end_ms)?))
    });
    let limits = limits.collect::<Result<Vec<_>, Exit>>()?.into_iter();
    limits.map(|(job, minutes)| send(session, &job, &[Field::TimeLimitMinutes(minutes)])).collect()
}

/// The shortest time limit that lets the job run until `end_ms`.
pub fn minutes_until(job: &DisplayedJob, end_ms: i64) -> Result<u32, Exit> {
    let refuse = |cause| Exit::silent(1).and_bare(format_args!("{cause} for job {}", job.name()));
    let start_ms = job.view.start_ms.ok_or_else(|| refuse("Job is not running"))?;
    let seconds = (end_ms - start_ms - job.suspended_ms()) / 1000;
    let minutes = u32::try_from(seconds.max(1).unsigned_abs().div_ceil(60)).ok();
    minutes.filter(|_| end_ms >= job.now_ms).ok_or_else(|| refuse("Invalid time specified"))
}

/// The sign may stand before the `=` or after it.
fn time_limit(sign: Option<char>, text: &str) -> Option<Field> {
    let sign = sign.or(text.chars().next().filter(|first| matches!(first, '+' | '-')));
    let amount = sign.and_then(|sign| text.strip_prefix(sign)).unwrap_or(text);
    let minutes = duration::parse_limit(amount).ok()?.0;
    Some(match sign {
        None if minutes == 0 => Field::TimeLimitMinutes(Minutes::UNLIMITED.0),
        None => Field::TimeLimitMinutes(minutes),
        Some('-') => Field::AddMinutes(-i32::try_from(minutes).ok()?),
        Some(_) => Field::AddMinutes(minutes.try_into().ok()?),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// If two keys share an abbreviation, they also share the shortest abbreviation of one of them.
    #[test]
    fn no_abbreviation_stands_for_two_keys() {
        let keys = keys();
        for (name, shortest, _) in &keys {
            let word = &name[..*shortest];
            let meanings = keys.iter().filter(|key| find(&[**key], word).is_some());
            assert_eq!(meanings.count(), 1, "{word}");
        }
    }
}
