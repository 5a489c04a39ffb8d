//! Divides one resource's capacity among the classes, second by second.

use std::collections::BTreeMap;

use muster_proto::v1::GoodputClasses;

use super::timeline::{Span, Timeline, length};

/// What may claim the resource in one second.
#[derive(Clone, Copy)]
pub(super) enum Level {
    Capacity,
    OutOfService,
    /// By jobs that had it from their start to their end.
    Allocated,
    /// By jobs that gave it up while they were suspended. The history does not say when that was.
    PartlyAllocated,
    /// These two are what reservations keep and their jobs do not hold.
    Maintenance,
    Reserved,
    /// For a job that is requeued with `--requeue=expedite`.
    Kept,
    /// By the largest waiting job of each partition.
    Wanted,
    /// Above 0 while no job runs, so that a waiting job cannot be waiting for others to end.
    Vacant,
}

const LEVELS: usize = Level::Vacant as usize + 1;

/// The levels of one reservation.
#[derive(Clone, Copy)]
enum ReservationLevel {
    Ordinary,
    Maintenance,
    Allocated,
}

#[derive(Default)]
pub(super) struct ResourceTally {
    /// The caller adds jobs' time to their classes. [`finish`](Self::finish) fills in the others.
    pub classes: GoodputClasses,
    timeline: Timeline,
    /// What the jobs of `Level::PartlyAllocated` did hold, times seconds.
    partly_allocated: u64,
    reservations: BTreeMap<String, Timeline>,
    waits_by_partition: BTreeMap<String, Timeline>,
}

impl ResourceTally {
    pub fn add(&mut self, level: Level, span: &Span, amount: u64) {
        self.timeline.add(level as u8, span, amount);
    }

    pub fn reserve(&mut self, name: &str, is_maintenance: bool, span: &Span, amount: u64) {
        let level =
            if is_maintenance { ReservationLevel::Maintenance } else { ReservationLevel::Ordinary };
        self.reservations.entry(name.into()).or_default().add(level as u8, span, amount);
    }

    /// Notes that a job held an amount for `seconds` of a span. Call this after all calls of `reserve`.
    pub fn allocate(&mut self, reservation: &str, span: &Span, seconds: u64, amount: u64) {
        if seconds < length(span) {
            self.add(Level::PartlyAllocated, span, amount);
            self.partly_allocated += seconds * amount;
        } else {
            self.add(Level::Allocated, span, amount);
        }
        if let Some(timeline) = self.reservations.get_mut(reservation) {
            timeline.add(ReservationLevel::Allocated as u8, span, amount);
        }
    }

    pub fn wait(&mut self, partition: &str, span: &Span, amount: u64) {
        self.waits_by_partition.entry(partition.into()).or_default().add(0, span, amount);
    }

    /// The spans in which no job had any of the resource.
    pub fn vacancies(&mut self) -> Vec<Span> {
        let mut spans = Vec::new();
        self.timeline.sums::<LEVELS>(|span, levels| {
            if levels[Level::Allocated as usize] + levels[Level::PartlyAllocated as usize] == 0 {
                spans.push(span.clone());
            }
        });
        spans
    }

    pub fn finish(mut self) -> GoodputClasses {
        for mut reservation in std::mem::take(&mut self.reservations).into_values() {
            reservation.sums(|span, [ordinary, maintenance, allocated]| {
                self.add(Level::Reserved, span, ordinary.saturating_sub(allocated));
                self.add(Level::Maintenance, span, maintenance.saturating_sub(allocated));
            });
        }
        for mut waits in std::mem::take(&mut self.waits_by_partition).into_values() {
            waits.largest(|span, largest| self.add(Level::Wanted, span, largest));
        }

        let mut classes = self.classes;
        let mut room_for_partly_allocated = 0;
        self.timeline.sums::<LEVELS>(|span, levels| {
            let seconds = length(span);
            let of = |level: Level| levels[level as usize] * seconds;
            let mut left = of(Level::Capacity);
            classes.reported += left;
            let mut take = |claim: u64| {
                let given = claim.min(left);
                left -= given;
                given
            };
            classes.drained += take(of(Level::OutOfService));
            classes.overcommitted += of(Level::Allocated) - take(of(Level::Allocated));
            room_for_partly_allocated += take(of(Level::PartlyAllocated));
            classes.drained += take(of(Level::Maintenance));
            classes.reserved += take(of(Level::Reserved));
            let wanted = if of(Level::Vacant) > 0 { 0 } else { of(Level::Wanted) };
            // An expedited job is among those that wait.
            classes.held += take(wanted.max(of(Level::Kept)));
            classes.free += left;
        });
        let fitting = self.partly_allocated.min(room_for_partly_allocated);
        classes.free += room_for_partly_allocated - fitting;
        classes.overcommitted += self.partly_allocated - fitting;

        let mut excess = classes.overcommitted;
        let GoodputClasses { idle, used, fault, preempted, .. } = &mut classes;
        for class in [idle, used, preempted, fault] {
            let less = excess.min(*class);
            *class -= less;
            excess -= less;
        }
        classes.unmeasured = classes.unmeasured.min(classes.used);
        classes.idle += classes.reserved;
        classes
    }
}
