//! The counts and times that `sdiag` shows. They start from zero whenever the leader's loop starts,
//! and stay out of the log.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use muster_core::facts::Job;
use muster_core::state::State;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{Diagnostics, Event, Timing};
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::Time;

use crate::lock::lock;

/// The most users whose calls are timed separately. Further users' calls are counted only by kind.
const CALLERS: usize = 10_000;

#[derive(Clone)]
pub struct LeaderStats(Arc<Mutex<Diagnostics>>);

impl LeaderStats {
    pub fn new(now: Time) -> Self {
        Self(Arc::new(Mutex::new(fresh(now))))
    }

    pub fn reset(&self, now: Time) {
        *lock(&self.0) = fresh(now);
    }

    /// Returns the figures. This blocks, since it looks at every running job.
    pub fn read(&self, state: &State) -> Diagnostics {
        let running = state.running().count() as u64;
        Diagnostics {
            running,
            pending: state.task_count() - running,
            mails_waiting: state.outbox().waiting() as u64,
            ..lock(&self.0).clone()
        }
    }

    pub fn count(&self, events: &[Event], ended: &[Job]) {
        let mut counts = lock(&self.0);
        for event in events {
            match &event.kind {
                Some(Kind::JobSubmitted(job)) => {
                    let tasks = TaskSet::from_ranges(&job.tasks).unwrap_or_default();
                    counts.submitted += u64::from(tasks.len().max(1));
                }
                Some(Kind::JobStarted(started)) => {
                    counts.started += 1;
                    counts.backfilled += u64::from(started.backfilled);
                }
                _ => {}
            }
        }
        for job in ended.iter().filter(|job| !job.is_imported()) {
            *counts.ended.entry(job.state().into()).or_default() += u64::from(job.task_count());
        }
    }

    pub fn passed(&self, took: Duration) {
        add(lock(&self.0).passes.get_or_insert_default(), took);
    }

    pub fn planned(&self, took: Duration) {
        add(lock(&self.0).plans.get_or_insert_default(), took);
    }

    pub fn served(&self, call: &str, uid: u32, took: Duration) {
        let mut counts = lock(&self.0);
        add(counts.calls.entry(call.into()).or_default(), took);
        if counts.callers.len() < CALLERS || counts.callers.contains_key(&uid) {
            add(counts.callers.entry(uid).or_default(), took);
        }
    }
}

fn fresh(now: Time) -> Diagnostics {
    Diagnostics { since_ms: now.0, ..Diagnostics::default() }
}

fn add(timing: &mut Timing, took: Duration) {
    timing.count += 1;
    timing.last_us = took.as_micros() as u64;
    timing.total_us += timing.last_us;
    timing.longest_us = timing.longest_us.max(timing.last_us);
}
