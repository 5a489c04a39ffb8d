//! Measures a unit's running time against its limit. Suspended and frozen time does not count.

use std::time::{Duration, Instant};

#[derive(Debug)]
pub struct RunClock {
    pub limit: Option<Duration>,
    /// The longest time for which any node has frozen the job. It does not count here either,
    /// because this node's tasks waited for that node.
    pub frozen_anywhere: Duration,
    is_suspended: bool,
    is_frozen: bool,
    running: Stopwatch,
    /// Counts the time frozen, except while the unit was also suspended.
    frozen: Stopwatch,
}

#[derive(Debug, Default)]
struct Stopwatch {
    before: Duration,
    since: Option<Instant>,
}

impl Stopwatch {
    fn set_running(&mut self, now: Instant, is_running: bool) {
        if is_running {
            self.since.get_or_insert(now);
        } else {
            *self = Self { before: self.read(now), since: None };
        }
    }

    fn read(&self, now: Instant) -> Duration {
        self.before + self.since.map_or(Duration::ZERO, |since| now - since)
    }
}

impl RunClock {
    pub fn start(now: Instant, limit: Option<Duration>) -> Self {
        Self {
            limit,
            frozen_anywhere: Duration::ZERO,
            is_suspended: false,
            is_frozen: false,
            running: Stopwatch { before: Duration::ZERO, since: Some(now) },
            frozen: Stopwatch::default(),
        }
    }

    /// Resets the running time to zero, and sets the limit.
    pub fn restart(&mut self, now: Instant, limit: Option<Duration>) {
        self.limit = limit;
        self.running = Stopwatch::default();
        self.switch(now);
    }

    /// Returns when the unit started or last resumed, or `None` while it is suspended or frozen.
    pub fn running_since(&self) -> Option<Instant> {
        self.running.since
    }

    pub fn is_suspended(&self) -> bool {
        self.is_suspended
    }

    pub fn is_frozen(&self) -> bool {
        self.is_frozen
    }

    pub fn set_suspended(&mut self, now: Instant, is_suspended: bool) {
        self.is_suspended = is_suspended;
        self.switch(now);
    }

    pub fn set_frozen(&mut self, now: Instant, is_frozen: bool) {
        self.is_frozen = is_frozen;
        self.switch(now);
    }

    fn switch(&mut self, now: Instant) {
        self.running.set_running(now, !self.is_suspended && !self.is_frozen);
        self.frozen.set_running(now, !self.is_suspended && self.is_frozen);
    }

    pub fn frozen_for(&self, now: Instant) -> Duration {
        self.frozen.read(now)
    }

    pub fn spent(&self, now: Instant) -> Duration {
        let waited = self.frozen_anywhere.saturating_sub(self.frozen_for(now));
        self.running.read(now).saturating_sub(waited)
    }

    /// Returns when the limit will be reached if nothing changes.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let waited = self.frozen_anywhere.saturating_sub(self.frozen_for(now));
        let left = (self.limit? + waited).saturating_sub(self.running.before);
        self.running.since.map(|since| since + left).or(left.is_zero().then_some(now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suspended_time_counts_towards_no_limit() {
        let start = Instant::now();
        let at = |minutes| start + Duration::from_mins(minutes);
        let mut clock = RunClock::start(start, Some(Duration::from_mins(10)));
        clock.set_suspended(at(1), false);
        assert_eq!(clock.deadline(at(1)), Some(at(10)));
        clock.set_suspended(at(4), true);
        clock.set_suspended(at(5), true);
        assert_eq!(clock.deadline(at(50)), None);
        clock.set_suspended(at(60), false);
        assert_eq!(clock.deadline(at(60)), Some(at(66)));

        clock.limit = Some(Duration::from_mins(20));
        assert_eq!(clock.deadline(at(61)), Some(at(76)));
        clock.limit = None;
        assert_eq!(clock.deadline(at(61)), None);
        clock.set_suspended(at(62), true);
        clock.limit = Some(Duration::from_mins(5));
        assert_eq!(clock.deadline(at(63)), Some(at(63)));
    }

    #[test]
    fn frozen_time_counts_towards_no_limit_on_any_node() {
        let start = Instant::now();
        let at = |minutes| start + Duration::from_mins(minutes);
        let mut clock = RunClock::start(start, Some(Duration::from_mins(10)));
        clock.set_frozen(at(2), true);
        assert_eq!(clock.deadline(at(3)), None);
        clock.set_suspended(at(5), true);
        clock.set_frozen(at(6), false);
        clock.set_suspended(at(7), false);
        assert_eq!(clock.frozen_for(at(8)), Duration::from_mins(3));
        for (anywhere, end) in [(0, 15), (3, 15), (7, 19)] {
            clock.frozen_anywhere = Duration::from_mins(anywhere);
            assert_eq!(clock.deadline(at(8)), Some(at(end)));
        }
    }
}
