//! Which hosts have been invited, have joined, and have had their certificates revoked.

use std::collections::BTreeSet;

use imbl::{OrdMap, OrdSet};
use muster_proto::v1::{
    Config, HostJoined, HostRevoked, HostRole, HostsInvited, Reuse, Revocations,
};
use muster_slurm::config::is_login_node;
use muster_slurm::units::Time;
use serde::{Deserialize, Serialize};

/// A host that is more revocations behind than this is sent the whole list.
const RECENT_REVOCATIONS: usize = 4096;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct HostRegistry {
    /// Keyed by the hash of the token's secret.
    invitations: OrdMap<Vec<u8>, Invitation>,
    joined: OrdMap<String, HostJoined>,
    /// For each host, the latest time of admission whose certificates are refused.
    revoked: OrdMap<String, Time>,
    /// Derived from the time, so that two forks of a history never have the same revision.
    revision: i64,
    /// The host of each of the last revocations, by the revision before it.
    recent: OrdMap<i64, String>,
    /// The names of compute nodes that have left the configuration, and have not joined since.
    former_nodes: OrdSet<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Invitation {
    pub role: HostRole,
    /// The hosts that may still use the token.
    pub hosts: OrdSet<String>,
    pub expires: Time,
    pub reuse: Option<Reuse>,
}

impl HostRegistry {
    pub fn invitation(&self, proof: &[u8], now: Time) -> Option<&Invitation> {
        self.invitations.get(proof).filter(|it| now < it.expires)
    }

    /// The tokens that have not expired, each with the hash of its secret.
    pub fn invitations(&self, now: Time) -> impl Iterator<Item = (&Vec<u8>, &Invitation)> {
        self.invitations.iter().filter(move |(_, it)| now < it.expires)
    }

    /// The last admission of every host.
    pub fn admissions(&self) -> impl Iterator<Item = &HostJoined> {
        self.joined.values()
    }

    /// The host's last admission, unless it has been revoked.
    pub fn member(&self, host: &str) -> Option<&HostJoined> {
        self.joined(host).filter(|joined| self.admits(host, Time(joined.admitted_ms)))
    }

    pub fn is_former_node(&self, host: &str) -> bool {
        self.former_nodes.contains(host)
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
        Revocations { revision: self.revision, through_ms, since: None }
    }

    /// What has changed since a revision, or the whole list if that revision is not a recent one.
    pub fn revocations_since(&self, revision: i64) -> Revocations {
        if !self.recent.contains_key(&revision) {
            return self.revocations();
        }
        let hosts = self.recent.range(revision..).map(|(_, host)| host);
        let through_ms = hosts.map(|host| (host.clone(), self.revoked[host].0)).collect();
        Revocations { revision: self.revision, through_ms, since: Some(revision) }
    }

    pub(super) fn invite(&mut self, invited: &HostsInvited, now: Time) {
        let expired = self.invitations.iter().filter(|(_, invitation)| now >= invitation.expires);
        for proof in Vec::from_iter(expired.map(|(proof, _)| proof.clone())) {
            self.invitations.remove(&proof);
        }
        let role = invited.role();
        let expires = Time(invited.expires_ms);
        let hosts = invited.hosts.iter().collect();
        let invitation = Invitation { role, hosts, expires, reuse: invited.reuse.clone() };
        self.invitations.insert(invited.proof.to_vec(), invitation);
    }

    pub(super) fn revoke_invitation(&mut self, proof: &[u8]) {
        self.invitations.remove(proof);
    }

    pub(super) fn join(&mut self, joined: &HostJoined) {
        if !joined.by_reusable_token {
            let invitation = self.invitations.get_mut(&joined.proof[..]);
            invitation.and_then(|it| it.hosts.remove(&joined.host));
        }
        self.former_nodes.remove(&joined.host);
        self.joined.insert(joined.host.clone(), joined.clone());
    }

    pub(super) fn revoke(&mut self, revoked: &HostRevoked, now: Time) {
        let HostRevoked { host, through_ms, keeps_reusable_tokens } = revoked;
        let is_void = |it: &Invitation| {
            !(*keeps_reusable_tokens && it.reuse.is_some()) && it.hosts.contains(host)
        };
        let all = self.invitations.clone();
        for (proof, _) in all.iter().filter(|(_, it)| is_void(it)) {
            self.invitations[proof].hosts.remove(host);
        }
        self.revoked.insert(host.clone(), Time(*through_ms));
        self.recent.insert(self.revision, host.clone());
        if self.recent.len() > RECENT_REVOCATIONS {
            self.recent = self.recent.without_min().1;
        }
        self.revision = now.0.max(self.revision + 1);
    }

    /// Remembers the compute nodes that a new configuration leaves out. A host that is no node
    /// speaks for any user, and these must not gain that right by leaving.
    pub(super) fn note_former_nodes(&mut self, old: &Config, new: &Config) {
        if new.login_nodes.is_none() {
            return;
        }
        let kept = BTreeSet::from_iter(new.nodes.iter().map(|it| (&it.name, &it.hostname)));
        let gone = old.nodes.iter().filter(|it| !kept.contains(&(&it.name, &it.hostname)));
        for node in gone.filter(|node| !is_login_node(old, &node.name)) {
            let names = node.hostname.split('.').take(1).chain([&*node.hostname, &*node.name]);
            self.former_nodes.extend(names.filter(|name| !name.is_empty()).map(str::to_owned));
        }
    }
}
