//! A unit's running time, which stands still while it is suspended, and the limit on it.

use std::time::{Duration, Instant};

#[derive(Debug)]
pub struct Clock {
    pub limit: Option<Duration>,
    /// Before `running_since`.
    spent: Duration,
    running_since: Option<Instant>,
}

impl Clock {
    pub fn start(now: Instant, limit: Option<Duration>) -> Self {
        Self { limit, spent: Duration::ZERO, running_since: Some(now) }
    }

    /// When it was started or last resumed. `None` while it is suspended.
    pub fn running_since(&self) -> Option<Instant> {
        self.running_since
    }

    pub fn set_suspended(&mut self, now: Instant, suspended: bool) {
        if !suspended {
            self.running_since.get_or_insert(now);
        } else if let Some(since) = self.running_since.take() {
            self.spent += now - since;
        }
    }

    pub fn spent(&self, now: Instant) -> Duration {
        self.spent + self.running_since.map_or(Duration::ZERO, |since| now - since)
    }

    /// When the limit is reached, if nothing changes.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let left = self.limit?.saturating_sub(self.spent);
        self.running_since.map(|since| since + left).or(left.is_zero().then_some(now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suspended_time_counts_towards_no_limit() {
        let start = Instant::now();
        let at = |minutes| start + Duration::from_mins(minutes);
        let mut clock = Clock::start(start, Some(Duration::from_mins(10)));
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
}
