//! A blocking client, for commands that do one thing at a time.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use muster_proto::v1;
use tokio::runtime::Runtime;
use tokio::task::LocalSet;

use crate::connection::ClusterConnection;
use crate::console::Exit;
use crate::error::Error;

/// A [`ClusterConnection`] with a runtime of its own. Each method blocks until the connection's
/// method of that name returns. Clones share the runtime.
#[derive(Clone)]
pub struct BlockingClient {
    connection: ClusterConnection,
    runtime: Arc<Runtime>,
}

pub fn runtime() -> Result<Runtime, Error> {
    tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::System)
}

/// Runs a command that waits for several things at once. It may use `spawn_local`.
pub fn block_on<T>(command: impl Future<Output = Result<T, Exit>>) -> Result<T, Exit> {
    LocalSet::new().block_on(&runtime()?, command)
}

impl BlockingClient {
    pub fn connect() -> Result<Self, Error> {
        Ok(Self { connection: ClusterConnection::find()?, runtime: runtime()?.into() })
    }

    pub fn at(socket: impl Into<PathBuf>) -> Result<Self, Error> {
        Ok(Self { connection: ClusterConnection::at(socket)?, runtime: runtime()?.into() })
    }

    pub fn with_retry_timeout(self, retry_timeout: Duration) -> Self {
        Self { connection: self.connection.with_retry_timeout(retry_timeout), ..self }
    }

    /// See [`ClusterConnection::with_token`].
    pub fn with_token(self, token: v1::TokenCheck) -> Self {
        Self { connection: self.connection.with_token(token), ..self }
    }

    /// Runs what needs the connection itself, such as a watch or a stream of events.
    pub fn run<T>(&self, task: impl AsyncFnOnce(&ClusterConnection) -> T) -> T {
        self.runtime.block_on(task(&self.connection))
    }

    /// See [`ClusterConnection::begin_command`].
    pub fn begin_command(&mut self) -> Result<(), Error> {
        self.connection.begin_command()
    }

    pub fn execute(&mut self, action: v1::command::Action) -> Result<v1::reply::Result, Error> {
        self.runtime.block_on(self.connection.execute(action))
    }

    /// Repeats a command until it has handled every job that it selects. `command` builds each
    /// request from the position at which the last one stopped.
    pub fn change_jobs(
        &mut self,
        command: impl Fn(u64) -> v1::command::Action,
    ) -> Result<Result<v1::JobsChanged, v1::Refusal>, Error> {
        let mut all = v1::JobsChanged { resume_after: Some(0), ..v1::JobsChanged::default() };
        while let Some(after) = all.resume_after {
            let mut action = command(after);
            if let v1::command::Action::Requeue(requeue) = &mut action {
                requeue.before = all.resume_before;
            }
            let changed = match self.execute(action)? {
                v1::reply::Result::JobsChanged(changed) => changed,
                v1::reply::Result::Refused(refusal) => return Ok(Err(refusal)),
                _ => return Err(Error::UnexpectedReply),
            };
            all.count = all.count.saturating_add(changed.count);
            all.refusals.extend(changed.refusals);
            all.filter_messages.extend(changed.filter_messages);
            all.resume_after = changed.resume_after;
            all.resume_before = all.resume_before.max(changed.resume_before);
        }
        Ok(Ok(all))
    }

    pub fn read(&mut self, subject: v1::query::Subject) -> Result<v1::Answer, Error> {
        self.runtime.block_on(self.connection.read(subject))
    }

    pub fn read_jobs<T: Default>(
        &mut self,
        subject: v1::query::Subject,
        take: impl Fn(&mut T, &mut v1::Answer),
    ) -> Result<(v1::Answer, T), Error> {
        self.runtime.block_on(self.connection.read_jobs(subject, take))
    }

    pub fn controllers(&mut self) -> Result<Vec<v1::ControllerStatus>, Error> {
        self.runtime.block_on(self.connection.controllers())
    }

    /// As [`controllers`](Self::controllers), but gives none for a past moment, whose state does not
    /// have them.
    pub fn known_controllers(&mut self) -> Result<Vec<v1::ControllerStatus>, Error> {
        if self.connection.historical_source().is_some() {
            Ok(Vec::new())
        } else {
            self.controllers()
        }
    }

    pub fn adopt(&mut self, request: v1::AdoptRequest) -> Result<v1::AdoptReply, Error> {
        self.runtime.block_on(self.connection.adopt(request))
    }
}
