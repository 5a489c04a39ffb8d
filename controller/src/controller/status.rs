//! What a controller reports about itself, and what it knows of the other members.

use std::sync::atomic::Ordering::Relaxed;

use muster_core::facts::software;
use muster_core::policy::quota::ControllerDiskSpace;
use muster_proto::Address;
use muster_proto::v1::ControllerStatus;
use muster_proto::v1::controller_status::Role;
use muster_raft::{Member, MemberStatus};
use muster_slurm::config::certificate_lifetime;

use super::Controller;
use crate::lock::lock;
use crate::platform::{DiskSpace, Platform};
use crate::replica::{LAYOUT, ReplicaView};

impl<P: Platform> Controller<P> {
    pub fn status(&self) -> ControllerStatus {
        let status = self.log.status();
        let role = match status.role {
            muster_raft::MemberRole::Leader if status.quorum => Role::Leader,
            // In Raft, a leader that has lost its quorum still calls itself the leader.
            muster_raft::MemberRole::Leader | muster_raft::MemberRole::Candidate => Role::Candidate,
            muster_raft::MemberRole::Follower if status.admitted => Role::Follower,
            muster_raft::MemberRole::Follower | muster_raft::MemberRole::Learner => Role::Learner,
        };
        let state = self.replica.state();
        let members = status.members.iter();
        let leaderless = self.log.unled_for().min(lock(&self.counted).elapsed());
        let DiskSpace { free_bytes, is_on_reserve } = self.platform.space();
        let (tree_size, tree_root) = self.tree.top();
        ControllerStatus {
            tree_size,
            tree_root,
            free_bytes,
            is_on_reserve,
            stall: self.activity.stall(),
            set_aside: state.jobs_set_aside().map(|job| job.0).collect(),
            operator_uid: state.founded().map_or(0, |founded| founded.operator_uid),
            leaderless_ms: leaderless.as_millis() as u64,
            controllers: members.filter_map(Address::of_member).map(|it| it.to_string()).collect(),
            software: Some(software()),
            format: state.format(),
            nodes: state.config().nodes.len() as u32,
            layout: LAYOUT.into(),
            certificate_lifetime_s: certificate_lifetime(state.config()).as_secs(),
            name: status.me.name,
            role: role.into(),
            term: status.term,
            leader: status.leader.map(|leader| leader.name).unwrap_or_default(),
            applied: status.applied,
            disk_full: status.disk_full,
            erased_through: self.erased_through(),
            clock_ms: self.platform.now().0,
            digests: self
                .replica
                .digests()
                .into_iter()
                .map(|(index, digest)| (index, digest.to_vec().into()))
                .collect(),
            ..ControllerStatus::default()
        }
    }

    /// Returns the disk space that a quorum of the controllers has left.
    pub(crate) fn room(&self) -> ControllerDiskSpace {
        lock(&self.peers).room(|| self.log.status().me.name, self.platform.space())
    }

    /// Returns the log index through which all erasures are done on this disk, or 0 while any is
    /// still to be done.
    pub(crate) fn erased_through(&self) -> u64 {
        let ReplicaView { position, state, .. } = self.replica.view();
        if self.shredded.load(Relaxed) > state.history_revision() { position.index } else { 0 }
    }

    /// Returns the members whose name is not this controller's. Until this controller has a vote,
    /// its log may be far behind, so the seeds are included too.
    pub(crate) fn other_members(&self) -> Vec<Member> {
        let MemberStatus { me, mut members, admitted, .. } = self.log.status();
        for seed in self.platform.seeds().iter().filter(|_| !admitted) {
            if !members
                .iter()
                .any(|member| (&member.name, &member.address) == (&seed.name, &seed.address))
            {
                members.insert(0, seed.clone());
            }
        }
        members.retain(|member| member.name != me.name);
        members
    }
}
