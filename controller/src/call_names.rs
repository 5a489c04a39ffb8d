//! The names of commands and queries, as the log and `sdiag` show them.

use muster_proto::v1::command::Action;
use muster_proto::v1::query::Subject;

#[derive(Clone, Copy)]
pub struct CallName {
    /// The name of the field in `Command` or `Query`.
    pub own: &'static str,
    /// The name of Slurm's RPC, where Slurm has a similar one.
    pub slurm: &'static str,
}

pub fn of_command(action: &Action) -> CallName {
    let (own, slurm) = match action {
        Action::Submit(_) => ("submit", "REQUEST_SUBMIT_JOB"),
        Action::Cancel(_) => ("cancel", "REQUEST_KILL_JOB"),
        Action::SetHold(_) => ("set_hold", "REQUEST_UPDATE_JOB"),
        Action::UpdateJobs(_) => ("update_jobs", "REQUEST_UPDATE_JOB"),
        Action::Top(_) => ("top", "REQUEST_TOP_JOB"),
        Action::Notify(_) => ("notify", "REQUEST_JOB_NOTIFY"),
        Action::Remark(_) => ("remark", "DBD_MODIFY_JOB"),
        Action::UpdateNodes(_) => ("update_nodes", "REQUEST_UPDATE_NODE"),
        Action::SwitchNodes(_) => ("switch_nodes", "REQUEST_REBOOT_NODES"),
        Action::SetCrontab(_) => ("set_crontab", "REQUEST_UPDATE_CRONTAB"),
        Action::Configure(_) => ("configure", "REQUEST_RECONFIGURE"),
        Action::Amend(_) => ("amend", "REQUEST_RECONFIGURE"),
        Action::StartStep(_) => ("start_step", "REQUEST_JOB_STEP_CREATE"),
        Action::Release(_) => ("release", "REQUEST_COMPLETE_JOB_ALLOCATION"),
        Action::Requeue(_) => ("requeue", "REQUEST_JOB_REQUEUE"),
        Action::Suspend(_) => ("suspend", "REQUEST_SUSPEND"),
        Action::Reserve(_) => ("reserve", "REQUEST_UPDATE_RESERVATION"),
        Action::Unreserve(_) => ("unreserve", "REQUEST_DELETE_RESERVATION"),
        Action::EditDirectory(_) => ("edit_directory", "REQUEST_UPDATE_ACCOUNTS"),
        Action::Erase(_) => ("erase", "REQUEST_ERASE"),
        Action::Invite(_) => ("invite", "REQUEST_INVITE"),
        Action::Revoke(_) => ("revoke", "REQUEST_REVOKE"),
        Action::RevokeInvitation(_) => ("revoke_invitation", "REQUEST_REVOKE"),
        Action::RaiseFormat(_) => ("raise_format", "REQUEST_RAISE_FORMAT"),
        Action::Import(_) => ("import", "REQUEST_IMPORT"),
        Action::ClosePeriod(_) => ("close_period", "REQUEST_CLOSE_PERIOD"),
        Action::Credit(_) => ("credit", "REQUEST_CREDIT"),
        Action::Undo(_) => ("undo", "REQUEST_UNDO"),
    };
    CallName { own, slurm }
}

pub fn of_query(subject: &Subject) -> CallName {
    let (own, slurm) = match subject {
        Subject::Queue(_) => ("queue", "REQUEST_JOB_INFO"),
        Subject::History(_) => ("history", "REQUEST_JOB_HISTORY"),
        Subject::Cluster(_) => ("cluster", "REQUEST_NODE_INFO"),
        Subject::StepCommands(_) => ("step_commands", "REQUEST_JOB_STEP_INFO"),
        Subject::IssueToken(_) => ("issue_token", "REQUEST_AUTH_TOKEN"),
        Subject::CheckToken(_) => ("check_token", "REQUEST_CHECK_TOKEN"),
        Subject::Payload(_) => ("payload", "REQUEST_BATCH_SCRIPT"),
        Subject::Crontab(_) => ("crontab", "REQUEST_CRONTAB"),
        Subject::Watch(_) => ("watch", "REQUEST_JOB_WATCH"),
        Subject::Trial(_) => ("trial", "REQUEST_JOB_WILL_RUN"),
        Subject::Rehearsal(_) => ("rehearsal", "REQUEST_REHEARSAL"),
        Subject::Directory(_) => ("directory", "REQUEST_ASSOC_MGR_INFO"),
        Subject::Usage(_) => ("usage", "REQUEST_USAGE_REPORT"),
        Subject::Goodput(_) => ("goodput", "REQUEST_GOODPUT"),
        Subject::Statement(_) => ("statement", "REQUEST_STATEMENT"),
        Subject::Periods(_) => ("periods", "REQUEST_PERIODS"),
        Subject::Diagnostics(_) => ("diagnostics", "REQUEST_STATS_INFO"),
        Subject::Events(_) => ("events", "REQUEST_EVENTS"),
        Subject::Head(_) => ("head", "REQUEST_HEAD"),
        Subject::Checkpoint(_) => ("checkpoint", "REQUEST_LOG_CHECKPOINT"),
        Subject::Receipt(_) => ("receipt", "REQUEST_RECEIPT"),
        Subject::Suspects(_) => ("suspects", "REQUEST_SUSPECTS"),
        Subject::Hosts(_) => ("hosts", "REQUEST_HOSTS"),
        Subject::Why(_) => ("why", "REQUEST_WHY"),
        Subject::Undo(_) => ("undo", "REQUEST_UNDO_PLAN"),
    };
    CallName { own, slurm }
}
