//! Who may do what. Every command and query passes through this table, and what it omits is denied.

use muster_proto::v1::{Refusal, User, command, query};

use crate::refusal::{Code, refuse};
use crate::state::State;
use crate::units::Uid;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Act {
    Submit,
    /// To send a command that picks jobs. Each job that it picks is then a `ChangeJob`.
    SelectJobs,
    ChangeJob,
    /// To place or lift an administrator's hold.
    Overrule,
    /// To give a job more priority or time than it had.
    Favour,
    Suspend,
    Reserve,
    UseRootOnlyPartition,
    UpdateNodes,
    Configure,
    ReadQueue,
    /// To ask for a payload. The one that is found is then a `ReadPayload`.
    SelectPayload,
    ReadPayload,
}

/// Each includes those below it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    Anyone,
    Owner,
    /// Root, and the user that the controllers run as.
    Administrator,
}

const PERMISSIONS: &[(Act, Standing)] = &[
    (Act::Submit, Standing::Anyone),
    (Act::SelectJobs, Standing::Anyone),
    (Act::ChangeJob, Standing::Owner),
    (Act::Overrule, Standing::Administrator),
    (Act::Favour, Standing::Administrator),
    (Act::Suspend, Standing::Administrator),
    (Act::Reserve, Standing::Administrator),
    (Act::UseRootOnlyPartition, Standing::Administrator),
    (Act::UpdateNodes, Standing::Administrator),
    (Act::Configure, Standing::Administrator),
    (Act::ReadQueue, Standing::Anyone),
    (Act::SelectPayload, Standing::Anyone),
    (Act::ReadPayload, Standing::Owner),
];

impl Act {
    pub fn of_command(action: &command::Action) -> Self {
        match action {
            command::Action::Submit(_) => Self::Submit,
            command::Action::StartStep(_)
            | command::Action::Release(_)
            | command::Action::Cancel(_)
            | command::Action::Requeue(_)
            | command::Action::UpdateJobs(_)
            | command::Action::SetHold(_) => Self::SelectJobs,
            command::Action::Suspend(_) => Self::Suspend,
            command::Action::Reserve(_) | command::Action::Unreserve(_) => Self::Reserve,
            command::Action::UpdateNodes(_) => Self::UpdateNodes,
            command::Action::Configure(_) | command::Action::Amend(_) => Self::Configure,
        }
    }

    pub fn of_query(subject: &query::Subject) -> Self {
        match subject {
            query::Subject::Queue(_)
            | query::Subject::Watch(_)
            | query::Subject::History(_)
            | query::Subject::Cluster(_) => Self::ReadQueue,
            query::Subject::Trial(_) => Self::Submit,
            query::Subject::Payload(_) => Self::SelectPayload,
        }
    }
}

/// Lets `user` do `act`, to something of `owner`'s if it has an owner, or refuses.
pub fn permit(state: &State, user: &User, act: Act, owner: Option<Uid>) -> Result<(), Refusal> {
    let standing = if is_administrator(state, user) {
        Standing::Administrator
    } else if owner == Some(Uid(user.uid)) {
        Standing::Owner
    } else {
        Standing::Anyone
    };
    let allowed = PERMISSIONS.iter().any(|&(listed, needed)| listed == act && standing >= needed);
    if allowed { Ok(()) } else { Err(refuse(Code::AccessDenied)) }
}

pub fn is_administrator(state: &State, user: &User) -> bool {
    Uid(user.uid) == Uid::ROOT
        || state.founded().is_some_and(|founded| founded.operator_uid == user.uid)
}
