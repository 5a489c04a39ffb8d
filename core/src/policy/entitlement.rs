//! Checks whether a job may use a partition at all, by its owner, account, QOS, reservation and
//! submitting host.

use muster_proto::v1::JobSpec;
use muster_slurm::units::Uid;

use crate::index::Partition;
use crate::state::State;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PartitionDenial {
    Account,
    Qos,
    /// The partition names a QOS that does not exist, so its limits are unknown.
    MissingQos,
    /// This and the next two come from `ReqResv`, `DisableRootJobs` and `AllocNodes`.
    Unreserved,
    Root,
    SubmitHost,
}

pub fn bar(
    state: &State,
    owner: Uid,
    spec: &JobSpec,
    partition: &Partition,
) -> Option<PartitionDenial> {
    let config = state.config();
    let directory = state.directory();
    let is_from_submit_host = partition.takes_from(&spec.submit_host);
    let partition = &partition.config;
    let has_account = |names: &[String]| directory.is_among(&spec.account, names);
    let has_qos = |names: &[String]| names.contains(&spec.qos);
    let own = directory.association(spec.association).filter(|_| config.enforce_qos);
    let disables_root = partition.disables_root_jobs.unwrap_or(config.disables_root_jobs);
    if partition.requires_reservation && spec.reservation.is_empty() {
        Some(PartitionDenial::Unreserved)
    } else if disables_root && owner == Uid::ROOT {
        Some(PartitionDenial::Root)
    } else if !is_from_submit_host {
        Some(PartitionDenial::SubmitHost)
    } else if !admits(&partition.allow_accounts, &partition.deny_accounts, has_account) {
        Some(PartitionDenial::Account)
    } else if !admits(&partition.allow_qos, &partition.deny_qos, has_qos)
        || own.is_some_and(|own| !directory.allowed_qos(own).contains(&*spec.qos))
    {
        Some(PartitionDenial::Qos)
    } else {
        let is_known = partition.qos.is_empty() || directory.qos.contains_key(&partition.qos);
        (config.enforce_limits && !is_known).then_some(PartitionDenial::MissingQos)
    }
}

impl PartitionDenial {
    /// The words that follow the partition's name in a sentence.
    pub fn describe(self, spec: &JobSpec) -> String {
        match self {
            Self::Account => format!("does not admit the account {}", spec.account),
            Self::Qos => format!("does not admit the QOS {}", spec.qos),
            Self::MissingQos => "names a QOS that does not exist".into(),
            Self::Unreserved => "takes only jobs in a reservation (ReqResv)".into(),
            Self::Root => "takes no jobs of root (DisableRootJobs)".into(),
            Self::SubmitHost => format!("takes no jobs from {} (AllocNodes)", spec.submit_host),
        }
    }
}

/// As in Slurm, the deny list counts only if the allow list is empty.
fn admits(allowed: &[String], denied: &[String], has: impl Fn(&[String]) -> bool) -> bool {
    if allowed.is_empty() { denied.is_empty() || !has(denied) } else { has(allowed) }
}
