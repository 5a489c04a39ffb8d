//! The `muster` commands that read the log.

use std::process::ExitCode;

use clap::Subcommand;
use muster_audit::{NAME, erase, show, verify, wait, whatif, why};
use muster_client::{block_on, console};

use super::at;

#[derive(Subcommand)]
pub enum Command {
    /// Read, check and keep the log
    #[command(subcommand)]
    Log(Log),
    /// Run a command that reads the cluster as of a past moment
    At(at::At),
    /// Say why a job waits or how it ended, or why a node is out of service
    Why(why::Why),
    /// Wait for jobs to end, and fail if any did
    Wait(wait::Wait),
    /// Run the recorded jobs through the scheduler under another configuration, and compare
    Whatif(whatif::Whatif),
    /// Show the cluster in a browser, as it is and at any past moment
    Web(muster_web::Web),
}

#[derive(Subcommand)]
pub enum Log {
    /// Print events
    Show(show::Show),
    /// Check every byte and replay every event
    Verify(verify::Verify),
    /// Print a signed statement of the log's last index and hash, to be kept elsewhere
    Head(verify::TakeHead),
    /// Remove the scripts and environments of jobs that have ended, from every controller and for good
    Erase(erase::Erase),
}

impl Command {
    pub fn run(self) -> ExitCode {
        let result = match self {
            Self::At(at) => {
                return at.run().unwrap_or_else(|exit| console::finish(NAME, Err(exit)));
            }
            Self::Log(Log::Show(show)) => block_on(show.run()),
            Self::Log(Log::Verify(verify)) => block_on(verify.run()),
            Self::Log(Log::Head(head)) => block_on(head.run()),
            Self::Log(Log::Erase(erase)) => block_on(erase.run()),
            Self::Why(why) => block_on(why.run()),
            Self::Wait(wait) => block_on(wait.run()),
            Self::Web(web) => block_on(web.run()),
            Self::Whatif(whatif) => block_on(whatif.run()),
        };
        console::finish(NAME, result)
    }
}
