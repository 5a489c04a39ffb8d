//! The sources that `nsswitch.conf` lists, each asked through the module interface of `nss.h`.

use std::ffi::{CStr, CString, c_char, c_int, c_long, c_void};
use std::io;
use std::mem::{MaybeUninit, transmute};

use nix::errno::Errno;

use super::entries::with_growing_buffer;

const FILE: &str = "/etc/nsswitch.conf";

// `enum nss_status`, and its names in `nsswitch.conf`.
const TRY_AGAIN: c_int = -2;
const UNAVAILABLE: c_int = -1;
const NOT_FOUND: c_int = 0;
const SUCCESS: c_int = 1;
const STATUSES: [(&str, c_int); 4] = [
    ("tryagain", TRY_AGAIN),
    ("unavail", UNAVAILABLE),
    ("notfound", NOT_FOUND),
    ("success", SUCCESS),
];

type ById<E> = unsafe extern "C" fn(u32, *mut E, *mut c_char, usize, *mut c_int) -> c_int;
type GroupsOf = unsafe extern "C" fn(
    *const c_char,
    u32,
    *mut c_long,
    *mut c_long,
    *mut *mut u32,
    c_long,
    *mut c_int,
) -> c_int;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NssReply {
    status: c_int,
    errno: Errno,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LookupResult {
    Found,
    NotFound,
    /// The source is down or was never set up. Modules report both in the same way.
    Unavailable,
    Failed(Errno),
}

impl NssReply {
    /// The reply of a module that is not installed, or lacks the function.
    const MISSING: Self = Self { status: UNAVAILABLE, errno: Errno::ENOSYS };

    fn of(call: impl FnOnce(*mut c_int) -> c_int) -> Self {
        Errno::clear();
        // SAFETY: this has no precondition. glibc too gives modules `errno` itself.
        let status = call(unsafe { libc::__errno_location() });
        Self { status, errno: Errno::last() }
    }

    pub fn result(self) -> LookupResult {
        use Errno::{EAGAIN, EIO, EMFILE, ENFILE, ENOMEM, ETIMEDOUT};
        match (self.status, self.errno) {
            (SUCCESS, _) => LookupResult::Found,
            (TRY_AGAIN, Errno::UnknownErrno) => LookupResult::Failed(EAGAIN),
            (TRY_AGAIN, errno)
            | (UNAVAILABLE, errno @ (EAGAIN | EIO | EMFILE | ENFILE | ENOMEM | ETIMEDOUT)) => {
                LookupResult::Failed(errno)
            }
            (UNAVAILABLE, _) if self != Self::MISSING => LookupResult::Unavailable,
            _ => LookupResult::NotFound,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct NssSource {
    pub name: String,
    /// The statuses after which no later source is asked.
    last_on: Vec<c_int>,
}

impl NssSource {
    fn new(name: &str) -> Self {
        Self { name: name.into(), last_on: vec![SUCCESS] }
    }

    /// Takes an item such as `NOTFOUND=return` or `!UNAVAIL=continue`.
    fn set_action(&mut self, item: &str) {
        let item = item.to_ascii_lowercase();
        let Some((named, action)) = item.split_once('=') else { return };
        for (name, status) in STATUSES {
            if named.strip_prefix('!').map_or(named == name, |excepted| excepted != name) {
                self.last_on.retain(|&other| other != status);
                self.last_on.extend((action == "return").then_some(status));
            }
        }
    }

    /// Whether the source holds only this host's own users, so that no outage can hide them all.
    pub fn is_local(&self) -> bool {
        ["files", "systemd"].contains(&self.name.as_str())
    }

    pub fn is_last_after(&self, reply: NssReply) -> bool {
        self.last_on.contains(&reply.status)
    }

    fn function(&self, name: &str) -> Option<*mut c_void> {
        let library = CString::new(format!("libnss_{}.so.2", self.name)).ok()?;
        let symbol = CString::new(format!("_nss_{}_{name}", self.name)).ok()?;
        // SAFETY: both are C strings. glibc loads the same module, and never unloads it either.
        let function = unsafe {
            let module = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY);
            (!module.is_null()).then(|| libc::dlsym(module, symbol.as_ptr()))
        };
        function.filter(|function| !function.is_null())
    }

    pub fn has_user(&self, uid: u32) -> io::Result<NssReply> {
        // SAFETY: `nss.h` gives the function this type.
        unsafe { self.has::<libc::passwd>("getpwuid_r", uid) }
    }

    pub fn has_group(&self, gid: u32) -> io::Result<NssReply> {
        // SAFETY: `nss.h` gives the function this type.
        unsafe { self.has::<libc::group>("getgrgid_r", gid) }
    }

    /// # Safety
    ///
    /// `function` must be a `ById<E>`.
    unsafe fn has<E>(&self, function: &str, id: u32) -> io::Result<NssReply> {
        let Some(function) = self.function(function) else { return Ok(NssReply::MISSING) };
        // SAFETY: the caller vouches for the type.
        let function = unsafe { transmute::<*mut c_void, ById<E>>(function) };
        with_growing_buffer(|buffer| {
            let mut entry = MaybeUninit::uninit();
            // SAFETY: all that is pointed at outlives the call, and the length is the buffer's.
            let reply = NssReply::of(|errno| unsafe {
                function(id, entry.as_mut_ptr(), buffer.as_mut_ptr(), buffer.len(), errno)
            });
            (reply != NssReply { status: TRY_AGAIN, errno: Errno::ERANGE }).then_some(reply)
        })
    }

    /// Returns a user's groups other than `gid`, or `None` if the module cannot list them, in which
    /// case glibc scans all groups.
    pub fn groups_of(&self, user: &CStr, gid: u32) -> Option<(NssReply, Vec<u32>)> {
        let function = self.function("initgroups_dyn")?;
        let (mut length, mut room): (c_long, c_long) = (1, 64);
        // SAFETY: `nss.h` gives the function this type. It appends to a list from `malloc`, which it may
        // move, and updates the length and the room.
        unsafe {
            let function = transmute::<*mut c_void, GroupsOf>(function);
            let mut list = libc::calloc(room as usize, size_of::<u32>()).cast::<u32>();
            let Some(first) = list.as_mut() else {
                return Some((NssReply { status: TRY_AGAIN, errno: Errno::ENOMEM }, Vec::new()));
            };
            *first = gid;
            let reply = NssReply::of(|errno| {
                function(user.as_ptr(), gid, &mut length, &mut room, &mut list, -1, errno)
            });
            let gids = std::slice::from_raw_parts(list, length as usize)[1..].to_vec();
            libc::free(list.cast());
            Some((reply, gids))
        }
    }
}

/// The sources of each kind of look-up, in their order.
#[derive(Debug, PartialEq)]
pub struct NsswitchConfig {
    pub users: Vec<NssSource>,
    pub groups: Vec<NssSource>,
    pub memberships: Vec<NssSource>,
}

impl NsswitchConfig {
    pub fn read() -> io::Result<Self> {
        match std::fs::read(FILE) {
            Ok(text) => Ok(Self::parse(&String::from_utf8_lossy(&text))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::parse("")),
            Err(error) => Err(io::Error::other(format!("cannot read {FILE}: {error}"))),
        }
    }

    fn parse(text: &str) -> Self {
        let line = |database: &str| {
            let lines = text.lines().filter_map(|line| line.split('#').next()?.split_once(':'));
            let mut lines = lines.filter(|(name, _)| name.trim() == database);
            lines.next_back().map(|(_, list)| parse_list(list))
        };
        let [users, groups] = ["passwd", "group"]
            .map(|database| line(database).unwrap_or_else(|| vec![NssSource::new("files")]));
        // Without a line of their own, a user's groups are gathered from all sources.
        let memberships = line("initgroups").unwrap_or_else(|| {
            let mut sources = groups.clone();
            sources.iter_mut().for_each(|source| source.set_action("success=continue"));
            sources
        });
        Self { users, groups, memberships }
    }
}

/// Reads a list such as `files [NOTFOUND=return] ldap`.
fn parse_list(list: &str) -> Vec<NssSource> {
    let mut sources = Vec::new();
    for part in list.split(']') {
        let (names, actions) = part.split_once('[').unwrap_or((part, ""));
        sources.extend(names.split_whitespace().map(NssSource::new));
        let actions = Vec::from_iter(actions.split('=').map(str::trim)).join("=");
        if let Some(source) = sources.last_mut() {
            actions.split_whitespace().for_each(|item| source.set_action(item));
        }
    }
    sources
}

#[cfg(test)]
mod tests {
    use super::*;

    fn show(sources: &[NssSource]) -> String {
        Vec::from_iter(sources.iter().map(|source| format!("{}{:?}", source.name, source.last_on)))
            .join(" ")
    }

    #[test]
    fn sources_come_with_their_actions() {
        let text = "#passwd: no\r\npasswd:\tfiles [ NOTFOUND = return ]sss # ldap\r\n\
                    group: files [SUCCESS=merge] ldap [!UNAVAIL=return]";
        let switch = NsswitchConfig::parse(text);
        assert_eq!(show(&switch.users), "files[1, 0] sss[1]");
        assert_eq!(show(&switch.groups), "files[] ldap[-2, 0, 1]");
        assert_eq!(show(&switch.memberships), "files[] ldap[-2, 0]");
        assert_eq!(show(&NsswitchConfig::parse("initgroups: a b").memberships), "a[1] b[1]");
        assert_eq!(show(&NsswitchConfig::parse("").users), "files[1]");
    }

    #[test]
    fn a_module_that_is_not_installed_has_nobody() {
        assert_eq!(NssSource::new("absent").has_user(0).unwrap().result(), LookupResult::NotFound);
        assert_eq!(NssSource::new("files").has_user(0).unwrap().result(), LookupResult::Found);
    }
}
