//! The states of the last seconds. The scheduler may act on what it worked out from any of them, and the
//! log does not say from which.

use std::collections::VecDeque;
use std::time::Duration;

use muster_slurm::units::Time;

use crate::state::State;

/// The age of the oldest thing that the scheduler acts on: a standing plan, which is replaced after a rest
/// of at most 10 s and the making of the next.
pub const MEMORY: Duration = Duration::from_secs(20);
const MOST_STATES: usize = 512;

#[derive(Default)]
pub struct RecentStates {
    /// The state after each entry, oldest first.
    states: VecDeque<State>,
    /// When states were last dropped for their number.
    thinned: Option<Time>,
}

impl RecentStates {
    /// `state` has lasted until `now`.
    pub fn add(&mut self, state: &State, now: Time) {
        self.states.push_back(state.clone());
        while self.states.get(1).is_some_and(|next| next.now() < now - MEMORY) {
            self.states.pop_front();
        }
        if self.states.len() > MOST_STATES {
            self.states = self.states.drain(..).step_by(2).collect();
            self.thinned = Some(now);
        }
    }

    /// Whether some states of that last stretch of time are missing.
    pub fn has_gaps(&self, now: Time, stretch: Duration) -> bool {
        self.thinned >= Some(now - stretch)
    }

    /// Each state of that last stretch of time, latest first. Each comes twice, with the clock at its end
    /// and at its beginning.
    pub fn moments(&self, now: Time, stretch: Duration) -> impl Iterator<Item = State> {
        let from = now - stretch;
        let ends = [now].into_iter().chain(self.states.iter().rev().map(|state| state.now()));
        let lives = self.states.iter().rev().zip(ends).take_while(move |(_, end)| *end >= from);
        lives.flat_map(move |(state, end)| {
            [end, from].into_iter().map(|clock| {
                let mut moment = state.clone();
                moment.advance(clock);
                moment
            })
        })
    }
}
