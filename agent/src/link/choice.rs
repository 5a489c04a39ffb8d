//! Chooses the controller to talk to, from probes and failed calls. There is no I/O here.

use std::time::Duration;

use muster_proto::v1::ControllerStatus;
use muster_proto::v1::controller_status::Role;

/// A frozen or cut-off leader answers nothing, so a call that waits this long starts a search.
pub const SLOW_CALL: Duration = Duration::from_millis(100);
/// The pause between two probes of one controller in a search, and before a failed call is sent again.
pub const RETRY_PAUSE: Duration = Duration::from_millis(15);
/// A controller that takes longer over a probe is unreachable.
pub const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
/// How often the leader is probed, because a session awaits no answers that would show a failure.
/// This plus `SLOW_CALL` is less than an election takes.
pub const LEADER_CHECK_INTERVAL: Duration = Duration::from_millis(300);
/// How often the other controllers are probed, because a leader that is cut off may not know that
/// it is deposed.
pub const OTHERS_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Multiplies the probe intervals in a large cluster, so that its agents do not swamp the
/// controllers.
pub fn probe_interval_factor(nodes: u32) -> u32 {
    1 + nodes / 250
}

/// The period over which the nodes spread their reconnections when their sessions end together.
/// A node's share is more than its session costs the leader, so that commands do not queue behind
/// the sessions.
pub fn stagger(nodes: u32) -> Duration {
    Duration::from_micros(350) * nodes
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KnownLeader {
    /// The controller's index among those that the link knows.
    pub index: usize,
    pub term: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LeaderChoice {
    leader: Option<KnownLeader>,
}

impl LeaderChoice {
    pub fn leader(&self) -> Option<KnownLeader> {
        self.leader
    }

    /// Applies the answer to a probe. An unanswered probe has the role `Unreachable`.
    pub fn probed(&mut self, index: usize, status: &ControllerStatus) {
        if status.role() == Role::Leader {
            // A leader that is cut off still says that it leads, but in a lower term.
            if self.leader.is_none_or(|leader| status.term > leader.term) {
                self.leader = Some(KnownLeader { index, term: status.term });
            }
        } else {
            self.leader.take_if(|leader| leader.index == index);
        }
    }

    /// Forgets the leader `failed`, after a call to it was answered with UNAVAILABLE or its
    /// connection broke.
    pub fn failed(&mut self, failed: KnownLeader) {
        self.leader.take_if(|leader| *leader == failed);
    }

    /// Whether a leader of a later term is known, so that a call to `leader` should be abandoned.
    /// Silence alone does not count.
    pub fn has_replaced(&self, leader: KnownLeader) -> bool {
        self.leader.is_some_and(|chosen| chosen.term > leader.term)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: KnownLeader = KnownLeader { index: 0, term: 3 };
    const SECOND: KnownLeader = KnownLeader { index: 1, term: 4 };

    fn after(probes: &[(usize, Role, u64)]) -> LeaderChoice {
        let mut choice = LeaderChoice::default();
        for &(index, role, term) in probes {
            choice.probed(index, &ControllerStatus { role: role.into(), term, ..<_>::default() });
        }
        choice
    }

    #[test]
    fn the_highest_term_wins_in_any_order() {
        let first = (0, Role::Leader, 3);
        let second = (1, Role::Leader, 4);
        for choice in [after(&[first, second]), after(&[second, first])] {
            assert_eq!(choice.leader(), Some(SECOND));
            assert!(choice.has_replaced(FIRST));
            assert!(!choice.has_replaced(SECOND));
        }
    }

    #[test]
    fn only_a_leader_is_chosen() {
        assert_eq!(after(&[(0, Role::Candidate, 9), (1, Role::Follower, 9)]).leader(), None);
        assert_eq!(after(&[(0, Role::Leader, 3), (1, Role::Candidate, 9)]).leader(), Some(FIRST));
        assert_eq!(after(&[(0, Role::Leader, 3), (0, Role::Follower, 4)]).leader(), None);
    }

    #[test]
    fn a_silent_leader_gets_no_new_calls_but_keeps_those_it_has() {
        let choice = after(&[(0, Role::Leader, 3), (0, Role::Unreachable, 0)]);
        assert_eq!(choice.leader(), None);
        assert!(!choice.has_replaced(FIRST));
    }

    #[test]
    fn a_late_failure_does_not_unseat_the_successor() {
        let mut choice = after(&[(1, Role::Leader, 4)]);
        choice.failed(FIRST);
        assert_eq!(choice.leader(), Some(SECOND));
        choice.failed(SECOND);
        assert_eq!(choice.leader(), None);
    }
}
