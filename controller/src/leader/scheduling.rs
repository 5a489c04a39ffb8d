//! The leader's own work in a round: deadlines, a scheduling pass, and the steps of a plan. Each
//! gets one slice, and continues in the next round, after that round's commands.

use muster_core::decide;
use muster_core::schedule::{KnownTurns, Pass, PassMemory, PassProgress};
use muster_proto::v1::event::Kind;
use muster_slurm::cost::{CostGauge, SLICE};

use super::state::LeaderState;

impl LeaderState {
    /// Fires the deadlines, then starts jobs in priority order, and last starts the jobs that a
    /// plan found room for.
    pub(super) fn schedule(&mut self) {
        self.is_schedule_overdue = self.is_full();
        if !self.record_all(|leader| {
            Some(decide::due(&leader.state)).filter(|events| !events.is_empty())
        }) {
            self.should_schedule = true;
            return;
        }
        if self.room.is_full() {
            self.should_schedule = false;
            self.pass = None;
            self.plan = None;
            return;
        }
        if self.start_in_order() {
            self.should_schedule |= !self.record_all(Self::next_of_plan);
        }
        // A job that has just started may have brought a deadline forward.
        self.should_schedule |= self.state.next_deadline().is_some_and(|it| it <= self.state.now());
        self.should_plan &= self.state.has_queue();
    }

    /// Runs a pass, and returns whether it has ended. A pass that pauses after starting a job begins
    /// afresh next round, so that it cannot overtake newly submitted jobs for ever.
    fn start_in_order(&mut self) -> bool {
        let gauge = CostGauge::start();
        let is_stale = self.pass.is_some() && self.should_schedule;
        let mut pass = self.pass.take().unwrap_or_else(|| {
            let memory = PassMemory {
                recent_shares: self.fair_shares.clone(),
                turns: std::mem::take(&mut self.turns),
                standing: self.standing_plan.clone(),
            };
            Pass::with_memory(&self.state, memory)
        });
        let mut has_started = false;
        let is_done = loop {
            let is_full = self.is_full();
            let ready = |node: &str| self.node_sessions.is_ready(node);
            match pass.advance(&self.state, ready, || is_full || gauge.read() >= SLICE) {
                PassProgress::Start(events) => self.record(None, events),
                PassProgress::Paused => break false,
                PassProgress::Done => break true,
            }
            has_started = true;
        };
        self.should_schedule = is_stale || !is_done && has_started;
        match is_done || has_started {
            true => self.turns = pass.into_turns(),
            false => self.pass = Some(pass),
        }
        is_done
    }

    /// Drops all that passes have worked out under the rules that held until now.
    pub(super) fn forget_order(&mut self) {
        self.pass = None;
        self.turns = KnownTurns::default();
    }

    fn next_of_plan(&mut self) -> Option<Vec<Kind>> {
        let started =
            self.plan.as_mut()?.next(&self.state, |node| self.node_sessions.is_ready(node));
        self.plan.take_if(|_| started.is_none());
        started
    }

    /// Records the events that `next` returns until it has no more. Returns whether that happened
    /// within one slice.
    fn record_all(&mut self, mut next: impl FnMut(&mut Self) -> Option<Vec<Kind>>) -> bool {
        let gauge = CostGauge::start();
        while !self.is_full() && gauge.read() < SLICE {
            let before = self.round.transactions.len();
            next(self).into_iter().for_each(|events| self.record(None, events));
            // Stop too if the log's format lacks all of the events, since they would only be
            // decided again.
            if self.round.transactions.len() == before {
                return true;
            }
        }
        false
    }
}
