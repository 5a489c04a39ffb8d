//! The few calls of Linux-PAM that the module makes. The program that loads the module has the library,
//! so the build needs none.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;

pub const SUCCESS: c_int = 0;
pub const PERMISSION_DENIED: c_int = 6;
pub const SESSION_ERROR: c_int = 14;
const ITEM_USER: c_int = 2;
const STYLE_ERROR: c_int = 3;

unsafe extern "C" {
    fn pam_get_item(handle: *mut c_void, item: c_int, value: *mut *const c_char) -> c_int;
    fn pam_prompt(
        handle: *mut c_void,
        style: c_int,
        answer: *mut *mut c_char,
        format: *const c_char,
        ...
    ) -> c_int;
    fn pam_putenv(handle: *mut c_void, entry: *const c_char) -> c_int;
    fn pam_syslog(handle: *mut c_void, priority: c_int, format: *const c_char, ...);
}

/// A `pam_handle_t *`. Only libpam makes one, and it is valid for the call that it came with.
#[repr(transparent)]
pub struct Handle(*mut c_void);

impl Handle {
    pub(crate) fn user(&self) -> Option<String> {
        let mut name = ptr::null();
        // SAFETY: the handle is valid, and this item is a C string or null.
        let name = unsafe {
            let is_set = pam_get_item(self.0, ITEM_USER, &mut name) == SUCCESS && !name.is_null();
            is_set.then(|| CStr::from_ptr(name))
        };
        Some(name?.to_str().ok()?.to_owned())
    }

    /// Adds `NAME=VALUE` to the environment of the user's shell.
    pub(crate) fn set_variable(&self, entry: &str) {
        let entry = CString::new(entry).unwrap_or_default();
        // SAFETY: the handle is valid, and libpam copies the string.
        unsafe { pam_putenv(self.0, entry.as_ptr()) };
    }

    /// Shows `text` to the user, and writes it to the system log.
    pub(crate) fn report(&self, text: &str) {
        let text = CString::new(text).unwrap_or_default();
        // SAFETY: the handle is valid, and each format takes the one string that follows it.
        unsafe {
            pam_syslog(self.0, nix::libc::LOG_NOTICE, c"%s".as_ptr(), text.as_ptr());
            pam_prompt(self.0, STYLE_ERROR, ptr::null_mut(), c"%s".as_ptr(), text.as_ptr());
        }
    }
}

/// # Safety
/// `words` points to `count` C strings that outlive the result.
pub unsafe fn words<'a>(count: c_int, words: *const *const c_char) -> Vec<&'a CStr> {
    // SAFETY: the caller promises it.
    (0..count).map(|index| unsafe { CStr::from_ptr(*words.offset(index as isize)) }).collect()
}
