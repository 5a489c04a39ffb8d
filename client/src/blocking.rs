//! The client for commands that do one thing at a time.

use std::path::PathBuf;
use std::time::Duration;

use muster_proto::v1;
use tokio::runtime::Runtime;
use tokio::task::LocalSet;

use super::{Connection, Error};
use crate::console::Exit;

pub struct Client {
    connection: Connection,
    runtime: Runtime,
}

pub fn runtime() -> Result<Runtime, Error> {
    tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::System)
}

/// Runs a command that waits for several things at once. It may use `spawn_local`.
pub fn block_on<T>(command: impl Future<Output = Result<T, Exit>>) -> Result<T, Exit> {
    LocalSet::new().block_on(&runtime()?, command)
}

impl Client {
    pub fn connect() -> Result<Self, Error> {
        Ok(Self { connection: Connection::find()?, runtime: runtime()? })
    }

    pub fn at(socket: impl Into<PathBuf>) -> Result<Self, Error> {
        Ok(Self { connection: Connection::at(socket)?, runtime: runtime()? })
    }

    pub fn with_patience(self, patience: Duration) -> Self {
        Self { connection: self.connection.with_patience(patience), ..self }
    }

    pub fn execute(&mut self, action: v1::command::Action) -> Result<v1::reply::Result, Error> {
        self.runtime.block_on(self.connection.execute(action))
    }

    /// Repeats a command, which is made from its `after`, until it has seen to every job that it selects.
    pub fn change_jobs(
        &mut self,
        command: impl Fn(u64) -> v1::command::Action,
    ) -> Result<Result<v1::JobsChanged, v1::Refusal>, Error> {
        let mut all = v1::JobsChanged { resume_after: Some(0), ..v1::JobsChanged::default() };
        while let Some(after) = all.resume_after {
            let changed = match self.execute(command(after))? {
                v1::reply::Result::JobsChanged(changed) => changed,
                v1::reply::Result::Refused(refusal) => return Ok(Err(refusal)),
                _ => return Err(Error::UnexpectedReply),
            };
            all.count = all.count.saturating_add(changed.count);
            all.refusals.extend(changed.refusals);
            all.resume_after = changed.resume_after;
        }
        Ok(Ok(all))
    }

    pub fn read(&mut self, subject: v1::query::Subject) -> Result<v1::Answer, Error> {
        self.runtime.block_on(self.connection.read(subject))
    }

    pub fn controllers(&mut self) -> Result<Vec<v1::ControllerStatus>, Error> {
        self.runtime.block_on(self.connection.controllers())
    }

    pub fn adopt(&mut self, request: v1::AdoptRequest) -> Result<v1::AdoptReply, Error> {
        self.runtime.block_on(self.connection.adopt(request))
    }
}
