//! Looks up users and groups through NSS, and reports a failed look-up as an error, never as "not
//! found".
//!
//! glibc reports only the status of the last source that it asked, and `getgrouplist` reports none.
//! So an answer that could be incomplete is checked by asking each source in turn. A source that is
//! down answers like a source that was never set up, or says "not found". The source's earlier
//! answers, in `UidsBySource`, tell these cases apart. Every call here blocks for as long as a
//! source does.

mod entries;
mod history;
mod sources;

use std::collections::BTreeSet;
use std::ffi::CString;
use std::io;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use muster_proto::v1::{GroupIds, User};
use nix::unistd::{self, getgrouplist};

pub use self::entries::{gid_by_name, user_by_name};
pub use self::history::UidsBySource;
use self::sources::{LookupResult, NssReply, NssSource, NsswitchConfig};

static OF_PROCESS: LazyLock<NameService> = LazyLock::new(NameService::default);

/// Returns the user's current name and groups, with the account's primary group, or `None` if no
/// source has the user.
pub fn look_up_user(uid: u32) -> io::Result<Option<User>> {
    let names = NameService::of_process();
    let describe = |account: unistd::User| names.describe(uid, account.gid.into(), Some(account));
    names.account(uid)?.map(describe).transpose()
}

/// Looks up accounts and groups. It remembers which sources have answered, in order to recognise a
/// later outage.
#[derive(Default)]
pub struct NameService(Mutex<UidsBySource>);

impl NameService {
    pub fn of_process() -> &'static Self {
        &OF_PROCESS
    }

    pub fn remembering(history: UidsBySource) -> Self {
        Self(history.into())
    }

    pub fn history(&self) -> MutexGuard<'_, UidsBySource> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Describes the user of a process with these ids. An id that no source has is named by its
    /// number.
    pub fn caller(&self, uid: u32, gid: u32) -> io::Result<User> {
        Ok(User { group_ids: None, ..self.describe(uid, gid, self.account(uid)?)? })
    }

    fn describe(&self, uid: u32, gid: u32, account: Option<unistd::User>) -> io::Result<User> {
        let mut others = account.as_ref().map(|it| self.gids(it)).transpose()?.unwrap_or_default();
        others.remove(&gid);
        let name = |gid: u32| match self.group_name(gid) {
            Err(_) if uid == 0 => Ok(gid.to_string()),
            found => Ok(found?.unwrap_or_else(|| gid.to_string())),
        };
        let gids = Vec::from_iter([gid].into_iter().chain(others));
        let groups: Vec<_> = gids.iter().copied().map(name).collect::<io::Result<_>>()?;
        let name = account.map_or_else(|| uid.to_string(), |account| account.name);
        let group_ids = Some(GroupIds { gids });
        Ok(User { uid, gid, name, group: groups[0].clone(), groups, group_ids, limit: None })
    }

    pub fn account(&self, uid: u32) -> io::Result<Option<unistd::User>> {
        let account = entries::user_by_uid(uid)?;
        if uid == 0 && account.is_some() {
            return Ok(account);
        }
        for source in NsswitchConfig::read()?.users {
            let reply = source.has_user(uid)?;
            match reply.result() {
                LookupResult::Found if account.is_some() => {
                    self.history().add(&source.name, Some(uid))
                }
                _ if account.is_some() => {}
                LookupResult::Found => return Err(failure(&source, "answers only at times")),
                // No other source has the user, so the user may well belong to this source.
                LookupResult::Unavailable if !source.is_local() => {
                    return Err(unavailable(&source));
                }
                _ => self.check(&source, reply)?,
            }
            if source.is_last_after(reply) {
                break;
            }
        }
        Ok(account)
    }

    /// Returns all of a user's groups, including the primary group. Root's list is not checked for
    /// completeness, so that root can act while a source is down.
    pub fn gids(&self, account: &unistd::User) -> io::Result<BTreeSet<u32>> {
        let name = CString::new(account.name.as_str())?;
        let own = account.gid.as_raw();
        let listed =
            BTreeSet::from_iter(getgrouplist(&name, account.gid)?.into_iter().map(u32::from));
        if account.uid.is_root() {
            return Ok(listed);
        }
        let mut gids = BTreeSet::from([own]);
        let mut unlisting = Vec::new();
        for source in NsswitchConfig::read()?.memberships {
            let Some((reply, found)) = source.groups_of(&name, own) else {
                self.check(&source, source.has_group(own)?)?;
                unlisting.push(source);
                continue;
            };
            self.check(&source, reply)?;
            if !found.is_empty() {
                self.history().add(&source.name, None);
            }
            gids.extend(found);
            if source.is_last_after(reply) {
                break;
            }
        }
        if !listed.is_subset(&gids) {
            unlisting.iter().for_each(|source| self.history().add(&source.name, None));
        }
        Ok(&gids | &listed)
    }

    fn group_name(&self, gid: u32) -> io::Result<Option<String>> {
        if let Some(name) = entries::group_name(gid)? {
            return Ok(Some(name));
        }
        for source in NsswitchConfig::read()?.groups {
            let reply = source.has_group(gid)?;
            self.check(&source, reply)?;
            if reply.result() == LookupResult::Found {
                return Err(failure(&source, "answers only at times"));
            } else if source.is_last_after(reply) {
                break;
            }
        }
        Ok(None)
    }

    /// Fails if the reply may hide something that the source has.
    fn check(&self, source: &NssSource, reply: NssReply) -> io::Result<()> {
        let given = self.history().of(&source.name);
        match (reply.result(), given) {
            (LookupResult::Failed(errno), _) => {
                Err(failure(source, &format!("has failed: {}", errno.desc())))
            }
            (LookupResult::Unavailable, Some(_)) => Err(unavailable(source)),
            (LookupResult::NotFound, Some(uids))
                if !source.is_local() && !uids.is_empty() && !has_any(source, &uids) =>
            {
                Err(failure(source, "has none of the users that it had"))
            }
            _ => Ok(()),
        }
    }

    /// Whether this host can see some of the cluster's users. If so, a user that it lacks has been
    /// removed.
    pub fn has_other_users(&self) -> io::Result<bool> {
        let mut sources = NsswitchConfig::read()?.users;
        if sources.iter().any(|source| !source.is_local()) {
            sources.retain(|source| !source.is_local());
        }
        Ok(sources.iter().any(|source| {
            let uids = self.history().of(&source.name).unwrap_or_default();
            has_any(source, &uids)
        }))
    }
}

fn has_any(source: &NssSource, uids: &[u32]) -> bool {
    uids.iter()
        .any(|&uid| source.has_user(uid).is_ok_and(|reply| reply.result() == LookupResult::Found))
}

fn unavailable(source: &NssSource) -> io::Error {
    failure(source, "is unavailable")
}

fn failure(source: &NssSource, what: &str) -> io::Error {
    io::Error::other(format!("the source {} in nsswitch.conf {what}", source.name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_without_an_entry_is_named_by_its_number() {
        let user = NameService::default().caller(0, 3_999_999_123).unwrap();
        assert_eq!((user.name.as_str(), user.group.as_str()), ("root", "3999999123"));
        assert_eq!(user.groups[..2], ["3999999123", "root"]);
    }
}
