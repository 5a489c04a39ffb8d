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

/// The primary, if it says that it leads.
pub fn leader(controllers: &[ControllerStatus]) -> Option<&ControllerStatus> {
    ranked(controllers).first().map(|(_, it)| *it).filter(|it| it.role() == Role::Leader)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deposed_leader_is_not_the_leader() {
        let status =
            |role: Role, term| ControllerStatus { role: role.into(), term, ..<_>::default() };
        let all = [status(Role::Follower, 3), status(Role::Leader, 2), status(Role::Leader, 3)];
        assert_eq!(leader(&all), Some(&all[2]));
        assert_eq!(leader(&all[..1]), None);
    }
}
