//! Decides when a node's requeueable jobs must freeze, so that no attempt runs beside its
//! successor.
//!
//! A leader marks a node down after `SlurmdTimeout` without a heartbeat, and a new leader starts
//! that count again. The lease is the node's own, shorter count of the same time. A grant from the
//! leader restarts the lease. The lease is extended by any span in which the node can show that no
//! leader was counting. So an expired lease is revived only by a grant, or by a span that began
//! before the expiry.
//!
//! All times are the node's uptime. There is no I/O here.

use std::time::Duration;

use muster_core::sessions::TICK;
use muster_proto::v1::controller_status::Role;
use muster_proto::v1::lease_grant::Peer;
use muster_proto::v1::{ControllerStatus, LeaseGrant};
use muster_slurm::units::JobId;

/// A reading of the node's `CLOCK_BOOTTIME`, which all its processes share.
pub type Uptime = Duration;

/// The last grant, and the time credited to it since. The default lease never expires.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Lease {
    #[prost(message, required, tag = "1")]
    grant: LeaseGrant,
    /// The time since the grant in which no leader was counting.
    #[prost(uint64, tag = "2")]
    credit_ms: u64,
    /// The end of the last span in `credit_ms`.
    #[prost(uint64, tag = "3")]
    credited_until_ms: u64,
}

/// A time in which no leader counted the node's silence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeaderlessSpan {
    from: Uptime,
    to: Uptime,
}

/// What a controller or a node has answered, and when the answer arrived.
pub struct TimedAnswer<T> {
    pub answer: T,
    pub at: Uptime,
}

impl From<LeaseGrant> for Lease {
    fn from(grant: LeaseGrant) -> Self {
        Self { credit_ms: 0, credited_until_ms: grant.uptime_ms, grant }
    }
}

impl Lease {
    /// Returns 0 for a lease that never expires.
    pub fn timeout_s(&self) -> u32 {
        self.grant.timeout_s
    }

    pub fn granted_at(&self) -> Uptime {
        Duration::from_millis(self.grant.uptime_ms)
    }

    pub fn witnesses(&self) -> &[Peer] {
        &self.grant.witnesses
    }

    fn timeout(&self) -> Option<Duration> {
        (self.grant.timeout_s > 0).then(|| Duration::from_secs(self.grant.timeout_s.into()))
    }

    /// When a batch job's units freeze, or `None` if they never do. A tenth of the timeout is left
    /// for a supervisor that is slow to run.
    pub fn freezes_at(&self, job: JobId, requeue_at_launch: bool) -> Option<Uptime> {
        let requeue = self.grant.requeue.get(&job.0).copied().unwrap_or(requeue_at_launch);
        let timeout = self.timeout().filter(|_| requeue)?;
        Some(self.granted_at() + timeout - timeout / 10 + Duration::from_millis(self.credit_ms))
    }

    /// Whether a renewal is so late that the node should ask whether there is a leader.
    pub fn is_overdue(&self, now: Uptime) -> bool {
        self.timeout().is_some_and(|timeout| now > self.granted_at() + timeout / 4)
    }

    /// The pause before a node whose lease is overdue asks again whether there is a leader.
    pub fn poll_interval(&self) -> Duration {
        let longest = Duration::from_secs(5);
        self.timeout().map_or(Duration::from_secs(1), |timeout| (timeout / 20).min(longest))
    }

    /// Extends the lease by the part of `span` that is not yet credited. Returns whether there was
    /// such a part.
    pub fn credit(&mut self, span: LeaderlessSpan) -> bool {
        // A leader that resumes after a gap counts the gap as one tick.
        let from_ms = self.credited_until_ms.max((span.from + TICK).as_millis() as u64);
        let added_ms = (span.to.as_millis() as u64).saturating_sub(from_ms);
        if added_ms > 0 {
            self.credit_ms += added_ms;
            self.credited_until_ms = from_ms + added_ms;
        }
        added_ms > 0
    }

    /// Returns the span that the witnesses' answers prove, or `None` if too few answered. `asked`
    /// is when they were asked, and `own` is how long this node has had no leader. The span is
    /// empty if any of them has a leader.
    pub fn span_by_witnesses(
        &self,
        asked: Uptime,
        own: Duration,
        answers: &[TimedAnswer<Duration>],
    ) -> Option<LeaderlessSpan> {
        let starts = answers.iter().map(|timed| timed.at.saturating_sub(timed.answer));
        let from = starts.fold(asked.saturating_sub(own), Uptime::max);
        (answers.len() >= self.grant.witnesses_needed as usize)
            .then_some(LeaderlessSpan { from, to: asked })
    }
}

/// Returns the span that the controllers' answers prove. `asked` is when they were asked, and
/// `answers` has an entry for each controller that the node knows.
///
/// No leader is counting while a majority follows none. A leader that has a quorum but cannot work,
/// as with full disks, reports that itself, and its answer alone is enough.
pub fn span_by_controllers(
    asked: Uptime,
    answers: &[TimedAnswer<ControllerStatus>],
) -> Option<LeaderlessSpan> {
    let start = |timed: &TimedAnswer<ControllerStatus>| {
        timed.at.saturating_sub(Duration::from_millis(timed.answer.leaderless_ms))
    };
    let named = answers.iter().map(|timed| timed.answer.controllers.len());
    let members = named.fold(answers.len(), usize::max);
    let voters = answers
        .iter()
        .filter(|timed| !matches!(timed.answer.role(), Role::Unreachable | Role::Learner));
    let mut starts = Vec::from_iter(voters.clone().map(start));
    starts.sort();
    let by_most = starts.get(members / 2).copied();
    let by_leader = voters.filter(|timed| timed.answer.role() == Role::Leader).map(start).max();
    let from = by_most.into_iter().chain(by_leader).min()?;
    Some(LeaderlessSpan { from, to: asked })
}

#[cfg(test)]
mod tests {
    use super::*;

    const JOB: JobId = JobId(7);

    fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    /// Returns a lease granted at 1,000 s for 100 s, which expires at 1,090 s.
    fn lease() -> Lease {
        let requeue = [(8, false), (9, true)].into();
        let grant = LeaseGrant { uptime_ms: 1_000_000, timeout_s: 100, requeue, ..<_>::default() };
        LeaseGrant { witnesses_needed: 2, ..grant }.into()
    }

    fn end_after(spans: &[Option<LeaderlessSpan>]) -> f32 {
        let mut lease = lease();
        spans.iter().flatten().for_each(|span| _ = lease.credit(*span));
        lease.freezes_at(JOB, true).unwrap().as_secs_f32()
    }

    fn controllers(at: u64, said: [(Role, u64); 3]) -> Option<LeaderlessSpan> {
        let timed = |(role, leaderless_s): (Role, u64)| {
            let leaderless_ms = leaderless_s * 1000;
            let answer = ControllerStatus { role: role.into(), leaderless_ms, ..<_>::default() };
            TimedAnswer { answer, at: seconds(at) }
        };
        span_by_controllers(seconds(at), &said.map(timed))
    }

    fn witnesses(at: u64, own: u64, said: &[u64]) -> Option<LeaderlessSpan> {
        let timed = said.iter().map(|&span| TimedAnswer { answer: seconds(span), at: seconds(at) });
        lease().span_by_witnesses(seconds(at), seconds(own), &Vec::from_iter(timed))
    }

    #[test]
    fn only_a_job_that_may_be_requeued_now_freezes() {
        let freezes = |job, at_launch| lease().freezes_at(JobId(job), at_launch);
        assert_eq!([freezes(7, true), freezes(9, false)], [Some(seconds(1090)); 2]);
        assert_eq!([freezes(7, false), freezes(8, true)], [None; 2]);
        assert_eq!(Lease::default().freezes_at(JOB, true), None);
    }

    #[test]
    fn most_controllers_or_an_idle_leader_stop_the_count() {
        use Role::*;
        for (said, end) in [
            ([(Follower, 40), (Candidate, 30), (Unreachable, 0)], 1119.5),
            ([(Leader, 20), (Follower, 0), (Follower, 0)], 1109.5),
            ([(Follower, 40), (Unreachable, 0), (Unreachable, 0)], 1090.0),
            ([(Follower, 40), (Learner, 40), (Unreachable, 0)], 1090.0),
            ([(Follower, 40), (Follower, 0), (Leader, 0)], 1090.0),
        ] {
            assert_eq!(end_after(&[controllers(1050, said)]), end, "{said:?}");
        }
    }

    #[test]
    fn enough_witnesses_stop_the_count_unless_one_has_a_leader() {
        for (own, said, end) in [
            (40, &[30, 35][..], 1119.5),
            (40, &[30], 1090.0),
            (40, &[30, 35, 0], 1090.0),
            (0, &[30, 35], 1090.0),
        ] {
            assert_eq!(end_after(&[witnesses(1050, own, said)]), end, "{own} {said:?}");
        }
    }

    #[test]
    fn no_time_is_added_twice_or_from_before_the_grant() {
        let spans = [witnesses(1050, 500, &[500; 2]), witnesses(1060, 510, &[510; 2])];
        assert_eq!(end_after(&[spans[0], spans[1], spans[0]]), 1150.0);
    }

    #[test]
    fn an_outage_that_began_after_the_lease_ran_out_thaws_nothing() {
        assert!(end_after(&[witnesses(5000, 4000, &[3900; 2])]) < 5000.0);
        assert!(end_after(&[witnesses(5000, 4000, &[3950; 2])]) > 5000.0);
    }
}
