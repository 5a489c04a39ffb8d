//! What the log had established about usage at one entry.

use std::collections::BTreeMap;

use muster_proto::v1::{Association, BilledRun, BilledSize, Head, JobSpec, Share, StoredBooks};
use muster_slurm::associations::Associations;
use muster_slurm::shrink::{lost_shares, totals};
use muster_slurm::units::{Attempt, Time};

use crate::facts::{Facts, Job, JobRun};

/// The attempts that were credited, each with how many credits came before its own.
pub type Credits = BTreeMap<Attempt, u64>;

/// Together with the first `endings` attempts and `credits` credits of the history, which never change,
/// this gives every figure as it stood at `head`.
pub struct Books {
    pub(super) head: Head,
    pub(super) endings: u64,
    /// How many attempts had been credited.
    pub(super) credits: u64,
    pub(super) directory: Associations,
    pub(super) running: BTreeMap<Attempt, BilledRun>,
}

impl Books {
    /// `head` is that of `facts`. Running jobs count up to its time.
    pub fn new(facts: &Facts, head: Head) -> Self {
        let now = Time(head.time_ms);
        let running =
            facts.jobs(..).filter_map(|job| Some((job.attempt, billed_run(job, now, false)?)));
        let directory = facts.directory().clone();
        Self {
            head,
            endings: facts.endings(),
            credits: facts.credits(),
            directory,
            running: running.collect(),
        }
    }

    pub(super) fn now(&self) -> Time {
        Time(self.head.time_ms)
    }

    /// The run of an ended attempt, with any credit that these books have.
    pub(super) fn ended_run(&self, job: &Job, credits: &Credits) -> Option<BilledRun> {
        let is_credited = credits.get(&job.attempt).is_some_and(|number| *number < self.credits);
        billed_run(job, self.now(), is_credited)
    }

    /// Whether a run counts for the account `top`.
    pub(super) fn has_below(&self, top: &str, run: &BilledRun) -> bool {
        self.is_below(top, run.association, &run.account, Time(run.submit_ms))
    }

    fn is_below(&self, top: &str, association: u32, account: &str, submitted: Time) -> bool {
        let spec = JobSpec { association, account: account.into(), ..JobSpec::default() };
        account == top || self.directory.accounts_above(&spec, submitted).iter().any(|it| it == top)
    }

    /// Whether the `later` books may put a job of these under another user, or on the other side of
    /// the account `top`.
    pub(super) fn is_rearranged_in(&self, later: &Self, top: &str) -> bool {
        let both = [self, later];
        both.iter().flat_map(|books| books.directory.live_and_deleted()).any(|association| {
            let Association { id, ref account, .. } = *association;
            let is_renamed = matches!(
                both.map(|books| books.directory.user_of(id)),
                [Some(old), Some(new)] if old != new
            );
            // A job with no association goes by the account that had the name when it was submitted.
            [Time(0), Time::FOR_EVER].into_iter().any(|submitted| {
                let [was_below, is_below] =
                    both.map(|books| books.is_below(top, id, account, submitted));
                was_below != is_below || is_below && is_renamed
            })
        })
    }
}

impl From<Books> for StoredBooks {
    fn from(Books { head, endings, credits, directory, running }: Books) -> Self {
        let accounts = Some(directory.tree());
        Self {
            head: Some(head),
            endings,
            credits,
            accounts,
            running: running.into_values().collect(),
        }
    }
}

impl From<StoredBooks> for Books {
    fn from(StoredBooks { head, endings, credits, accounts, running }: StoredBooks) -> Self {
        let running = running.into_iter().map(|run| (run.attempt.unwrap_or_default().into(), run));
        Self {
            head: head.unwrap_or_default(),
            endings,
            credits,
            directory: accounts.unwrap_or_default().into(),
            running: running.collect(),
        }
    }
}

/// `None` for an attempt that has not started. Time that is given back to a job belongs in
/// `suspended_ms` and `credited_ms`, and then shows as a credit in each closed period that it
/// bears on.
pub(super) fn billed_run(job: &Job, now: Time, is_credited: bool) -> Option<BilledRun> {
    let run = job.run()?;
    let end = job.end().map_or(now, |end| end.at);
    let (suspended, credited) = match is_credited {
        true => (end.since(run.started), end.since(run.started)),
        false => (run.suspension.total(end), run.suspension.frozen),
    };
    let shares = &run.allocation.shares;
    let sum = |count: fn(&Share) -> u64| shares.iter().map(count).fold(0, u64::saturating_add);
    Some(BilledRun {
        attempt: Some(job.attempt.into()),
        job: job.submitted_id().0,
        task: job.part.as_ref().and_then(|part| part.tasks.only()),
        association: job.spec.association,
        account: job.spec.account.clone(),
        owner: job.owner.name.clone(),
        uid: job.owner.uid,
        imported: job.is_imported(),
        submit_ms: job.submitted.0,
        start_ms: run.started.0,
        end_ms: end.0,
        suspended_ms: suspended.as_millis() as u64,
        credited_ms: credited.as_millis() as u64,
        cpus: sum(|share| share.cpus.len() as u64),
        gpus: sum(|share| share.gpus.len() as u64),
        memory_mib: sum(|share| share.memory_mib),
        nodes: shares.len() as u64,
        earlier_sizes: earlier_sizes(run, is_credited),
        billing_millionths: run.allocation.charge.as_ref().map_or(0, |it| it.billing_millionths),
    })
}

fn earlier_sizes(run: &JobRun, is_credited: bool) -> Vec<BilledSize> {
    let mut held = None;
    let sizes = run.losses.iter().rev().map(|loss| {
        let held = held.get_or_insert_with(|| totals(&run.allocation.shares));
        let lost = totals(lost_shares(loss));
        held.cpus += lost.cpus;
        held.gpus += lost.gpus;
        held.nodes += lost.nodes;
        held.memory_mib = held.memory_mib.saturating_add(lost.memory_mib);
        BilledSize {
            end_ms: loss.at_ms,
            suspended_ms: match is_credited {
                true => Time(loss.at_ms).since(run.started).as_millis() as u64,
                false => loss.suspended_ms,
            },
            cpus: held.cpus.into(),
            gpus: held.gpus.into(),
            memory_mib: held.memory_mib,
            nodes: held.nodes.into(),
            billing_millionths: loss.charge.as_ref().map_or(0, |it| it.billing_millionths),
        }
    });
    let mut sizes = Vec::from_iter(sizes);
    sizes.reverse();
    sizes
}
