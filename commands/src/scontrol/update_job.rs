//! `scontrol update` for jobs: the table of their keys.

use std::os::unix::ffi::OsStringExt;

use muster_client::console;
use muster_client::console::Exit;
use muster_proto::v1::command::Action;
use muster_proto::v1::job_change::{CountedList, Field, Gres, MailTypes, NodeRange};
use muster_proto::v1::memory::Per;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{
    Answer, Hold, JobChange, JobFilter, JobsChanged, Memory, QueueQuery, SetHold, UpdateJobs,
};
use muster_slurm::syntax::{duration, mail, number, size};
use muster_slurm::units::Minutes;

use super::control::{by_id, change, finished, id_filter, invalid_id, refusal_line};
use super::words::{Keyword, Pair, aborted, find, no_changes, unsupported};
use super::{NAME, Session};
use crate::table::Units;
use crate::views::job::Job;
use crate::views::target::{self, Target};
use crate::{job, users};

const CALL: &str = "slurm_update";

#[derive(Clone, Copy)]
enum Key {
    Id,
    Name,
    User,
    TimeLimit,
    EndTime,
    Text(fn(String) -> Field),
    Count(fn(u32) -> Field),
    /// `None` for a bad value.
    Other(fn(&str) -> Option<Field>),
}

use Key::{Count, Other, Text};

/// An abbreviation means the first of these that it begins.
const KEYS: &[Keyword<Key>] = &[
    ("JobId", 3, Key::Id),
    ("JobName", 4, Key::Name),
    ("Name", 2, Key::Name),
    ("UserID", 3, Key::User),
    ("TimeLimit", 5, Key::TimeLimit),
    ("EndTime", 2, Key::EndTime),
    ("Account", 1, Text(Field::Account)),
    ("ArrayTaskThrottle", 10, Count(Field::ArrayThrottle)),
    ("Comment", 3, Text(Field::Comment)),
    ("CPUsPerTask", 4, Count(Field::CpusPerTask)),
    ("Dependency", 1, Text(Field::Dependency)),
    ("Deadline", 3, Other(|text| time(text).map(Field::DeadlineMs))),
    ("EligibleTime", 2, Other(begin)),
    ("ExcNodeList", 3, Text(Field::ExcludedNodes)),
    ("Features", 1, Text(Field::Constraint)),
    ("Gres", 2, Other(gres)),
    ("Licenses", 1, Other(licenses)),
    ("MailType", 5, Other(mail_types)),
    ("MailUser", 5, Text(Field::MailUser)),
    ("MinCPUsNode", 4, Count(Field::MinCpusPerNode)),
    ("MinMemoryCPU", 10, Other(|text| memory(text, Per::Cpu))),
    ("MinMemoryNode", 10, Other(|text| memory(text, Per::Node))),
    ("MinTmpDiskNode", 5, Other(|text| Some(Field::TmpDiskMib(size::parse(text).ok()?.0)))),
    ("Nice", 2, Other(nice)),
    ("NumCPUs", 4, Count(Field::Cpus)),
    ("NumNodes", 4, Other(nodes)),
    ("NumTasks", 4, Count(Field::Tasks)),
    ("OverSubscribe", 2, Other(shares)),
    ("Partition", 2, Text(Field::Partitions)),
    ("Priority", 2, Count(Field::Priority)),
    ("QOS", 2, Text(Field::Qos)),
    ("ReqNodeList", 8, Text(Field::RequiredNodes)),
    ("ReqNodes", 8, Other(nodes)),
    ("ReqProcs", 4, Count(Field::Tasks)),
    ("Requeue", 4, Count(|flag| Field::Requeue(flag > 0))),
    ("ReservationName", 3, Text(Field::Reservation)),
    ("Shared", 2, Other(shares)),
    ("StartTime", 3, Other(begin)),
    ("StdErr", 4, Text(|path| Field::Stderr(path.into()))),
    ("StdIn", 4, Text(|path| Field::Stdin(path.into()))),
    ("StdOut", 4, Text(|path| Field::Stdout(path.into()))),
    ("TasksPerNode", 2, Count(Field::TasksPerNode)),
    ("TresPerNode", 8, Other(gres)),
    ("WCKey", 1, Text(Field::Wckey)),
    ("WorkDir", 2, Other(work_dir)),
];

#[derive(Debug, Default, PartialEq)]
pub struct Update {
    pub filter: JobFilter,
    pub changes: Vec<Field>,
    /// `Priority=0`.
    pub hold: bool,
    pub end_ms: Option<i64>,
}

pub fn parse(words: &[String]) -> Result<Update, Exit> {
    let (mut update, mut ids, mut name, mut uid) = (Update::default(), None, None, None);
    for word in words {
        let word = if word.eq_ignore_ascii_case("nice") { "Nice=100" } else { word };
        let Pair { key, sign, value } =
            Pair::of(word).ok_or_else(|| aborted(format_args!("Invalid input: {word}")))?;
        let takes_sign = |(_, key): &(_, Key)| sign.is_none() || matches!(key, Key::TimeLimit);
        let (title, key) = find(KEYS, key).filter(takes_sign).ok_or_else(|| unsupported(word))?;
        let invalid = || Exit::error(format_args!("Invalid {title} value: {value}"));
        match key {
            Key::Id => ids = Some(id_filter(value).ok_or_else(|| invalid_id(value))?),
            Key::Name => name = Some(value.to_owned()),
            Key::User => uid = Some(users::uid(value).ok_or_else(invalid)?),
            Key::EndTime => update.end_ms = Some(job::future(value).map_err(|_| invalid())?),
            Key::TimeLimit => update.add(
                time_limit(sign, value).ok_or_else(|| Exit::error("Invalid TimeLimit value"))?,
            ),
            Text(field) => update.add(field(value.into())),
            Count(field) => update.add(field(number(value).ok_or_else(invalid)?)),
            Other(read) => update.add(read(value).ok_or_else(invalid)?),
        }
    }
    // Beside an id, a name is the new one.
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

impl Update {
    fn add(&mut self, field: Field) {
        match field {
            Field::Priority(0) => self.hold = true,
            field => self.changes.push(field),
        }
    }
}

pub fn run(session: &mut Session, words: &[String]) -> Result<(), Exit> {
    let Update { filter, changes, hold, end_ms } = parse(words)?;
    let filters = by_id(session, filter.clone())?;
    if let ([name], []) = (&filter.names[..], &filters[..]) {
        return Err(Exit::error(format_args!("No jobs with name '{name}'")));
    }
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

fn send(session: &mut Session, filter: &JobFilter, fields: &[Field]) -> Result<JobsChanged, Exit> {
    let changes = fields.iter().map(|field| JobChange { field: Some(field.clone()) }).collect();
    let command = UpdateJobs { filter: Some(filter.clone()), changes, after: 0 };
    change(session, CALL, |after| Action::UpdateJobs(UpdateJobs { after, ..command.clone() }))
}

fn live(session: &mut Session, filter: &JobFilter) -> Result<Answer, Exit> {
    let query = QueueQuery { filter: Some(filter.clone()), ..QueueQuery::default() };
    session.load(CALL, Subject::Queue(query))
}

/// An end is a time limit, which differs from job to job.
fn end_at(
    session: &mut Session,
    filter: &JobFilter,
    end_ms: i64,
) -> Result<Vec<JobsChanged>, Exit> {
    let answer = live(session, filter)?;
    if answer.jobs.is_empty() && filter.names.is_empty() {
        return Err(Exit::silent(1).and_bare("Job is not running"));
    }
    let limits = Job::all(&answer, Units::Fitting)
        .map(|job| Ok((target::filter([&Target::of(job.view)]), minutes_until(&job, end_ms)?)));
    let limits = limits.collect::<Result<Vec<_>, Exit>>()?.into_iter();
    limits.map(|(job, minutes)| send(session, &job, &[Field::TimeLimitMinutes(minutes)])).collect()
}

/// The shortest time limit that lets the job run until then.
pub fn minutes_until(job: &Job, end_ms: i64) -> Result<u32, Exit> {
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

/// Nothing clears it.
fn time(text: &str) -> Option<i64> {
    if text.is_empty() { Some(0) } else { job::future(text).ok() }
}

fn begin(text: &str) -> Option<Field> {
    time(text).map(Field::BeginMs)
}

fn gres(text: &str) -> Option<Field> {
    let (gpus, counted) = job::per_node(text).ok()?;
    Some(Field::Gres(Gres { gpus, counted }))
}

fn licenses(text: &str) -> Option<Field> {
    Some(Field::Licenses(CountedList { counted: job::licenses(text).ok()? }))
}

fn mail_types(text: &str) -> Option<Field> {
    let types = mail::parse(text).ok()?.into_iter().map(i32::from).collect();
    Some(Field::MailTypes(MailTypes { types }))
}

fn memory(text: &str, per: Per) -> Option<Field> {
    Some(Field::Memory(Memory { mib: size::parse(text).ok()?.0, per: per.into() }))
}

fn nice(text: &str) -> Option<Field> {
    text.parse().ok().filter(|nice| (-job::NICEST..=job::NICEST).contains(nice)).map(Field::Nice)
}

fn nodes(text: &str) -> Option<Field> {
    let (min, max) = text.split_once('-').unwrap_or((text, text));
    let (min, max) = (number(min)?, number(max)?);
    (min <= max).then_some(Field::Nodes(NodeRange { min, max: Some(max).filter(|&max| max > 0) }))
}

fn shares(text: &str) -> Option<Field> {
    const WORDS: &[Keyword<bool>] =
        &[("YES", 1, true), ("OK", 2, true), ("1", 1, true), ("NO", 1, false), ("0", 1, false)];
    Some(Field::Exclusive(!find(WORDS, text)?.1))
}

fn work_dir(text: &str) -> Option<Field> {
    Some(Field::WorkDir(std::path::absolute(text).ok()?.into_os_string().into_vec().into()))
}
