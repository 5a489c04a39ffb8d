//! Keeps what this host's name service has lately said of users, so that a job which submits many
//! jobs causes one look-up.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_proto::v1::User;
use muster_slurm::units::Uid;
use tokio::time::Instant;

/// As long as an agent keeps its own look-ups.
const KEPT_FOR: Duration = Duration::from_secs(30);

/// A user is `None` if the name service has no such uid.
#[derive(Default)]
pub struct KnownUsers(BTreeMap<Uid, (Instant, Option<User>)>);

impl KnownUsers {
    pub fn get(&self, uid: Uid) -> Option<Option<User>> {
        let (found, user) = self.0.get(&uid)?;
        (found.elapsed() < KEPT_FOR).then(|| user.clone())
    }

    pub fn insert(&mut self, uid: Uid, user: Option<User>) {
        self.0.retain(|_, (found, _)| found.elapsed() < KEPT_FOR);
        self.0.insert(uid, (Instant::now(), user));
    }
}
