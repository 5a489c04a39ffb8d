//! The controllers in Slurm's terms, in which the leader is the primary.

use std::cmp::Reverse;

use muster_proto::v1::ControllerStatus;
use muster_proto::v1::controller_status::Role;

/// Each controller with its rank, such as `primary` or `backup1`.
pub fn ranked(controllers: &[ControllerStatus]) -> Vec<(String, &ControllerStatus)> {
    let mut sorted = Vec::from_iter(controllers);
    // A deposed leader may still report itself as leader, and then has the lower term.
    sorted.sort_by_key(|it| Reverse((it.role() == Role::Leader).then_some(it.term)));
    let rank = |index: usize| match (index, controllers.len()) {
        (0, _) => "primary".into(),
        (_, 2) => "backup".into(),
        _ => format!("backup{index}"),
    };
    (0..).map(rank).zip(sorted).collect()
}
