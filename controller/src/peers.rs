//! What the other controllers last said of themselves, to tell when this one is the odd one out.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_core::units::Time;
use muster_proto::v1::ControllerStatus;
use tokio::time::Instant;

use crate::replica::Digest;

/// Clocks that differ by more than this disagree.
const TOLERANCE: Duration = Duration::from_secs(30);
/// How long a peer's clock is taken to have run on from its last answer.
const MEMORY: Duration = Duration::from_mins(10);

#[derive(Default)]
pub struct Peers {
    /// By name.
    heard: BTreeMap<String, (Instant, ControllerStatus)>,
}

impl Peers {
    pub fn note(&mut self, status: ControllerStatus) {
        self.heard.insert(status.name.clone(), (Instant::now(), status));
    }

    /// Whether a majority of `members` agree on a time that is not `now`. Peers' clocks are run on by the
    /// monotonic one, so a leap of this host's shows at once, with no new answer from them.
    pub fn outvote_clock(&self, now: Time, members: usize) -> bool {
        let agree = |a: Time, b: Time| a.0.abs_diff(b.0) <= TOLERANCE.as_millis() as u64;
        let recent = self.heard.values().filter(|(when, _)| when.elapsed() < MEMORY);
        let clocks = recent.map(|(when, status)| Time(status.clock_ms) + when.elapsed());
        let others: Vec<_> = clocks.filter(|clock| !agree(*clock, now)).collect();
        others
            .iter()
            .any(|clock| others.iter().filter(|other| agree(*clock, **other)).count() > members / 2)
    }

    /// A log index at which a majority of `members` agree on a digest that is not this controller's.
    pub fn outvote_state(&self, own: &BTreeMap<u64, Digest>, members: usize) -> Option<u64> {
        let mut indexes = own.iter().filter(|&(index, own)| {
            let theirs = self.heard.values().filter_map(|(_, status)| status.digests.get(index));
            let others: Vec<_> = theirs.filter(|digest| digest[..] != own[..]).collect();
            others
                .iter()
                .any(|digest| others.iter().filter(|other| *other == digest).count() > members / 2)
        });
        indexes.next().map(|(index, _)| *index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peers(said: [(i64, u8); 2]) -> Peers {
        let mut peers = Peers::default();
        for (name, (hour, digest)) in ["b", "c"].into_iter().zip(said) {
            let digests = BTreeMap::from([(8, vec![digest; 32].into())]);
            peers.note(ControllerStatus {
                name: name.into(),
                clock_ms: hour * 3_600_000,
                digests,
                ..Default::default()
            });
        }
        peers
    }

    #[test]
    fn only_a_majority_outvotes() {
        let own = BTreeMap::from([(8, [0; 32])]);
        for (said, outvoted) in
            [([(1, 1), (1, 1)], true), ([(0, 0), (1, 1)], false), ([(1, 1), (2, 2)], false)]
        {
            assert_eq!(peers(said).outvote_clock(Time(0), 3), outvoted, "{said:?}");
            assert_eq!(peers(said).outvote_state(&own, 3), outvoted.then_some(8), "{said:?}");
        }
    }
}
