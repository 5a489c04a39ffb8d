//! Decisions about jobs that were accepted: their steps, holds, signals, requeues and ends.

pub(super) mod budget;
pub(super) mod components;
pub(super) mod control;
pub(super) mod credit;
pub(super) mod cron;
pub(super) mod ending;
pub(super) mod expedite;
pub(super) mod final_state;
pub(super) mod idle_gpus;
mod images;
pub(super) mod leaving;
mod ports;
pub(super) mod remarks;
pub(super) mod requeue;
pub(super) mod setup;
pub(super) mod shrink;
mod step_curves;
pub(super) mod steps;
pub(super) mod top;
