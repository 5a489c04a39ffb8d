//! Which hosts have been invited, have joined, and have had their certificates revoked.

use imbl::{OrdMap, OrdSet};
use muster_proto::v1::{HostJoined, HostRevoked, HostRole, HostsInvited, Revocations};
use muster_slurm::units::Time;
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct HostRegistry {
    /// Keyed by the hash of the token's secret.
    invitations: OrdMap<Vec<u8>, Invitation>,
    joined: OrdMap<String, HostJoined>,
    /// For each host, the latest time of admission whose certificates are refused.
    revoked: OrdMap<String, Time>,
    /// Derived from the time, so that two forks of a history never have the same revision.
    revision: i64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Invitation {
    pub role: HostRole,
    /// The hosts that have not yet used the token.
    pub hosts: OrdSet<String>,
    pub expires: Time,
}

impl HostRegistry {
    pub fn invitation(&self, proof: &[u8], now: Time) -> Option<&Invitation> {
        self.invitations.get(proof).filter(|it| now < it.expires)
    }

    pub fn invitations(&self, now: Time) -> impl Iterator<Item = &Invitation> {
        self.invitations.values().filter(move |it| now < it.expires)
    }

    /// The host's last admission, which may have been revoked since.
    pub fn joined(&self, host: &str) -> Option<&HostJoined> {
        self.joined.get(host)
    }

    pub fn revoked_through(&self, host: &str) -> Option<Time> {
        self.revoked.get(host).copied()
    }

    pub fn admits(&self, host: &str, admitted: Time) -> bool {
        self.revoked_through(host) < Some(admitted)
    }

    pub fn revision(&self) -> i64 {
        self.revision
    }

    pub fn revocations(&self) -> Revocations {
        let through_ms = self.revoked.iter().map(|(host, time)| (host.clone(), time.0)).collect();
        Revocations { revision: self.revision, through_ms }
    }

    pub(super) fn invite(&mut self, invited: &HostsInvited, now: Time) {
        let expired = self.invitations.iter().filter(|(_, invitation)| now >= invitation.expires);
        for proof in Vec::from_iter(expired.map(|(proof, _)| proof.clone())) {
            self.invitations.remove(&proof);
        }
        let role = invited.role();
        let expires = Time(invited.expires_ms);
        let invitation = Invitation { role, hosts: invited.hosts.iter().collect(), expires };
        self.invitations.insert(invited.proof.to_vec(), invitation);
    }

    pub(super) fn join(&mut self, joined: &HostJoined) {
        self.invitations.get_mut(&joined.proof[..]).and_then(|it| it.hosts.remove(&joined.host));
        self.joined.insert(joined.host.clone(), joined.clone());
    }

    pub(super) fn revoke(&mut self, HostRevoked { host, through_ms }: &HostRevoked, now: Time) {
        let all = self.invitations.clone();
        for (proof, _) in all.iter().filter(|(_, it)| it.hosts.contains(host)) {
            self.invitations[proof].hosts.remove(host);
        }
        self.revoked.insert(host.clone(), Time(*through_ms));
        self.revision = now.0.max(self.revision + 1);
    }
}
