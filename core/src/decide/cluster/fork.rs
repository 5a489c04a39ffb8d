//! Forks the history, to continue from a backup or from one surviving controller. No term, job id
//! or controller's membership that the lost part of the history may have given out is given out
//! again.

use muster_proto::v1::event::Kind;
use muster_proto::v1::partition_config::State as Open;
use muster_proto::v1::{Config, Forked};
use muster_slurm::units::JobId;

use super::hosts::revocation;
use crate::state::State;

/// How many job ids a fork skips.
pub const FORK_GAP: u64 = 10_000_000;

pub struct ForkRequest {
    pub epoch: u64,
    pub ca_certificate: String,
    /// The controllers that are no longer members.
    pub retired: Vec<String>,
    /// The first job id after the fork. By default, [`FORK_GAP`] ids are skipped.
    pub first_job: Option<JobId>,
}

/// Also stops all partitions until an administrator has looked, since a pending job may have run in
/// the lost history.
pub fn fork(state: &State, fork: ForkRequest) -> Result<Vec<Kind>, String> {
    let ForkRequest { epoch, ca_certificate, retired, first_job } = fork;
    let next = state.next_job_id();
    let first_job = first_job.unwrap_or(JobId(next.0 + FORK_GAP));
    if !(next.0..=u32::MAX.into()).contains(&first_job.0) {
        return Err(format!("the first job id must be from {next} to {}", u32::MAX));
    }
    let mut events = vec![Kind::Forked(Forked { epoch, ca_certificate })];
    events.extend((first_job > next).then(|| Kind::JobIdsTaken(first_job.0 - 1)));
    events.extend(retired.iter().map(|host| Kind::HostRevoked(revocation(state, host))));
    events
        .extend(state.is_configured().then(|| Kind::Configured(Box::new(paused(state.config())))));
    Ok(events)
}

fn paused(config: &Config) -> Config {
    let mut config = config.clone();
    for partition in &mut config.partitions {
        partition.set_state(match partition.state() {
            Open::Up | Open::Down => Open::Down,
            Open::Drain | Open::Inactive => Open::Inactive,
        });
    }
    config
}
