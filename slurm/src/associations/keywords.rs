//! The words and forms in which `sacctmgr` writes the values of QOS, users and limits.

use muster_proto::v1::limit::Kind;
use muster_proto::v1::person::Level;
use muster_proto::v1::qos::Flag;
use muster_proto::v1::{Limit, PreemptMode};

use super::counts_tres;
use crate::syntax::{duration, size};
use crate::units::Mib;

pub const FLAGS: [(&str, Flag); 9] = [
    ("DenyOnLimit", Flag::DenyOnLimit),
    ("NoReserve", Flag::NoReserve),
    ("PartitionMaxNodes", Flag::PartitionMaxNodes),
    ("PartitionMinNodes", Flag::PartitionMinNodes),
    ("OverPartQOS", Flag::OverPartQos),
    ("PartitionTimeLimit", Flag::PartitionTimeLimit),
    ("RequiresReservation", Flag::RequiresReservation),
    ("NoDecay", Flag::NoDecay),
    ("UsageFactorSafe", Flag::UsageFactorSafe),
];
pub const LEVELS: [(&str, Level); 4] = [
    ("None", Level::None),
    ("Operator", Level::Operator),
    ("Administrator", Level::Administrator),
    ("Auditor", Level::Auditor),
];
pub const PREEMPT_MODES: [(&str, PreemptMode); 4] = [
    ("cluster", PreemptMode::Cluster),
    ("off", PreemptMode::Off),
    ("requeue", PreemptMode::Requeue),
    ("cancel", PreemptMode::Cancel),
];

pub fn name_of<T: PartialEq>(all: &[(&'static str, T)], value: T) -> &'static str {
    all.iter().find(|(_, it)| *it == value).map_or("", |(name, _)| name)
}

/// Writes the limit of this kind among `limits`, such as `cpu=8,mem=2G`. The text is empty if the
/// limit is not set.
pub fn show_limit(kind: Kind, limits: &[Limit]) -> String {
    let mut own = Vec::from_iter(limits.iter().filter(|limit| limit.kind() == kind));
    own.sort_by_key(|limit| &limit.tres);
    let entries = own.iter().map(|Limit { tres, value, .. }| match (kind, &**tres) {
        (Kind::GrpWall | Kind::MaxWall, _) => duration::padded(value.saturating_mul(60)),
        _ if !counts_tres(kind) => value.to_string(),
        (_, "mem") => format!("mem={}", size::format(Mib(*value))),
        (_, tres) => format!("{tres}={value}"),
    });
    Vec::from_iter(entries).join(",")
}
