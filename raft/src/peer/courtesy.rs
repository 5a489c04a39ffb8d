//! Keeps two members from standing for election at once. Each would vote for itself, and the second
//! round would bring a failover near to a second.
//!
//! Both rules concern pre-votes only, and lapse by themselves, so neither can affect safety.

use tokio::time::Instant;

use crate::entry::LogId;
use crate::timing;

/// A member's last entry and its id. The greater goes first.
pub type Claim = (Option<LogId>, u64);

#[derive(Default)]
pub struct Courtesy {
    /// When this member last asked for pre-votes, and with what.
    asked: Option<(Instant, Claim)>,
    gave_way: Option<Instant>,
}

impl Courtesy {
    /// Lets this member ask for pre-votes, or says until when another has the floor.
    pub fn ask(&mut self, own: Claim) -> Result<(), Instant> {
        let now = Instant::now();
        match self.gave_way.map(|when| when + timing::GIVE_WAY).filter(|until| now < *until) {
            Some(until) => Err(until),
            None => {
                self.asked = Some((now, own));
                Ok(())
            }
        }
    }

    /// Whether to grant a pre-vote that Raft would: not while this member is asking with a better claim.
    pub fn gives_way(&mut self, theirs: Claim) -> bool {
        let insists =
            self.asked.is_some_and(|(when, own)| when.elapsed() < timing::INSIST && own > theirs);
        if !insists {
            self.gave_way = Some(Instant::now());
        }
        !insists
    }
}
