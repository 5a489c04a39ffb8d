//! `scontrol create` and `update` for reservations: the table of their keys.

use muster_client::console::Exit;
use muster_proto::v1::command::Action;
use muster_proto::v1::name_change::How;
use muster_proto::v1::reply::Result as Reply;
use muster_proto::v1::reserve::{End, Where};
use muster_proto::v1::{NameChange, Reserve};
use muster_slurm::refusal;
use muster_slurm::syntax::{duration, number};

use super::ScontrolShell;
use super::words::{KeyAssignment, Keyword, failed, find};
use crate::host::users;
use crate::job;

/// Applies one key to the request. An error is the message for the user.
type ReservationSetter = fn(&mut Reserve, KeyAssignment) -> Result<(), String>;

/// `None` marks a key of Slurm's that Muster lacks.
const KEYS: &[Keyword<Option<ReservationSetter>>] = &[
    ("ReservationName", 1, Some(|r, p| put(&mut r.name, p.plain()?.into()))),
    ("StartTime", 1, Some(|r, p| put(&mut r.start_ms, Some(time(p, "start")?)))),
    ("EndTime", 1, Some(|r, p| end(r, End::EndMs(time(p, "end")?)))),
    ("Duration", 1, Some(length)),
    ("Nodes", 1, Some(|r, p| put(&mut r.r#where, Some(Where::Nodes(p.plain()?.into()))))),
    ("NodeCnt", 5, Some(node_count)),
    ("NodeCount", 5, Some(node_count)),
    ("PartitionName", 1, Some(|r, p| put(&mut r.partition, Some(p.plain()?.into())))),
    ("Users", 1, Some(user_names)),
    ("Accounts", 1, Some(|r, p| put(&mut r.accounts, Some(names(p)?)))),
    ("Flags", 2, Some(flags)),
    ("BurstBuffer", 1, None),
    ("CoreCnt", 1, None),
    ("Features", 2, None),
    ("Groups", 1, None),
    ("Licenses", 1, None),
    ("MaxStartDelay", 1, None),
    ("TRES", 1, None),
    ("Watts", 1, None),
];

pub fn create(shell: &mut ScontrolShell, words: &[String]) -> Result<(), Exit> {
    let refuse = |cause| Exit::error(format_args!("{cause}.  No reservation created."));
    let request = parse(words).and_then(complete).map_err(refuse)?;
    match shell.execute(Action::Reserve(request))? {
        Reply::Reserved(name) => {
            shell.print(0, |page| page.line(format!("Reservation created: {name}")))
        }
        Reply::Refused(refused) => Err(failed("Error creating the reservation", &refused)),
        _ => Err(muster_client::Error::UnexpectedReply.into()),
    }
}

pub fn update(shell: &mut ScontrolShell, words: &[String]) -> Result<(), Exit> {
    let refuse = |cause| Exit::error(format_args!("{cause}.  No reservation update."));
    match shell.execute(Action::Reserve(parse(words).map_err(refuse)?))? {
        Reply::Refused(refused) => Err(failed("Error updating the reservation", &refused)
            .and_bare(format_args!("slurm_update error: {}", refusal::message(refused.code())))),
        _ => shell.print(0, |page| page.line("Reservation updated.")),
    }
}

pub fn parse(words: &[String]) -> Result<Reserve, String> {
    let is_the_verbs = |word: &&String| find(&[("ReservationName", 3, ())], word).is_some();
    let mut request = Reserve::default();
    for word in words.iter().filter(|word| !is_the_verbs(word)) {
        match KeyAssignment::of(word).and_then(|pair| Some((find(KEYS, pair.key)?, pair))) {
            Some(((_, Some(set)), pair)) => set(&mut request, pair)?,
            Some(((key, None), _)) => return Err(format!("{key} is not supported yet")),
            None => return Err(format!("Unknown parameter {word}")),
        }
    }
    Ok(request)
}

/// Checks that a request to create a reservation is complete. A partition without nodes stands for
/// all of its nodes.
pub fn complete(mut request: Reserve) -> Result<Reserve, String> {
    let whole_partition = request.partition.as_ref().map(|_| Where::Nodes("ALL".into()));
    request.r#where = request.r#where.or(whole_partition);
    Err(String::from(match request {
        Reserve { start_ms: None, .. } => "A start time must be given",
        Reserve { end: None, .. } => "An end time or duration must be given",
        Reserve { r#where: None, .. } => "Nodes, NodeCnt or PartitionName must be specified",
        Reserve { users: None, accounts: None, .. } => {
            "Either Users/Groups and/or Accounts must be specified"
        }
        _ => return Ok(Reserve { create: true, ..request }),
    }))
}

fn put<T>(field: &mut T, value: T) -> Result<(), String> {
    *field = value;
    Ok(())
}

fn time(pair: KeyAssignment, which: &str) -> Result<i64, String> {
    job::future_time(pair.plain()?).map_err(|_| format!("Invalid {which} time {pair}"))
}

fn length(request: &mut Reserve, pair: KeyAssignment) -> Result<(), String> {
    let minutes = duration::parse_limit(pair.plain()?).ok().filter(|minutes| minutes.0 > 0);
    end(request, End::DurationMinutes(minutes.ok_or_else(|| format!("Invalid duration {pair}"))?.0))
}

fn end(request: &mut Reserve, end: End) -> Result<(), String> {
    match request.end.replace(end) {
        None => Ok(()),
        Some(_) => Err("Only one EndTime or Duration may be given".into()),
    }
}

fn node_count(request: &mut Reserve, pair: KeyAssignment) -> Result<(), String> {
    let count = number(pair.plain()?).filter(|&count| count > 0);
    let count = count.ok_or_else(|| format!("Invalid node count {pair}"))?;
    put(&mut request.r#where, Some(Where::NodeCount(count)))
}

fn names(pair: KeyAssignment) -> Result<NameChange, String> {
    let names = Vec::from_iter(pair.value.split(',').filter(|it| !it.is_empty()).map(String::from));
    if names.iter().any(|name| name.starts_with(['-', '+'])) {
        return Err(format!("A sign before a name is not supported: {pair}"));
    }
    let how = pair.sign.map_or(How::Set, |sign| if sign == '+' { How::Add } else { How::Remove });
    Ok(NameChange { how: how.into(), names })
}

/// Resolves the users. An unknown name is accepted in a removal, since the user may have left.
fn user_names(request: &mut Reserve, pair: KeyAssignment) -> Result<(), String> {
    let mut change = names(pair)?;
    for name in &mut change.names {
        match users::uid(name).and_then(users::user_name) {
            Some(known) if number::<u32>(name).is_some() => *name = known,
            None if pair.sign != Some('-') => return Err(format!("Invalid user id {name}")),
            _ => {}
        }
    }
    put(&mut request.users, Some(change))
}

/// Flags that are not named stay as they are.
fn flags(request: &mut Reserve, pair: KeyAssignment) -> Result<(), String> {
    type Flag = fn(&mut Reserve) -> &mut Option<bool>;
    const FLAGS: &[Keyword<Flag>] = &[
        ("MAINTENANCE", 1, |request| &mut request.maintenance),
        ("IGNORE_JOBS", 1, |request| &mut request.ignore_jobs),
        ("OVERLAP", 1, |request| &mut request.overlap),
    ];
    for word in pair.value.split(',').filter(|word| !word.is_empty()) {
        let name = word.trim_start_matches(['+', '-']);
        let (_, flag) = find(FLAGS, name).ok_or_else(|| {
            format!("The flag {name} is not supported; MAINT, IGNORE_JOBS and OVERLAP are")
        })?;
        *flag(request) = Some(pair.sign != Some('-') && !word.starts_with('-'));
    }
    Ok(())
}
