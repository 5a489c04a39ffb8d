//! The names of callers, kept for a while. A slow directory holds up only those who are being looked up.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use muster_os::nss::Names;
use muster_proto::v1::User;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tonic::Status;

use super::socket::Peer;
use crate::host::blocking;

const KEPT_FOR: Duration = Duration::from_secs(30);
const FAILURE_KEPT_FOR: Duration = Duration::from_secs(1);
/// How long a call waits for a look-up, which then goes on without it.
const PATIENCE: Duration = Duration::from_secs(5);
/// A lookup that hangs keeps its thread, and jobs are started from the same pool.
static LOOKUPS: Semaphore = Semaphore::const_new(32);

type Lookup = Shared<BoxFuture<'static, Result<User, String>>>;

struct Entry {
    made: Instant,
    lookup: Lookup,
}

impl Entry {
    fn is_fresh(&self) -> bool {
        let has_failed = self.lookup.peek().is_some_and(Result::is_err);
        self.made.elapsed() < if has_failed { FAILURE_KEPT_FOR } else { KEPT_FOR }
    }
}

#[derive(Default)]
pub struct Users(Mutex<HashMap<(u32, u32), Entry>>);

impl Users {
    /// The error tells the caller to try again.
    pub async fn name(&self, peer: Peer) -> Result<User, Status> {
        let found = timeout(PATIENCE, self.lookup(peer)).await;
        found.unwrap_or_else(|_| Err("the name service does not answer".into())).map_err(|cause| {
            Status::unavailable(format!("this host cannot look up uid {}: {cause}", peer.uid))
        })
    }

    /// For calls that keep a job or its streams going, which must outlast the directory. They store no
    /// name, and the uid gives all the rights that they need.
    pub async fn name_or_number(&self, peer @ Peer { uid, gid, .. }: Peer) -> User {
        let numbered =
            || User { uid, gid, name: uid.to_string(), group: gid.to_string(), ..User::default() };
        self.name(peer).await.unwrap_or_else(|_| numbered())
    }

    fn lookup(&self, Peer { uid, gid, .. }: Peer) -> Lookup {
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if !entries.get(&(uid, gid)).is_some_and(Entry::is_fresh) {
            entries.retain(|_, entry| entry.is_fresh());
        }
        let begin = || {
            let lookup = look_up(uid, gid).boxed().shared();
            tokio::spawn(lookup.clone());
            Entry { made: Instant::now(), lookup }
        };
        entries.entry((uid, gid)).or_insert_with(begin).lookup.clone()
    }
}

async fn look_up(uid: u32, gid: u32) -> Result<User, String> {
    let turn = timeout(KEPT_FOR, LOOKUPS.acquire()).await;
    let _turn = turn.map_err(|_| "too many look-ups are waiting for the name service")?;
    blocking(move || Names::of_process().caller(uid, gid)).await.map_err(|error| error.to_string())
}
