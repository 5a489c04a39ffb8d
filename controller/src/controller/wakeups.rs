//! The calls that wait for a job to change. Each call is woken only by a change that concerns it,
//! and steps that wait for resources are woken in turn.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;

use muster_core::decide::step_must_wait;
use muster_core::facts::Job;
use muster_core::state::State;
use muster_proto::v1::WatchQuery;
use muster_slurm::cost::{CostGauge, SLICE};
use muster_slurm::units::{JobId, StepId};
use tokio::sync::oneshot;

use crate::lock::lock;
use crate::replica::Replica;

#[derive(Default)]
pub struct JobWakeups(Mutex<BTreeMap<JobId, WatchedJob>>);

#[derive(Default)]
struct WatchedJob {
    /// The job's revision when it was last checked.
    revision: u64,
    ended_steps: usize,
    /// The waiting calls, oldest first.
    waiters: VecDeque<(WatchQuery, oneshot::Sender<()>)>,
}

impl JobWakeups {
    /// Returns once the watch [is due](is_due). A step that waits for resources also waits for its
    /// turn.
    pub async fn wait(&self, replica: &Replica, query: &WatchQuery) {
        let woken = {
            let mut all = lock(&self.0);
            add_waiter(&mut all, &replica.state(), query)
        };
        if let Some(woken) = woken {
            let _ = woken.await;
        }
    }

    pub async fn run(&self, replica: &Replica) -> ! {
        let mut seen = None;
        loop {
            replica.when(|state| (state.last_batch() != seen).then_some(())).await;
            let mut all = lock(&self.0);
            let state = replica.state();
            seen = state.last_batch();
            wake_changed(&mut all, &state);
        }
    }
}

fn add_waiter(
    all: &mut BTreeMap<JobId, WatchedJob>,
    state: &State,
    query: &WatchQuery,
) -> Option<oneshot::Receiver<()>> {
    let job = state.job(JobId(query.job)).filter(|_| !is_due(state, query))?;
    let fresh = || WatchedJob {
        revision: job.revision,
        ended_steps: ended_steps(job),
        ..WatchedJob::default()
    };
    let waiters = &mut all.entry(job.id()).or_insert_with(fresh).waiters;
    let (wake, woken) = oneshot::channel();
    drop_departed(waiters);
    waiters.push_back((query.clone(), wake));
    Some(woken)
}

fn wake_changed(all: &mut BTreeMap<JobId, WatchedJob>, state: &State) {
    all.retain(|id, watched| {
        let Some(job) = state.job(*id) else { return false };
        if std::mem::replace(&mut watched.revision, job.revision) != job.revision {
            watched.wake(state, job);
        }
        drop_departed(&mut watched.waiters);
        !watched.waiters.is_empty()
    });
}

impl WatchedJob {
    /// Wakes the calls that a change concerns, by dropping their senders. A step that starts
    /// changes the job again, and so wakes the next step.
    fn wake(&mut self, state: &State, job: &Job) {
        let before = std::mem::replace(&mut self.ended_steps, ended_steps(job));
        let is_over = job.running().is_none_or(|run| run.progress.stop.is_some());
        let mut turns =
            if is_over { usize::MAX } else { self.ended_steps.saturating_sub(before).max(1) };
        let mut unfit = Vec::new();
        let gauge = CostGauge::start();
        self.waiters.retain(|(query, wake)| match &query.room_for {
            _ if wake.is_closed() => false,
            None => !is_due(state, query),
            // A step that is skipped here checks for itself when its call times out.
            Some(asked) if turns == 0 || gauge.read() > SLICE || unfit.contains(asked) => true,
            Some(asked) if step_must_wait(state, job, asked) => {
                unfit.push(asked.clone());
                true
            }
            Some(_) => {
                turns -= 1;
                false
            }
        });
    }
}

fn drop_departed(waiters: &mut VecDeque<(WatchQuery, oneshot::Sender<()>)>) {
    while waiters.pop_front_if(|(_, wake)| wake.is_closed()).is_some() {}
}

fn ended_steps(job: &Job) -> usize {
    job.run().map_or(0, |run| run.past_steps.len())
}

/// Whether the change that a watch waits for has happened.
pub fn is_due(state: &State, query: &WatchQuery) -> bool {
    let Some(job) = state.job(JobId(query.job)) else { return true };
    if let Some(asked) = &query.room_for {
        return !step_must_wait(state, job, asked);
    }
    match query.step.and_then(|step| job.running()?.steps.get(&StepId(step))) {
        Some(step) => {
            !(job.own_revision.max(step.revision)..=job.revision).contains(&query.revision)
        }
        None => job.revision != query.revision,
    }
}
