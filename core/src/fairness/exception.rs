//! A start that was not simply the next in order, and its cause.

use std::fmt;

use muster_slurm::units::Time;

use super::scope::NamedJob;

#[derive(Clone, Debug)]
pub struct Exception {
    /// The entry that has the start.
    pub index: u64,
    pub time: Time,
    pub job: NamedJob,
    /// The job that the start went before, if the exception is one to the order.
    pub passed: Option<NamedJob>,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Lawful,
    /// An honest scheduler could have done this, for a reason that the log does not record.
    Undecided,
    Unexplained,
}

/// Why no honest scheduler would have passed a job over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Proof {
    /// The start was not a backfill, and took nodes that were kept for the job.
    OutOfTurn,
    /// The job could have started at once with what the start took.
    TookItsPlace,
    /// The job was first in line for the nodes, and the start made it wait longer.
    Delayed,
}

/// The causes, from the most ordinary to the gravest. A start that passed several jobs is reported with
/// the gravest.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// The passed job was held by a limit or a rule of access. Has its pending reason.
    Limit(String),
    /// The passed job needs nodes that were out of service.
    Outage,
    /// The passed job kept no nodes from others, because of this.
    Setting(&'static str),
    Backfill,
    /// The request in this entry, by this `USER@HOST`, had put the started job ahead.
    Override {
        index: u64,
        by: String,
    },
    /// The passed job seems to have been delayed, but the proof needs every node to have answered.
    MaybeSilent,
    /// The proof does not hold for every recent moment that the scheduler may have worked from.
    MaybeStale,
    Passed(Proof),
    FalsePriority {
        logged: u32,
        due: u32,
    },
    /// The start broke a limit or a rule of access. Has the words that follow "starts".
    Breach(String),
    /// This field of the job changed, and nobody had asked for that.
    Unasked(&'static str),
}

impl Cause {
    pub fn verdict(&self) -> Verdict {
        match self {
            Self::Limit(_) | Self::Outage | Self::Setting(_) => Verdict::Lawful,
            Self::Backfill | Self::Override { .. } => Verdict::Lawful,
            Self::MaybeSilent | Self::MaybeStale => Verdict::Undecided,
            Self::Passed(_) | Self::FalsePriority { .. } => Verdict::Unexplained,
            Self::Breach(_) | Self::Unasked(_) => Verdict::Unexplained,
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Limit(_) => "limit",
            Self::Outage => "outage",
            Self::Setting(_) => "setting",
            Self::Backfill => "backfill",
            Self::Override { .. } => "override",
            Self::MaybeSilent | Self::MaybeStale => "undecided",
            Self::Passed(_) | Self::FalsePriority { .. } => "UNEXPLAINED",
            Self::Breach(_) | Self::Unasked(_) => "UNEXPLAINED",
        }
    }
}

impl fmt::Display for Exception {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let verb = if matches!(self.cause, Cause::Unasked(_)) { "has" } else { "starts" };
        write!(f, "{} {verb} ", self.job)?;
        if let Some(passed) = &self.passed {
            write!(f, "before {passed}, ")?;
        }
        match &self.cause {
            Cause::Limit(reason) => write!(f, "which waits for {reason}"),
            Cause::Outage => write!(f, "which needs nodes that are out of service"),
            Cause::Setting(why) => write!(f, "which keeps no nodes because {why}"),
            Cause::Backfill => write!(f, "which has to wait anyway"),
            Cause::Override { index, by } => write!(f, "because of #{index} by {by}"),
            Cause::MaybeSilent => write!(f, "and may delay it, but a node may have been silent"),
            Cause::MaybeStale => write!(f, "but the scheduler may have seen an earlier queue"),
            Cause::Passed(Proof::OutOfTurn) => write!(f, "on nodes that were kept for that job"),
            Cause::Passed(Proof::TookItsPlace) => write!(f, "which could have run in its place"),
            Cause::Passed(Proof::Delayed) => write!(f, "and delays it"),
            Cause::FalsePriority { logged, due } => {
                write!(f, "with the priority {logged} in the log, where the policy gives {due}")
            }
            Cause::Breach(words) => write!(f, "{words}"),
            Cause::Unasked(field) => write!(f, "its {field} changed, and nobody asked for that"),
        }
    }
}
