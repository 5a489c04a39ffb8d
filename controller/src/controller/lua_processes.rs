//! The processes for `job_submit.lua` that wait for their next call.

use std::sync::{Arc, Mutex};

use muster_proto::v1::Config;

use crate::lock::lock;
use crate::platform::WarmProgram;

#[derive(Default)]
pub struct LuaProcesses {
    idle: Mutex<IdleProcesses>,
    /// Held by the latest call, until that has ended or has proved slow.
    pub turn: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct IdleProcesses {
    /// The configuration that they were started with.
    config: Option<Arc<Config>>,
    /// The last one is used next. There are never more than the filters that may run at once.
    processes: Vec<Box<dyn WarmProgram>>,
}

impl LuaProcesses {
    /// Takes an idle process, after ending those of another configuration.
    pub fn take(&self, config: &Arc<Config>) -> Option<Box<dyn WarmProgram>> {
        let mut idle = lock(&self.idle);
        if !idle.is_for(config) {
            *idle = IdleProcesses { config: Some(config.clone()), processes: Vec::new() };
        }
        idle.processes.retain_mut(|process| process.is_alive());
        idle.processes.pop()
    }

    pub fn put_back(&self, config: &Arc<Config>, process: Box<dyn WarmProgram>) {
        let mut idle = lock(&self.idle);
        if idle.is_for(config) {
            idle.processes.push(process);
        }
    }

    pub fn end_idle(&self) {
        *lock(&self.idle) = IdleProcesses::default();
    }
}

impl IdleProcesses {
    fn is_for(&self, config: &Arc<Config>) -> bool {
        self.config.as_ref().is_some_and(|own| Arc::ptr_eq(own, config))
    }
}
