//! What a submit filter is told about a user: the default account, the association and the
//! partitions.

use muster_core::policy::access::{Permission, permit};
use muster_core::state::State;
use muster_proto::v1::{Association, JobSpec, PartitionConfig, User};

/// Empty if the user has none.
pub fn default_account<'a>(state: &'a State, user: &User) -> &'a str {
    state.directory().people.get(&user.name).map_or("", |person| &person.default_account)
}

/// The association that the job would get as it stands.
pub fn association<'a>(state: &'a State, user: &User, job: &JobSpec) -> Option<&'a Association> {
    let account = match &*job.account {
        "" => default_account(state, user).to_owned(),
        named => named.to_ascii_lowercase(),
    };
    let partitions = job.partitions.iter().take(1).map(String::as_str).chain([""]);
    partitions.into_iter().find_map(|it| state.directory().find(&account, &user.name, it))
}

/// The partitions that neither `RootOnly` nor `AllowGroups` closes to the user.
pub fn partitions<'a>(
    state: &'a State,
    user: &'a User,
) -> impl Iterator<Item = &'a PartitionConfig> {
    let may_use_any = permit(state, user, Permission::UseAnyPartition, None).is_ok();
    let is_member = |group: &String| *group == user.group || user.groups.contains(group);
    state.config().partitions.iter().filter(move |partition| {
        let groups = &partition.allow_groups;
        may_use_any || !partition.root_only && (groups.is_empty() || groups.iter().any(is_member))
    })
}
