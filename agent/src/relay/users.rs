//! The names of callers, from NSS. A slow directory holds up only those who are being looked up.

use std::collections::HashMap;
use std::ffi::CString;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use muster_proto::v1::User;
use nix::unistd::{self, Gid};
use tokio::sync::{OnceCell, Semaphore};

use super::socket::Peer;

const KEPT_FOR: Duration = Duration::from_secs(30);
/// A lookup that hangs keeps its thread, and jobs are started from the same pool.
static LOOKUPS: Semaphore = Semaphore::const_new(32);

struct Entry {
    made: Instant,
    user: Arc<OnceCell<User>>,
}

#[derive(Default)]
pub struct Users(Mutex<HashMap<(u32, u32), Entry>>);

impl Users {
    pub async fn name(&self, peer: Peer) -> User {
        let look_up = || async move {
            let turn = LOOKUPS.acquire().await;
            let found = tokio::task::spawn_blocking(move || {
                let _turn = turn;
                look_up(peer)
            });
            found.await.unwrap_or_else(|_| numbered(peer))
        };
        self.cell(peer).get_or_init(look_up).await.clone()
    }

    fn cell(&self, peer: Peer) -> Arc<OnceCell<User>> {
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let is_fresh = |entry: &Entry| entry.made.elapsed() < KEPT_FOR;
        let ids = (peer.uid, peer.gid);
        if !entries.get(&ids).is_some_and(is_fresh) {
            entries.retain(|_, entry| is_fresh(entry));
        }
        let fresh = || Entry { made: Instant::now(), user: Arc::default() };
        entries.entry(ids).or_insert_with(fresh).user.clone()
    }
}

fn numbered(Peer { uid, gid, .. }: Peer) -> User {
    User { uid, gid, name: uid.to_string(), group: gid.to_string(), groups: Vec::new() }
}

fn look_up(peer: Peer) -> User {
    let mut user = numbered(peer);
    let mut gids = vec![Gid::from(peer.gid)];
    if let Ok(Some(entry)) = unistd::User::from_uid(peer.uid.into()) {
        let listed = CString::new(&*entry.name).map(|name| unistd::getgrouplist(&name, entry.gid));
        gids.extend(listed.into_iter().flatten().flatten().filter(|gid| gid.as_raw() != peer.gid));
        user.name = entry.name;
    }
    user.groups = gids.into_iter().map(group_name).collect();
    user.group.clone_from(&user.groups[0]);
    user
}

fn group_name(gid: Gid) -> String {
    unistd::Group::from_gid(gid).ok().flatten().map_or_else(|| gid.to_string(), |entry| entry.name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_without_an_entry_is_named_by_its_number() {
        let user = look_up(Peer { uid: 0, gid: 3_999_999_123, pid: None });
        assert_eq!((user.name.as_str(), user.group.as_str()), ("root", "3999999123"));
        assert_eq!(user.groups[..2], ["3999999123", "root"]);
    }
}
