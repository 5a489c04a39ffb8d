//! Works out what the log must hold of a reply that a client was given.

use std::collections::BTreeMap;

use muster_proto::v1::reply::Result::{JobsChanged, Refused, Submitted};
use muster_proto::v1::{Reply, TaskRange};

/// What is kept: bytes of a text, lines of advice, refusals of each code, and ranges of tasks.
const BYTES: usize = 1024;
const LINES: usize = 8;
const REFUSALS: usize = 4;
const RANGES: usize = 8;

/// This repeats the product's rule on purpose, since a checker shares no code with what it checks.
pub fn as_logged(mut told: Reply) -> Reply {
    match &mut told.result {
        Some(Refused(refusal)) => {
            refusal.advice.truncate(LINES);
            for text in refusal.advice.iter_mut().chain([&mut refusal.detail]) {
                text.truncate(text.floor_char_boundary(BYTES));
            }
        }
        Some(JobsChanged(changed)) => {
            let mut counts = BTreeMap::<i32, usize>::new();
            for mut refusal in std::mem::take(&mut changed.refusals) {
                if let [TaskRange { first, .. }, .., TaskRange { last, .. }] = refusal.tasks[..]
                    && refusal.tasks.len() > RANGES
                {
                    refusal.tasks = vec![TaskRange { first, last, step: 1 }];
                }
                let count = counts.entry(refusal.code).or_default();
                *count += 1;
                changed.refusals.extend((*count <= REFUSALS).then_some(refusal));
            }
        }
        _ => {}
    }
    told
}

/// From format 2 on, the log has the name of an attachment in place of a reply's texts. This gives
/// `told` as the log must have it, with the name that `logged` has.
pub fn without_texts(mut told: Reply, logged: &Reply) -> Reply {
    match (&mut told.result, &logged.result) {
        (Some(Refused(told)), Some(Refused(logged))) => {
            told.advice.iter_mut().chain([&mut told.detail]).for_each(String::clear);
            told.attachment.clone_from(&logged.attachment);
        }
        (Some(Submitted(told)), Some(Submitted(logged))) => {
            told.filter_message.clear();
            told.attachment.clone_from(&logged.attachment);
        }
        (Some(JobsChanged(told)), Some(JobsChanged(logged))) => {
            told.refusals.iter_mut().for_each(|refusal| refusal.filter_message.clear());
            told.filter_messages.iter_mut().for_each(|message| message.text.clear());
            told.attachment.clone_from(&logged.attachment);
        }
        _ => {}
    }
    told
}
