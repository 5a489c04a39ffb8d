//! Why a request got no answer, each in one line.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{DEFAULT_CONF, MOST_PATIENCE_S};
use crate::console::Exit;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "no cluster is configured: set SLURM_CONF, source the env file that `muster up` wrote, or create {DEFAULT_CONF}"
    )]
    NoCluster,
    #[error("{} has no MusterSocket line, and no agent has run on this host: source the env file that `muster up` wrote, or start `muster agent`", .0.display())]
    NoSocket(PathBuf),
    #[error("cannot read {}: {}", .0.display(), .1)]
    Conf(PathBuf, io::Error),
    #[error("MUSTER_TIMEOUT must be a number of seconds from 0 to {MOST_PATIENCE_S}")]
    BadTimeout,
    #[error("no permission to connect to {}", .0.display())]
    Forbidden(PathBuf),
    /// Tools look for Slurm's first words to tell an outage from a job that is gone.
    #[error("Unable to contact slurm controller: {}; gave up after {} s{}", missing.describe(socket), waited.as_secs(), fate(*taken))]
    Unavailable {
        missing: Missing,
        socket: PathBuf,
        waited: Duration,
        /// For a command, whether it may have been taken.
        taken: Option<bool>,
    },
    #[error("that needs the cluster of the present")]
    Past,
    #[error("{0}")]
    Copy(io::Error),
    #[error("the request failed: {0}")]
    Rejected(String),
    #[error(
        "the cluster's reply does not fit the request; its version may be newer than this command's"
    )]
    UnexpectedReply,
    #[error("cannot make a request: {0}")]
    System(io::Error),
}

/// What the last try lacked.
#[derive(Debug)]
pub enum Missing {
    /// With the cause.
    Agent(String),
    Answer,
    /// With the agent's words for it.
    Quorum(String),
}

impl Missing {
    fn describe(&self, socket: &Path) -> String {
        let socket = socket.display();
        match self {
            Self::Agent(cause) => format!("cannot reach the agent at {socket}: {cause}"),
            Self::Answer => format!(
                "the agent at {socket} is silent, or is waiting for a quorum of controllers"
            ),
            Self::Quorum(cause) => cause.clone(),
        }
    }
}

fn fate(taken: Option<bool>) -> &'static str {
    match taken {
        None => "",
        Some(true) => "; the request may have been taken",
        Some(false) => "; the request was not taken",
    }
}

impl From<Error> for Exit {
    fn from(error: Error) -> Self {
        let mut exit = Self::error(&error);
        exit.is_outage = matches!(error, Error::Unavailable { .. });
        exit
    }
}
