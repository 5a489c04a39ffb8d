//! Chooses a job's account and QOS, and checks them against its partitions and the limits that
//! refuse a job outright.

use std::cmp::Reverse;

use muster_proto::v1::qos::Flag;
use muster_proto::v1::{Association, JobSpec, Refusal, User};
use muster_slurm::associations::{NORMAL, ROOT, has_flag};
use muster_slurm::job_options::parse::comma_list;
use muster_slurm::limits::QOS_CHOICES;
use muster_slurm::refusal::{Code, refuse, refuse_with};
use muster_slurm::units::Uid;

use crate::index::{JobDemand, Partition};
use crate::policy::access::{Permission, is_root, permit};
use crate::policy::billing::JobBill;
use crate::policy::entitlement::{PartitionDenial, bar};
use crate::policy::limits::JobLimits;
use crate::state::State;

/// Fills in the account, the association and the QOS. `partition` is the job's first partition.
pub(in crate::decide) fn associate(
    state: &State,
    owner: &User,
    spec: &mut JobSpec,
    partition: &str,
) -> Result<(), Refusal> {
    let directory = state.directory();
    let or_default = |name: &str, default: &str| {
        if name.is_empty() { default.to_owned() } else { name.to_ascii_lowercase() }
    };
    let default = directory
        .people
        .get(&owner.name)
        .map(|it| &*it.default_account)
        .filter(|it| !it.is_empty());
    spec.account = or_default(&spec.account, default.unwrap_or(ROOT));

    let find = |user: &str| {
        directory.find(&spec.account, user, partition).or(directory.find(&spec.account, user, ""))
    };
    // The user who runs a cluster without being root may use root's association.
    let as_root = || find(ROOT).filter(|_| is_root(state, owner));
    let association =
        Some(&*owner.name).filter(|name| !name.is_empty()).and_then(find).or_else(as_root);
    if association.is_none() && state.config().enforce_associations {
        return Err(refuse(Code::InvalidAccount));
    }
    spec.association = association.map_or(0, |association| association.id);

    let only =
        |association: &'_ Association| match Vec::from_iter(directory.allowed_qos(association))[..]
        {
            [only] => Some(only.to_owned()),
            _ => None,
        };
    let default = association.and_then(|association| {
        directory.default_qos(association).map(String::from).or_else(|| only(association))
    });
    if spec.qos_choices.is_empty() {
        let named = or_default(&spec.qos, default.as_deref().unwrap_or(NORMAL));
        spec.qos_choices = comma_list(&named);
    }
    let mut choices = std::mem::take(&mut spec.qos_choices);
    choices
        .sort_by_key(|name| (Reverse(directory.qos.get(name).map(|it| it.priority)), name.clone()));
    choices.dedup();
    if choices.len() > QOS_CHOICES {
        return Err(refuse_with(Code::TooLarge, format!("a job may name {QOS_CHOICES} QOS")));
    }
    spec.qos = choices.first().cloned().unwrap_or_default();
    spec.qos_choices = if choices.len() > 1 { choices } else { Vec::new() };
    check_qos(state, spec)
}

/// Refuses a QOS that does not exist, or that the job's association may not use.
pub(in crate::decide) fn check_qos(state: &State, spec: &JobSpec) -> Result<(), Refusal> {
    let directory = state.directory();
    let qos = directory.qos.get(&spec.qos).ok_or_else(|| refuse(Code::InvalidQos))?;
    if has_flag(qos, Flag::RequiresReservation) && spec.reservation.is_empty() {
        return Err(refuse_with(
            Code::InvalidQos,
            format!("the QOS {} is only for reservations", qos.name),
        ));
    }
    let own = directory.association(spec.association).filter(|_| state.config().enforce_qos);
    let is_foreign = own.is_some_and(|own| !directory.allowed_qos(own).contains(&*spec.qos));
    if is_foreign { Err(refuse(Code::InvalidQos)) } else { Ok(()) }
}

/// Fills in the user's default wckey, which is marked with `*` as in Slurm, and checks a given one.
pub(in crate::decide) fn settle_wckey(
    state: &State,
    owner: &User,
    spec: &mut JobSpec,
) -> Result<(), Refusal> {
    let config = state.config();
    let person = state.directory().people.get(&owner.name);
    if spec.wckey.is_empty() && (config.tracks_wckeys || config.enforce_wckeys) {
        spec.wckey = format!("*{}", person.map_or("", |person| &person.default_wckey));
    }
    let key = spec.wckey.trim_start_matches('*');
    let is_own = person.is_some_and(|it| it.wckeys.iter().any(|own| own.eq_ignore_ascii_case(key)));
    if is_own || !config.enforce_wckeys { Ok(()) } else { Err(refuse(Code::InvalidWckey)) }
}

/// Leaves out the partitions that the owner's groups may not use. Groups are known only during a
/// request, so the check is not repeated later.
pub(in crate::decide) fn keep_open_partitions(
    state: &State,
    owner: &User,
    partitions: &mut Vec<&Partition>,
) -> Result<(), Refusal> {
    let is_member = |group: &String| *group == owner.group || owner.groups.contains(group);
    let is_open = |groups: &[String]| groups.is_empty() || groups.iter().any(is_member);
    let is_exempt = || permit(state, owner, Permission::UseAnyPartition, None).is_ok();
    partitions.retain(|partition| is_open(&partition.config.allow_groups) || is_exempt());
    if partitions.is_empty() { Err(refuse(Code::GroupNotAllowed)) } else { Ok(()) }
}

/// `tasks` is how many tasks the job would add to the count of submitted jobs.
pub(in crate::decide) fn admit_to(
    state: &State,
    owner: &User,
    spec: &JobSpec,
    partition: &Partition,
    tasks: u64,
) -> Result<(), Refusal> {
    let guarded = |code, bar: PartitionDenial| {
        let advice = format!("the partition {} {}", partition.config.name, bar.describe(spec));
        Err(Refusal { advice: vec![advice], ..refuse(code) })
    };
    match bar(state, Uid(owner.uid), spec, partition) {
        Some(PartitionDenial::Account) => return Err(refuse(Code::InvalidAccount)),
        Some(PartitionDenial::Qos) => return Err(refuse(Code::InvalidQos)),
        Some(bar @ (PartitionDenial::Unreserved | PartitionDenial::SubmitHost)) => {
            return guarded(Code::AccessDenied, bar);
        }
        Some(bar @ PartitionDenial::Root) => return guarded(Code::InvalidUser, bar),
        Some(PartitionDenial::MissingQos) | None => {}
    }
    let limits = JobLimits::new(state, Uid(owner.uid), spec, &partition.config);
    if limits.is_empty() {
        return Ok(());
    }
    let demand = JobDemand::new(spec, &partition.config, state);
    let bill = JobBill::least(state, spec, &demand, Some(partition));
    let broken = limits.refusal(&bill, demand.time_limit_from(state.now()), tasks);
    broken.map_or(Ok(()), |rule| Err(refuse_with(Code::OverLimit, rule.reason())))
}
