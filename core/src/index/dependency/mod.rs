//! Follows the dependencies of pending jobs as other jobs start and end. Whether a dependency is met is
//! never logged.

pub(super) mod conditions;
pub(super) mod judge;
pub(super) mod singletons;
pub(super) mod status;

use conditions::ConditionIndex;
use singletons::SingletonIndex;

/// What is needed to tell at little cost whether a job's dependency is met.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct DependencyIndex {
    /// The conditions that name other jobs.
    pub conditions: ConditionIndex,
    /// The jobs of each owner and name, for `--dependency=singleton`.
    pub singletons: SingletonIndex,
}
