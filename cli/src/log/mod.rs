//! The `muster` commands that read the log. All but `at` are implemented in `muster-audit` and
//! `muster-web`.

mod at;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Subcommand;
use muster_audit::{LogCheckpointArgs, ReceiptArgs, print_log_key};
use muster_audit::{
    LogEraseArgs, LogHeadArgs, LogShowArgs, LogVerifyArgs, PROGRAM_NAME, WaitArgs, WhatifArgs,
    WhyArgs,
};
use muster_client::{block_on, console};

#[derive(Subcommand)]
pub enum AuditCommand {
    /// Read, check and keep the log
    #[command(subcommand)]
    Log(LogCommand),
    /// Run a command that reads the cluster as of a past moment
    At(at::AtArgs),
    /// Print an account's use and cost in a period, or check such a statement against the log
    Statement(muster_audit::StatementArgs),
    /// List the nodes and GPUs on which jobs fail more than chance allows, or the jobs that ran on one
    Suspects(muster_audit::suspects::SuspectsArgs),
    /// Close a period, so that its statements never change, or list the closed ones
    #[command(subcommand)]
    Period(muster_audit::PeriodCommand),
    /// Give back the time that a job lost to a fault, in fair share, budgets and statements
    Credit(muster_audit::CreditArgs),
    /// Say why a job waits or how it ended, or why a node is out of service
    Why(WhyArgs),
    /// Print a job's output, without its path being known
    Logs(muster_audit::LogsArgs),
    /// Submit a job again, or only an array's failed tasks, with any options of sbatch changed
    Retry(muster_audit::RetryArgs),
    /// Print a small file that proves one job's record, or check such a file
    Receipt(ReceiptArgs),
    /// Reverse a cancellation, a hold, a drain, a deletion of accounts or a change of the configuration
    Undo(muster_audit::UndoArgs),
    /// Wait for jobs to end, and fail if any did
    Wait(WaitArgs),
    /// Run the recorded jobs through the scheduler under another configuration, and compare
    Whatif(WhatifArgs),
    /// Show the cluster in a browser, as it is and at any past moment
    Web(muster_web::WebArgs),
    /// Serve slurmrestd's REST API
    Rest(muster_web::RestArgs),
    /// Cosign a cluster's checkpoints from elsewhere, and raise an alarm if its history forks
    Witness(muster_web::WitnessArgs),
}

#[derive(Subcommand)]
pub enum LogCommand {
    /// Print events
    Show(LogShowArgs),
    /// Check every byte and replay every event
    Verify(LogVerifyArgs),
    /// List what people did beside the policy, with who gained and who waited
    Overrides(muster_audit::LogOverridesArgs),
    /// Print a signed statement of the log's last index and hash, to be kept elsewhere
    Head(LogHeadArgs),
    /// Print the key with which anyone can check receipts and checkpoints
    Key,
    /// Print a signed statement of the Merkle tree of all events, or check one that was kept
    Checkpoint(LogCheckpointArgs),
    /// Remove the scripts, environments and mail addresses of jobs that have ended, from every controller and for good
    Erase(LogEraseArgs),
}

impl AuditCommand {
    pub fn run(self, run_muster: fn(Vec<OsString>) -> ExitCode) -> ExitCode {
        let result = match self {
            Self::At(at) => {
                return at
                    .run(run_muster)
                    .unwrap_or_else(|exit| console::finish(PROGRAM_NAME, Err(exit)));
            }
            Self::Log(LogCommand::Show(show)) => block_on(show.run()),
            Self::Log(LogCommand::Verify(verify)) => block_on(verify.run()),
            Self::Log(LogCommand::Overrides(overrides)) => block_on(overrides.run()),
            Self::Log(LogCommand::Head(head)) => block_on(head.run()),
            Self::Log(LogCommand::Key) => block_on(print_log_key()),
            Self::Log(LogCommand::Checkpoint(checkpoint)) => block_on(checkpoint.run()),
            Self::Receipt(receipt) => block_on(receipt.run()),
            Self::Log(LogCommand::Erase(erase)) => block_on(erase.run()),
            Self::Statement(statement) => block_on(statement.run()),
            Self::Suspects(suspects) => block_on(suspects.run()),
            Self::Period(period) => block_on(period.run()),
            Self::Credit(credit) => block_on(credit.run()),
            Self::Why(why) => block_on(why.run()),
            Self::Logs(logs) => block_on(logs.run()),
            Self::Retry(retry) => block_on(retry.run()),
            Self::Undo(undo) => block_on(undo.run()),
            Self::Wait(wait) => block_on(wait.run()),
            Self::Rest(rest) => block_on(rest.run()),
            Self::Witness(witness) => block_on(witness.run()),
            Self::Web(web) => block_on(web.run()),
            Self::Whatif(whatif) => block_on(whatif.run()),
        };
        console::finish(PROGRAM_NAME, result)
    }
}
