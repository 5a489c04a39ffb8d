//! Who may do what. Every command and query is checked against one table, and whatever the table
//! omits is denied. A call from a compute node gets less: see [`trust`](super::trust).

use muster_proto::v1::person::Level;
use muster_proto::v1::{Caller, NodeLimit, Refusal, User, amend, command, query};
use muster_slurm::refusal::{Code, refuse, refuse_with};
use muster_slurm::syntax::hostlist;
use muster_slurm::units::Uid;

use super::trust;
use crate::facts::Job;
use crate::state::State;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission {
    Submit,
    /// To send a command that picks jobs. Each picked job then needs `ChangeJob` or `EnterJob`.
    SelectJobs,
    ChangeJob,
    /// To run something as the job's owner.
    EnterJob,
    /// To place or lift an administrator's hold.
    AdminHold,
    /// To give a job more priority or time than it had.
    RaisePriorityOrTime,
    /// To change a job's deadline, its tasks per node, whether it shares nodes, or an administrator's
    /// remarks on it.
    ChangeShape,
    /// To move another's job to an account that the caller does not coordinate.
    ChargeAnyAccount,
    Suspend,
    Reserve,
    UseRootOnlyPartition,
    UseAnyPartition,
    UpdateNodes,
    Amend,
    /// To replace the configuration, which names the programs that nodes run as root.
    Configure,
    /// To invite and revoke hosts, and to raise the format.
    ManageHostsAndFormat,
    Import,
    /// To send edits to accounts, users and QOS. Each edit is then checked separately.
    SendEdits,
    EditAnyAccount,
    EditQos,
    ResetUsage,
    ClosePeriod,
    /// To give an ended attempt's time back.
    Credit,
    /// To change someone's administrative level.
    SetAdminLevel,
    ReadQueue,
    /// To see what `PrivateData` hides.
    SeePrivate,
    /// To ask for a payload. The payload that is found then needs `ReadPayload`.
    SelectPayload,
    ReadPayload,
    /// To read others' refusals, and to have the controllers check their files.
    Audit,
    Erase,
    /// To make a token for the REST API.
    MakeToken,
    /// To make a token that stands for another user.
    Impersonate,
}

/// Each level has the rights of the levels before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum PrivilegeLevel {
    Anyone,
    /// A coordinator of the job's account.
    Coordinator,
    Operator,
    Administrator,
    /// Root, and the user that the controllers run as.
    Root,
}

/// Each row is a permission, whether a job's owner has it, and the lowest level at which anyone
/// else has it.
const PERMISSIONS: &[(Permission, bool, PrivilegeLevel)] = &[
    (Permission::Submit, false, PrivilegeLevel::Anyone),
    (Permission::SelectJobs, false, PrivilegeLevel::Anyone),
    (Permission::ChangeJob, true, PrivilegeLevel::Coordinator),
    (Permission::EnterJob, true, PrivilegeLevel::Root),
    (Permission::AdminHold, false, PrivilegeLevel::Operator),
    (Permission::RaisePriorityOrTime, false, PrivilegeLevel::Operator),
    (Permission::ChangeShape, false, PrivilegeLevel::Operator),
    (Permission::ChargeAnyAccount, true, PrivilegeLevel::Operator),
    (Permission::Suspend, false, PrivilegeLevel::Operator),
    (Permission::Reserve, false, PrivilegeLevel::Operator),
    (Permission::UseRootOnlyPartition, false, PrivilegeLevel::Root),
    (Permission::UseAnyPartition, false, PrivilegeLevel::Root),
    (Permission::UpdateNodes, false, PrivilegeLevel::Administrator),
    (Permission::Amend, false, PrivilegeLevel::Administrator),
    (Permission::Configure, false, PrivilegeLevel::Root),
    (Permission::ManageHostsAndFormat, false, PrivilegeLevel::Root),
    (Permission::Import, false, PrivilegeLevel::Root),
    (Permission::SendEdits, false, PrivilegeLevel::Anyone),
    (Permission::EditAnyAccount, false, PrivilegeLevel::Operator),
    (Permission::EditQos, false, PrivilegeLevel::Administrator),
    (Permission::ResetUsage, false, PrivilegeLevel::Administrator),
    (Permission::ClosePeriod, false, PrivilegeLevel::Administrator),
    (Permission::Credit, false, PrivilegeLevel::Administrator),
    (Permission::SetAdminLevel, false, PrivilegeLevel::Administrator),
    (Permission::ReadQueue, false, PrivilegeLevel::Anyone),
    (Permission::SeePrivate, true, PrivilegeLevel::Coordinator),
    (Permission::SelectPayload, false, PrivilegeLevel::Anyone),
    (Permission::ReadPayload, true, PrivilegeLevel::Administrator),
    (Permission::Audit, false, PrivilegeLevel::Administrator),
    (Permission::Erase, false, PrivilegeLevel::Administrator),
    (Permission::MakeToken, false, PrivilegeLevel::Anyone),
    (Permission::Impersonate, false, PrivilegeLevel::Root),
];

/// All that an auditor may do, in place of the table above.
const AUDITORS: &[Permission] =
    &[Permission::ReadQueue, Permission::SeePrivate, Permission::Audit, Permission::MakeToken];

/// What root on a compute node may do. It may also change that node, which [`permit_action`] allows.
const NODES_ROOT: &[Permission] = &[
    Permission::ReadQueue,
    Permission::SeePrivate,
    Permission::SelectJobs,
    Permission::SelectPayload,
    // Each job that these two are used on needs `ChangeJob`.
    Permission::AdminHold,
    Permission::Suspend,
];

/// What root on a compute node may do to the jobs that the node has.
const NODES_ROOT_ON_ITS_JOBS: &[Permission] = &[
    Permission::ChangeJob,
    Permission::EnterJob,
    Permission::RaisePriorityOrTime,
    Permission::ChangeShape,
    Permission::ReadPayload,
];

/// The permissions that also require a console. A login host is trusted to name its users, so
/// otherwise root there could take over the controllers.
const AT_A_CONSOLE: &[Permission] =
    &[Permission::Configure, Permission::ManageHostsAndFormat, Permission::Import];

impl Permission {
    pub fn needs_console(self) -> bool {
        AT_A_CONSOLE.contains(&self)
    }

    pub fn of_command(action: &command::Action) -> Self {
        use command::Action::*;
        match action {
            Submit(_) | SetCrontab(_) => Self::Submit,
            StartStep(_) | Release(_) | Cancel(_) | Requeue(_) | UpdateJobs(_) | SetHold(_)
            | Top(_) | Notify(_) | Remark(_) => Self::SelectJobs,
            // An undo then needs the rights of what it does.
            Undo(_) => Self::SelectJobs,
            Suspend(_) => Self::Suspend,
            Reserve(_) | Unreserve(_) => Self::Reserve,
            UpdateNodes(_) | SwitchNodes(_) => Self::UpdateNodes,
            Amend(_) => Self::Amend,
            Configure(_) => Self::Configure,
            EditDirectory(_) => Self::SendEdits,
            Erase(_) => Self::Erase,
            Invite(_) | Revoke(_) | RevokeInvitation(_) | RaiseFormat(_) => {
                Self::ManageHostsAndFormat
            }
            Import(_) => Self::Import,
            ClosePeriod(_) => Self::ClosePeriod,
            Credit(_) => Self::Credit,
        }
    }

    pub fn of_query(subject: &query::Subject) -> Self {
        use query::Subject::*;
        match subject {
            Queue(_) | Watch(_) | History(_) | Cluster(_) | Directory(_) | Usage(_) => {
                Self::ReadQueue
            }
            Statement(_) | Periods(_) | Goodput(_) => Self::ReadQueue,
            Events(query) if query.whole => Self::Audit,
            Hosts(query) if query.tokens => Self::Audit,
            Events(_) | Head(_) | Hosts(_) | Why(_) | CheckToken(_) => Self::ReadQueue,
            Checkpoint(_) | Receipt(_) => Self::ReadQueue,
            Suspects(_) => Self::ReadQueue,
            IssueToken(_) => Self::MakeToken,
            Diagnostics(query) if query.reset => Self::Amend,
            Diagnostics(_) => Self::ReadQueue,
            Trial(_) => Self::Submit,
            Undo(_) => Self::SelectJobs,
            // Each command in it then needs its own permission.
            Rehearsal(_) => Self::ReadQueue,
            Payload(_) | StepCommands(_) | Crontab(_) => Self::SelectPayload,
        }
    }
}

/// Refuses unless `user` has the permission `act`, for a job if one is given.
pub fn permit(
    state: &State,
    user: &User,
    act: Permission,
    job: Option<&Job>,
) -> Result<(), Refusal> {
    let is_nodes_job = |limit: &NodeLimit| {
        is_root(state, user)
            && NODES_ROOT_ON_ITS_JOBS.contains(&act)
            && job.is_some_and(|job| trust::is_on(state, job, &limit.node))
    };
    if user.limit.as_ref().is_some_and(is_nodes_job) {
        return Ok(());
    }
    permit_for(state, user, act, job.map(|job| (job.uid(), &*job.spec.account)))
}

/// As [`permit`], with only the job's owner and account.
pub fn permit_for(
    state: &State,
    user: &User,
    act: Permission,
    job: Option<(Uid, &str)>,
) -> Result<(), Refusal> {
    let is_owner = job.is_some_and(|(owner, _)| owner == Uid(user.uid));
    let is_listed = |privilege| {
        PERMISSIONS.iter().any(|&(listed, owner_may, needed)| {
            listed == act && (owner_may && is_owner || privilege >= needed)
        })
    };
    let allowed = privilege(state, user, job.map(|(_, account)| account))
        .map_or(AUDITORS.contains(&act), is_listed);
    let is_within = |limit: &NodeLimit| {
        // A token would outlast the job, and be good on every host.
        limit.has_job && act != Permission::MakeToken && is_listed(PrivilegeLevel::Anyone)
            || is_root(state, user) && NODES_ROOT.contains(&act)
    };
    if allowed && user.limit.as_ref().is_none_or(is_within) {
        Ok(())
    } else {
        Err(refuse(Code::AccessDenied))
    }
}

/// Refuses unless the user may send this command.
pub fn permit_action(state: &State, user: &User, action: &command::Action) -> Result<(), Refusal> {
    let is_own_node = |limit: &NodeLimit| {
        let named = nodes_changed_by(action).and_then(|list| hostlist::expand(list).ok());
        named.is_some_and(|named| named == [&*limit.node])
    };
    if is_root(state, user) && user.limit.as_ref().is_some_and(is_own_node) {
        return Ok(());
    }
    permit_call(state, user, Permission::of_command(action))
}

/// Refuses unless the user may send this query.
pub fn permit_query(state: &State, user: &User, subject: &query::Subject) -> Result<(), Refusal> {
    permit_call(state, user, Permission::of_query(subject))
}

/// Refuses unless the caller may send this command from their host.
pub fn permit_command(
    state: &State,
    caller: &Caller,
    action: &command::Action,
) -> Result<(), Refusal> {
    let user = caller.user.as_ref();
    permit_action(state, user.ok_or_else(|| refuse(Code::AccessDenied))?, action)?;
    if Permission::of_command(action).needs_console() && !caller.console {
        let detail = format!("{} is neither a controller nor a console", caller.host);
        return Err(refuse_with(Code::AccessDenied, detail));
    }
    Ok(())
}

/// Whether the user is root, or the user that the controllers run as.
pub fn is_root(state: &State, user: &User) -> bool {
    Uid(user.uid) == Uid::ROOT || state.founded().is_some_and(|it| it.operator_uid == user.uid)
}

/// Whether the user has a coordinator's rights over an account.
pub fn coordinates(state: &State, user: &User, account: &str) -> bool {
    user.limit.is_none() && state.directory().coordinates(&user.name, account)
}

/// The host list of a command that changes nothing but those nodes.
fn nodes_changed_by(action: &command::Action) -> Option<&str> {
    let list = match action {
        command::Action::UpdateNodes(update) => &update.nodes,
        command::Action::SwitchNodes(switch) => &switch.nodes,
        command::Action::Amend(amend) => match amend.subject.as_ref()? {
            amend::Subject::UpdateNodes(list) => list,
            _ => return None,
        },
        _ => return None,
    };
    (!list.eq_ignore_ascii_case("ALL")).then_some(list.as_str())
}

/// As [`permit`] for a whole call. If the same call would pass on a login host, the refusal says so.
fn permit_call(state: &State, user: &User, act: Permission) -> Result<(), Refusal> {
    permit(state, user, act, None).map_err(|refusal| {
        let may_elsewhere = || permit(state, &User { limit: None, ..user.clone() }, act, None);
        let Some(NodeLimit { node, has_job }) = &user.limit else { return refusal };
        let detail = match may_elsewhere() {
            Err(_) => return refusal,
            Ok(()) if act.needs_console() => format!("{node} is not a console"),
            Ok(()) if *has_job || is_root(state, user) => {
                format!("{node} is a compute node; do that on a login host")
            }
            Ok(()) => format!("{node} is a compute node, and has no job of uid {}", user.uid),
        };
        refuse_with(Code::AccessDenied, detail)
    })
}

/// The user's level, or `None` for an auditor.
fn privilege(state: &State, user: &User, account: Option<&str>) -> Option<PrivilegeLevel> {
    let config = state.config();
    let runs_the_programs = !user.name.is_empty()
        && user.name == config.slurm_user
        && muster_slurm::power::has_administrative_programs(config);
    Some(match state.directory().people.get(&user.name).map(|person| person.level()) {
        _ if is_root(state, user) => PrivilegeLevel::Root,
        _ if runs_the_programs => PrivilegeLevel::Administrator,
        Some(Level::Auditor) => return None,
        Some(Level::Administrator) => PrivilegeLevel::Administrator,
        Some(Level::Operator) => PrivilegeLevel::Operator,
        Some(Level::None) if account.is_some_and(|account| coordinates(state, user, account)) => {
            PrivilegeLevel::Coordinator
        }
        _ => PrivilegeLevel::Anyone,
    })
}
