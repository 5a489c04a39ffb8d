//! Compares a logged reply with the reply that the client was given.

use std::collections::BTreeSet;

use muster_proto::v1::reply::Result::{JobsChanged, Refused};
use muster_proto::v1::{JobRefusal, Reply, TaskRange};

/// A logged reply may cut a refusal's texts short, and leave out some jobs' refusals of each code.
pub fn is_abridgement(logged: &Reply, told: &Reply) -> bool {
    match (&logged.result, &told.result) {
        (Some(Refused(logged)), Some(Refused(told))) => {
            logged.code == told.code
                && is_start(&logged.detail, &told.detail)
                && logged.advice.len() == told.advice.len().min(LINES)
                && logged
                    .advice
                    .iter()
                    .zip(&told.advice)
                    .all(|(logged, told)| is_start(logged, told))
        }
        (Some(JobsChanged(logged)), Some(JobsChanged(told))) => {
            let codes =
                BTreeSet::from_iter(logged.refusals.iter().chain(&told.refusals).map(|it| it.code));
            let keeps_the_first = |code| {
                let [logged, told] = [logged, told].map(|changed| {
                    Vec::from_iter(changed.refusals.iter().filter(|it| it.code == code))
                });
                logged.len() >= told.len().min(REFUSALS)
                    && logged.len() <= told.len()
                    && logged.iter().zip(told).all(|(logged, told)| is_same_refusal(logged, told))
            };
            (logged.count, logged.resume_after) == (told.count, told.resume_after)
                && codes.into_iter().all(keeps_the_first)
        }
        _ => logged == told,
    }
}

/// What must be kept: bytes of a text, lines of advice, refusals of each code, and ranges of tasks.
const BYTES: usize = 1020;
const LINES: usize = 8;
const REFUSALS: usize = 4;
const RANGES: usize = 8;

fn is_start(logged: &str, told: &str) -> bool {
    told.starts_with(logged) && logged.len() >= told.len().min(BYTES)
}

fn is_same_refusal(logged: &JobRefusal, told: &JobRefusal) -> bool {
    match told.tasks[..] {
        [TaskRange { first, .. }, .., TaskRange { last, .. }] if told.tasks.len() > RANGES => {
            logged.job == told.job && logged.tasks == [TaskRange { first, last, step: 1 }]
        }
        _ => logged == told,
    }
}
