//! The body of a PMIx server's process. The library calls back on its own thread, and each callback
//! becomes a request to `srun`. The main thread reads the replies.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::fs::DirBuilder;
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};

use bytes::Bytes;
use muster_proto::v1::pmix_request::Kind;
use muster_proto::v1::{PmixAbort, PmixFence, PmixReply, PmixRequest, PmixWorld};
use prost::Message;

use super::library::{
    Callbacks, DONE_AT_ONCE, OnData, OnDone, Pmix, Process, SUCCESS, Status, UNREACHABLE, Value,
    WILDCARD_RANK,
};
use crate::supervisor::protocol::socket::encode;
use crate::supervisor::step::local_step::LocalStep;
use crate::supervisor::sys;

const LIBRARY: &str = "libpmix.so.2";
/// The other stores and the `munge` module do not work for tasks in containers.
const SETTINGS: [(&str, &str); 2] = [("PMIX_MCA_gds", "hash"), ("PMIX_MCA_psec", "native")];

static CALLBACKS: Callbacks = Callbacks { connected, finalized, abort, fence, absent: [0; 60] };
static TO_SRUN: OnceLock<Mutex<UnixStream>> = OnceLock::new();
/// By the request's id: the library's callback, and the address that it is to be given.
static AWAITED: Mutex<BTreeMap<u64, (Continuation, usize)>> = Mutex::new(BTreeMap::new());

enum Continuation {
    Done(OnDone),
    Data(OnData),
}

/// Starts the server, and returns it with the node's tasks. The process must still have only one thread.
pub fn start(
    local_step: &LocalStep,
    folder: &Path,
    socket: &UnixStream,
) -> Result<(&'static Pmix, Vec<Process>), String> {
    let failed = |error: io::Error| format!("cannot use {}: {error}", folder.display());
    DirBuilder::new().mode(0o700).create(folder).map_err(failed)?;
    TO_SRUN.set(Mutex::new(socket.try_clone().map_err(failed)?)).ok();
    for (name, value) in SETTINGS {
        // SAFETY: there is no other thread.
        unsafe { std::env::set_var(name, value) };
    }
    let named = &local_step.job.site.pmix_library;
    let pmix = Pmix::load(if named.is_empty() { LIBRARY } else { named })?;
    let world: PmixWorld = receive(socket).map_err(|error| format!("srun is gone: {error}"))?;
    let ranks = &local_step.ranks;
    let here =
        world.node_of_rank.get(ranks[0] as usize).and_then(|node| world.nodes.get(*node as usize));
    let folder = &*folder.to_string_lossy();
    let settings = [
        (c"pmix.srvr.tmpdir", Value::Text(folder)),
        (c"pmix.hname", Value::Text(here.ok_or("srun left this node out")?)),
    ];
    pmix.start_server(&CALLBACKS, pmix.infos(settings)?)?;
    register(pmix, &world, ranks, folder)?;
    Ok((pmix, ranks.iter().map(|rank| Process::new(&world.namespace, *rank)).collect()))
}

fn register(
    pmix: &Pmix,
    world: &PmixWorld,
    local_ranks: &[u32],
    folder: &str,
) -> Result<(), String> {
    let list = |ranks: &[u32]| Vec::from_iter(ranks.iter().map(u32::to_string)).join(",");
    let mut by_node = vec![Vec::new(); world.nodes.len()];
    let mut tasks = Vec::new();
    for (rank, node) in (0..).zip(&world.node_of_rank) {
        let neighbours = by_node.get_mut(*node as usize).ok_or("srun named too few nodes")?;
        let about = pmix.infos([
            (c"pmix.rank", Value::Rank(rank)),
            (c"pmix.nodeid", Value::U32(*node)),
            (c"pmix.lrank", Value::U16(neighbours.len() as u16)),
            (c"pmix.nrank", Value::U16(neighbours.len() as u16)),
        ])?;
        tasks.push((c"pmix.pdata", Value::Infos(about)));
        neighbours.push(rank);
    }
    let ranks = Vec::from_iter(by_node.iter().map(|ranks| list(ranks))).join(";");
    let [node_map, rank_map] = pmix.map(&world.nodes.join(","), &ranks)?;
    let size = world.node_of_rank.len() as u32;
    let peers = list(local_ranks);
    let step = [
        (c"pmix.jobid", Value::Text(&world.namespace)),
        (c"pmix.job.size", Value::U32(size)),
        (c"pmix.univ.size", Value::U32(size)),
        (c"pmix.max.size", Value::U32(size)),
        (c"pmix.local.size", Value::U32(local_ranks.len() as u32)),
        (c"pmix.lpeers", Value::Text(&peers)),
        (c"pmix.job.napps", Value::U32(1)),
        (c"pmix.appnum", Value::U32(0)),
        (c"pmix.tmpdir", Value::Text(folder)),
        (c"pmix.tdir.rmclean", Value::True),
        (c"pmix.nmap", node_map),
        (c"pmix.pmap", rank_map),
    ];
    let infos = pmix.infos(step.into_iter().chain(tasks))?;
    pmix.register_namespace(
        &Process::new(&world.namespace, WILDCARD_RANK),
        local_ranks.len(),
        infos,
    )
}

/// Hands each reply to the library, until the supervisor closes the socket.
pub fn serve(socket: &UnixStream) -> ! {
    unsafe extern "C" fn release(data: *mut c_void) {
        // SAFETY: this is the box from below, which the library gives back once.
        drop(unsafe { Box::from_raw(data.cast::<Bytes>()) });
    }
    while let Ok(PmixReply { id, data }) = receive(socket) {
        let awaited = AWAITED.lock().unwrap_or_else(PoisonError::into_inner).remove(&id);
        match awaited.map(|(then, address)| (then, std::ptr::with_exposed_provenance_mut(address)))
        {
            // SAFETY: the callback is called once, with the address that came with it.
            Some((Continuation::Done(then), context)) => unsafe { then(SUCCESS, context) },
            // SAFETY: as above. The data stays in its box until the library releases it.
            Some((Continuation::Data(then), context)) => unsafe {
                let (start, length) = (data.as_ptr(), data.len());
                then(
                    SUCCESS,
                    start,
                    length,
                    context,
                    release,
                    Box::into_raw(Box::new(data)).cast(),
                );
            },
            None => {}
        }
    }
    sys::exit(0)
}

fn receive<M: Message + Default>(mut socket: &UnixStream) -> io::Result<M> {
    let mut length = [0; 4];
    socket.read_exact(&mut length)?;
    let mut message = vec![0; u32::from_le_bytes(length) as usize];
    socket.read_exact(&mut message)?;
    Ok(M::decode(Bytes::from(message))?)
}

/// Sends a request. Without a continuation, the library is told not to wait.
fn ask(kind: Kind, then: Option<Continuation>, context: *mut c_void) -> Status {
    static NEXT_ID: AtomicU64 = AtomicU64::new(1);
    let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
    let status = if then.is_some() { SUCCESS } else { DONE_AT_ONCE };
    let awaited = then.map(|then| (id, (then, context.expose_provenance())));
    AWAITED.lock().unwrap_or_else(PoisonError::into_inner).extend(awaited);
    let request = encode(&PmixRequest { id, kind: Some(kind) });
    let sent = TO_SRUN.get().and_then(|socket| socket.lock().ok()?.write_all(&request).ok());
    sent.map_or(UNREACHABLE, |()| status)
}

extern "C" fn connected(
    task: &Process,
    _: *mut c_void,
    _: Option<OnDone>,
    context: *mut c_void,
) -> Status {
    ask(Kind::Joined(task.rank), None, context)
}

/// The task waits for the reply, so `srun` hears of this before it hears of the task's end.
extern "C" fn finalized(
    task: &Process,
    _: *mut c_void,
    then: Option<OnDone>,
    context: *mut c_void,
) -> Status {
    ask(Kind::Left(task.rank), then.map(Continuation::Done), context)
}

/// There is no reply, so the task waits until `srun` has ended the step.
unsafe extern "C" fn abort(
    task: &Process,
    _: *mut c_void,
    status: c_int,
    message: *const c_char,
    _: *const Process,
    _: usize,
    then: Option<OnDone>,
    context: *mut c_void,
) -> Status {
    // SAFETY: the library passes a C string or null.
    let message =
        (!message.is_null()).then(|| unsafe { CStr::from_ptr(message) }.to_string_lossy().into());
    let abort = PmixAbort { rank: task.rank, status, message: message.unwrap_or_default() };
    ask(Kind::Abort(abort), then.map(Continuation::Done), context)
}

unsafe extern "C" fn fence(
    tasks: *const Process,
    task_count: usize,
    _: *const c_void,
    _: usize,
    data: *const u8,
    length: usize,
    then: Option<OnData>,
    context: *mut c_void,
) -> Status {
    // SAFETY: the library passes each array with its length, and null only with a length of 0.
    let (tasks, data) = unsafe { (slice(tasks, task_count), slice(data, length)) };
    let mut ranks = Vec::from_iter(tasks.iter().map(|task| task.rank));
    ranks.sort_unstable();
    if ranks.contains(&WILDCARD_RANK) {
        ranks.clear();
    }
    let fence = PmixFence { ranks, data: Bytes::copy_from_slice(data) };
    ask(Kind::Fence(fence), then.map(Continuation::Data), context)
}

/// # Safety
/// Unless `first` is null, it points at `count` items that outlive the slice.
unsafe fn slice<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller vouches for the memory.
    if first.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(first, count) } }
}
