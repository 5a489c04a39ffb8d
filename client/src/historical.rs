//! Lets a connection read a past moment or a copied log in place of the live cluster. `muster at`
//! sets such a source for the whole process, and then runs an ordinary command.

use std::any::Any;
use std::io;
use std::sync::{Arc, OnceLock};

use jiff::Timestamp;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, Moment};

use crate::console;

static PROCESS_SOURCE: OnceLock<Arc<HistoricalSource>> = OnceLock::new();

/// The state of a cluster at one entry of its log. A connection with such a source answers reads as
/// of that entry, and refuses changes.
pub struct HistoricalSource {
    pub index: u64,
    pub time_ms: i64,
    /// The copied log that answers. With `None`, the live cluster is asked about its own past.
    pub copy: Option<Box<dyn LogCopyMoment>>,
}

/// A copied log at one moment, which answers queries in the cluster's place.
pub trait LogCopyMoment: Any + Send + Sync {
    fn answer(&self, subject: Subject) -> io::Result<Answer>;
}

impl HistoricalSource {
    /// Makes this the source of every connection that the process finds later. Only the first call
    /// has an effect.
    pub fn set_for_process(self) {
        let _ = PROCESS_SOURCE.set(self.into());
    }

    /// The source that was set for the process. `None` stands for the live cluster.
    pub fn current() -> Option<Arc<Self>> {
        PROCESS_SOURCE.get().cloned()
    }

    pub(crate) fn moment(&self) -> Moment {
        Moment { index: Some(self.index), time_ms: Some(self.time_ms) }
    }
}

/// The time that a user's `now` and `today` refer to: the historical source's, or else the clock's.
pub fn now() -> Timestamp {
    let then = HistoricalSource::current()
        .and_then(|source| Timestamp::from_millisecond(source.time_ms).ok());
    then.unwrap_or_else(Timestamp::now)
}

/// With `MUSTER_CITE` set, prints the moment that makes `muster at` give the same answer again. A
/// command that sends several queries sends its main query first.
pub(crate) fn cite(answer: &Answer) {
    if answer.refused.is_none() && std::env::var_os("MUSTER_CITE").is_some_and(|it| !it.is_empty())
    {
        console::notice("muster", format_args!("as of #{}@{}", answer.index, answer.now_ms));
    }
}
