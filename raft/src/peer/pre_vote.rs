//! Keeps two members from standing for election at once. Each would vote for itself, and a second
//! round would make a failover take almost a second.
//!
//! The two rules here concern only pre-votes and expire by themselves, so neither can affect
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
}

impl PreVoteArbiter {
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
    /// with a higher rank.
    pub fn gives_way(&mut self, theirs: CandidateRank) -> bool {
        let insists =
            self.asked.is_some_and(|(when, own)| when.elapsed() < timing::INSIST && own > theirs);
        if !insists {
            self.gave_way = Some(Instant::now());
        }
        !insists
    }
}
