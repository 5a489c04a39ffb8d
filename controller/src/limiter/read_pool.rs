//! The resources that all reads share: a few cores, used in turns of some milliseconds, and a
//! memory budget.
//!
//! A read runs on a thread of its own inside [`serve`], and calls [`proceed`] for each row.
//! `proceed` gives waiting reads their turn, and fails once the read's caller has gone.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use muster_proto::v1::Refusal;
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::units::Uid;

use crate::lock::lock;

const TURN: Duration = Duration::from_millis(5);
/// The memory for jobs that answers have picked and not yet sent, for one user and for all. It is
/// claimed in whole steps, so an answer smaller than one step needs none.
const BYTES_PER_USER: usize = 256 << 20;
const BYTES: usize = 1 << 30;
const STEP_BYTES: usize = 1 << 20;

pub struct ReadPool {
    /// How many reads run at once.
    width: u64,
    /// How many turns have been asked for, and how many have ended.
    turns: Mutex<(u64, u64)>,
    turn_ended: Condvar,
    progress: AtomicU64,
    claimed: Mutex<BTreeMap<Uid, usize>>,
}

/// The read that the current thread is running.
struct RunningRead {
    pool: Option<Arc<ReadPool>>,
    caller: Weak<()>,
    since: Instant,
}

thread_local!(static RUNNING_READ: RefCell<Option<RunningRead>> = const { RefCell::new(None) });

impl ReadPool {
    pub fn new(width: usize) -> Arc<Self> {
        Arc::new(Self {
            width: width as u64,
            turns: Mutex::default(),
            turn_ended: Condvar::new(),
            progress: AtomicU64::new(0),
            claimed: Mutex::default(),
        })
    }

    /// A counter that rises for as long as any read makes progress.
    pub fn progress(&self) -> u64 {
        self.progress.load(Relaxed)
    }

    fn begin_turn(&self) {
        let mut turns = lock(&self.turns);
        let own = turns.0;
        turns.0 += 1;
        let waited = self.turn_ended.wait_while(turns, |(_, ended)| own >= *ended + self.width);
        drop(waited.unwrap_or_else(PoisonError::into_inner));
    }

    fn end_turn(&self) {
        lock(&self.turns).1 += 1;
        self.progress.fetch_add(1, Relaxed);
        self.turn_ended.notify_all();
    }

    pub fn claim(self: &Arc<Self>, user: Uid) -> MemoryClaim {
        MemoryClaim { pool: Some((self.clone(), user)), used: 0, claimed: 0 }
    }
}

/// Runs `work` on this thread, taking turns in `pool` if there is one. `work` must not panic.
pub fn serve<T>(pool: Option<Arc<ReadPool>>, caller: Weak<()>, work: impl FnOnce() -> T) -> T {
    pool.iter().for_each(|pool| pool.begin_turn());
    RUNNING_READ.set(Some(RunningRead { pool, caller, since: Instant::now() }));
    let result = work();
    RUNNING_READ.take().and_then(|worker| worker.pool).inspect(|pool| pool.end_turn());
    result
}

/// Lets other reads run if this thread's turn is over. Fails with `Interrupted` once nobody waits
/// for this thread's read. The caller must hold no lock.
pub fn proceed() -> io::Result<()> {
    RUNNING_READ.with_borrow_mut(|worker| {
        let Some(RunningRead { pool, caller, since }) = worker else { return Ok(()) };
        if let Some(pool) = pool.as_ref().filter(|_| since.elapsed() >= TURN) {
            pool.end_turn();
            pool.begin_turn();
            *since = Instant::now();
        }
        if caller.strong_count() == 0 { Err(io::ErrorKind::Interrupted.into()) } else { Ok(()) }
    })
}

/// One answer's part of the memory budget, returned when it is dropped. The default claim has no
/// limit.
#[derive(Default)]
pub struct MemoryClaim {
    pool: Option<(Arc<ReadPool>, Uid)>,
    used: usize,
    claimed: usize,
}

impl MemoryClaim {
    pub fn grow(&mut self, bytes: usize) -> Result<(), Refusal> {
        self.used += bytes;
        let more = (self.used / STEP_BYTES * STEP_BYTES).saturating_sub(self.claimed);
        let Some((pool, user)) = self.pool.as_ref().filter(|_| more > 0) else { return Ok(()) };
        let mut claimed = lock(&pool.claimed);
        let own = claimed.get(user).copied().unwrap_or(0);
        if own + more > BYTES_PER_USER || claimed.values().sum::<usize>() + more > BYTES {
            return Err(refuse_with(Code::Busy, "too many large answers are on their way"));
        }
        claimed.insert(*user, own + more);
        self.claimed += more;
        Ok(())
    }
}

impl Drop for MemoryClaim {
    fn drop(&mut self) {
        if let Some((pool, user)) = self.pool.as_ref().filter(|_| self.claimed > 0) {
            let mut claimed = lock(&pool.claimed);
            let left = claimed.remove(user).unwrap_or(0) - self.claimed;
            claimed.extend((left > 0).then_some((*user, left)));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;

    use super::*;

    #[test]
    fn an_endless_read_lets_another_by_and_stops_when_its_caller_has_gone() {
        let pool = ReadPool::new(1);
        let caller = Arc::new(());
        let (began, has_begun) = mpsc::channel();
        let own = Some(pool.clone());
        let waits = Arc::downgrade(&caller);
        let endless = thread::spawn(move || {
            serve(own, waits, || {
                began.send(()).unwrap();
                std::iter::repeat_with(proceed).find_map(Result::err)
            })
        });
        has_begun.recv().unwrap();
        assert!(serve(Some(pool), Arc::downgrade(&caller), || !endless.is_finished()));
        drop(caller);
        assert_eq!(endless.join().unwrap().unwrap().kind(), io::ErrorKind::Interrupted);
    }

    #[test]
    fn one_user_cannot_take_all_the_memory_and_a_small_answer_needs_none() {
        let pool = ReadPool::new(1);
        let take = |user, bytes| {
            let mut claim = pool.claim(Uid(user));
            claim.grow(bytes).ok().map(|()| claim)
        };
        let first = take(1, BYTES_PER_USER).unwrap();
        assert!(take(1, STEP_BYTES).is_none());
        let _others = [2, 3, 4].map(|user| take(user, BYTES_PER_USER).unwrap());
        assert!(take(5, STEP_BYTES).is_none() && take(5, STEP_BYTES - 1).is_some());
        drop(first);
        assert!(take(5, BYTES_PER_USER).is_some());
    }
}
