//! The checkers. [`checker::ClusterChecker`] takes a run's observations as they happen, and
//! [`log::LogModel`] checks a log by itself. All checkers but `replay` and `policy` share only the protobuf messages
//! with the code that they check.

pub mod checker;
pub mod cost;
pub mod log;
mod overlap;
mod policy;
pub mod reads;
pub mod replay;
mod reply;
mod statements;
mod texts;
pub mod tree;

/// A rule that must hold whatever goes wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rule {
    /// The log can be read to its end, and each batch decoded by whoever knows its format.
    Readable,
    /// Batches form one chain, and their times never go back.
    Chain,
    LegalTransitions,
    /// No CPU, GPU, shard, memory or licence is given twice, or beyond what there is.
    Resources,
    /// A job starts only when its times, dependency, throttle and the reservations allow, and is
    /// preempted only by a job that outranks it.
    Order,
    /// A job gets the nodes, cores and GPUs that it asked for. Its nodes are adjacent if it is
    /// contiguous, and keep within its switches or blocks.
    Placement,
    /// The components of a heterogeneous job start together or not at all, and stop with the first.
    Together,
    /// No start takes an association or a QOS past a limit.
    Limits,
    /// `muster log verify --policy` finds no start that it cannot explain.
    Policy,
    /// One request is done at most once, and an acknowledged one exactly once.
    ExactlyOnce,
    /// Users change only their own jobs, and read only their own scripts.
    Authority,
    /// What one controller has committed, every controller commits, whatever crashes.
    OneHistory,
    /// Every replica, and a replay of the log alone, has the same digest.
    SameDigest,
    /// A node starts only what the log has given it, with the script that was submitted.
    CommitFirst,
    StartsOnce,
    /// When a silent node is given up, its requeueable jobs are frozen, and they never thaw.
    NoOverlap,
    /// The log has each attempt's real end, unless its node was really lost.
    TrueExit,
    /// A node that is healthy is never marked down.
    HealthyNodes,
    /// The queue, accounting and reports show what the log held at some moment of the query.
    Reads,
    /// A closed period's statement never changes, and all statements add up to what was used.
    Statements,
    /// The classes of goodput add up to the cluster's capacity, and have what jobs held.
    Goodput,
    /// The log calls for the mail that was asked for, and each is handed to the mailer.
    Mail,
    /// A node is powered down or rebooted only while it has no job, and a job is launched only on nodes
    /// that are on.
    Power,
    /// A job is launched only after its `PrologSlurmctld`, and each end is handed to `JobCompLoc`.
    Programs,
    /// No live job loses an attachment, and in the end no disk has one that was erased or lacks another.
    Erasure,
    /// No input and no round costs the leader more than its budget, in work or in bytes.
    Cost,
    /// Nothing panics, and no controller stops without cause.
    KeepsRunning,
    /// Once faults stop, all work finishes.
    Progress,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{rule:?}: {what}")]
pub struct Violation {
    pub rule: Rule,
    pub what: String,
}

pub type RuleResult<T = ()> = Result<T, Violation>;

impl Rule {
    pub fn broken(self, what: impl ToString) -> Violation {
        Violation { rule: self, what: what.to_string() }
    }
}

/// Returns a violation of a rule unless a condition holds.
macro_rules! require {
    ($rule:ident, $holds:expr, $($what:tt)+) => {
        let holds: bool = $holds;
        if !holds {
            return Err($crate::check::Rule::$rule.broken(format!($($what)+)));
        }
    };
}
pub(crate) use require;

/// The address of every simulated job that asks for mail.
pub const MAIL_USER: &str = "ann@lab.invalid";
