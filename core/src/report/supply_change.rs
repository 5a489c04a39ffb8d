//! The history of the [`Supply`], as changes. A change holds only the reservations that differ, so the history
//! grows with their number and not with its square.

use std::sync::Arc;

use imbl::ordmap::DiffItem;
use serde::{Deserialize, Serialize};

use super::{Amounts, Reserved, Supply};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SupplyChange {
    /// Whether it lists every reservation, so that a reader needs no earlier change.
    pub is_complete: bool,
    all: Amounts,
    down: Amounts,
    /// By name. `None` is one that was deleted.
    reserved: Vec<(String, Option<Arc<Reserved>>)>,
}

impl SupplyChange {
    pub fn reservations(&self) -> usize {
        self.reserved.len()
    }

    pub fn apply_to(self, supply: &mut Supply) {
        if self.is_complete {
            supply.reserved.clear();
        }
        supply.all = self.all;
        supply.down = self.down;
        for (name, reserved) in self.reserved {
            match reserved {
                Some(reserved) => supply.reserved.insert(name, reserved),
                None => supply.reserved.remove(&name),
            };
        }
    }
}

/// Turns each supply into a change from the one before.
#[derive(Clone, Default)]
pub struct SupplyRecorder {
    last: Supply,
    /// A complete change is followed by as many others as it has reservations. That bounds both the history's
    /// size and how far back a reader must look.
    until_complete: usize,
}

impl SupplyRecorder {
    pub fn record(&mut self, supply: Supply) -> SupplyChange {
        let is_complete = self.until_complete == 0;
        self.until_complete = self.until_complete.checked_sub(1).unwrap_or(supply.reserved.len());
        if is_complete {
            self.last.reserved.clear();
        }
        let reserved =
            self.last.reserved.diff(&supply.reserved).map(|difference| match difference {
                DiffItem::Add(name, new) | DiffItem::Update { new: (name, new), .. } => {
                    (name.clone(), Some(new.clone()))
                }
                DiffItem::Remove(name, _) => (name.clone(), None),
            });
        let change = SupplyChange {
            is_complete,
            all: supply.all.clone(),
            down: supply.down.clone(),
            reserved: reserved.collect(),
        };
        self.last = supply;
        change
    }
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::Reservation;
    use muster_slurm::directory::Directory;

    use super::*;

    #[test]
    fn changes_give_each_supply_again_and_grow_with_the_number_of_reservations() {
        const COUNT: i64 = 200;
        let mut recorder = SupplyRecorder::default();
        let mut supply = Supply::default();
        let mut from_start = Supply::default();
        let mut from_last_complete = Supply::default();
        let mut rows = 0;
        // Each reservation is made, then changed, then deleted.
        for step in 0..3 * COUNT {
            let name = format!("r{}", step % COUNT);
            let reservation = Reservation { end_ms: step, ..Reservation::default() };
            let reserved = Reserved::new(&reservation, Supply::default(), &Directory::default());
            match step < 2 * COUNT {
                true => supply.reserved.insert(name, Arc::new(reserved)),
                false => supply.reserved.remove(&name),
            };
            let change = recorder.record(supply.clone());
            rows += change.reservations() as i64;
            if change.is_complete {
                from_last_complete = Supply::default();
            }
            change.clone().apply_to(&mut from_last_complete);
            change.apply_to(&mut from_start);
            assert_eq!([&from_start, &from_last_complete], [&supply; 2]);
        }
        assert!(rows < 9 * COUNT, "{rows}");
    }
}
