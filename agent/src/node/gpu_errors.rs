//! The GPU errors that a node has lately seen. One fault can raise thousands, so each is reported
//! once, and its repeats are counted and reported later.

use std::time::Duration;

use muster_proto::v1::GpuError;
use muster_slurm::units::Time;
use muster_slurm::xid::{self, XidCause};

/// For this long after an error was first sent, it is sent again in each new session, and its repeats
/// are only counted.
const WINDOW: Duration = Duration::from_mins(5);
const KEPT: usize = 32;

#[derive(Clone, Debug)]
struct SeenError {
    error: GpuError,
    /// Whether the error has been sent in this session, and when it was first sent in any.
    is_sent: bool,
    first_sent: Option<Time>,
    /// The same error since, with its count.
    repeats: Option<GpuError>,
}

impl From<GpuError> for SeenError {
    fn from(error: GpuError) -> Self {
        Self { error, is_sent: false, first_sent: None, repeats: None }
    }
}

#[derive(Clone, Debug, Default)]
pub struct SeenGpuErrors(Vec<SeenError>);

impl SeenGpuErrors {
    pub fn add(&mut self, error: GpuError) {
        let is_same = |seen: &&mut SeenError| {
            let GpuError { uuid, xid, attempt, .. } = &seen.error;
            (uuid, *xid, *attempt) == (&error.uuid, error.xid, error.attempt)
        };
        if let Some(seen) = self.0.iter_mut().find(is_same) {
            let before = seen.repeats.as_ref().map_or(0, |repeats| repeats.count);
            // The leader tells reports apart by their times.
            let time_ms = error.time_ms.max(seen.error.time_ms + 1);
            let count = before.saturating_add(error.count);
            seen.repeats = Some(GpuError { count, time_ms, ..error });
            return;
        }
        self.0.push(error.into());
        if self.0.len() > KEPT {
            let is_hardware = |seen: &SeenError| xid::cause(seen.error.xid) == XidCause::Hardware;
            let least_needed = self.0.iter().position(|seen| !is_hardware(seen));
            self.0.remove(least_needed.unwrap_or(0));
        }
    }

    /// Call this when a session opens. What the last one carried may not have been committed.
    pub fn resend(&mut self) {
        self.0.iter_mut().for_each(|seen| seen.is_sent = false);
    }

    /// Returns the errors to send now.
    pub fn take_due(&mut self, now: Time) -> Vec<GpuError> {
        let is_over = |seen: &mut SeenError| {
            seen.is_sent && seen.first_sent.is_some_and(|sent| now < sent || now >= sent + WINDOW)
        };
        let repeats = Vec::from_iter(self.0.extract_if(.., is_over).filter_map(|it| it.repeats));
        self.0.extend(repeats.into_iter().map(SeenError::from));
        let unsent = self.0.iter_mut().filter(|seen| !seen.is_sent);
        let send = |seen: &mut SeenError| {
            seen.is_sent = true;
            seen.first_sent.get_or_insert(now);
            seen.error.clone()
        };
        unsent.map(send).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error(xid: u32, uuid: impl ToString) -> GpuError {
        GpuError { xid, uuid: uuid.to_string(), count: 1, ..GpuError::default() }
    }

    fn due(seen: &mut SeenGpuErrors, minutes: i64) -> Vec<(u32, u32)> {
        seen.take_due(Time(minutes * 60_000)).iter().map(|it| (it.xid, it.count)).collect()
    }

    #[test]
    fn a_storm_is_two_reports_and_a_new_session_hears_the_recent_ones_again() {
        let mut seen = SeenGpuErrors::default();
        (0..1000).for_each(|_| seen.add(error(13, "a")));
        assert_eq!(due(&mut seen, 0), [(13, 1)]);
        assert_eq!(due(&mut seen, 4), []);
        assert_eq!(due(&mut seen, 5), [(13, 999)]);
        seen.resend();
        assert_eq!(due(&mut seen, 60), [(13, 999)]);
        assert_eq!(due(&mut seen, 61), []);
        seen.resend();
        assert_eq!(due(&mut seen, 62), []);
    }

    #[test]
    fn errors_of_programs_crowd_out_none_of_the_hardware() {
        let mut seen = SeenGpuErrors::default();
        seen.add(error(79, "a"));
        (0..1000).for_each(|gpu| seen.add(error(31, gpu)));
        let sent = due(&mut seen, 0);
        assert_eq!((sent.len(), sent[0]), (KEPT, (79, 1)));
    }
}
