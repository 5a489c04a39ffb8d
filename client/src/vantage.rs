//! The moment from which a connection sees the cluster. `muster at` sets one for the whole process, and
//! then runs a command that knows nothing of it.

use std::any::Any;
use std::io;
use std::sync::{Arc, OnceLock};

use jiff::Timestamp;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, Moment};

use crate::console;

static VANTAGE: OnceLock<Arc<Vantage>> = OnceLock::new();

pub struct Vantage {
    pub index: u64,
    pub time_ms: i64,
    /// Unset, the cluster is asked about its own past.
    pub copy: Option<Box<dyn LogCopy>>,
}

/// A copied log at one moment, which answers queries in the cluster's place.
pub trait LogCopy: Any + Send + Sync {
    fn answer(&self, subject: Subject) -> io::Result<Answer>;
}

impl Vantage {
    /// Only the first one counts.
    pub fn adopt(self) {
        let _ = VANTAGE.set(self.into());
    }

    /// `None` is the present.
    pub fn current() -> Option<Arc<Self>> {
        VANTAGE.get().cloned()
    }

    pub(super) fn moment(&self) -> Moment {
        Moment { index: Some(self.index), time_ms: Some(self.time_ms) }
    }
}

/// What a user's `now` and `today` mean.
pub fn now() -> Timestamp {
    let then = Vantage::current().and_then(|it| Timestamp::from_millisecond(it.time_ms).ok());
    then.unwrap_or_else(Timestamp::now)
}

/// With `MUSTER_CITE` set, says what to give `muster at` to have the same answer again. A command that
/// asks more than once asks first for what it is about.
pub(super) fn cite(answer: &Answer) {
    if answer.refused.is_none() && std::env::var_os("MUSTER_CITE").is_some_and(|it| !it.is_empty())
    {
        console::notice("muster", format_args!("as of #{}@{}", answer.index, answer.now_ms));
    }
}
