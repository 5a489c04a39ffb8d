//! The reasons for which a request gets no answer. Each is worded in one line.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::console::Exit;
use crate::defaults::{DEFAULT_CONF, MAX_RETRY_TIMEOUT_S};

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
    #[error("MUSTER_TIMEOUT must be a number of seconds from 0 to {MAX_RETRY_TIMEOUT_S}")]
    BadTimeout,
    #[error("no permission to connect to {}", .0.display())]
    Forbidden(PathBuf),
    /// Tools look for Slurm's first words to tell an outage from a job that is gone.
    #[error("Unable to contact slurm controller: {}; gave up after {} s{}", outage.describe(socket), waited.as_secs(), outcome_suffix(*taken))]
    Unavailable {
        outage: OutageCause,
        socket: PathBuf,
        waited: Duration,
        /// For a request that changes state, whether the cluster may have taken it. `None` for a
        /// read.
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

/// Why the last try of a request failed.
#[derive(Debug)]
pub enum OutageCause {
    /// The agent could not be reached, for this reason.
    Agent(String),
    Answer,
    /// The agent reached no quorum of controllers, and said this.
    Quorum(String),
}

impl OutageCause {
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

fn outcome_suffix(taken: Option<bool>) -> &'static str {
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
