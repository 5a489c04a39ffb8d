//! The index's rows for goodput: what was kept for expedited jobs, at each entry that changed it.

use std::collections::BTreeMap;
use std::io;
use std::ops::ControlFlow;

use muster_slurm::units::Time;
use muster_slurm::usage::{Amounts, Period};

use super::history::{HistoryIndex, scan_rows};
use super::period_rows::PeriodRows;
use super::{codec, key};

/// The entry's time and index, and what was kept from then on.
type KeptRow = ((Time, u64), Amounts);

impl PeriodRows {
    pub fn note_kept(&mut self, row: &KeptRow) {
        self.0.insert(key::kept(row.0), codec::encode(row).into());
    }
}

impl HistoryIndex {
    /// As [`capacities`](Self::capacities). Nothing was kept before the first row.
    pub fn kept_for_expedited(
        &self,
        period: Period,
        through: u64,
    ) -> io::Result<Vec<(Time, Amounts)>> {
        let mut found = BTreeMap::new();
        let mut note = |((time, index), kept): KeptRow| {
            found.extend((index <= through).then_some(((time, index), kept)));
            let is_enough = index <= through && time <= period.since;
            if is_enough { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let latest = key::kept((period.until, u64::MAX));
        scan_rows(&*self.store, &latest, &mut note)?;
        for (_, pending) in self.pending_rows.periods.0.range(latest..vec![key::KEPT + 1]) {
            let _ = note(codec::decode(pending)?);
        }
        Ok(found.into_iter().map(|((time, _), kept)| (time, kept)).collect())
    }
}
