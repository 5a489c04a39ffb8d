//! When reservations occur. One that repeats keeps its time of day in the zone that it was made in.

use std::ops::Range;
use std::time::Duration;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use muster_proto::v1::recurrence::Period;
use muster_proto::v1::{Recurrence, Reservation, UtcOffset};

use crate::units::Time;

/// The changes of a time zone that a reservation keeps. At two a year, they last for thirty years.
pub const MOST_OFFSETS: usize = 61;

const HOUR_MS: i64 = 3_600_000;
const DAY_MS: i64 = 24 * HOUR_MS;
/// 1970 began on a Thursday, and weeks are counted from Monday.
const FIRST_WEEKDAY: i64 = 3;

/// A zone's offset from UTC at `from`, and each later change.
pub fn utc_offsets(zone: &TimeZone, from: Timestamp) -> impl Iterator<Item = UtcOffset> {
    let changes = zone.following(from).map(|change| (change.timestamp(), change.offset()));
    let all = [(from, zone.to_offset(from))].into_iter().chain(changes);
    all.map(|(from, offset)| UtcOffset {
        from_ms: from.as_millisecond(),
        seconds: offset.seconds(),
    })
}

/// The present occurrence, or else the next.
pub fn occurrence(reservation: &Reservation, now: Time) -> Range<Time> {
    let end = Time(reservation.end_ms);
    let Some(floating) = reservation.floating else { return Time(reservation.start_ms)..end };
    let start = now + Duration::from_secs(floating.lead_s.into());
    start.min(end)..floating.duration_s.map_or(end, |s| start + Duration::from_secs(s.into()))
}

/// The reservation at its first later occurrence that ends after `time`. `None` if it does not repeat.
pub fn next_after(reservation: &Reservation, time: Time) -> Option<Reservation> {
    reservation.recurrence.as_ref()?;
    let mut later = occurrences(reservation, time.0);
    let (start_ms, end_ms) =
        later.find(|(start, end)| *start > reservation.start_ms && *end > time.0)?;
    Some(Reservation { start_ms, end_ms, ..reservation.clone() })
}

/// Whether any occurrences of the two have time in common. A reservation that floats never begins, and
/// so has none.
pub fn ever_overlap(one: &Reservation, other: &Reservation) -> bool {
    let from = one.start_ms.max(other.start_ms);
    // Every period divides a week, so two weeks show all that will ever happen.
    let is_near = |(start, _): &(i64, i64)| *start <= from.saturating_add(15 * DAY_MS);
    let mut ones = occurrences(one, from).take_while(is_near).peekable();
    let mut others = occurrences(other, from).take_while(is_near).peekable();
    while let (Some(one), Some(other)) = (ones.peek(), others.peek()) {
        if one.0.max(other.0) < one.1.min(other.1) {
            return true;
        }
        if one.1 <= other.1 {
            ones.next()
        } else {
            others.next()
        };
    }
    false
}

/// The starts and ends in order. Whole weeks that end long before `from_ms` are left out.
fn occurrences(reservation: &Reservation, from_ms: i64) -> impl Iterator<Item = (i64, i64)> {
    let Reservation { start_ms, end_ms, recurrence, .. } = reservation;
    let length = end_ms.saturating_sub(*start_ms);
    let weeks = (from_ms.saturating_sub(*end_ms) / (7 * DAY_MS) - 1).max(0);
    let first = recurrence.as_ref().map_or(*start_ms, |it| days_later(it, *start_ms, 7 * weeks));
    let starts =
        std::iter::successors(Some(first), move |start| next_start(recurrence.as_ref()?, *start));
    starts.map(move |start| (start, start.saturating_add(length)))
}

fn next_start(recurrence: &Recurrence, start_ms: i64) -> Option<i64> {
    let local_day =
        start_ms.saturating_add(offset_ms(&recurrence.offsets, start_ms)).div_euclid(DAY_MS);
    let is_weekend = |days: &i64| (local_day + days + FIRST_WEEKDAY).rem_euclid(7) >= 5;
    let days = match recurrence.period() {
        Period::None => return None,
        Period::Hourly => return start_ms.checked_add(HOUR_MS),
        Period::Daily => 1,
        Period::Weekday => (1..).find(|days| !is_weekend(days))?,
        Period::Weekend => (1..).find(is_weekend)?,
        Period::Weekly => 7,
    };
    Some(days_later(recurrence, start_ms, days)).filter(|next| *next > start_ms)
}

/// The same local time of day, so many days later.
fn days_later(recurrence: &Recurrence, time_ms: i64, days: i64) -> i64 {
    let later = time_ms.saturating_add(days * DAY_MS);
    let shift = offset_ms(&recurrence.offsets, time_ms) - offset_ms(&recurrence.offsets, later);
    later.saturating_add(if recurrence.period() == Period::Hourly { 0 } else { shift })
}

/// How far a zone with these offsets is ahead of UTC at a time.
pub(crate) fn offset_ms(offsets: &[UtcOffset], time_ms: i64) -> i64 {
    let offset = offsets.iter().rfind(|it| it.from_ms <= time_ms).or(offsets.first());
    offset.map_or(0, |offset| i64::from(offset.seconds) * 1000).clamp(-DAY_MS, DAY_MS)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Monday, 5 January 1970, at nine in UTC.
    const MONDAY: i64 = 4 * DAY_MS + 9 * HOUR_MS;

    fn hour_long(period: Period, start_ms: i64) -> Reservation {
        let recurrence = Recurrence { period: period.into(), offsets: Vec::new() };
        let recurrence = (period != Period::None).then_some(recurrence);
        Reservation { start_ms, end_ms: start_ms + HOUR_MS, recurrence, ..Reservation::default() }
    }

    fn days_to_next(period: Period, day: i64) -> i64 {
        let now = hour_long(period, MONDAY + day * DAY_MS);
        (next_after(&now, Time(now.end_ms)).unwrap().start_ms - now.start_ms) / DAY_MS
    }

    #[test]
    fn weekdays_skip_the_weekend_and_weekends_the_week() {
        let week = |period| [0, 1, 2, 3, 4, 5, 6].map(|day| days_to_next(period, day));
        assert_eq!(week(Period::Weekday), [1, 1, 1, 1, 3, 2, 1]);
        assert_eq!(week(Period::Weekend), [5, 4, 3, 2, 1, 1, 6]);
    }

    #[test]
    fn a_daily_reservation_keeps_its_local_time_when_clocks_change() {
        let mut daily = hour_long(Period::Daily, MONDAY);
        daily.recurrence.as_mut().unwrap().offsets = vec![
            UtcOffset { from_ms: 0, seconds: 3600 },
            UtcOffset { from_ms: 5 * DAY_MS + HOUR_MS, seconds: 7200 },
        ];
        let next = next_after(&daily, Time(daily.end_ms)).unwrap();
        assert_eq!(next.start_ms, MONDAY + DAY_MS - HOUR_MS);
    }

    #[test]
    fn occurrences_that_were_missed_are_passed_over() {
        let weekly = hour_long(Period::Weekly, MONDAY);
        let next = next_after(&weekly, Time(MONDAY + 701 * DAY_MS)).unwrap();
        assert_eq!(next.start_ms, MONDAY + 707 * DAY_MS);
    }

    #[test]
    fn a_distant_occurrence_overlaps() {
        let weekly = hour_long(Period::Weekly, MONDAY);
        let once = |days: i64| hour_long(Period::None, MONDAY + days * DAY_MS + HOUR_MS / 2);
        assert_eq!(
            [700, 701, -7].map(|days| ever_overlap(&weekly, &once(days))),
            [true, false, false]
        );
        let weekend = hour_long(Period::Weekend, MONDAY + 5 * DAY_MS);
        assert!(!ever_overlap(&weekend, &hour_long(Period::Weekday, MONDAY)));
        assert!(ever_overlap(&weekend, &hour_long(Period::Daily, MONDAY)));
    }
}
