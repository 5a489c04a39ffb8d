//! An agent's way to the leader. It probes and retries as the real link does, by the real `Choice`.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use muster_agent::leader::{
    Choice, LEADER_CHECK_INTERVAL, Leader, OTHERS_CHECK_INTERVAL, PATIENCE, PAUSE, PROBE_TIMEOUT,
};
use muster_controller::Unavailable;
use tokio::select;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::server::Controller;
use super::{Place, Sim, lock};

const LEADERLESS_LIMIT: Duration = Duration::from_secs(2);

pub struct Link {
    sim: Arc<Sim>,
    place: Place,
    choice: Shared<Choice>,
    /// When it last lost its leader, or else when it started.
    leaderless_since: Mutex<Instant>,
    searching: Shared<bool>,
    searchers: Mutex<usize>,
}

/// Unlike tokio's watch channel, it wakes waiters in a fixed order.
#[derive(Default)]
struct Shared<T> {
    value: Mutex<T>,
    changed: Notify,
}

impl<T: Copy + PartialEq> Shared<T> {
    fn change(&self, change: impl FnOnce(&mut T)) {
        let mut value = lock(&self.value);
        let before = *value;
        change(&mut value);
        if *value != before {
            self.changed.notify_waiters();
        }
    }

    async fn find<U>(&self, look: impl Fn(T) -> Option<U>) -> U {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = look(*lock(&self.value)) {
                return found;
            }
            changed.await;
        }
    }

    async fn until(&self, holds: impl Fn(T) -> bool) {
        self.find(|value| holds(value).then_some(())).await;
    }
}

impl Link {
    pub fn new(sim: Arc<Sim>, place: Place) -> Arc<Self> {
        let (choice, searching, searchers) = Default::default();
        let leaderless_since = Instant::now().into();
        Arc::new(Self { sim, place, choice, leaderless_since, searching, searchers })
    }

    pub fn leaderless_for(&self) -> Duration {
        match lock(&self.choice.value).leader() {
            Some(_) => Duration::ZERO,
            None => lock(&self.leaderless_since).elapsed(),
        }
    }

    fn revise(&self, change: impl FnOnce(&mut Choice)) {
        if lock(&self.choice.value).leader().is_some() {
            *lock(&self.leaderless_since) = Instant::now();
        }
        self.choice.change(change);
    }

    pub async fn leader(&self) -> Leader {
        let known = lock(&self.choice.value).leader();
        let _search = known.is_none().then(|| Search::begin(self));
        self.choice.find(|choice| choice.leader()).await
    }

    pub async fn failed(&self, leader: Leader) {
        self.revise(|choice| choice.failed(leader));
        sleep(PAUSE).await;
    }

    pub async fn outlast(&self, leader: Leader) {
        self.choice.until(|choice| choice.has_replaced(leader)).await;
    }

    /// Has whichever controller leads do some work, again and again until one answers.
    pub async fn call<T, F>(
        self: Arc<Self>,
        work: impl FnOnce(Arc<Controller>) -> F + Clone + Send + 'static,
    ) -> Option<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Unavailable>> + Send + 'static,
    {
        let deadline = Instant::now() + LEADERLESS_LIMIT;
        while Instant::now() < deadline {
            let leader = timeout_at(deadline, self.leader()).await.ok()?;
            let answer = self.sim.call(self.place, leader.index, work.clone());
            let leaderless = async {
                sleep_until(deadline).await;
                self.choice.until(|choice| choice.leader().is_none()).await;
            };
            select! {
                biased;
                answer = self.searching_if_slow(answer) => match answer {
                    Some(Ok(answer)) => return Some(answer),
                    Some(Err(Unavailable)) | None => self.failed(leader).await,
                },
                () = self.outlast(leader) => {}
                () = leaderless => {}
            }
        }
        None
    }

    async fn searching_if_slow<T>(&self, answer: impl Future<Output = T>) -> T {
        let search = async {
            sleep(PATIENCE).await;
            let _search = Search::begin(self);
            std::future::pending::<Infallible>().await
        };
        select! {
            biased;
            answer = answer => answer,
            never = search => match never {},
        }
    }

    pub async fn keep_probing(self: Arc<Self>, index: usize) {
        let leads = || lock(&self.choice.value).leader().is_some_and(|it| it.index == index);
        loop {
            let probe = self.sim.call(self.place, index, |it| async move { it.status() });
            let probe = timeout(PROBE_TIMEOUT, probe);
            let status = if leads() { self.searching_if_slow(probe).await } else { probe.await };
            let status = status.ok().flatten().unwrap_or_default();
            self.revise(|choice| choice.probed(index, &status));
            sleep(PAUSE).await;
            let rest = if leads() { LEADER_CHECK_INTERVAL } else { OTHERS_CHECK_INTERVAL };
            let _ = timeout(rest, self.searching.until(|searching| searching)).await;
        }
    }

    fn count_searchers(&self, change: isize) {
        let mut searchers = lock(&self.searchers);
        *searchers = searchers.saturating_add_signed(change);
        self.searching.change(|searching| *searching = *searchers > 0);
    }
}

/// The controllers are probed without rest for as long as one of these lives.
struct Search<'a>(&'a Link);

impl<'a> Search<'a> {
    fn begin(link: &'a Link) -> Self {
        link.count_searchers(1);
        Self(link)
    }
}

impl Drop for Search<'_> {
    fn drop(&mut self) {
        self.0.count_searchers(-1);
    }
}
