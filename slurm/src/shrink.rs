//! The sizes of an attempt that has outlived nodes. As in Slurm, accounting has a record for each size.

use std::borrow::Cow;

use muster_proto::v1::{Allocation, JobState, JobView, NodeLoss, Outcome, Share, Totals, outcome};

pub fn totals<'a>(shares: impl IntoIterator<Item = &'a Share>) -> Totals {
    shares.into_iter().fold(Totals::default(), |sum, share| Totals {
        nodes: sum.nodes + 1,
        tasks: sum.tasks.saturating_add(share.tasks),
        cpus: sum.cpus.saturating_add(share.cpus.len() as u32),
        memory_mib: sum.memory_mib.saturating_add(share.memory_mib),
        gpus: sum.gpus.saturating_add(share.gpus.len() as u32),
    })
}

pub fn lost_shares(loss: &NodeLoss) -> impl Iterator<Item = &Share> {
    loss.shares.iter().flat_map(|lost| &lost.share)
}

/// The nodes that an attempt has lost, in the order of their loss.
pub fn lost_nodes<'a>(
    losses: impl IntoIterator<Item = &'a NodeLoss>,
) -> impl Iterator<Item = &'a str> {
    losses.into_iter().flat_map(lost_shares).map(|share| &*share.node)
}

/// Turns the allocation after a loss into the one before it.
pub fn restore(allocation: &mut Allocation, loss: &NodeLoss) {
    for lost in &loss.shares {
        let place = allocation.shares.len().min(lost.place as usize);
        allocation.shares.insert(place, lost.share.clone().unwrap_or_default());
    }
    allocation.charge.clone_from(&loss.charge);
}

/// The share of the node that ran the script, if the attempt has lost that node, with the loss.
pub fn lost_host<'a>(
    losses: impl IntoIterator<Item = &'a NodeLoss>,
) -> Option<(&'a NodeLoss, &'a Share)> {
    losses.into_iter().find_map(|loss| {
        let first = loss.shares.first().filter(|lost| lost.place == 0)?;
        Some((loss, first.share.as_ref()?))
    })
}

/// An attempt's records in accounting, the latest first. Each has one allocation and the steps that
/// started under it. Together they have all the attempt's time.
pub fn records(job: &JobView) -> impl Iterator<Item = Cow<'_, JobView>> {
    let common = job.losses.last().map(|_| JobView {
        allocation: None,
        losses: Vec::new(),
        steps: Vec::new(),
        ..job.clone()
    });
    let whole = common.is_none().then_some(Cow::Borrowed(job));
    let mut allocation = common.as_ref().and_then(|_| job.allocation.clone());
    let parts = (0..=job.losses.len()).rev().filter_map(move |index| {
        let (common, allocation) = common.as_ref().zip(allocation.as_mut())?;
        let (since, until) = (job.losses[..index].last(), job.losses.get(index));
        until.iter().for_each(|loss| restore(allocation, loss));
        let span_ms = since.map_or(i64::MIN, |it| it.at_ms)..until.map_or(i64::MAX, |it| it.at_ms);
        let steps = job.steps.iter().filter(|step| span_ms.contains(&step.start_ms));
        let steps = Vec::from_iter(steps.cloned());
        // Nodes that fail within one second end one record.
        if steps.is_empty() && span_ms.start / 1000 == span_ms.end / 1000 {
            return None;
        }
        let mut record = JobView { allocation: Some(allocation.clone()), steps, ..common.clone() };
        until.iter().for_each(|loss| end_at(&mut record, loss));
        since.iter().for_each(|loss| begin_at(&mut record, loss));
        Some(Cow::Owned(record))
    });
    whole.into_iter().chain(parts)
}

fn begin_at(record: &mut JobView, loss: &NodeLoss) {
    record.is_later_record = true;
    record.submit_ms = loss.at_ms;
    record.eligible_ms = Some(loss.at_ms);
    record.start_ms = Some(loss.at_ms);
    record.suspended_ms = record.suspended_ms.saturating_sub(loss.suspended_ms);
}

/// The steps that outlast the record end with it. They and the script keep all their usage.
fn end_at(record: &mut JobView, loss: &NodeLoss) {
    let only_usage = |outcome: Option<Outcome>| {
        let usage = outcome.and_then(|outcome| outcome.usage);
        Some(Outcome { kind: outcome::Kind::Ran.into(), usage, ..Outcome::default() })
    };
    for step in &mut record.steps {
        if step.end_ms.is_none_or(|end_ms| end_ms > loss.at_ms) {
            step.set_state(JobState::Resizing);
            step.end_ms = Some(loss.at_ms);
            step.suspended_ms = step.suspended_ms.min(loss.suspended_ms);
            step.stop = None;
            step.outcome = only_usage(step.outcome.take());
        }
    }
    record.set_state(JobState::Resizing);
    record.end_ms = Some(loss.at_ms);
    record.suspended_ms = loss.suspended_ms;
    record.losses = vec![loss.clone()];
    record.outcome = only_usage(record.outcome.take());
    record.reason.clear();
    record.stop = None;
    record.requeued = false;
    (record.preempt_ms, record.preempted_by) = (None, 0);
}
