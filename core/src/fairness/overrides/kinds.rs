//! Tells which events are overrides.

use muster_proto::v1::edit::Kind as Edit;
use muster_proto::v1::event::Kind;
use muster_proto::v1::r#override::Kind as OverrideKind;
use muster_proto::v1::{
    Association, Config, Hold, JobSpec, Limit, PartitionConfig, Qos, User, limit,
};
use muster_slurm::units::JobId;

use crate::facts::Job;
use crate::policy::sizing::is_untimed;
use crate::state::State;

/// The kind of override that an event of `caller` is, and its job if it has one. `state` is the one before
/// the event.
pub fn classify(
    state: &State,
    caller: &User,
    event: &Kind,
) -> Option<(OverrideKind, Option<JobId>)> {
    let of_another = |id| state.job(JobId(id)).filter(|job| job.owner.uid != caller.uid);
    let (kind, job) = match event {
        Kind::JobSubmitted(it) => {
            (of_turn(&JobSpec::default(), it.spec.as_ref()?, false)?, Some(it.job))
        }
        Kind::JobUpdated(it) => {
            let job = state.job(JobId(it.job))?;
            (of_update(state, job, it.spec.as_ref()?, of_another(it.job).is_some())?, Some(it.job))
        }
        Kind::JobHeld(it) => {
            let is_release = of_another(it.job).map(|_| it.hold() == Hold::None)?;
            (if is_release { OverrideKind::Release } else { OverrideKind::Hold }, Some(it.job))
        }
        Kind::JobSuspended(it) => {
            let job = of_another(it.attempt?.job).filter(|_| it.suspended)?;
            (OverrideKind::Suspend, Some(job.id().0))
        }
        Kind::Reserved(_) | Kind::Unreserved(_) => (OverrideKind::Reservation, None),
        Kind::UsageDecayed(_) | Kind::UsageImported(_) => (OverrideKind::Usage, None),
        Kind::JobCredited(_) => (OverrideKind::Usage, None),
        Kind::DirectoryEdited(it) => {
            (it.edits.iter().find_map(|edit| of_edit(state, edit.kind.as_ref()?))?, None)
        }
        Kind::PartitionUpdated(new) => (of_partition(state, new)?, None),
        Kind::Configured(new) => (of_config(state, new)?, None),
        Kind::Founded(_)
        | Kind::Forked(_)
        | Kind::FormatRaised(_)
        | Kind::HostsInvited(_)
        | Kind::HostJoined(_)
        | Kind::SuspectsChanged(_)
        | Kind::HostRevoked(_)
        | Kind::InvitationRevoked(_)
        | Kind::JobImported(_)
        | Kind::JobIdsTaken(_)
        | Kind::NodeRegistered(_)
        | Kind::GpuError(_)
        | Kind::NodeChanged(_)
        | Kind::NodeRemarked(_)
        | Kind::NodesPowered(_)
        | Kind::TasksSplit(_)
        | Kind::ArrayThrottled(_)
        | Kind::JobAccruing(_)
        | Kind::JobRevived(_)
        | Kind::JobStarted(_)
        | Kind::JobReady(_)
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
        | Kind::JobRemarked(_)
        | Kind::StepStarted(_)
        | Kind::StepEnded(_)
        | Kind::MilestonePassed(_)
        | Kind::MailDue(_)
        | Kind::MailHandled(_)
        | Kind::ProgramDue(_)
        | Kind::ProgramEnded(_)
        | Kind::CrontabSet(_)
        | Kind::RequestRefused(_)
        | Kind::PayloadRead(_)
        | Kind::TokenIssued(_)
        | Kind::PeriodClosed(_)
        | Kind::Undone(_)
        | Kind::JobAgeRestored(_)
        | Kind::OwnerKeyMade(_)
        | Kind::Erased(_) => return None,
    };
    Some((kind, job.map(JobId)))
}

fn of_turn(old: &JobSpec, new: &JobSpec, is_of_another: bool) -> Option<OverrideKind> {
    let is_reniced = new.nice != old.nice && (new.nice < 0 || is_of_another);
    (new.priority != old.priority)
        .then_some(OverrideKind::Priority)
        .or(is_reniced.then_some(OverrideKind::Nice))
}

fn of_update(state: &State, job: &Job, new: &JobSpec, is_of_another: bool) -> Option<OverrideKind> {
    let old = &*job.spec;
    let is_moved = (&new.qos, &new.partitions, &new.account, &new.reservation)
        != (&old.qos, &old.partitions, &old.account, &old.reservation);
    let mut partitions = new.partitions.iter().filter_map(|it| state.layout().find_partition(it));
    let is_owners_choice = !is_of_another
        && job.is_pending()
        && partitions.any(|it| new.time_limit_minutes() <= it.config.max_time_minutes);
    let is_extended =
        new.time_limit_minutes > old.time_limit_minutes && !is_untimed(new) && !is_owners_choice;
    of_turn(old, new, is_of_another)
        .or((is_moved && is_of_another).then_some(OverrideKind::Move))
        .or((is_of_another && new.begin_ms > old.begin_ms).then_some(OverrideKind::Hold))
        .or(is_extended.then_some(OverrideKind::TimeLimit))
}

/// A new record is no override: it is how the policy is first stated.
fn of_edit(state: &State, edit: &Edit) -> Option<OverrideKind> {
    let directory = state.directory();
    match edit {
        Edit::ResetAssociation(_) | Edit::ResetQos(_) => Some(OverrideKind::Usage),
        Edit::Qos(new) => of_qos(directory.qos.get(&new.name)?, new),
        Edit::Association(new) => of_association(state, directory.association(new.id)?, new),
        Edit::Account(_) | Edit::Person(_) | Edit::RenamePerson(_) => None,
        Edit::RemoveAccount(_) | Edit::RemovePerson(_) => None,
        Edit::RemoveAssociation(_) | Edit::RemoveQos(_) => None,
    }
}

fn either(is_reranked: bool, is_eased: bool) -> Option<OverrideKind> {
    is_reranked.then_some(OverrideKind::Ranking).or(is_eased.then_some(OverrideKind::Limit))
}

fn of_qos(old: &Qos, new: &Qos) -> Option<OverrideKind> {
    either(
        (old.priority, old.usage_factor_millionths, &old.preempt)
            != (new.priority, new.usage_factor_millionths, &new.preempt),
        eases(&old.limits, &new.limits)
            || (&old.flags, old.limit_factor_millionths)
                != (&new.flags, new.limit_factor_millionths),
    )
}

fn of_association(state: &State, old: &Association, new: &Association) -> Option<OverrideKind> {
    let directory = state.directory();
    // A limit of its own lifts an association above the one that it had inherited.
    let inherited = Vec::from_iter(directory.lineage(old).skip(1).flat_map(|it| &it.limits));
    let lifts = |own: &Limit| {
        let nearest = inherited.iter().find(|it| is_same(it, own));
        !old.limits.contains(own) && nearest.is_some_and(|it| own.value > it.value)
    };
    either(
        (old.shares, old.priority, &old.parent) != (new.shares, new.priority, &new.parent),
        eases(&old.limits, &new.limits)
            || new.limits.iter().any(lifts)
            || old.qos != new.qos && gains_qos(state, old, new),
    )
}

fn gains_qos(state: &State, old: &Association, new: &Association) -> bool {
    let mut edited = state.directory().clone();
    edited.edit(&Edit::Association(new.clone()));
    !edited.allowed_qos(new).is_subset(&state.directory().allowed_qos(old))
}

fn is_same(one: &Limit, other: &Limit) -> bool {
    (one.kind, &one.tres) == (other.kind, &other.tres)
}

/// Whether any of the old limits is gone, or allows more.
fn eases(old: &[Limit], new: &[Limit]) -> bool {
    old.iter().any(|old| {
        new.iter().find(|new| is_same(old, new)).is_none_or(|new| match old.kind() {
            limit::Kind::MinTres => new.value < old.value,
            _ => new.value > old.value,
        })
    })
}

fn of_partition(state: &State, new: &PartitionConfig) -> Option<OverrideKind> {
    let old = &state.layout().find_partition(&new.name)?.config;
    let is_raised =
        |old: Option<u32>, new: Option<u32>| new.unwrap_or(u32::MAX) > old.unwrap_or(u32::MAX);
    let allows_more = |old: &Vec<String>, new: &Vec<String>| {
        !old.is_empty() && (new.is_empty() || new.iter().any(|name| !old.contains(name)))
    };
    let denies_fewer =
        |old: &Vec<String>, new: &Vec<String>| old.iter().any(|it| !new.contains(it));
    either(
        (old.priority_tier, old.priority_factor, &old.billing_weights)
            != (new.priority_tier, new.priority_factor, &new.billing_weights),
        new.max_time_minutes > old.max_time_minutes
            || new.min_nodes < old.min_nodes
            || is_raised(old.max_nodes, new.max_nodes)
            || is_raised(old.max_cpus_per_node, new.max_cpus_per_node)
            || old.max_memory.is_some_and(|old| new.max_memory.is_none_or(|it| it.mib > old.mib))
            || !old.qos.is_empty() && old.qos != new.qos
            || allows_more(&old.allow_accounts, &new.allow_accounts)
            || allows_more(&old.allow_groups, &new.allow_groups)
            || allows_more(&old.allow_qos, &new.allow_qos)
            || denies_fewer(&old.deny_accounts, &new.deny_accounts)
            || denies_fewer(&old.deny_qos, &new.deny_qos)
            || old.requires_reservation && !new.requires_reservation
            || old.root_only && !new.root_only,
    )
}

fn of_config(state: &State, new: &Config) -> Option<OverrideKind> {
    let old = state.is_configured().then(|| state.config())?;
    let is_lifted =
        old.enforce_limits && !new.enforce_limits || old.enforce_qos && !new.enforce_qos;
    either(old.priorities != new.priorities, is_lifted)
        .or_else(|| new.partitions.iter().find_map(|partition| of_partition(state, partition)))
}
