//! Decides which pre-votes a member asks for and grants. Two members must not stand at once, since
//! each would vote for itself, and a second round would make a failover take almost a second.
//!
//! The rules here concern only pre-votes and expire by themselves, so none can affect
//! safety.

use tokio::time::Instant;

use crate::entry::LogId;
use crate::timing;

/// A member's last entry and the member's id. The member with the greater rank stands first.
pub type CandidateRank = (Option<LogId>, u64);

#[derive(Default)]
pub struct PreVoteArbiter {
    /// When this member last asked for pre-votes, and its rank then.
    asked: Option<(Instant, CandidateRank)>,
    gave_way: Option<Instant>,
    /// When the last heartbeat arrived that this member accepted.
    heard_leader: Option<Instant>,
    /// When the leader's host last refused a connection.
    lost_leader: Option<Instant>,
}

impl PreVoteArbiter {
    pub fn hear_leader(&mut self, arrived: Instant) {
        self.heard_leader = self.heard_leader.max(Some(arrived));
    }

    pub fn lose_leader(&mut self) {
        self.lost_leader = Some(Instant::now());
    }

    /// Whether a leader that was given up has been heard since, within a lease. openraft does not
    /// renew a lease that was ended, so it would grant pre-votes for the rest of the term.
    fn has_leader_again(&self) -> bool {
        let both = self.heard_leader.zip(self.lost_leader);
        both.is_some_and(|(heard, lost)| heard > lost && heard.elapsed() < timing::LEASE)
    }

    /// Lets this member ask for pre-votes, or returns until when it must wait for another member's
    /// election.
    pub fn ask(&mut self, own: CandidateRank) -> Result<(), Instant> {
        let now = Instant::now();
        match self.gave_way.map(|when| when + timing::GIVE_WAY).filter(|until| now < *until) {
            Some(until) => Err(until),
            None => {
                self.asked = Some((now, own));
                Ok(())
            }
        }
    }

    /// Whether to grant a pre-vote that Raft would grant. It is refused while this member is asking
    /// with a higher rank, or has its leader again.
    pub fn gives_way(&mut self, theirs: CandidateRank) -> bool {
        let insists = self.has_leader_again()
            || self
                .asked
                .is_some_and(|(when, own)| when.elapsed() < timing::INSIST && own > theirs);
        if !insists {
            self.gave_way = Some(Instant::now());
        }
        !insists
    }
}
