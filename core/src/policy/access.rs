//! Who may do what. Every command and query is checked against one table, and whatever the table
//! omits is denied.

use muster_proto::v1::person::Level;
use muster_proto::v1::{Caller, Refusal, User, command, query};
use muster_slurm::refusal::{Code, refuse, refuse_with};
use muster_slurm::units::Uid;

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
    (Permission::SetAdminLevel, false, PrivilegeLevel::Administrator),
    (Permission::ReadQueue, false, PrivilegeLevel::Anyone),
    (Permission::SeePrivate, true, PrivilegeLevel::Coordinator),
    (Permission::SelectPayload, false, PrivilegeLevel::Anyone),
    (Permission::ReadPayload, true, PrivilegeLevel::Administrator),
    (Permission::Audit, false, PrivilegeLevel::Administrator),
    (Permission::Erase, false, PrivilegeLevel::Administrator),
    (Permission::Impersonate, false, PrivilegeLevel::Root),
];

/// All that an auditor may do, in place of the table above.
const AUDITORS: &[Permission] = &[Permission::ReadQueue, Permission::SeePrivate, Permission::Audit];

/// The permissions that also require a console. Every host is trusted to name its users, so
/// otherwise root on one node could take over the controllers.
const AT_A_CONSOLE: &[Permission] =
    &[Permission::Configure, Permission::ManageHostsAndFormat, Permission::Import];

impl Permission {
    pub fn needs_console(self) -> bool {
        AT_A_CONSOLE.contains(&self)
    }

    pub fn of_command(action: &command::Action) -> Self {
        use command::Action::*;
        match action {
            Submit(_) => Self::Submit,
            StartStep(_) | Release(_) | Cancel(_) | Requeue(_) | UpdateJobs(_) | SetHold(_)
            | Top(_) | Notify(_) | Remark(_) => Self::SelectJobs,
            Suspend(_) => Self::Suspend,
            Reserve(_) | Unreserve(_) => Self::Reserve,
            UpdateNodes(_) => Self::UpdateNodes,
            Amend(_) => Self::Amend,
            Configure(_) => Self::Configure,
            EditDirectory(_) => Self::SendEdits,
            Erase(_) => Self::Erase,
            Invite(_) | Revoke(_) | RaiseFormat(_) => Self::ManageHostsAndFormat,
            Import(_) => Self::Import,
        }
    }

    pub fn of_query(subject: &query::Subject) -> Self {
        use query::Subject::*;
        match subject {
            Queue(_) | Watch(_) | History(_) | Cluster(_) | Directory(_) | Usage(_) => {
                Self::ReadQueue
            }
            Events(query) if query.whole => Self::Audit,
            Events(_) | Head(_) | Why(_) | IssueToken(_) | CheckToken(_) => Self::ReadQueue,
            Diagnostics(query) if query.reset => Self::Amend,
            Diagnostics(_) => Self::ReadQueue,
            Trial(_) => Self::Submit,
            Payload(_) | StepCommands(_) => Self::SelectPayload,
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
    if allowed { Ok(()) } else { Err(refuse(Code::AccessDenied)) }
}

/// Refuses unless the caller may send this command from their host.
pub fn permit_command(
    state: &State,
    caller: &Caller,
    action: &command::Action,
) -> Result<(), Refusal> {
    let act = Permission::of_command(action);
    let user = caller.user.as_ref();
    permit(state, user.ok_or_else(|| refuse(Code::AccessDenied))?, act, None)?;
    if act.needs_console() && !caller.console {
        let detail = format!("{} is neither a controller nor a console", caller.host);
        return Err(refuse_with(Code::AccessDenied, detail));
    }
    Ok(())
}

/// The user's level, or `None` for an auditor.
fn privilege(state: &State, user: &User, account: Option<&str>) -> Option<PrivilegeLevel> {
    let directory = state.directory();
    let runs_the_cluster = state.founded().is_some_and(|founded| founded.operator_uid == user.uid);
    Some(match directory.people.get(&user.name).map(|person| person.level()) {
        _ if Uid(user.uid) == Uid::ROOT || runs_the_cluster => PrivilegeLevel::Root,
        Some(Level::Auditor) => return None,
        Some(Level::Administrator) => PrivilegeLevel::Administrator,
        Some(Level::Operator) => PrivilegeLevel::Operator,
        Some(Level::None)
            if account.is_some_and(|account| directory.coordinates(&user.name, account)) =>
        {
            PrivilegeLevel::Coordinator
        }
        _ => PrivilegeLevel::Anyone,
    })
}
