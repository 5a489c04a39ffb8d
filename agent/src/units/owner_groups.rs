//! Looks up a unit's owner before its supervisor starts.
//!
//! The agent has the NSS modules loaded, whereas each task's process would have to load them. Every
//! unit gets a look-up of its own. If that is slow or fails, the unit's processes look their owner
//! up themselves, and report what is wrong.

use std::path::Path;
use std::time::Duration;

use muster_proto::v1::Launch;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::supervisor::OwnerGroups;

/// How long a launch waits for its look-up.
const PATIENCE: Duration = Duration::from_millis(100);
/// One look-up runs at a time, because a hung one keeps its thread, and each may write the spool's
/// record of sources.
static TURN: Semaphore = Semaphore::const_new(1);

pub async fn look_up(spool: &Path, launch: &Launch) -> Option<OwnerGroups> {
    let owner = launch.owner.clone().filter(|_| OwnerGroups::suffice_for(launch))?;
    let attempt = launch.unit?.attempt;
    let spool = spool.to_owned();
    let found = async {
        let turn = TURN.acquire().await.ok()?;
        let look_up = move || {
            let _turn = turn;
            OwnerGroups::look_up(&spool, &owner, attempt)
        };
        spawn_blocking(look_up).await.ok()?
    };
    timeout(PATIENCE, found).await.ok()?
}
