//! Whether a job's account and QOS may use a partition at all.

use muster_proto::v1::{JobSpec, PartitionConfig};

use crate::state::State;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bar {
    Account,
    Qos,
    /// The partition names a QOS that there is not, so its limits are unknown.
    MissingQos,
}

pub fn bar(state: &State, spec: &JobSpec, partition: &PartitionConfig) -> Option<Bar> {
    let (config, directory) = (state.config(), state.directory());
    let has_account = |names: &[String]| directory.is_among(&spec.account, names);
    let has_qos = |names: &[String]| names.contains(&spec.qos);
    let own = directory.association(spec.association).filter(|_| config.enforce_qos);
    if !admits(&partition.allow_accounts, &partition.deny_accounts, has_account) {
        Some(Bar::Account)
    } else if !admits(&partition.allow_qos, &partition.deny_qos, has_qos)
        || own.is_some_and(|own| !directory.allowed_qos(own).contains(&*spec.qos))
    {
        Some(Bar::Qos)
    } else {
        let is_known = partition.qos.is_empty() || directory.qos.contains_key(&partition.qos);
        (config.enforce_limits && !is_known).then_some(Bar::MissingQos)
    }
}

/// As in Slurm, what is denied counts only if all are allowed.
fn admits(allowed: &[String], denied: &[String], has: impl Fn(&[String]) -> bool) -> bool {
    if allowed.is_empty() { denied.is_empty() || !has(denied) } else { has(allowed) }
}
