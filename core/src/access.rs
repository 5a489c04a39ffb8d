//! Who may do what. Every command and query passes through this table, and what it omits is denied.

use muster_proto::v1::person::Level;
use muster_proto::v1::{Caller, Refusal, User, command, query};
use muster_slurm::refusal::{Code, refuse, refuse_with};
use muster_slurm::units::Uid;

use crate::state::{Job, State};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Act {
    Submit,
    /// To send a command that picks jobs. Each job that it picks is then a `ChangeJob` or an `EnterJob`.
    SelectJobs,
    ChangeJob,
    /// To run something as the job's owner.
    EnterJob,
    /// To place or lift an administrator's hold.
    Overrule,
    /// To give a job more priority or time than it had.
    Favour,
    /// To change a job's deadline, its tasks per node, or whether it shares nodes.
    Reshape,
    /// To move another's job to an account that the caller does not coordinate.
    ChargeAnyAccount,
    Suspend,
    Reserve,
    UseRootOnlyPartition,
    UseAnyPartition,
    UpdateNodes,
    Amend,
    /// It names the programs that nodes run as root.
    Configure,
    /// To invite and revoke hosts, and to raise the format.
    Govern,
    Import,
    /// To send edits to the directory. Each is then judged by itself.
    SendEdits,
    EditAnyAccount,
    EditQos,
    ResetUsage,
    /// To change someone's administrative level.
    Appoint,
    ReadQueue,
    /// To see what `PrivateData` hides.
    SeePrivate,
    /// To ask for a payload. The one that is found is then a `ReadPayload`.
    SelectPayload,
    ReadPayload,
    /// To read others' refusals, and to have the controllers check their files.
    Audit,
    Erase,
}

/// Each includes those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    Anyone,
    /// Of the job's account.
    Coordinator,
    Operator,
    Administrator,
    /// Root, and the user that the controllers run as.
    Root,
}

/// Whether a job's owner may, and the least standing of anyone else who may.
const PERMISSIONS: &[(Act, bool, Standing)] = &[
    (Act::Submit, false, Standing::Anyone),
    (Act::SelectJobs, false, Standing::Anyone),
    (Act::ChangeJob, true, Standing::Coordinator),
    (Act::EnterJob, true, Standing::Root),
    (Act::Overrule, false, Standing::Operator),
    (Act::Favour, false, Standing::Operator),
    (Act::Reshape, false, Standing::Operator),
    (Act::ChargeAnyAccount, true, Standing::Operator),
    (Act::Suspend, false, Standing::Operator),
    (Act::Reserve, false, Standing::Operator),
    (Act::UseRootOnlyPartition, false, Standing::Root),
    (Act::UseAnyPartition, false, Standing::Root),
    (Act::UpdateNodes, false, Standing::Administrator),
    (Act::Amend, false, Standing::Administrator),
    (Act::Configure, false, Standing::Root),
    (Act::Govern, false, Standing::Root),
    (Act::Import, false, Standing::Root),
    (Act::SendEdits, false, Standing::Anyone),
    (Act::EditAnyAccount, false, Standing::Operator),
    (Act::EditQos, false, Standing::Administrator),
    (Act::ResetUsage, false, Standing::Administrator),
    (Act::Appoint, false, Standing::Administrator),
    (Act::ReadQueue, false, Standing::Anyone),
    (Act::SeePrivate, true, Standing::Coordinator),
    (Act::SelectPayload, false, Standing::Anyone),
    (Act::ReadPayload, true, Standing::Administrator),
    (Act::Audit, false, Standing::Administrator),
    (Act::Erase, false, Standing::Administrator),
];

/// All that an auditor may do, in place of the table above.
const AUDITORS: &[Act] = &[Act::ReadQueue, Act::SeePrivate, Act::Audit];

/// What must also be asked from a console. Any host is trusted to name its users, and these would let root
/// on one node take over the controllers.
const AT_A_CONSOLE: &[Act] = &[Act::Configure, Act::Govern, Act::Import];

impl Act {
    pub fn of_command(action: &command::Action) -> Self {
        use command::Action::*;
        match action {
            Submit(_) => Self::Submit,
            StartStep(_) | Release(_) | Cancel(_) | Requeue(_) | UpdateJobs(_) | SetHold(_) => {
                Self::SelectJobs
            }
            Suspend(_) => Self::Suspend,
            Reserve(_) | Unreserve(_) => Self::Reserve,
            UpdateNodes(_) => Self::UpdateNodes,
            Amend(_) => Self::Amend,
            Configure(_) => Self::Configure,
            EditDirectory(_) => Self::SendEdits,
            Erase(_) => Self::Erase,
            Invite(_) | Revoke(_) | RaiseFormat(_) => Self::Govern,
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
            Events(_) | Head(_) | Why(_) => Self::ReadQueue,
            Diagnostics(query) if query.reset => Self::Amend,
            Diagnostics(_) => Self::ReadQueue,
            Trial(_) => Self::Submit,
            Payload(_) => Self::SelectPayload,
        }
    }
}

/// Lets `user` do `act`, to a job if there is one, or refuses.
pub fn permit(state: &State, user: &User, act: Act, job: Option<&Job>) -> Result<(), Refusal> {
    permit_for(state, user, act, job.map(|job| (job.uid(), &*job.spec.account)))
}

/// As [`permit`], with only the job's owner and account.
pub fn permit_for(
    state: &State,
    user: &User,
    act: Act,
    job: Option<(Uid, &str)>,
) -> Result<(), Refusal> {
    let is_owner = job.is_some_and(|(owner, _)| owner == Uid(user.uid));
    let is_listed = |standing| {
        PERMISSIONS.iter().any(|&(listed, owner_may, needed)| {
            listed == act && (owner_may && is_owner || standing >= needed)
        })
    };
    let allowed = standing(state, user, job.map(|(_, account)| account))
        .map_or(AUDITORS.contains(&act), is_listed);
    if allowed { Ok(()) } else { Err(refuse(Code::AccessDenied)) }
}

/// Lets a caller send this command, from their host, or refuses.
pub fn permit_command(
    state: &State,
    caller: &Caller,
    action: &command::Action,
) -> Result<(), Refusal> {
    let (act, user) = (Act::of_command(action), caller.user.as_ref());
    permit(state, user.ok_or_else(|| refuse(Code::AccessDenied))?, act, None)?;
    if AT_A_CONSOLE.contains(&act) && !caller.console {
        let detail = format!("{} is neither a controller nor a console", caller.host);
        return Err(refuse_with(Code::AccessDenied, detail));
    }
    Ok(())
}

/// `None` for an auditor.
fn standing(state: &State, user: &User, account: Option<&str>) -> Option<Standing> {
    let directory = state.directory();
    let runs_the_cluster = state.founded().is_some_and(|founded| founded.operator_uid == user.uid);
    Some(match directory.people.get(&user.name).map(|person| person.level()) {
        _ if Uid(user.uid) == Uid::ROOT || runs_the_cluster => Standing::Root,
        Some(Level::Auditor) => return None,
        Some(Level::Administrator) => Standing::Administrator,
        Some(Level::Operator) => Standing::Operator,
        Some(Level::None)
            if account.is_some_and(|account| directory.coordinates(&user.name, account)) =>
        {
            Standing::Coordinator
        }
        _ => Standing::Anyone,
    })
}
