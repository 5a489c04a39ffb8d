//! Splits an answer into pages that each fit a gRPC message, and merges the pages again.

use prost::Message;

use crate::v1::{Answer, Directory, Statement, UsageView};

/// The size of one list in one page. The longest row has a few hundred kilobytes, and most have a
/// hundred bytes.
const LIST_BYTES: usize = 1 << 20;

/// Splits an answer that has no jobs into pages.
pub fn split(mut answer: Answer) -> Vec<Answer> {
    let mut later = Vec::new();
    later.extend(overflow(&mut answer.nodes).map(|nodes| Answer { nodes, ..Answer::default() }));
    later.extend(overflow(&mut answer.shares).map(|shares| Answer { shares, ..Answer::default() }));
    later.extend(overflow(&mut answer.hosts).map(|hosts| Answer { hosts, ..Answer::default() }));
    let invitations = overflow(&mut answer.invitations);
    later.extend(invitations.map(|invitations| Answer { invitations, ..Answer::default() }));
    let limits = overflow(&mut answer.limit_usage);
    later.extend(limits.map(|limit_usage| Answer { limit_usage, ..Answer::default() }));
    let reservations = overflow(&mut answer.reservations);
    later.extend(reservations.map(|reservations| Answer { reservations, ..Answer::default() }));
    if let Some(directory) = &mut answer.directory {
        let none = Directory::default;
        let associations = overflow(&mut directory.associations);
        let parts = associations.map(|associations| Directory { associations, ..none() });
        let parts = parts
            .chain(overflow(&mut directory.people).map(|people| Directory { people, ..none() }));
        later.extend(parts.map(|part| Answer { directory: Some(part), ..Answer::default() }));
    }
    if let Some(usage) = &mut answer.usage {
        let none = UsageView::default;
        let reservations = overflow(&mut usage.reservations);
        let parts = overflow(&mut usage.users).map(|users| UsageView { users, ..none() });
        let parts =
            parts.chain(reservations.map(|reservations| UsageView { reservations, ..none() }));
        later.extend(parts.map(|part| Answer { usage: Some(part), ..Answer::default() }));
    }
    if let Some(statement) = &mut answer.statement {
        let none = Statement::default;
        let corrections = overflow(&mut statement.corrections);
        let parts = overflow(&mut statement.usage).map(|usage| Statement { usage, ..none() });
        let parts = parts.chain(corrections.map(|corrections| Statement { corrections, ..none() }));
        later.extend(parts.map(|part| Answer { statement: Some(part), ..Answer::default() }));
    }
    [answer].into_iter().chain(later).collect()
}

/// Leaves the first page's rows in `rows`, and returns the rows of each further page.
fn overflow<T: Message>(rows: &mut Vec<T>) -> impl Iterator<Item = Vec<T>> + use<T> {
    let mut pages = Vec::<Vec<T>>::new();
    let mut bytes = LIST_BYTES;
    for row in std::mem::take(rows) {
        if bytes >= LIST_BYTES {
            pages.push(Vec::new());
            bytes = 0;
        }
        bytes += row.encoded_len();
        pages.last_mut().expect("one was just begun").push(row);
    }
    let mut pages = pages.into_iter();
    *rows = pages.next().unwrap_or_default();
    pages
}

/// Merges a page into the answer as protobuf does, and joins a job's continuation rows to its first
/// row. Jobs and nodes are moved, not encoded again.
pub fn merge(answer: &mut Answer, mut page: Answer) {
    for mut row in std::mem::take(&mut page.jobs) {
        match answer.jobs.last_mut().filter(|_| row.is_continuation) {
            Some(first) => first.steps.append(&mut row.steps),
            None => answer.jobs.push(row),
        }
    }
    answer.nodes.append(&mut page.nodes);
    answer.merge(page.encode_to_vec().as_slice()).expect("what prost encoded, it decodes");
}
