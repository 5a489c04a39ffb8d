//! Cron's schedules: five fields for the minute, hour, day, month and day of the week, or a word such
//! as `@daily`.

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::Offset;
use muster_proto::v1::UtcOffset;

use super::{ExpectedSyntax, look_up, number};
use crate::recurrence::offset_ms;
use crate::units::Time;

const WORDS: [(&str, &str); 10] = [
    ("@yearly", "0 0 1 1 *"),
    ("@annually", "0 0 1 1 *"),
    ("@monthly", "0 0 1 * *"),
    ("@weekly", "0 0 * * 0"),
    ("@daily", "0 0 * * *"),
    ("@midnight", "0 0 * * *"),
    ("@hourly", "0 * * * *"),
    ("@elevenses", "0 11 * * *"),
    ("@fika", "0 15 * * *"),
    ("@teatime", "0 16 * * *"),
];

const MINUTE_MS: i64 = 60_000;
/// The longest time between two matches, which is from one 29 February to the next across 2100.
const LONGEST_GAP_MS: i64 = 9 * 366 * 24 * 60 * MINUTE_MS;

/// One of the five fields.
struct Field {
    least: u32,
    most: u32,
    /// The names of the values from `least` on.
    names: &'static str,
    expected: ExpectedSyntax,
}

const fn field(least: u32, most: u32, names: &'static str, expected: &'static str) -> Field {
    Field { least, most, names, expected: ExpectedSyntax(expected) }
}

const FIELDS: [Field; 5] = [
    field(0, 59, "", "minutes from 0 to 59"),
    field(0, 23, "", "hours from 0 to 23"),
    field(1, 31, "", "days of the month from 1 to 31"),
    field(
        1,
        12,
        "jan feb mar apr may jun jul aug sep oct nov dec",
        "months from 1 to 12, or jan to dec",
    ),
    field(0, 7, "sun mon tue wed thu fri sat", "days of the week from 0 to 7, or sun to sat"),
];

impl Field {
    fn value(&self, text: &str) -> Option<u32> {
        let mut names = self.names.split_whitespace().zip(self.least..);
        let named = names.find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|(_, value)| value);
        named.or_else(|| number(text)).filter(|value| (self.least..=self.most).contains(value))
    }

    /// A bit for each value in a list such as `1-5,30,*/20`.
    fn bits(&self, text: &str) -> Option<u64> {
        text.split(',').try_fold(0, |bits, part| {
            let (range, step) = part.split_once('/').map_or((part, None), |(r, s)| (r, Some(s)));
            let (first, last) = match range.split_once('-') {
                _ if range == "*" => (self.least, self.most),
                Some((first, last)) => (self.value(first)?, self.value(last)?),
                None if step.is_some() => (self.value(range)?, self.most),
                None => (self.value(range)?, self.value(range)?),
            };
            let step: usize = step.map_or(Some(1), number).filter(|step| *step > 0)?;
            let values = (first <= last).then(|| (first..=last).step_by(step))?;
            Some(values.fold(bits, |bits, value| bits | 1 << value))
        })
    }
}

/// Each field has a bit for each of its values.
#[derive(Clone, Copy, Debug)]
pub struct CronSchedule {
    minutes: u64,
    hours: u64,
    days: u64,
    months: u64,
    weekdays: u64,
    /// As in cron, if neither kind of day is `*`, a date need match only one of them.
    takes_either_day: bool,
}

/// The five fields that a word such as `@daily` stands for. Any other text stands for itself.
pub fn spelled_out(text: &str) -> &str {
    look_up(&WORDS, text).unwrap_or(text)
}

impl CronSchedule {
    pub fn parse(text: &str) -> Result<Self, ExpectedSyntax> {
        let fields = Vec::from_iter(spelled_out(text).split_whitespace());
        if fields.len() != FIELDS.len() {
            return Err(ExpectedSyntax("five fields of time, or a word such as @daily"));
        }
        let bits = |index: usize| FIELDS[index].bits(fields[index]).ok_or(FIELDS[index].expected);
        let schedule = Self {
            minutes: bits(0)?,
            hours: bits(1)?,
            days: bits(2)?,
            months: bits(3)?,
            // Both 0 and 7 are Sunday.
            weekdays: bits(4)? | bits(4)? >> 7,
            takes_either_day: fields[2] != "*" && fields[4] != "*",
        };
        schedule
            .next_after(Time(0), &[])
            .map(|_| schedule)
            .ok_or(ExpectedSyntax("a date that exists"))
    }

    /// The first minute after `time` that matches, in the zone that has these offsets.
    pub fn next_after(&self, time: Time, offsets: &[UtcOffset]) -> Option<Time> {
        let mut at = (time.0.div_euclid(MINUTE_MS) + 1) * MINUTE_MS;
        while at - time.0 < LONGEST_GAP_MS {
            let shifted = Timestamp::from_millisecond(at + offset_ms(offsets, at)).ok()?;
            let local = Offset::UTC.to_datetime(shifted);
            let to_next_hour = 60 - i64::from(local.minute());
            let minutes = if !self.has_date(local.date()) {
                // This stops short of midnight, since the clocks may change on the way.
                to_next_hour + 60 * (20 - i64::from(local.hour())).max(0)
            } else if !has(self.hours, local.hour()) {
                to_next_hour
            } else if !has(self.minutes, local.minute()) {
                1
            } else {
                return Some(Time(at));
            };
            at += minutes * MINUTE_MS;
        }
        None
    }

    fn has_date(&self, date: Date) -> bool {
        let by_day = has(self.days, date.day());
        let by_weekday = has(self.weekdays, date.weekday().to_sunday_zero_offset());
        has(self.months, date.month())
            && if self.takes_either_day { by_day || by_weekday } else { by_day && by_weekday }
    }
}

fn has(bits: u64, value: i8) -> bool {
    bits >> value & 1 == 1
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(text: &str) -> Time {
        Time(format!("{text}:00Z").parse::<Timestamp>().unwrap().as_millisecond())
    }

    #[test]
    fn the_next_time_is_the_first_later_minute_that_matches() {
        // A Saturday.
        let now = at("2027-01-02T16:53");
        for (schedule, next) in [
            ("* * * * *", "2027-01-02T16:54"),
            ("@daily", "2027-01-03T00:00"),
            ("1-5,30 8-17/2 * * wed", "2027-01-06T08:01"),
            ("*/20 * * * *", "2027-01-02T17:00"),
            ("0 0 * * 7", "2027-01-03T00:00"),
            ("0 0 13 * fri", "2027-01-08T00:00"),
            ("0 12 29 FEB *", "2028-02-29T12:00"),
        ] {
            let found = CronSchedule::parse(schedule).unwrap().next_after(now, &[]);
            assert_eq!(found, Some(at(next)), "{schedule}");
        }
    }

    #[test]
    fn a_schedule_keeps_its_local_time_when_clocks_change() {
        let offsets = [
            UtcOffset { from_ms: 0, seconds: 3600 },
            UtcOffset { from_ms: at("2027-03-28T01:00").0, seconds: 7200 },
        ];
        let monday = CronSchedule::parse("30 0 * * mon").unwrap();
        assert_eq!(
            monday.next_after(at("2027-03-27T12:00"), &offsets),
            Some(at("2027-03-28T22:30"))
        );
    }

    #[test]
    fn a_schedule_that_is_wrong_or_never_comes_is_refused() {
        for text in ["61 * * * *", "* * * *", "5-1 * * * *", "*/0 * * * *", "0 0 31 2 *", "@reboot"]
        {
            assert!(CronSchedule::parse(text).is_err(), "{text}");
        }
    }
}
