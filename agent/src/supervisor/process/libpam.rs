//! The calls of Linux-PAM that open and close a session. The library is loaded at run time, so a node
//! needs it only under `UsePAM`.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;

use libloading::Library;
use libloading::os::unix::{self, RTLD_GLOBAL, RTLD_NOW};

const LIBRARY: &str = "libpam.so.0";
/// The name of the site's file in `/etc/pam.d`.
const SERVICE: &CStr = c"slurm";
const ITEM_REMOTE_HOST: c_int = 4;
const ITEM_REMOTE_USER: c_int = 8;
const ESTABLISH_CREDENTIALS: c_int = 2;
const DELETE_CREDENTIALS: c_int = 4;
const CONVERSATION_ERROR: c_int = 19;
const STYLES_WITHOUT_ANSWER: [c_int; 2] = [3, 4];

type Handle = *mut c_void;

/// `struct pam_conv`.
#[repr(C)]
struct Conversation {
    converse: unsafe extern "C" fn(c_int, *const *const c_int, *mut *mut c_void, Handle) -> c_int,
    data: Handle,
}

/// Takes a module's messages, and refuses its questions. A `pam_message` begins with its style.
unsafe extern "C" fn converse(
    count: c_int,
    messages: *const *const c_int,
    answers: *mut *mut c_void,
    _: Handle,
) -> c_int {
    // SAFETY: libpam passes `count` messages, and frees the answers, each of which is two words.
    unsafe {
        let messages = std::slice::from_raw_parts(messages, count.max(0) as usize);
        if !messages.iter().all(|&style| STYLES_WITHOUT_ANSWER.contains(&*style)) {
            return CONVERSATION_ERROR;
        }
        *answers = libc::calloc(messages.len(), size_of::<[usize; 2]>());
    }
    0
}

pub struct OpenSession {
    library: Library,
    handle: Handle,
}

impl OpenSession {
    /// As in Slurm, the `auth` modules set the user's credentials, and then the `session` modules run.
    /// Nobody is authenticated, and no `account` module runs.
    pub fn open(user: &str, host: &str) -> Result<Self, String> {
        let text = |text| CString::new(text).map_err(|error| error.to_string());
        let (user, host) = (text(user)?, text(host)?);
        // SAFETY: the library has no initialiser that could harm this process. Its symbols are global
        // because some modules do not link to it.
        let library = unsafe { unix::Library::open(Some(LIBRARY), RTLD_NOW | RTLD_GLOBAL) };
        let library = library.map_err(|error| error.to_string())?.into();
        let mut session = Self { library, handle: ptr::null_mut() };

        type Start = unsafe extern "C" fn(
            *const c_char,
            *const c_char,
            *const Conversation,
            *mut Handle,
        ) -> c_int;
        type SetItem = unsafe extern "C" fn(Handle, c_int, *const c_char) -> c_int;
        let conversation = Conversation { converse, data: ptr::null_mut() };
        // SAFETY: the types are those of `pam_appl.h`, and libpam copies all that it is given.
        unsafe {
            let start = session.function::<Start>("pam_start")?;
            let status = start(SERVICE.as_ptr(), user.as_ptr(), &conversation, &mut session.handle);
            session.check("pam_start", status)?;
            let set_item = session.function::<SetItem>("pam_set_item")?;
            for (item, value) in [(ITEM_REMOTE_USER, user), (ITEM_REMOTE_HOST, host)] {
                session.check("pam_set_item", set_item(session.handle, item, value.as_ptr()))?;
            }
        }
        session.call("pam_setcred", ESTABLISH_CREDENTIALS)?;
        session.call("pam_open_session", 0).inspect_err(|_| session.end())?;
        Ok(session)
    }

    /// The job is over, so a failure changes nothing. Modules report theirs to syslog.
    pub fn close(self) {
        let _ = self.call("pam_close_session", 0);
        self.end();
    }

    /// The handle must not be used afterwards.
    fn end(&self) {
        let _ = self.call("pam_setcred", DELETE_CREDENTIALS);
        let _ = self.call("pam_end", 0);
    }

    /// Calls a function that takes the handle and an integer.
    fn call(&self, name: &str, flags: c_int) -> Result<(), String> {
        type Call = unsafe extern "C" fn(Handle, c_int) -> c_int;
        // SAFETY: each caller names a function of this type, and the handle is from `pam_start`.
        self.check(name, unsafe { self.function::<Call>(name)?(self.handle, flags) })
    }

    fn check(&self, name: &str, status: c_int) -> Result<(), String> {
        type Describe = unsafe extern "C" fn(Handle, c_int) -> *const c_char;
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the function ignores the handle, and returns a static string for any status.
        let text = unsafe {
            CStr::from_ptr(self.function::<Describe>("pam_strerror")?(ptr::null_mut(), status))
        };
        Err(format!("{name}: {}", text.to_string_lossy()))
    }

    /// # Safety
    /// `F` must be the function's type.
    unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, String> {
        // SAFETY: the caller vouches for the type.
        let symbol = unsafe { self.library.get::<F>(name.as_bytes()) };
        symbol.map(|symbol| *symbol).map_err(|error| error.to_string())
    }
}
