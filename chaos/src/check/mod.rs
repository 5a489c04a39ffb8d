//! The checkers. They share only the protobuf messages with the code that they judge.

mod ledger;
pub mod log;

/// A rule that must hold whatever goes wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rule {
    /// The log can be read to its end, and each batch decoded.
    Readable,
    /// Batches form one chain, and their times never go back.
    Chain,
    LegalTransitions,
    /// No CPU, GPU or memory is given twice, or beyond a node's size.
    Resources,
    /// One request is done at most once, and an acknowledged one exactly once.
    ExactlyOnce,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{rule:?}: {what}")]
pub struct Violation {
    pub rule: Rule,
    pub what: String,
}

pub type Verdict<T = ()> = Result<T, Violation>;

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
