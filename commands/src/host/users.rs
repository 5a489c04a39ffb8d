//! Looks up users and groups by name or number.

use std::io;

use muster_os::nss::NameService;
use nix::unistd::Uid;

pub fn current_uid() -> u32 {
    Uid::current().as_raw()
}

/// Takes a name that this host knows, or any number, since a user who has left still has jobs in
/// the history.
pub fn uid(user: &str) -> Option<u32> {
    let named = muster_os::nss::user_by_name(user).ok().flatten();
    named.map(|user| user.uid.as_raw()).or_else(|| user.parse().ok())
}

pub fn gid(group: &str) -> Option<u32> {
    muster_os::nss::gid_by_name(group).ok().flatten().or_else(|| group.parse().ok())
}

/// Looks up a name for display. A failed look-up gives `None`.
pub fn user_name(uid: u32) -> Option<String> {
    try_user_name(uid).ok()?
}

/// Looks up a name that will be stored. Gives `None` only if there is no such user.
pub fn try_user_name(uid: u32) -> io::Result<Option<String>> {
    let failed = |error| io::Error::other(format!("cannot look up uid {uid}: {error}"));
    Ok(NameService::of_process().account(uid).map_err(failed)?.map(|account| account.name))
}

/// A user's full name, which is empty if this host does not know the user.
pub(crate) fn proper_name(user: &str) -> String {
    let gecos = muster_os::nss::user_by_name(user)
        .ok()
        .flatten()
        .map(|user| user.gecos)
        .unwrap_or_default();
    gecos.to_string_lossy().split(',').next().unwrap_or_default().into()
}

/// A name as `alice(1001)`, or alone if this host does not know the user.
pub(crate) fn with_id(name: &str) -> String {
    uid(name).map_or(name.into(), |uid| format!("{name}({uid})"))
}
