//! Takes from the facts what an event is about to replace. An event holds only the new values, so
//! this is what tells a reader the old ones.

use std::collections::BTreeMap;

use muster_proto::v1::edit::Kind as Edit;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{
    self, ArrayThrottled, Batch, Edits, Event, JobHeld, JobScope, JobSpec, JobUpdated, NodeChanged,
    NodeRemarks, NodesPowered, Replaced, ReplacedByEntry,
};
use muster_slurm::associations::Associations;
use muster_slurm::lists::LONG_BYTES;
use muster_slurm::units::JobId;

use crate::facts::event_traits::{EventSubject, EventTraits};
use crate::facts::{ApplyError, Facts, Job, Payer};
use crate::state::LogFollower;

/// An array begins to accrue anew whenever a task leaves it. So that this is not quadratic, the tasks
/// of a larger one are noted only when it is held or updated.
const TASKS_NOTED: u32 = 4096;

/// Applies a batch as [`LogFollower::apply`] does, and also returns what its events replaced.
pub fn apply_and_note(
    state: &mut impl LogFollower,
    batch: &Batch,
    term: u64,
) -> Result<(Vec<Job>, ReplacedByEntry), ApplyError> {
    let mut upcoming = (0..).zip(batch.transactions.iter().flat_map(|it| &it.events));
    let mut events = Vec::new();
    let ended = state.apply_watched(batch, term, |facts| {
        if let Some((ordinal, Event { kind: Some(kind) })) = upcoming.next() {
            events.extend(replaced_by(facts, kind).map(|it| Replaced { ordinal, ..it }));
        }
    })?;
    Ok((ended, ReplacedByEntry { events }))
}

/// `facts` are those just before the event. Returns `None` for an event that replaces nothing.
///
/// The match has no wildcard arm, so a new kind of event does not compile until it is placed.
pub fn replaced_by(facts: &Facts, event: &Kind) -> Option<Replaced> {
    let job = match EventTraits::of(event).subject {
        EventSubject::Job(id) => facts.job(JobId(id)).map(|job| &**job),
        _ => None,
    };
    let of_job =
        |earlier: Option<Kind>| Some(Replaced { job: Some(scope(job?)), ..with_earlier(earlier) });
    Some(match event {
        Kind::Configured(_) => with_earlier(
            facts.is_configured().then(|| Kind::Configured(facts.config().clone().into())),
        ),
        Kind::PartitionUpdated(new) => {
            let all = facts.config().partitions.iter();
            let old = all.filter(|old| old.name == new.name || old.is_default && new.is_default);
            with_earlier(old.cloned().map(Kind::PartitionUpdated))
        }
        Kind::Reserved(v1::Reservation { name, .. }) | Kind::Unreserved(name) => {
            with_earlier(facts.reservation(name).cloned().map(Kind::Reserved))
        }
        Kind::NodeChanged(NodeChanged { node, .. }) => {
            let outage = facts.outage(node).cloned();
            with_earlier([Kind::NodeChanged(NodeChanged { node: node.clone(), outage })])
        }
        Kind::NodeRemarked(NodeRemarks { node, .. }) => {
            with_earlier([Kind::NodeRemarked(facts.node_remarks(node))])
        }
        Kind::NodesPowered(new) => with_earlier(powers(facts, &new.nodes).map(Kind::NodesPowered)),
        Kind::DirectoryEdited(edits) => edited(facts, edits),
        &Kind::ArrayThrottled(ArrayThrottled { array, .. }) => {
            let throttle = facts.array(JobId(array))?.throttle;
            with_earlier([Kind::ArrayThrottled(ArrayThrottled { array, throttle })])
        }
        Kind::JobHeld(new) => {
            of_job(Some(Kind::JobHeld(JobHeld { hold: job?.hold.into(), ..*new })))?
        }
        Kind::JobUpdated(new) => {
            let spec = Some(shortened(job?.whole_spec(), new.spec.as_ref()?));
            let old = JobUpdated { job: new.job, spec, ..JobUpdated::default() };
            of_job(Some(Kind::JobUpdated(old.into())))?
        }
        Kind::JobRemarked(_) => {
            Replaced { remarks: facts.remarks(), endings: facts.endings(), ..Replaced::default() }
        }
        // A job that still waits may yet be split, or moved to another account or partition.
        Kind::JobAccruing(_) | Kind::MilestonePassed(_) | Kind::MailDue(_) => {
            job.filter(|job| job.is_pending() && job.task_count() <= TASKS_NOTED)?;
            of_job(None)?
        }
        Kind::Founded(_)
        | Kind::Forked(_)
        | Kind::FormatRaised(_)
        | Kind::HostsInvited(_)
        | Kind::HostJoined(_)
        | Kind::SuspectsChanged(_)
        | Kind::HostRevoked(_)
        | Kind::InvitationRevoked(_)
        | Kind::UsageImported(_)
        | Kind::UsageDecayed(_)
        | Kind::JobIdsTaken(_)
        | Kind::JobImported(_)
        | Kind::OwnerKeyMade(_)
        | Kind::NodeRegistered(_)
        | Kind::GpuError(_)
        | Kind::ProgramDue(_)
        | Kind::ProgramEnded(_)
        | Kind::CrontabSet(_)
        | Kind::TokenIssued(_)
        | Kind::PeriodClosed(_)
        | Kind::JobCredited(_)
        | Kind::Undone(_)
        | Kind::JobAgeRestored(_)
        | Kind::JobSubmitted(_)
        | Kind::TasksSplit(_)
        | Kind::JobRevived(_)
        | Kind::JobStarted(_)
        | Kind::JobReady(_)
        | Kind::JobSuspended(_)
        | Kind::JobThawed(_)
        | Kind::JobShrunk(_)
        | Kind::JobExpedited(_)
        | Kind::ExpediteLapsed(_)
        | Kind::JobWarned(_)
        | Kind::JobPreempted(_)
        | Kind::Signalled(_)
        | Kind::Stopping(_)
        | Kind::ShareEnded(_)
        | Kind::JobEnded(_)
        | Kind::StepStarted(_)
        | Kind::StepEnded(_)
        | Kind::RequestRefused(_)
        | Kind::PayloadRead(_)
        | Kind::Erased(_)
        | Kind::MailHandled(_) => return None,
    })
}

fn with_earlier(earlier: impl IntoIterator<Item = Kind>) -> Replaced {
    let earlier = earlier.into_iter().map(|kind| Event { kind: Some(kind) }).collect();
    Replaced { earlier, ..Replaced::default() }
}

pub(super) fn scope(job: &Job) -> JobScope {
    let tasks = job.part.as_deref().map(v1::Tasks::from);
    JobScope { partitions: job.partitions().to_vec(), tasks, ..scope_of_spec(&job.spec) }
}

pub(super) fn scope_of_spec(spec: &JobSpec) -> JobScope {
    JobScope {
        account: spec.account.clone(),
        qos: spec.qos.clone(),
        partitions: spec.partitions.clone(),
        reservation: spec.reservation.clone(),
        tasks: None,
    }
}

/// Cuts the long lists that an update replaces, so that `old` is never much larger than the event.
fn shortened(mut old: JobSpec, new: &JobSpec) -> JobSpec {
    let cut = |old: &mut String, new: &String| {
        if old.len() > LONG_BYTES && old != new {
            old.truncate(old.floor_char_boundary(LONG_BYTES));
            *old += "...";
        }
    };
    cut(&mut old.dependency, &new.dependency);
    if let Some((old, new)) = old.resources.as_mut().zip(new.resources.as_ref()) {
        cut(&mut old.required_nodes, &new.required_nodes);
        cut(&mut old.excluded_nodes, &new.excluded_nodes);
    }
    old
}

/// Groups the nodes by their present power state.
fn powers(facts: &Facts, nodes: &[String]) -> impl Iterator<Item = NodesPowered> + use<> {
    let mut alike = BTreeMap::<_, NodesPowered>::new();
    for name in nodes {
        let power = facts.node(name).map(|node| node.power.clone()).unwrap_or_default();
        let group = alike.entry((power.phase, power.wish)).or_default();
        group.nodes.push(name.clone());
        group.power = Some(power);
    }
    alike.into_values()
}

fn edited(facts: &Facts, edits: &Edits) -> Replaced {
    let mut directory = facts.directory().clone();
    let mut records = Vec::new();
    let mut raw_usages = Vec::new();
    for edit in edits.edits.iter().flat_map(|edit| &edit.kind) {
        records.push(v1::Edit { kind: record(&directory, edit) });
        let payers = match edit {
            Edit::ResetAssociation(id) => {
                Some(directory.subtree(*id).into_iter().map(Payer::Association).collect())
            }
            Edit::ResetQos(name) => Some(vec![Payer::Qos(name.clone())]),
            _ => None,
        };
        raw_usages.extend(payers.map(|payers| raw_usage(facts, &payers)));
        directory.edit(edit);
    }
    let earlier = Kind::DirectoryEdited(Edits { edits: records, ..Edits::default() });
    Replaced { raw_usages, ..with_earlier([earlier]) }
}

/// The record that an edit names, if it exists.
fn record(directory: &Associations, edit: &Edit) -> Option<Edit> {
    match edit {
        Edit::Account(v1::Account { name, .. }) | Edit::RemoveAccount(name) => {
            directory.accounts.get(name).cloned().map(Edit::Account)
        }
        Edit::Person(v1::Person { name, .. }) | Edit::RemovePerson(name) => {
            directory.people.get(name).cloned().map(Edit::Person)
        }
        Edit::Qos(v1::Qos { name, .. }) | Edit::RemoveQos(name) => {
            directory.qos.get(name).cloned().map(Edit::Qos)
        }
        Edit::Association(v1::Association { id, .. })
        | Edit::RemoveAssociation(id)
        | Edit::ResetAssociation(id) => directory.association(*id).cloned().map(Edit::Association),
        Edit::ResetQos(_) | Edit::RenamePerson(_) => None,
    }
}

/// Billing times seconds, as `sshare` shows it.
fn raw_usage(facts: &Facts, payers: &[Payer]) -> u64 {
    let used = payers.iter().map(|payer| facts.meters().used(payer, facts.now()).get("billing"));
    u64::try_from(used.sum::<u128>() / 1_000_000_000).unwrap_or(u64::MAX)
}
