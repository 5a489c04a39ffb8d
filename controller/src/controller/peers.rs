//! The last status of each other controller. It tells this controller when its clock or its state
//! disagrees with a majority.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_core::policy::quota::ControllerDiskSpace;
use muster_proto::v1::ControllerStatus;
use muster_slurm::units::Time;
use tokio::time::Instant;

use crate::platform::DiskSpace;
use crate::replica::{LAYOUT, StateDigest};

/// How often each peer is asked for its status.
pub const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// Clocks that differ by more than this disagree.
const TOLERANCE: Duration = Duration::from_secs(30);
/// How long after a peer's last answer its clock is still extrapolated.
const MEMORY: Duration = Duration::from_mins(10);

/// A peer that has been silent for this long counts as not answering.
const SILENCE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct PeerStatuses {
    /// How many controllers there are, this one included.
    members: usize,
    /// Each peer's last status and when it arrived, by the peer's name.
    heard: BTreeMap<String, (Instant, ControllerStatus)>,
}

impl PeerStatuses {
    /// Sets the names of the peers, and forgets any other controller.
    pub fn expect(&mut self, names: &BTreeSet<&str>) {
        self.members = names.len() + 1;
        self.heard.retain(|name, _| names.contains(&**name));
    }

    /// Returns the status of each peer that is answering, with its clock extrapolated to now.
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

    /// Returns the disk space that a quorum has, this controller included. A peer that does not
    /// answer counts as having none.
    pub fn room(&self, own_name: impl FnOnce() -> String, own: DiskSpace) -> ControllerDiskSpace {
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
        ControllerDiskSpace { full, free_bytes: free.get(self.members / 2).copied() }
    }

    /// Whether a majority agree on a time that is not `now`. The peers' clocks are extrapolated by
    /// the monotonic clock, so a leap of this host's clock shows at once, without a new answer from
    /// them.
    pub fn outvote_clock(&self, now: Time) -> bool {
        let members = self.members;
        let agree = |a: Time, b: Time| a.0.abs_diff(b.0) <= TOLERANCE.as_millis() as u64;
        let clocks = self.heard_within(MEMORY).map(|(_, clock)| clock);
        let others: Vec<_> = clocks.filter(|clock| !agree(*clock, now)).collect();
        others
            .iter()
            .any(|clock| others.iter().filter(|other| agree(*clock, **other)).count() > members / 2)
    }

    /// Returns a log index at which a majority agree on a digest that is not this controller's.
    /// Peers with another [`LAYOUT`] are left out, since they may encode the same state
    /// differently.
    pub fn outvote_state(&self, own: &BTreeMap<u64, StateDigest>) -> Option<u64> {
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

    fn peers(said: [(i64, u8); 2]) -> PeerStatuses {
        let mut peers = PeerStatuses::default();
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
        let own = BTreeMap::from([(8, [0; 32])]);
        let mut newer = peers([(1, 1), (1, 1)]);
        let mut fewer = peers([(1, 1), (1, 1)]);
        newer.heard.values_mut().for_each(|(_, status)| status.layout = "next".into());
        fewer.expect(&["b"].into());
        assert_eq!((newer.outvote_state(&own), fewer.outvote_state(&own)), (None, None));
    }
}
