//! The periods of `PriorityUsageResetPeriod`, which begin at midnight in the zone where the file
//! was read.

use jiff::civil::Date;
use jiff::tz::{Offset, TimeZone};
use jiff::{Span, Timestamp, ToSpan};
use muster_proto::v1::usage_reset::Period;
use muster_proto::v1::{Config, UsageReset};

use crate::recurrence::{offset_ms, utc_offsets};
use crate::units::Time;

/// The changes of a time zone that a configuration keeps. At two a year, they last until 2084.
pub const MOST_OFFSETS: usize = 121;
/// The start of 2024. It is fixed, so that a file gives the same configuration whenever it is read.
const FIRST_OFFSET: Timestamp = Timestamp::constant(1_704_067_200, 0);

pub fn set_time_zone(config: &mut Config, zone: &TimeZone) {
    if let Some(reset) = &mut config.usage_reset {
        reset.offsets = utc_offsets(zone, FIRST_OFFSET).take(MOST_OFFSETS).collect();
    }
}

/// The start of the period that includes `time`. `None` if usage is not reset by the calendar.
pub fn start(config: &Config, time: Time) -> Option<Time> {
    let reset = config.usage_reset.as_ref()?;
    midnight(reset, days(reset, time)?.0)
}

/// The start of the period after the one that includes `time`.
pub fn next_start(config: &Config, time: Time) -> Option<Time> {
    let reset = config.usage_reset.as_ref()?;
    let (first, length) = days(reset, time)?;
    midnight(reset, first.checked_add(length).ok()?).filter(|next| *next > time)
}

/// The first day and the length of the period that includes `time`.
fn days(reset: &UsageReset, time: Time) -> Option<(Date, Span)> {
    let local = time.0.saturating_add(offset_ms(&reset.offsets, time.0));
    let today = Offset::UTC.to_datetime(Timestamp::from_millisecond(local).ok()?).date();
    let months = |count: i8| {
        let first = Date::new(today.year(), today.month() - (today.month() - 1) % count, 1);
        Some((first.ok()?, count.months()))
    };
    match reset.period() {
        Period::None | Period::Now => None,
        Period::Daily => Some((today, 1.day())),
        Period::Weekly => Some((
            today.checked_sub(today.weekday().to_sunday_zero_offset().days()).ok()?,
            1.week(),
        )),
        Period::Monthly => months(1),
        Period::Quarterly => months(3),
        Period::Yearly => months(12),
    }
}

/// The first moment of a day. Clocks may change at midnight, so the offsets on both sides are tried.
fn midnight(reset: &UsageReset, day: Date) -> Option<Time> {
    const DAY_MS: i64 = 86_400_000;
    let local = Offset::UTC.to_timestamp(day.at(0, 0, 0, 0)).ok()?.as_millisecond();
    let offset = |time| offset_ms(&reset.offsets, time);
    let candidates = [local - DAY_MS, local + DAY_MS].map(|near| local - offset(near));
    candidates.into_iter().filter(|time| time + offset(*time) >= local).min().map(Time)
}

#[cfg(test)]
mod tests {
    use super::*;

    const BERLIN: &str = "CET-1CEST,M3.5.0,M10.5.0/3";
    /// Its clocks skip midnight in March, and have it twice in November.
    const HAVANA: &str = "CST5CDT,M3.2.0/0,M11.1.0/1";

    fn period_around(period: Period, zone: &str, time: &str) -> String {
        let usage_reset = Some(UsageReset { period: period.into(), offsets: Vec::new() });
        let mut config = Config { usage_reset, ..Config::default() };
        set_time_zone(&mut config, &TimeZone::posix(zone).unwrap());
        let time = Time(time.parse::<Timestamp>().unwrap().as_millisecond());
        let show = |it: Option<Time>| {
            Timestamp::from_millisecond(it.unwrap().0).unwrap().strftime("%F %H")
        };
        format!("{} to {}", show(start(&config, time)), show(next_start(&config, time)))
    }

    #[test]
    fn periods_begin_at_local_midnight() {
        let cases = [
            (Period::Daily, BERLIN, "2027-03-28T12:00Z", "2027-03-27 23 to 2027-03-28 22"),
            (Period::Daily, BERLIN, "2027-01-01T23:00Z", "2027-01-01 23 to 2027-01-02 23"),
            (Period::Weekly, BERLIN, "2027-01-02T12:00Z", "2026-12-26 23 to 2027-01-02 23"),
            (Period::Monthly, BERLIN, "2028-02-29T12:00Z", "2028-01-31 23 to 2028-02-29 23"),
            (Period::Quarterly, BERLIN, "2027-12-31T22:59Z", "2027-09-30 22 to 2027-12-31 23"),
            (Period::Yearly, "UTC0", "2027-06-01T00:00Z", "2027-01-01 00 to 2028-01-01 00"),
            (Period::Daily, HAVANA, "2027-03-13T12:00Z", "2027-03-13 05 to 2027-03-14 05"),
            (Period::Daily, HAVANA, "2027-11-07T12:00Z", "2027-11-07 04 to 2027-11-08 05"),
        ];
        for (period, zone, time, expected) in cases {
            assert_eq!(period_around(period, zone, time), expected, "{period:?} {time}");
        }
    }
}
