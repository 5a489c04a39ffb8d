//! Users and groups by name or number, as filters take them.

use nix::unistd::{Gid, Group, Uid, User};

pub fn current_uid() -> u32 {
    Uid::current().as_raw()
}

/// A name that this host knows, or any number: a user who has left still has jobs in the history.
pub fn uid(user: &str) -> Option<u32> {
    let named = User::from_name(user).ok().flatten();
    named.map(|user| user.uid.as_raw()).or_else(|| user.parse().ok())
}

pub fn gid(group: &str) -> Option<u32> {
    let named = Group::from_name(group).ok().flatten();
    named.map(|group| group.gid.as_raw()).or_else(|| group.parse().ok())
}

pub fn user_name(uid: u32) -> Option<String> {
    Some(User::from_uid(Uid::from_raw(uid)).ok()??.name)
}

pub fn group_name(gid: u32) -> Option<String> {
    Some(Group::from_gid(Gid::from_raw(gid)).ok()??.name)
}

/// A user's full name, or nothing if this host does not know them.
pub fn proper_name(user: &str) -> String {
    let gecos = User::from_name(user).ok().flatten().map(|user| user.gecos).unwrap_or_default();
    gecos.to_string_lossy().split(',').next().unwrap_or_default().into()
}
