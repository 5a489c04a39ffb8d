//! Sorts attempts into groups, within which an attempt is as likely to fail on one sound node as on another.
//!
//! A *batch* is an array, or the attempts of one program that a user submitted within an hour. Its attempts
//! share their bugs, and a buggy batch that fails quickly is sent to the same free node again and again. So a
//! large batch that ran in several places is a group by itself. The other batches of a class make one group,
//! in which each batch counts only once on a node.

use std::collections::BTreeMap;
use std::time::Duration;

use super::sample::Run;

const BATCH_SPAN: Duration = Duration::from_hours(1);
const LARGE_BATCH: usize = 5;

#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub run: &'a Run,
    /// Groups are numbered in the order of their users.
    pub group: u32,
    /// Whether an earlier attempt of its batch stands for it on its node.
    pub is_repeat: bool,
    /// Whether another attempt stands for the same loss of a node.
    pub shares_loss: bool,
}

impl<'a> Member<'a> {
    fn new(run: &'a Run, group: u32, is_repeat: bool) -> Self {
        Self { run, group, is_repeat, shares_loss: false }
    }
}

/// Puts attempts into the order that [`members`] needs.
pub fn sort(runs: &mut [Run]) {
    runs.sort_unstable_by_key(|run| {
        (run.class, run.program, run.array, run.submitted, run.attempt)
    });
}

/// The attempts, group by group.
pub fn members<'a>(runs: &[&'a Run]) -> Vec<Member<'a>> {
    let mut members = Vec::with_capacity(runs.len());
    let mut group = 0;
    for class in runs.chunk_by(|one, next| one.class == next.class) {
        let mut pooled = Vec::new();
        for batch in batches(class) {
            if batch.len() >= LARGE_BATCH && batch.iter().any(|run| run.places != batch[0].places) {
                members.extend(batch.iter().map(|run| Member::new(run, group, false)));
                group += 1;
                continue;
            }
            pooled.extend(batch.iter().enumerate().map(|(index, run)| {
                let is_beside = |earlier: &&Run| earlier.places.first() == run.places.first();
                (*run, batch[..index].iter().any(is_beside))
            }));
        }
        members
            .extend(pooled.into_iter().map(|(run, is_repeat)| Member::new(run, group, is_repeat)));
        group += 1;
    }
    count_each_loss_once(&mut members);
    members
}

fn batches<'a, 'r>(mut rest: &'a [&'r Run]) -> impl Iterator<Item = &'a [&'r Run]> {
    std::iter::from_fn(move || {
        let first = rest.first()?;
        let is_with_first = |run: &&&Run| {
            (run.program, run.array) == (first.program, first.array)
                && run.submitted <= first.submitted + BATCH_SPAN
        };
        rest.split_off(..rest.iter().take_while(is_with_first).count())
    })
}

/// A node that goes down once is one failure, however many jobs it had.
fn count_each_loss_once(members: &mut [Member]) {
    let loss = |run: &Run| {
        let failure = run.failure.as_ref()?;
        Some((*failure.blamed.first()?, failure.lost?))
    };
    let rank = |member: &Member| (member.is_repeat, member.run.attempt);
    let mut first_victims = BTreeMap::new();
    for member in members.iter() {
        if let Some(loss) = loss(member.run) {
            let first = first_victims.entry(loss).or_insert(rank(member));
            *first = rank(member).min(*first);
        }
    }
    for member in members {
        member.shares_loss = loss(member.run).is_some_and(|it| first_victims[&it] != rank(member));
    }
}
