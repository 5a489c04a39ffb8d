//! The part of libpmix's interface that a server needs. It is the same from 4.2.2 to 6.1.
//!
//! What the library allocates for its caller is never freed, since the process ends with its step.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

pub type Status = c_int;
pub const SUCCESS: Status = 0;
/// The operation is complete, and its callback will not be called.
pub const DONE_AT_ONCE: Status = -157;
pub const UNREACHABLE: Status = -25;
pub const WILDCARD_RANK: u32 = u32::MAX - 1;

pub type OnDone = unsafe extern "C" fn(Status, *mut c_void);
pub type OnRelease = unsafe extern "C" fn(*mut c_void);
pub type OnData =
    unsafe extern "C" fn(Status, *const u8, usize, *mut c_void, OnRelease, *mut c_void);

/// `pmix_proc_t`.
#[repr(C)]
pub struct Process {
    namespace: [u8; 256],
    pub rank: u32,
}

impl Process {
    pub fn new(namespace: &str, rank: u32) -> Self {
        let mut process = Self { namespace: [0; 256], rank };
        process
            .namespace
            .iter_mut()
            .take(255)
            .zip(namespace.bytes())
            .for_each(|(place, it)| *place = it);
        process
    }
}

/// `pmix_data_array_t`, here always of infos.
#[repr(C)]
pub struct Infos {
    kind: u16,
    count: usize,
    first: *mut c_void,
}

const _: () = assert!(size_of::<Process>() == 260 && size_of::<Infos>() == 3 * size_of::<usize>());

/// `pmix_server_module_t`. The library copies as much of it as its version knows.
#[repr(C)]
pub struct Callbacks {
    pub connected:
        unsafe extern "C" fn(&Process, *mut c_void, Option<OnDone>, *mut c_void) -> Status,
    pub finalized:
        unsafe extern "C" fn(&Process, *mut c_void, Option<OnDone>, *mut c_void) -> Status,
    pub abort: unsafe extern "C" fn(
        &Process,
        *mut c_void,
        c_int,
        *const c_char,
        *const Process,
        usize,
        Option<OnDone>,
        *mut c_void,
    ) -> Status,
    pub fence: unsafe extern "C" fn(
        *const Process,
        usize,
        *const c_void,
        usize,
        *const u8,
        usize,
        Option<OnData>,
        *mut c_void,
    ) -> Status,
    pub absent: [usize; 60],
}

pub enum Value<'a> {
    True,
    Text(&'a str),
    U16(u16),
    U32(u32),
    Rank(u32),
    Infos(Infos),
    /// What [`Pmix::map`] made.
    Map(*const c_char),
}

pub struct Pmix(Library);

/// Calls a function of the library by its name and signature.
macro_rules! call {
    ($pmix:expr, $name:literal, fn($($kind:ty),* $(,)?) -> $result:ty $(, $argument:expr)*) => {{
        let function = $pmix.0.get::<unsafe extern "C" fn($($kind),*) -> $result>($name.as_bytes());
        let old = |_| format!("the library lacks {}; PMIx 4.2.2 or later is needed", $name);
        function.map_err(old)?($($argument),*)
    }};
}

fn check(doing: &str, status: Status) -> Result<(), String> {
    match status {
        SUCCESS | DONE_AT_ONCE => Ok(()),
        _ => Err(format!("the library cannot {doing}: PMIx error {status}")),
    }
}

fn c_string(text: &str) -> Result<CString, String> {
    CString::new(text).map_err(|error| error.to_string())
}

impl Pmix {
    /// The library stays loaded, since its threads run until the process ends.
    pub fn load(path: &str) -> Result<&'static Self, String> {
        // SAFETY: the site named this library, and it runs with the rights of the job's owner.
        let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL) };
        let library =
            library.map_err(|error| format!("{error}; install PMIx, or set PmixLibrary"))?;
        Ok(Box::leak(Box::new(Self(library))))
    }

    pub fn infos<'a>(
        &self,
        entries: impl IntoIterator<Item = (&'a CStr, Value<'a>)>,
    ) -> Result<Infos, String> {
        // SAFETY: the signatures and the numbers of the types are those of `pmix.h`. The library
        // copies each value before the call returns.
        unsafe {
            let list = call!(self, "PMIx_Info_list_start", fn() -> *mut c_void);
            for (key, value) in entries {
                let text = c_string(if let Value::Text(text) = value { text } else { "" })?;
                let (kind, pointer): (u16, *const c_void) = match &value {
                    Value::True => (1, std::ptr::from_ref(&true).cast()),
                    Value::Text(_) => (3, text.as_ptr().cast()),
                    Value::U16(number) => (13, std::ptr::from_ref(number).cast()),
                    Value::U32(number) => (14, std::ptr::from_ref(number).cast()),
                    Value::Infos(infos) => (39, std::ptr::from_ref(infos).cast()),
                    Value::Rank(rank) => (40, std::ptr::from_ref(rank).cast()),
                    Value::Map(map) => (49, map.cast()),
                };
                let status = call!(
                    self,
                    "PMIx_Info_list_add",
                    fn(*mut c_void, *const c_char, *const c_void, u16) -> Status,
                    list,
                    key.as_ptr(),
                    pointer,
                    kind
                );
                check("take a value", status)?;
                if let Value::Infos(mut infos) = value {
                    call!(self, "PMIx_Data_array_destruct", fn(&mut Infos) -> (), &mut infos);
                }
            }
            let mut infos = Infos { kind: 0, count: 0, first: null_mut() };
            let status = call!(
                self,
                "PMIx_Info_list_convert",
                fn(*mut c_void, &mut Infos) -> Status,
                list,
                &mut infos
            );
            call!(self, "PMIx_Info_list_release", fn(*mut c_void) -> (), list);
            check("list values", status).and(Ok(infos))
        }
    }

    pub fn start_server(&self, callbacks: &'static Callbacks, infos: Infos) -> Result<(), String> {
        // SAFETY: the signature is that of `pmix_server.h`.
        let status = unsafe {
            call!(
                self,
                "PMIx_server_init",
                fn(&Callbacks, *mut c_void, usize) -> Status,
                callbacks,
                infos.first,
                infos.count
            )
        };
        check("start a server", status)
    }

    /// Compresses a list of nodes such as `n1,n2`, and a list of their ranks such as `0,1;2`.
    pub fn map(&self, nodes: &str, ranks: &str) -> Result<[Value<'static>; 2], String> {
        let (nodes, ranks) = (c_string(nodes)?, c_string(ranks)?);
        let (mut node_map, mut rank_map) = (null(), null());
        // SAFETY: the signatures are those of `pmix_server.h`.
        unsafe {
            check(
                "map the nodes",
                call!(
                    self,
                    "PMIx_generate_regex",
                    fn(*const c_char, &mut *const c_char) -> Status,
                    nodes.as_ptr(),
                    &mut node_map
                ),
            )?;
            check(
                "map the ranks",
                call!(
                    self,
                    "PMIx_generate_ppn",
                    fn(*const c_char, &mut *const c_char) -> Status,
                    ranks.as_ptr(),
                    &mut rank_map
                ),
            )?;
        }
        Ok([node_map, rank_map].map(Value::Map))
    }

    pub fn register_namespace(
        &self,
        any: &Process,
        local_tasks: usize,
        infos: Infos,
    ) -> Result<(), String> {
        // SAFETY: the signature is that of `pmix_server.h`. Without a callback the call blocks.
        let status = unsafe {
            call!(
                self,
                "PMIx_server_register_nspace",
                fn(*const u8, c_int, *mut c_void, usize, Option<OnDone>, *mut c_void) -> Status,
                any.namespace.as_ptr(),
                local_tasks as c_int,
                infos.first,
                infos.count,
                None,
                null_mut()
            )
        };
        check("register the step", status)
    }

    /// Lets a task connect that states these ids as its own.
    pub fn register_task(&self, task: &Process, [uid, gid]: [u32; 2]) -> Result<(), String> {
        // SAFETY: the signature is that of `pmix_server.h`.
        let status = unsafe {
            call!(
                self,
                "PMIx_server_register_client",
                fn(
                    &Process,
                    libc::uid_t,
                    libc::gid_t,
                    *mut c_void,
                    Option<OnDone>,
                    *mut c_void,
                ) -> Status,
                task,
                uid,
                gid,
                null_mut(),
                None,
                null_mut()
            )
        };
        check("register a task", status)
    }

    /// The variables that lead a task to the server, each ended by a NUL byte.
    pub fn task_variables(&self, task: &Process) -> Result<Vec<u8>, String> {
        let mut variables: *const *const c_char = null();
        // SAFETY: the signature is that of `pmix_server.h`, and the list ends in a null pointer.
        unsafe {
            let status = call!(
                self,
                "PMIx_server_setup_fork",
                fn(&Process, &mut *const *const c_char) -> Status,
                task,
                &mut variables
            );
            check("prepare a task", status)?;
            let entries =
                (0..).map_while(|index| variables.as_ref().map(|_| *variables.add(index)));
            let entries = entries.take_while(|entry| !entry.is_null());
            Ok(entries
                .flat_map(|entry| CStr::from_ptr(entry).to_bytes_with_nul())
                .copied()
                .collect())
        }
    }
}
