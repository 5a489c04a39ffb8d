//! A job's account and QOS, the partitions that admit them, and the limits that refuse a job outright.

use muster_proto::v1::qos::Flag;
use muster_proto::v1::{Association, JobSpec, Refusal, User};

use super::select::Asking;
use crate::access::{Act, permit};
use crate::directory::{NORMAL, ROOT, has_flag};
use crate::policy::billing::Bill;
use crate::policy::entitlement::{Bar, bar};
use crate::policy::limits::Limits;
use crate::refusal::{Code, refuse, refuse_with};
use crate::schedule::Demand;
use crate::state::{Partition, State};
use crate::units::Uid;

/// Fills in the account, the association and the QOS. `partition` is the job's first.
pub(super) fn associate(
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
    // Whoever runs a cluster without being root stands in for root.
    let as_root = || find(ROOT).filter(|_| permit(state, owner, Act::Configure, None).is_ok());
    let association =
        Some(&*owner.name).filter(|name| !name.is_empty()).and_then(find).or_else(as_root);
    if association.is_none() && state.config().enforce_associations {
        return Err(refuse(Code::InvalidAccount));
    }
    spec.association = association.map_or(0, |association| association.id);

    let only = |it: &'_ Association| match Vec::from_iter(directory.allowed_qos(it))[..] {
        [only] => Some(only.to_owned()),
        _ => None,
    };
    let default =
        association.and_then(|it| directory.default_qos(it).map(String::from).or_else(|| only(it)));
    spec.qos = or_default(&spec.qos, default.as_deref().unwrap_or(NORMAL));
    let qos = directory.qos.get(&spec.qos).ok_or_else(|| refuse(Code::InvalidQos))?;
    if has_flag(qos, Flag::RequiresReservation) && spec.reservation.is_empty() {
        return Err(refuse_with(
            Code::InvalidQos,
            format!("the QOS {} is only for reservations", qos.name),
        ));
    }
    Ok(())
}

/// Leaves out the partitions that the caller's groups may not use. Groups are known only as someone
/// calls, so this is not asked again later.
pub(super) fn keep_open_partitions(
    asking: Asking,
    partitions: &mut Vec<&Partition>,
) -> Result<(), Refusal> {
    let user = asking.user;
    let is_member = |group: &String| *group == user.group || user.groups.contains(group);
    let is_open = |groups: &[String]| groups.is_empty() || groups.iter().any(is_member);
    partitions.retain(|it| is_open(&it.config.allow_groups) || asking.may(Act::UseAnyPartition));
    if partitions.is_empty() { Err(refuse(Code::GroupNotAllowed)) } else { Ok(()) }
}

/// `tasks` is how many it would add to those that are submitted.
pub(super) fn admit_to(
    state: &State,
    owner: &User,
    spec: &JobSpec,
    partition: &Partition,
    tasks: u64,
) -> Result<(), Refusal> {
    match bar(state, spec, &partition.config) {
        Some(Bar::Account) => return Err(refuse(Code::InvalidAccount)),
        Some(Bar::Qos) => return Err(refuse(Code::InvalidQos)),
        Some(Bar::MissingQos) | None => {}
    }
    let limits = Limits::new(state, Uid(owner.uid), spec, &partition.config);
    let bill =
        || Bill::least(state, spec, &Demand::new(spec, &partition.config, state), Some(partition));
    let broken = (!limits.is_empty()).then(|| limits.refusal(&bill(), tasks)).flatten();
    broken.map_or(Ok(()), |rule| Err(refuse_with(Code::OverLimit, rule.reason())))
}
