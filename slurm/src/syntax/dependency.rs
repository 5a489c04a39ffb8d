//! The value of `--dependency`, such as `afterok:12:13_2,singleton` or `after:12+5?afterany:13`.

use std::collections::BTreeSet;

use muster_proto::v1::condition::Kind;
use muster_proto::v1::{Condition, Dependency};

use super::{ExpectedSyntax, look_up, number};
use crate::cost::{Work, charge};
use crate::limits::CONDITIONS;

const KINDS: [(&str, Kind); 6] = [
    ("after", Kind::After),
    ("afterany", Kind::AfterAny),
    ("aftercorr", Kind::AfterCorr),
    ("afternotok", Kind::AfterNotOk),
    ("afterok", Kind::AfterOk),
    ("singleton", Kind::Singleton),
];
const FORMS: ExpectedSyntax = ExpectedSyntax(
    "singleton, or after, afterany, afterok, afternotok or aftercorr and then :JOB for each job",
);

/// Parses a dependency without resolving its job ids. An empty text and `0` mean no dependency.
pub fn parse(text: &str) -> Result<Dependency, ExpectedSyntax> {
    let any = text.contains('?');
    if any && text.contains(',') {
        return Err(ExpectedSyntax("conditions joined all by , or all by ?"));
    }
    let mut conditions = Vec::new();
    for term in text.split([',', '?']).filter(|_| !matches!(text, "" | "0")) {
        let (name, jobs) = term.split_once(':').unwrap_or((term, ""));
        let (kind, jobs) =
            look_up(&KINDS, name).map_or((Kind::AfterAny, term), |kind| (kind, jobs));
        if kind == Kind::Singleton && name == term {
            conditions.push(Condition { kind: kind.into(), ..Condition::default() });
        } else {
            for job in jobs.split(':').take(CONDITIONS + 1) {
                conditions.push(condition(kind, job).ok_or(FORMS)?);
            }
        }
        if conditions.len() > CONDITIONS {
            return Err(ExpectedSyntax("at most 20000 conditions"));
        }
    }
    charge(Work::Name, conditions.len());
    Ok(Dependency { any, conditions, past: Vec::new() })
}

/// Rewrites a dependency with each condition once and no padding. Returns `None` if `text` is
/// invalid, or is short and has no repeats.
pub fn normal_form(text: &str) -> Option<String> {
    let Dependency { any, mut conditions, .. } = parse(text).ok()?;
    let typed = conditions.len();
    let mut seen = BTreeSet::new();
    conditions.retain(|condition| {
        seen.insert((condition.job, condition.task, condition.kind, condition.delay_minutes))
    });
    (conditions.len() < typed || text.len() > crate::lists::LONG_BYTES).then_some(())?;
    charge(Work::Name, conditions.len());
    let terms = conditions.chunk_by(|a, b| a.kind == b.kind && !any).map(|alike| {
        let mut term = format(&alike[0], false);
        for more in alike[1..].iter().map(|condition| format(condition, false)) {
            term += &more[more.find(':').unwrap_or(0)..];
        }
        term
    });
    Some(Vec::from_iter(terms).join(if any { "?" } else { "," }))
}

fn condition(kind: Kind, text: &str) -> Option<Condition> {
    let (id, delay) = text.split_once('+').unwrap_or((text, "0"));
    let (job, task) = id.split_once('_').unwrap_or((id, "*"));
    let task = if task == "*" { None } else { Some(number(task)?) };
    let condition =
        Condition { kind: kind.into(), job: number(job)?, task, delay_minutes: number(delay)? };
    (kind != Kind::Singleton && (kind == Kind::After || id == text)).then_some(condition)
}

/// Formats a condition, such as `afterok:12`, or `afterok:12_*` for a whole array.
pub fn format(condition: &Condition, is_array: bool) -> String {
    let (name, _) = KINDS.iter().find(|(_, kind)| *kind == condition.kind()).unwrap_or(&KINDS[1]);
    let task = match condition.task {
        _ if condition.kind() == Kind::Singleton => return (*name).to_owned(),
        Some(task) => format!("_{task}"),
        None => if is_array { "_*" } else { "" }.to_owned(),
    };
    match condition.delay_minutes {
        0 => format!("{name}:{}{task}", condition.job),
        delay => format!("{name}:{}{task}+{delay}", condition.job),
    }
}
