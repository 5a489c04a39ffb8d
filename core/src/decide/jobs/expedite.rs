//! Decides `--requeue=expedite`: which requeued jobs go first, which nodes are kept for them, and when
//! the state of the cluster ends that.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_proto::v1::event::Kind;
use muster_proto::v1::expedite_lapsed::Cause;
use muster_proto::v1::outcome::Kind as Ending;
use muster_proto::v1::{ExpediteLapsed, Hold, JobExpedited, JobState, Outcome, PreemptType};
use muster_slurm::cost::{Work, charge};
use muster_slurm::units::Attempt;

use super::final_state::{has_lost_its_node, is_node_failure};
use crate::facts::{Job, LiveUnit};
use crate::index::{JobDemand, Partition, candidates, fits_idle, obstacle};
use crate::policy::preemption;
use crate::schedule::{StartPermit, starts_jobs};
use crate::state::State;

/// How long nodes are kept, unless `expedite_keep_time` says otherwise.
const KEEP_TIME: Duration = Duration::from_mins(10);

/// Whether a job's script failed, and an Epilog then found fault with a node. As in Slurm, a job with
/// `--requeue=expedite` is requeued for that.
pub(super) fn failed_on_bad_node(job: &Job, ended_state: JobState, outcome: &Outcome) -> bool {
    job.spec.expedite
        && job.spec.requeue()
        && ended_state == JobState::Failed
        && outcome.kind() == Ending::Ran
        && outcome.epilog_failed
}

/// The event that expedites the next attempt, if that is due. The attempt `whole` has these `outcomes`
/// on its nodes, and is being requeued without a hold.
pub(super) fn next_attempt(
    state: &State,
    whole: LiveUnit,
    (ended_state, outcome): (JobState, &Outcome),
    outcomes: &[&Outcome],
) -> Option<Kind> {
    let job = whole.job;
    let parameters = state.config().scheduler.unwrap_or_default();
    let has_lost_a_node = outcomes.iter().copied().any(has_lost_its_node);
    let is_due = ended_state == JobState::NodeFail && has_lost_a_node
        || failed_on_bad_node(job, ended_state, outcome)
        || job.component_ids().any(|other| state.expedited().get(other).is_some());
    if !is_due || !job.spec.expedite || job.hold != Hold::None || parameters.no_expedite {
        return None;
    }
    let is_healthy = |(node, outcome): &(&str, &&Outcome)| {
        !(is_node_failure(outcome) || outcome.epilog_failed || outcome.unkillable)
            && state.outage(node).is_none()
    };
    let healthy = whole.run.nodes().zip(outcomes).filter(is_healthy);
    Some(expedited(state, job, healthy.map(|(node, _)| node)))
}

/// The event that expedites the attempt after this one, and keeps `nodes` for it.
pub(crate) fn expedited<'a>(
    state: &State,
    job: &Job,
    nodes: impl Iterator<Item = &'a str>,
) -> Kind {
    let keep_time = match state.config().scheduler.unwrap_or_default().expedite_keep_s {
        0 => KEEP_TIME,
        seconds => Duration::from_secs(seconds.into()),
    };
    Kind::JobExpedited(JobExpedited {
        attempt: Some(Attempt { number: job.attempt.number + 1, ..job.attempt }.into()),
        kept_nodes: nodes.map(str::to_owned).collect(),
        kept_until_ms: (state.now() + keep_time).0,
    })
}

/// The events for a job's own lapse. The components of a heterogeneous job start together, so they lose
/// their place together.
pub(in crate::decide) fn lapse(state: &State, job: &Job, cause: Cause) -> Vec<Kind> {
    let follows = |other: &&Job| {
        cause != Cause::KeepTime
            && other.id() != job.id()
            && state.expedited().get(other.id()).is_some()
    };
    let others = components(state, job).filter(follows).map(|other| {
        lapsed(other, if other.hold == Hold::None { Cause::Changed } else { Cause::Held })
    });
    [lapsed(job, cause)].into_iter().chain(others).collect()
}

fn components<'a>(state: &'a State, job: &'a Job) -> impl Iterator<Item = &'a Job> {
    job.component_ids().filter_map(move |id| Some(&**state.job(id)?))
}

fn lapsed(job: &Job, cause: Cause) -> Kind {
    Kind::ExpediteLapsed(ExpediteLapsed { attempt: Some(job.attempt.into()), cause: cause.into() })
}

/// Takes the nodes from each expedited job that could not use them, and the place from each that would
/// only be preempted or has a component that waits in the usual order.
pub(in crate::decide) fn review(state: &State) -> Vec<Kind> {
    // Jobs with the same partitions and QOS have the same preemptors.
    let mut is_outranked = BTreeMap::new();
    let waits_its_turn = |job: &Job| job.is_pending() && state.expedited().get(job.id()).is_none();
    let lapses = state.expedited().iter().filter_map(|(id, expedited)| {
        charge(Work::Job, 1);
        let job = state.job(id)?;
        let rank = (&job.spec.partitions, &job.spec.qos);
        if *is_outranked.entry(rank).or_insert_with(|| has_waiting_preemptor(state, job)) {
            Some(lapsed(job, Cause::Outranked))
        } else if components(state, job).any(waits_its_turn) {
            Some(lapsed(job, Cause::Changed))
        } else {
            (!expedited.kept_nodes.is_empty() && is_barred(state, job))
                .then(|| lapsed(job, Cause::Barred))
        }
    });
    lapses.collect()
}

fn partitions<'a>(state: &'a State, job: &'a Job) -> impl Iterator<Item = &'a Partition> {
    let all = job.partitions().iter().filter_map(|name| state.layout().find_partition(name));
    all.filter(|partition| starts_jobs(partition))
}

/// Whether the job waits for more than nodes.
fn is_barred(state: &State, job: &Job) -> bool {
    let is_open = |partition: &Partition| {
        let demand = JobDemand::new(&job.spec, &partition.config, state);
        obstacle(&demand, partition, state).is_none()
            && StartPermit::new(state, job, &demand, partition, state.tres_in_use()).is_ok()
    };
    state.eligibility(job).is_err() || !partitions(state, job).any(is_open)
}

/// Whether a job that could start by preempting this one, if it ran, waits for nodes of its partitions.
fn has_waiting_preemptor(state: &State, job: &Job) -> bool {
    if state.config().preempt_type() == PreemptType::None {
        return false;
    }
    partitions(state, job).any(|own| {
        let nodes = BTreeSet::from_iter(&own.nodes);
        state.layout().partitions().iter().filter(|it| starts_jobs(it)).any(|partition| {
            let fronts = state.queue(partition).groups().filter_map(|(group, ranks)| {
                charge(Work::Glance, 1);
                Some((&group.demand, group.variant.job(state.job(ranks.get_min()?.job)?)))
            });
            fronts.filter(|(_, other)| other.id() != job.id()).any(|(demand, other)| {
                let victim = (&*job.spec.qos, own);
                preemption::terms_by_rank(state, (&other.spec.qos, partition), victim).is_some()
                    && StartPermit::new(state, &other, demand, partition, state.tres_in_use())
                        .is_ok()
                    && candidates(demand, partition, state).iter().any(|it| nodes.contains(it))
                    && fits_idle(demand, partition, state, |it| state.takes_jobs(it, |_| true))
            })
        })
    })
}
