//! What the other controllers last said of themselves, to tell when this one is the odd one out.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_core::quota::Room;
use muster_proto::v1::ControllerStatus;
use muster_slurm::units::Time;
use tokio::time::Instant;

use crate::replica::{Digest, LAYOUT};
use crate::service::Space;

/// Clocks that differ by more than this disagree.
const TOLERANCE: Duration = Duration::from_secs(30);
/// How long a peer's clock is taken to have run on from its last answer.
const MEMORY: Duration = Duration::from_mins(10);

/// A peer that has said nothing for this long is not answering.
const SILENCE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Peers {
    /// How many controllers there are, this one included.
    members: usize,
    /// By name.
    heard: BTreeMap<String, (Instant, ControllerStatus)>,
}

impl Peers {
    /// Forgets all but these.
    pub fn expect(&mut self, names: &BTreeSet<&str>) {
        self.members = names.len() + 1;
        self.heard.retain(|name, _| names.contains(&**name));
    }

    /// Each with its clock as it is now.
    pub fn answering(&self) -> impl Iterator<Item = (&ControllerStatus, Time)> {
        self.heard_within(SILENCE)
    }

    fn heard_within(&self, span: Duration) -> impl Iterator<Item = (&ControllerStatus, Time)> {
        let recent = self.heard.values().filter(move |(when, _)| when.elapsed() < span);
        recent.map(|(when, status)| (status, Time(status.clock_ms) + when.elapsed()))
    }

    pub fn note(&mut self, status: ControllerStatus) {
        self.heard.insert(status.name.clone(), (Instant::now(), status));
    }

    /// What a quorum has, with this controller's own. One that does not answer has no room to offer.
    pub fn room(&self, own_name: impl FnOnce() -> String, own: Space) -> Room {
        let peers = || self.answering().map(|(status, _)| status);
        let is_full = |peer: &&ControllerStatus| peer.is_out_of_space();
        let roomy = usize::from(!own.is_on_reserve) + peers().filter(|it| !is_full(it)).count();
        let mut full = Vec::new();
        if roomy <= self.members / 2 {
            full.extend(own.is_on_reserve.then(own_name));
            full.extend(peers().filter(is_full).map(|peer| peer.name.clone()));
            full.sort();
        }
        let free = peers().map(|peer| peer.free_bytes).chain([own.free_bytes]);
        let mut free = Vec::from_iter(free.flatten());
        free.sort_by_key(|bytes| std::cmp::Reverse(*bytes));
        Room { full, free_bytes: free.get(self.members / 2).copied() }
    }

    /// Whether a majority agree on a time that is not `now`. Peers' clocks are run on by the
    /// monotonic one, so a leap of this host's shows at once, with no new answer from them.
    pub fn outvote_clock(&self, now: Time) -> bool {
        let members = self.members;
        let agree = |a: Time, b: Time| a.0.abs_diff(b.0) <= TOLERANCE.as_millis() as u64;
        let clocks = self.heard_within(MEMORY).map(|(_, clock)| clock);
        let others: Vec<_> = clocks.filter(|clock| !agree(*clock, now)).collect();
        others
            .iter()
            .any(|clock| others.iter().filter(|other| agree(*clock, **other)).count() > members / 2)
    }

    /// A log index at which a majority agree on a digest that is not this controller's. Another release
    /// may lay the same state out in another way.
    pub fn outvote_state(&self, own: &BTreeMap<u64, Digest>) -> Option<u64> {
        let members = self.members;
        let mut indexes = own.iter().filter(|&(index, own)| {
            let alike = self.heard.values().filter(|(_, status)| status.layout == LAYOUT);
            let theirs = alike.filter_map(|(_, status)| status.digests.get(index));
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
        peers.expect(&["b", "c"].into());
        for (name, (hour, digest)) in ["b", "c"].into_iter().zip(said) {
            let digests = BTreeMap::from([(8, vec![digest; 32].into())]);
            peers.note(ControllerStatus {
                name: name.into(),
                clock_ms: hour * 3_600_000,
                digests,
                layout: LAYOUT.into(),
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
            assert_eq!(peers(said).outvote_clock(Time(0)), outvoted, "{said:?}");
            assert_eq!(peers(said).outvote_state(&own), outvoted.then_some(8), "{said:?}");
        }
    }

    #[test]
    fn neither_another_release_nor_a_former_member_outvotes() {
        let (own, mut newer, mut fewer) =
            (BTreeMap::from([(8, [0; 32])]), peers([(1, 1), (1, 1)]), peers([(1, 1), (1, 1)]));
        newer.heard.values_mut().for_each(|(_, status)| status.layout = "next".into());
        fewer.expect(&["b"].into());
        assert_eq!((newer.outvote_state(&own), fewer.outvote_state(&own)), (None, None));
    }
}
