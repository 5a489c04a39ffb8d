//! Looks up and caches the names of callers. A slow directory service delays only the callers who
//! are being looked up.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use muster_os::nss::NameService;
use muster_proto::v1::User;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tonic::Status;

use super::socket::PeerCredentials;
use crate::blocking::blocking;

const KEPT_FOR: Duration = Duration::from_secs(30);
const FAILURE_KEPT_FOR: Duration = Duration::from_secs(1);
/// How long a call waits for a look-up. The look-up itself continues afterwards.
const LOOKUP_WAIT: Duration = Duration::from_secs(5);
/// Limits concurrent look-ups, because a hung look-up keeps its thread, and jobs are started from
/// the same pool.
static LOOKUPS: Semaphore = Semaphore::const_new(32);

type Lookup = Shared<BoxFuture<'static, Result<User, String>>>;

struct CachedLookup {
    made: Instant,
    lookup: Lookup,
}

impl CachedLookup {
    fn is_fresh(&self) -> bool {
        let has_failed = self.lookup.peek().is_some_and(Result::is_err);
        self.made.elapsed() < if has_failed { FAILURE_KEPT_FOR } else { KEPT_FOR }
    }
}

#[derive(Default)]
pub struct CallerNames(Mutex<HashMap<(u32, u32), CachedLookup>>);

impl CallerNames {
    /// The error tells the caller to try again.
    pub async fn name(&self, peer: PeerCredentials) -> Result<User, Status> {
        let found = timeout(LOOKUP_WAIT, self.lookup(peer)).await;
        found.unwrap_or_else(|_| Err("the name service does not answer".into())).map_err(|cause| {
            Status::unavailable(format!("this host cannot look up uid {}: {cause}", peer.uid))
        })
    }

    /// Falls back to numeric ids. This is for calls that keep a job or its streams going, which
    /// must survive an outage of the directory service. Such calls store no name, and are
    /// authorised by uid.
    pub async fn name_or_number(
        &self,
        peer @ PeerCredentials { uid, gid, .. }: PeerCredentials,
    ) -> User {
        let numbered =
            || User { uid, gid, name: uid.to_string(), group: gid.to_string(), ..User::default() };
        self.name(peer).await.unwrap_or_else(|_| numbered())
    }

    /// The credentials that a process of the named user would have.
    pub async fn credentials(&self, name: String) -> Result<PeerCredentials, Status> {
        let unknown = Status::unauthenticated(format!("this host has no user {name}"));
        let found = timeout(LOOKUP_WAIT, async {
            let _turn = LOOKUPS.acquire().await;
            blocking(move || muster_os::nss::user_by_name(&name)).await
        });
        let found =
            found.await.map_err(|_| Status::unavailable("the name service does not answer"))?;
        let user = found.map_err(|error| Status::unavailable(error.to_string()))?.ok_or(unknown)?;
        Ok(PeerCredentials { uid: user.uid.as_raw(), gid: user.gid.as_raw(), pid: None })
    }

    fn lookup(&self, PeerCredentials { uid, gid, .. }: PeerCredentials) -> Lookup {
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if !entries.get(&(uid, gid)).is_some_and(CachedLookup::is_fresh) {
            entries.retain(|_, entry| entry.is_fresh());
        }
        let begin = || {
            let lookup = look_up(uid, gid).boxed().shared();
            tokio::spawn(lookup.clone());
            CachedLookup { made: Instant::now(), lookup }
        };
        entries.entry((uid, gid)).or_insert_with(begin).lookup.clone()
    }
}

async fn look_up(uid: u32, gid: u32) -> Result<User, String> {
    let turn = timeout(KEPT_FOR, LOOKUPS.acquire()).await;
    let _turn = turn.map_err(|_| "too many look-ups are waiting for the name service")?;
    blocking(move || NameService::of_process().caller(uid, gid))
        .await
        .map_err(|error| error.to_string())
}
