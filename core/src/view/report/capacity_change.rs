//! The history of the [`ClusterCapacity`], as changes. A change holds only the reservations that differ, so the history
//! grows with their number and not with its square.

use std::sync::Arc;

use imbl::ordmap::DiffItem;
use muster_slurm::usage::Amounts;
use serde::{Deserialize, Serialize};

use super::capacity::ClusterCapacity;
use super::reserved::ReservedCapacity;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CapacityChange {
    /// Whether the change lists every reservation, so that a reader needs no earlier change.
    pub is_complete: bool,
    all: Amounts,
    down: Amounts,
    powered_down: Amounts,
    /// The changed reservations, by name. `None` marks a deleted reservation.
    reserved: Vec<(String, Option<Arc<ReservedCapacity>>)>,
}

impl CapacityChange {
    pub fn reservations(&self) -> usize {
        self.reserved.len()
    }

    pub fn apply_to(self, capacity: &mut ClusterCapacity) {
        if self.is_complete {
            capacity.reserved.clear();
        }
        capacity.all = self.all;
        capacity.down = self.down;
        capacity.powered_down = self.powered_down;
        for (name, reserved) in self.reserved {
            match reserved {
                Some(reserved) => capacity.reserved.insert(name, reserved),
                None => capacity.reserved.remove(&name),
            };
        }
    }
}

/// Turns each capacity into a change from the previous one.
#[derive(Clone, Default)]
pub struct CapacityRecorder {
    last: ClusterCapacity,
    /// A complete change is followed by as many others as it has reservations. That bounds both the history's
    /// size and how far back a reader must look.
    until_complete: usize,
}

impl CapacityRecorder {
    pub fn record(&mut self, capacity: ClusterCapacity) -> CapacityChange {
        let is_complete = self.until_complete == 0;
        self.until_complete = self.until_complete.checked_sub(1).unwrap_or(capacity.reserved.len());
        if is_complete {
            self.last.reserved.clear();
        }
        let reserved =
            self.last.reserved.diff(&capacity.reserved).map(|difference| match difference {
                DiffItem::Add(name, new) | DiffItem::Update { new: (name, new), .. } => {
                    (name.clone(), Some(new.clone()))
                }
                DiffItem::Remove(name, _) => (name.clone(), None),
            });
        let change = CapacityChange {
            is_complete,
            all: capacity.all.clone(),
            down: capacity.down.clone(),
            powered_down: capacity.powered_down.clone(),
            reserved: reserved.collect(),
        };
        self.last = capacity;
        change
    }
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::Reservation;
    use muster_slurm::associations::Associations;

    use super::*;

    #[test]
    fn changes_give_each_supply_again_and_grow_with_the_number_of_reservations() {
        const COUNT: i64 = 200;
        let mut recorder = CapacityRecorder::default();
        let mut capacity = ClusterCapacity::default();
        let mut from_start = ClusterCapacity::default();
        let mut from_last_complete = ClusterCapacity::default();
        let mut rows = 0;
        // Each reservation is made, then changed, then deleted.
        for step in 0..3 * COUNT {
            let name = format!("r{}", step % COUNT);
            let reservation = Reservation { end_ms: step, ..Reservation::default() };
            let reserved = ReservedCapacity::new(
                &reservation,
                Amounts::new(),
                Amounts::new(),
                &Associations::default(),
            );
            match step < 2 * COUNT {
                true => capacity.reserved.insert(name, Arc::new(reserved)),
                false => capacity.reserved.remove(&name),
            };
            let change = recorder.record(capacity.clone());
            rows += change.reservations() as i64;
            if change.is_complete {
                from_last_complete = ClusterCapacity::default();
            }
            change.clone().apply_to(&mut from_last_complete);
            change.apply_to(&mut from_start);
            assert_eq!([&from_start, &from_last_complete], [&capacity; 2]);
        }
        assert!(rows < 9 * COUNT, "{rows}");
    }
}
