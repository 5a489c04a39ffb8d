//! Which units of a job receive a signal, and the limits on signals.

use muster_proto::v1::event::Kind;
use muster_proto::v1::job_spec::Kind as JobKind;
use muster_proto::v1::signal::Scope;
use muster_proto::v1::{Refusal, Signal, Signalled};
use muster_slurm::cost::{Work, charge};
use muster_slurm::limits::SIGNALS_PER_UNIT;
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::syntax::signal;

use crate::facts::{Job, LiveUnit};
use crate::state::State;

pub(crate) fn check_signal(signal: &Signal) -> Result<(), Refusal> {
    if signal.number > signal::MOST {
        return Err(refuse_with(Code::Malformed, format!("signals go up to {}", signal::MOST)));
    }
    Ok(())
}

pub(crate) fn signal_job(state: &State, job: &Job, signal: Signal) -> Result<Vec<Kind>, Code> {
    if job.running().ok_or(Code::NotRunning)?.progress.stop.is_some() {
        return Err(Code::AlreadyEnded);
    }
    if state.is_configuring(job.attempt) {
        return Err(Code::NotRunning);
    }
    let is_meant = |live: &LiveUnit| match live.step {
        Some(_) => signal.scope() != Scope::Script,
        None => signal.scope() != Scope::Steps && job.spec.kind() == JobKind::Batch,
    };
    charge(Work::Entry, state.live_units(job.attempt).map(LiveUnit::node_count).sum());
    state.live_units(job.attempt).filter(is_meant).map(|live| signal_unit(live, signal)).collect()
}

pub(crate) fn signal_unit(live: LiveUnit, signal: Signal) -> Result<Kind, Code> {
    let has_room = live.progress().signals.len() < SIGNALS_PER_UNIT;
    has_room
        .then(|| {
            Kind::Signalled(Signalled {
                unit: Some(live.unit.into()),
                signal: Some(signal),
                message: String::new(),
            })
        })
        .ok_or(Code::TooLarge)
}
