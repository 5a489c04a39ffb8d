//! Gets user and group entries from the C library, of any size up to a limit.

use std::ffi::{CStr, CString, c_char, c_int};
use std::io;
use std::mem::MaybeUninit;

use nix::unistd::User;

const FIRST_BYTES: usize = 16 << 10;
/// The most that one entry may take. A group of a million members needs about 20 MiB.
const ENTRY_BYTES: usize = 256 << 20;

/// Repeats `attempt` with larger buffers for as long as it returns `None`.
pub(super) fn with_growing_buffer<T>(
    mut attempt: impl FnMut(&mut [c_char]) -> Option<T>,
) -> io::Result<T> {
    let sizes = std::iter::successors(Some(FIRST_BYTES), |size| Some(size * 4));
    let mut sizes = sizes.take_while(|&size| size <= ENTRY_BYTES);
    let too_large = || io::Error::other(format!("an entry is over {} MiB", ENTRY_BYTES >> 20));
    sizes.find_map(|size| attempt(&mut vec![0; size])).ok_or_else(too_large)
}

/// The signature of `getpwuid_r`, `getpwnam_r`, `getgrgid_r` and `getgrnam_r`.
type Getter<K, E> = unsafe extern "C" fn(K, *mut E, *mut c_char, usize, *mut *mut E) -> c_int;

/// # Safety
///
/// A `key` that is a pointer must be that of a C string.
unsafe fn get<K: Copy, E, T>(
    getter: Getter<K, E>,
    key: K,
    read: impl Fn(&E) -> T,
) -> io::Result<Option<T>> {
    with_growing_buffer(|buffer| {
        let mut entry = MaybeUninit::uninit();
        let mut found = std::ptr::null_mut();
        // SAFETY: all that is pointed at outlives the call, and the length is the buffer's.
        match unsafe {
            getter(key, entry.as_mut_ptr(), buffer.as_mut_ptr(), buffer.len(), &mut found)
        } {
            // SAFETY: `found` is null, or points at `entry`, which the call has filled.
            0 => Some(Ok(unsafe { found.as_ref() }.map(&read))),
            libc::ERANGE => None,
            // These errors come both from a source that is not set up and from a source that is
            // down.
            libc::ENOENT | libc::ESRCH => Some(Ok(None)),
            errno => Some(Err(io::Error::from_raw_os_error(errno))),
        }
    })?
}

pub(super) fn user_by_uid(uid: u32) -> io::Result<Option<User>> {
    // SAFETY: the key is a number.
    unsafe { get(libc::getpwuid_r, uid, |entry| User::from(entry)) }
}

pub(super) fn group_name(gid: u32) -> io::Result<Option<String>> {
    // SAFETY: the key is a number, and a filled entry has a name.
    unsafe {
        get(libc::getgrgid_r, gid, |entry| CStr::from_ptr(entry.gr_name).to_string_lossy().into())
    }
}

/// `None` may also mean that a source is down.
pub fn user_by_name(name: &str) -> io::Result<Option<User>> {
    let Ok(name) = CString::new(name) else { return Ok(None) };
    // SAFETY: the key is a C string.
    unsafe { get(libc::getpwnam_r, name.as_ptr(), |entry| User::from(entry)) }
}

/// `None` may also mean that a source is down.
pub fn gid_by_name(name: &str) -> io::Result<Option<u32>> {
    let Ok(name) = CString::new(name) else { return Ok(None) };
    // SAFETY: the key is a C string.
    unsafe { get(libc::getgrnam_r, name.as_ptr(), |entry| entry.gr_gid) }
}
