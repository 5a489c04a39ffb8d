//! Checks a start against the limits and the rules of access. These leave no room for doubt, since the
//! scheduler checks them on the very state that the log has.

use muster_proto::v1::JobSpec;

use super::start::Start;
use crate::fairness::queue::{has_node, starts_jobs};
use crate::index::{Ineligibility, SizeLimits, barrier, is_open, kept_until, within_reach};
use crate::policy::limits::{LimitExcess, LimitSource};
use crate::schedule::{PolicyVeto, StartPermit};
use crate::state::State;

/// The first rule that the start breaks, as the words that follow "starts".
pub fn breach(state: &State, start: &Start) -> Option<String> {
    ineligibility(state, start)
        .or_else(|| of_partition(state, start))
        .or_else(|| of_reservations(state, start))
        .or_else(|| of_accounts(state, start))
}

fn ineligibility(state: &State, start: &Start) -> Option<String> {
    let words = match state.eligibility(&start.job).err()? {
        Ineligibility::Held => "while it is held",
        Ineligibility::Dependency(_) => "before its dependency is met",
        Ineligibility::Begin(_) => "before its begin time",
        Ineligibility::Reservation(_) => "before its reservation",
        Ineligibility::NoReservation => "in a reservation that does not admit it",
        Ineligibility::Throttle => "beyond the throttle of its array",
    };
    Some(words.into())
}

fn of_partition(state: &State, start: &Start) -> Option<String> {
    let partition = start.partition(state);
    let SizeLimits { min_nodes, max_nodes, max_time, .. } = start.demand.limits;
    let words = if !start.job.spec.partitions.contains(&partition.config.name) {
        "which it did not ask for"
    } else if !starts_jobs(partition) {
        "which is not up"
    } else if !start.nodes().all(|node| has_node(state, partition, node)) {
        "on a node that the partition does not have"
    } else if start.job.time_limit() > max_time {
        "beyond its MaxTime"
    } else if !(min_nodes..=max_nodes).contains(&(start.portions.len() as u32)) {
        "beyond its MinNodes or MaxNodes"
    } else {
        return None;
    };
    Some(format!("in the partition {}, {words}", partition.config.name))
}

fn of_reservations(state: &State, start: &Start) -> Option<String> {
    let span = state.now()..start.end;
    start.portions.iter().find_map(|portion| {
        let (demand, node) = (&start.demand, portion.node);
        let name = &state.layout().node(node).name;
        let takes_a_part = !state.parts_of(node).is_empty()
            && !within_reach(state, demand, node, state.free(node)).covers(&portion.load);
        if let Some(other) = barrier(state, demand, node, &span) {
            Some(format!("on {name}, and would run into the reservation {}", other.name))
        } else if kept_until(state, demand, node) > Some(span.start) {
            Some(format!("on {name}, which is kept for an expedited job"))
        } else if !is_open(state, demand, node, &span) {
            Some(format!("on {name}, outside its reservation"))
        } else {
            takes_a_part.then(|| format!("with more of {name} than the reservations leave it"))
        }
    })
}

fn of_accounts(state: &State, start: &Start) -> Option<String> {
    let partition = start.partition(state);
    let permit = StartPermit::new(state, &start.job, &start.demand, partition, state.tres_in_use());
    Some(match permit.and_then(|permit| permit.covers(&start.portions)).err()? {
        PolicyVeto::Bar(denial) => {
            let words = denial.describe(&start.job.spec);
            format!("in the partition {}, which {words}", partition.config.name)
        }
        PolicyVeto::Limit(LimitExcess { rule, .. }) => {
            let source = match rule.source {
                LimitSource::Qos(qos) => format!("the QOS {}", qos.name),
                LimitSource::Association(it) if it.user.is_empty() => {
                    format!("the account {}", it.account)
                }
                LimitSource::Association(it) => format!("{} in {}", it.user, it.account),
            };
            format!("in spite of {} of {source}", rule.setting())
        }
        PolicyVeto::Deadline => "too late for its deadline".into(),
    })
}

/// A field that bears on a job's turn and has changed in a way that the leader never changes it by itself.
pub fn unasked_change(old: &JobSpec, new: &JobSpec) -> Option<&'static str> {
    let changes = [
        ("priority", old.priority != new.priority),
        ("nice value", old.nice != new.nice),
        ("QOS", old.qos != new.qos && !old.qos_choices.contains(&new.qos)),
        ("account", old.association != new.association),
        ("partition", old.partitions != new.partitions),
    ];
    changes.into_iter().find_map(|(field, is_changed)| is_changed.then_some(field))
}
