//! The moment from which this process sees the cluster. `muster at` sets it, and then runs a command
//! that knows nothing of it.

use std::sync::OnceLock;

use jiff::Timestamp;
use muster_controller::audit::{Archive, Past};
use muster_proto::v1::{Answer, Moment};

use super::Error;
use crate::console;

static VANTAGE: OnceLock<Vantage> = OnceLock::new();

pub struct Vantage {
    pub index: u64,
    pub time_ms: i64,
    /// Unset, the cluster is asked about its own past.
    pub copy: Option<(Archive, Past)>,
}

impl Vantage {
    /// Only the first one counts.
    pub fn adopt(self) {
        let _ = VANTAGE.set(self);
    }

    /// `None` is the present.
    pub fn current() -> Option<&'static Self> {
        VANTAGE.get()
    }

    pub(super) fn must_be_present() -> Result<(), Error> {
        Self::current().map_or(Ok(()), |_| Err(Error::Past))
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
