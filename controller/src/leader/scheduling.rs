//! The desk's own work in a round: deadlines, a pass and a plan's steps. Each gets a slice, and what is
//! left of it goes on in the next round, after that round's commands.

use muster_core::decide;
use muster_core::schedule::{Pass, Progress};
use muster_proto::v1::event::Kind;
use muster_slurm::cost::{Gauge, SLICE};

use super::desk::Desk;

impl Desk {
    /// Deadlines fire first, then jobs start in their order, and last those that a plan found room for.
    pub(super) fn schedule(&mut self) {
        self.is_schedule_overdue = self.is_full();
        if !self
            .record_all(|desk| Some(decide::due(&desk.state)).filter(|events| !events.is_empty()))
        {
            self.should_schedule = true;
            return;
        }
        if self.room.is_full() {
            (self.should_schedule, self.pass, self.plan) = (false, None, None);
            return;
        }
        if self.start_in_order() {
            self.should_schedule |= !self.record_all(Self::next_of_plan);
        }
        // What has just started may have brought a deadline forward.
        self.should_schedule |= self.state.next_deadline().is_some_and(|it| it <= self.state.now());
        self.should_plan &= self.state.has_queue();
    }

    /// Returns whether the pass has ended. One that has started a job is not taken up again, since it
    /// could go on starting others ahead of a newcomer for ever.
    fn start_in_order(&mut self) -> bool {
        let (gauge, is_stale) = (Gauge::start(), self.pass.is_some() && self.should_schedule);
        let fresh = || Pass::with_shares(&self.state, self.fair_shares.clone());
        let (mut pass, mut has_started) = (self.pass.take().unwrap_or_else(fresh), false);
        let is_done = loop {
            let is_full = self.is_full();
            let ready = |node: &str| self.attendance.is_ready(node);
            match pass.advance(&self.state, ready, || is_full || gauge.read() >= SLICE) {
                Progress::Start(events) => self.record(None, events),
                Progress::Paused => break false,
                Progress::Done => break true,
            }
            has_started = true;
        };
        self.should_schedule = is_stale || !is_done && has_started;
        self.pass = (!is_done && !has_started).then_some(pass);
        is_done
    }

    fn next_of_plan(&mut self) -> Option<Vec<Kind>> {
        let started = self.plan.as_mut()?.next(&self.state, |node| self.attendance.is_ready(node));
        self.plan.take_if(|_| started.is_none());
        started
    }

    /// Returns whether it came to their end within a slice.
    fn record_all(&mut self, mut next: impl FnMut(&mut Self) -> Option<Vec<Kind>>) -> bool {
        let gauge = Gauge::start();
        while !self.is_full() && gauge.read() < SLICE {
            let before = self.round.transactions.len();
            next(self).into_iter().for_each(|events| self.record(None, events));
            // If the log's format lacks all of them, the same would only be decided again.
            if self.round.transactions.len() == before {
                return true;
            }
        }
        false
    }
}
