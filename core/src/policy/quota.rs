//! What one user may store on the controllers' disks, and which commands are accepted while those
//! are full.
//!
//! A large attachment counts until it is erased. Everything else that a user's commands log counts
//! too, but expires at the rate of one quota a day.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_proto::v1::command::Action;
use muster_proto::v1::{Config, Refusal, User};
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::units::{Time, Uid};

use super::access::{Permission, permit};
use crate::state::State;

pub const LARGE_ATTACHMENT_BYTES: usize = 16 << 10;
const DEFAULT_BYTES: u64 = 8 << 30;
/// Any user may store this much, however little is free.
const LEAST_BYTES: u64 = 1 << 20;
const DAY: Duration = Duration::from_hours(24);

pub fn bytes(config: &Config) -> u64 {
    match config.user_storage_mib {
        0 => DEFAULT_BYTES,
        mib => mib.saturating_mul(1 << 20),
    }
}

/// The free space on the controllers' disks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ControllerDiskSpace {
    /// The controllers that are down to their reserve, if no quorum can write without them.
    pub full: Vec<String>,
    /// The bytes that a quorum has free beyond its reserve, if that is known.
    pub free_bytes: Option<u64>,
}

impl ControllerDiskSpace {
    pub fn is_full(&self) -> bool {
        !self.full.is_empty()
    }

    /// Refuses a command while the disks are full. The reserve is kept for commands that end work,
    /// and for those that an administrator needs to make room.
    pub fn admit(&self, state: &State, user: &User, action: &Action) -> Result<(), Refusal> {
        if !self.is_full() || ends_work(action) {
            return Ok(());
        }
        let code = match action {
            Action::StartStep(_) => Code::NodesBusy,
            Action::Submit(_) | Action::Requeue(_) | Action::Import(_) => Code::DiskFull,
            _ if permit(state, user, Permission::AdminHold, None).is_ok() => return Ok(()),
            _ => Code::DiskFull,
        };
        let names = self.full.join(", ");
        Err(refuse_with(
            code,
            format!("the controllers take no new work: the disk is full on {names}"),
        ))
    }
}

/// Whether a command only ends work. Such a command is accepted whatever its user has stored.
pub fn ends_work(action: &Action) -> bool {
    match action {
        Action::Cancel(cancel) => cancel.signal.is_none(),
        other => matches!(other, Action::Release(_)),
    }
}

/// How many bytes each user has lately logged, apart from large attachments. Only the leader knows
/// this.
#[derive(Default)]
pub struct LoggedBytes(BTreeMap<Uid, (Time, u64)>);

impl LoggedBytes {
    fn of(&self, state: &State, user: Uid) -> u64 {
        self.0.get(&user).map_or(0, |entry| remaining(state, *entry))
    }

    pub fn add(&mut self, state: &State, user: Uid, bytes: u64) {
        self.0.insert(user, (state.now(), self.of(state, user) + bytes));
    }

    pub fn forget_forgiven(&mut self, state: &State) {
        self.0.retain(|_, entry| remaining(state, *entry) > 0);
    }

    /// Refuses unless the user may store `more` bytes. No user may have more than is still free.
    pub fn admit(
        &self,
        state: &State,
        room: &ControllerDiskSpace,
        user: &User,
        more: u64,
    ) -> Result<(), Refusal> {
        let uid = Uid(user.uid);
        let quota = bytes(state.config());
        let kept = state.kept_bytes(uid);
        let logged = self.of(state, uid);
        let limit = room.free_bytes.map_or(quota, |free| quota.min(free.max(LEAST_BYTES)));
        if kept + logged + more <= limit || permit(state, user, Permission::Erase, None).is_ok() {
            return Ok(());
        }
        let cause = if limit < quota { "no more is free" } else { "that is MusterUserStorage" };
        let [kept, logged, limit] = [kept, logged, limit].map(|bytes| bytes >> 20);
        let detail = format!(
            "{} has {kept} MiB of scripts and environments and {logged} MiB of recent requests, and may \
             have {limit} MiB, since {cause}; an administrator can run `muster log erase --user`",
            user.name
        );
        Err(refuse_with(Code::OverQuota, detail))
    }
}

fn remaining(state: &State, (since, logged): (Time, u64)) -> u64 {
    let elapsed = state.now().since(since).as_millis();
    let forgiven = u128::from(bytes(state.config())) * elapsed / DAY.as_millis();
    logged.saturating_sub(forgiven.try_into().unwrap_or(u64::MAX))
}
