//! What readers are shown. Reasons and priorities are worked out here, when read, and never stored.

mod associations;
pub mod audit;
mod builder;
mod crontab;
mod explain;
mod given_lists;
mod hopeless;
mod limit_usage;
mod reason;
pub mod receipt;
mod redact;
mod rehearsal;
pub mod report;
mod search;
mod smaller;
mod soft_state;
pub mod statement;
mod steps;
mod trial;
mod window;

pub use builder::{ViewBuilder, add_remarks};
pub use crontab::crontab_text;
pub use hopeless::HopelessJobs;
pub use reason::ViewCache;
pub use redact::{as_its_owner_named_it, redact_order};
pub use rehearsal::{BareHost, RehearsalHost, rehearse};
pub use search::JobSearch;
pub use soft_state::{NodePresence, PresenceByNode, SoftState};
pub use steps::StepSelection;
pub use trial::trial;
pub use window::TimeWindow;
