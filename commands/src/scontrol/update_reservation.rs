//! `scontrol create` and `update` for reservations: the table of their keys.

use muster_client::console::Exit;
use muster_proto::v1::command::Action;
use muster_proto::v1::name_change::How;
use muster_proto::v1::recurrence::Period;
use muster_proto::v1::reply::Result as Reply;
use muster_proto::v1::reserve::{End, Wanted, Where};
use muster_proto::v1::{NameChange, Recurrence, Reserve};
use muster_slurm::refusal;
use muster_slurm::syntax::{duration, gres, number};

use super::ScontrolShell;
use super::words::{KeyAssignment, Keyword, failed, find};
use crate::host::{users, zone};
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
    ("CoreCnt", 1, Some(|r, p| put(&mut r.cores, Some(wanted(p, p.plain()?, false)?)))),
    ("CoreCount", 1, Some(|r, p| put(&mut r.cores, Some(wanted(p, p.plain()?, false)?)))),
    ("CPUCnt", 2, Some(|r, p| put(&mut r.cores, Some(wanted(p, p.plain()?, false)?)))),
    ("Features", 2, Some(|r, p| put(&mut r.features, Some(p.plain()?.into())))),
    ("Licenses", 1, Some(|r, p| licenses(r, p.plain()?))),
    ("TRES", 1, Some(|r, p| tres(r, p, false))),
    ("TRESPerNode", 5, Some(|r, p| tres(r, p, true))),
    ("BurstBuffer", 1, None),
    ("Groups", 1, None),
    ("MaxStartDelay", 1, None),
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
            None if word.eq_ignore_ascii_case("skip") => request.skips = true,
            None => return Err(format!("Unknown parameter {word}")),
        }
    }
    Ok(request)
}

/// Checks that a request to create a reservation is complete. A partition without nodes stands for
/// all of its nodes.
pub fn complete(mut request: Reserve) -> Result<Reserve, String> {
    let has_amounts =
        request.cores.is_some() || request.gpus.is_some() || request.licenses.is_some();
    let whole_partition = request.partition.as_ref().map(|_| Where::Nodes("ALL".into()));
    request.r#where = request.r#where.or(whole_partition.filter(|_| !has_amounts));
    Err(String::from(match request {
        Reserve { start_ms: None, .. } => "A start time must be given",
        Reserve { end: None, .. } => "An end time or duration must be given",
        Reserve { r#where: None, .. } if !has_amounts => {
            "CoreCnt, Nodes, NodeCnt, TRES or Licenses must be specified"
        }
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

fn wanted(pair: KeyAssignment, count: &str, is_per_node: bool) -> Result<Wanted, String> {
    let count = number(count)
        .filter(|&count| count > 0)
        .ok_or_else(|| format!("Invalid count in {pair}"))?;
    Ok(Wanted { count, is_per_node, model: String::new() })
}

fn licenses(request: &mut Reserve, list: &str) -> Result<(), String> {
    let parsed = gres::parse_licenses(list).map_err(|_| format!("Invalid licenses {list}"))?;
    request.licenses.get_or_insert_default().counted.extend(parsed);
    Ok(())
}

/// Reads a list such as `cpu=8,gres/gpu:a100=2,license/solver=1`. As in Slurm, `cpu` counts cores.
fn tres(request: &mut Reserve, pair: KeyAssignment, is_per_node: bool) -> Result<(), String> {
    for entry in pair.plain()?.split(',') {
        let (name, count) = entry.split_once('=').ok_or_else(|| format!("Invalid TRES {entry}"))?;
        let amount = wanted(pair, count, is_per_node)?;
        let (kind, model) = name.split_once(':').unwrap_or((name, ""));
        match (&*kind.to_ascii_lowercase(), name.strip_prefix("license/")) {
            ("cpu", _) => request.cores = Some(amount),
            ("gres/gpu", _) => request.gpus = Some(Wanted { model: model.into(), ..amount }),
            ("node", _) if !is_per_node => request.r#where = Some(Where::NodeCount(amount.count)),
            (_, Some(license)) if !is_per_node => licenses(request, &format!("{license}:{count}"))?,
            _ => return Err(format!("TRES type '{name}' is not supported with reservations")),
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
enum ReservationFlag {
    Switch(fn(&mut Reserve) -> &mut Option<bool>),
    Repeats(Period),
    Floats,
    Purges,
}

const FLAGS: &[Keyword<ReservationFlag>] = {
    use ReservationFlag::{Floats, Purges, Repeats, Switch};
    &[
        ("MAINTENANCE", 3, Switch(|request| &mut request.maintenance)),
        ("IGNORE_JOBS", 1, Switch(|request| &mut request.ignore_jobs)),
        ("OVERLAP", 1, Switch(|request| &mut request.overlap)),
        ("MAGNETIC", 3, Switch(|request| &mut request.magnetic)),
        ("FLEX", 1, Switch(|request| &mut request.flex)),
        ("ANY_NODES", 1, Switch(|request| &mut request.any_nodes)),
        ("LICENSE_ONLY", 1, Switch(|request| &mut request.any_nodes)),
        ("PART_NODES", 2, Switch(|request| &mut request.follows_partition)),
        ("STATIC_ALLOC", 1, Switch(|request| &mut request.is_static)),
        ("REPLACE", 1, Switch(|request| &mut request.replaces_busy)),
        ("REPLACE_DOWN", 8, Switch(|request| &mut request.replaces_down)),
        ("HOURLY", 1, Repeats(Period::Hourly)),
        ("DAILY", 1, Repeats(Period::Daily)),
        ("WEEKDAY", 5, Repeats(Period::Weekday)),
        ("WEEKEND", 5, Repeats(Period::Weekend)),
        ("WEEKLY", 5, Repeats(Period::Weekly)),
        ("TIME_FLOAT", 1, Floats),
        ("PURGE_COMP", 2, Purges),
    ]
};

/// What `PURGE_COMP` waits for if it is given no time.
const PURGE_AFTER_S: u32 = 300;

/// Flags that are not named stay as they are.
fn flags(request: &mut Reserve, pair: KeyAssignment) -> Result<(), String> {
    for word in pair.value.split(',').filter(|word| !word.is_empty()) {
        let is_on = pair.sign != Some('-') && !word.starts_with('-');
        let word = word.trim_start_matches(['+', '-']);
        let (name, time) =
            word.split_once('=').map_or((word, None), |(name, time)| (name, Some(time)));
        match (
            find(FLAGS, name).ok_or_else(|| format!("The flag {name} is not supported"))?.1,
            time,
        ) {
            (ReservationFlag::Purges, time) => {
                let invalid = |_| format!("Invalid time in {word}");
                let minutes = time.map(duration::parse_limit).transpose().map_err(invalid)?;
                let after_s = minutes.map_or(PURGE_AFTER_S, |it| it.0.saturating_mul(60));
                request.purge_after_s = Some(if is_on { after_s } else { 0 });
            }
            (_, Some(_)) => return Err(format!("The flag {name} takes no value")),
            (ReservationFlag::Switch(flag), _) => *flag(request) = Some(is_on),
            (ReservationFlag::Floats, _) if is_on => request.floats = true,
            (ReservationFlag::Floats, _) => return Err("TIME_FLOAT cannot be removed".into()),
            (ReservationFlag::Repeats(_), _) if !is_on => {
                _ = request.recurrence.get_or_insert_default()
            }
            (ReservationFlag::Repeats(period), _) => {
                let new = Recurrence { period: period.into(), offsets: zone::offsets() };
                if request.recurrence.replace(new).is_some_and(|old| old.period() != Period::None) {
                    return Err("A reservation may have only one reoccurring flag".into());
                }
            }
        }
    }
    Ok(())
}
