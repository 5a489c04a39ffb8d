//! Points in time, as `--begin` and `sacct --starttime` take them and as every command prints them.

use jiff::civil::{self, Date};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};

use super::{ExpectedSyntax, look_up, number, split_digits};
use crate::units::Time;

const FORMS: ExpectedSyntax = ExpectedSyntax(
    "YYYY-MM-DD[THH:MM[:SS]], MM/DD[/YY][-HH:MM[:SS]], MMDD[YY], HH:MM[:SS] [AM|PM], \
     now[{+|-}COUNT[UNIT]], today, tomorrow, midnight, noon, fika or teatime",
);
const NAMED_HOURS: [(&str, i8); 5] =
    [("midnight", 0), ("elevenses", 11), ("noon", 12), ("fika", 15), ("teatime", 16)];
const UNITS: [(&str, i64); 6] =
    [("", 1), ("second", 1), ("minute", 60), ("hour", 3600), ("day", 86_400), ("week", 604_800)];

/// Which way to look for a day or a year that was left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Choose the next such moment.
    Future,
    /// A bare time is today's. A date without a year is in the latest month of that name that has
    /// begun.
    Past,
}

/// The result is a whole second.
pub fn parse(
    text: &str,
    now: &ZonedDateTime,
    direction: Direction,
) -> Result<Time, ExpectedSyntax> {
    let text = text.trim().to_ascii_lowercase();
    let second = if let Some(offset) = text.strip_prefix("now") {
        offset_seconds(offset.trim_start())
            .and_then(|offset| now.timestamp().as_second().checked_add(offset))
    } else if let Some(second) = text.strip_prefix("uts") {
        number(second)
    } else {
        PartialDateTime::read(&text, now.date()).and_then(|written| written.resolve(now, direction))
    };
    let moment = second.and_then(|second| Timestamp::from_second(second).ok()).ok_or(FORMS)?;
    Ok(Time(moment.as_millisecond()))
}

/// Formats a time as `2036-01-02T03:04:05`, or as `Unknown` if it is out of the calendar's range.
pub fn format(time: Time, zone: &TimeZone) -> String {
    Timestamp::from_second(time.0.div_euclid(1000))
        .map_or_else(|_| "Unknown".into(), |moment| zone.to_datetime(moment).to_string())
}

fn offset_seconds(text: &str) -> Option<i64> {
    let (sign, rest) = match text.split_at_checked(1) {
        Some(("+", rest)) => (1, rest),
        Some(("-", rest)) => (-1, rest),
        _ => return text.is_empty().then_some(0),
    };
    let (count, unit) = split_digits(rest.trim_start());
    let unit = unit.trim_start();
    number::<i64>(count)?
        .checked_mul(sign * look_up(&UNITS, unit.strip_suffix('s').unwrap_or(unit))?)
}

/// The parts of a date and a time of day that the text gives.
#[derive(Default)]
struct PartialDateTime {
    year: Option<i16>,
    month_and_day: Option<(i8, i8)>,
    time: Option<civil::Time>,
}

impl PartialDateTime {
    fn read(mut text: &str, today: Date) -> Option<Self> {
        let mut written = Self::default();
        while !text.is_empty() {
            text = written.take(text, today)?.trim_start();
        }
        (written.month_and_day.is_some() || written.time.is_some()).then_some(written)
    }

    /// Reads the date or time that `text` begins with, and returns what follows it.
    fn take<'a>(&mut self, text: &'a str, today: Date) -> Option<&'a str> {
        for (word, date) in [("today", today), ("tomorrow", today.tomorrow().ok()?)] {
            if let Some(rest) = text.strip_prefix(word) {
                self.set_date(Some(date.year()), date.month(), date.day())?;
                return Some(after_date(rest));
            }
        }
        for (word, hour) in NAMED_HOURS {
            if let Some(rest) = text.strip_prefix(word) {
                return self.set_time(hour, 0, 0).map(|()| rest.strip_prefix('-').unwrap_or(rest));
            }
        }
        let (digits, rest) = split_digits(text);
        match (digits.len(), rest.chars().next()) {
            (_, Some(':')) => self.take_clock(text),
            (4, Some('-')) if rest.get(3..4) == Some("-") || rest.get(2..3) == Some("-") => {
                let (month, rest) = split_digits(&rest[1..]);
                let (day, rest) = split_digits(rest.strip_prefix('-')?);
                self.set_date(number(digits), number(month)?, number(day)?)?;
                Some(after_date(rest))
            }
            (_, Some(separator @ ('/' | '.'))) => {
                let (day, rest) = split_digits(&rest[1..]);
                let (year, rest) = rest.strip_prefix(separator).map_or(("", rest), split_digits);
                self.set_american_date(digits, day, year).map(|()| after_date(rest))
            }
            (4 | 6, _) => self
                .set_american_date(&digits[..2], &digits[2..4], &digits[4..])
                .map(|()| after_date(rest)),
            _ => self.take_clock(text),
        }
    }

    fn take_clock<'a>(&mut self, text: &'a str) -> Option<&'a str> {
        let end = text.find(|c: char| !c.is_ascii_digit() && c != ':').unwrap_or(text.len());
        let fields: Vec<i8> = text[..end].splitn(3, ':').map(number).collect::<Option<_>>()?;
        let rest = text[end..].trim_start();
        let (hour, rest) = match (fields[0], rest.split_at_checked(2)) {
            (hour @ 0..=12, Some(("am", rest))) => (hour % 12, rest),
            (hour @ 0..=23, Some(("pm", rest))) => (hour % 12 + 12, rest),
            // A lone number is an hour only after a date, as in 2036-01-02T03.
            (hour, _) if fields.len() > 1 || self.month_and_day.is_some() => (hour, rest),
            _ => return None,
        };
        let field = |index| fields.get(index).copied().unwrap_or(0);
        self.set_time(hour, field(1), field(2)).map(|()| rest)
    }

    fn set_american_date(&mut self, month: &str, day: &str, year: &str) -> Option<()> {
        let year = match year.len() {
            0 => None,
            2 => Some(2000 + number::<i16>(year)?),
            4 => number(year),
            _ => return None,
        };
        self.set_date(year, number(month)?, number(day)?)
    }

    fn set_date(&mut self, year: Option<i16>, month: i8, day: i8) -> Option<()> {
        self.year = year;
        self.month_and_day.replace((month, day)).is_none().then_some(())
    }

    fn set_time(&mut self, hour: i8, minute: i8, second: i8) -> Option<()> {
        self.time.replace(civil::Time::new(hour, minute, second, 0).ok()?).is_none().then_some(())
    }

    fn resolve(self, now: &ZonedDateTime, direction: Direction) -> Option<i64> {
        let time = self.time.unwrap_or(civil::Time::midnight());
        let date = match self.month_and_day {
            None if direction == Direction::Future && time <= now.time() => {
                now.date().tomorrow().ok()?
            }
            None => now.date(),
            Some((month, day)) => {
                let shift = match direction {
                    Direction::Future => {
                        i16::from((month, day, time) <= (now.month(), now.day(), now.time()))
                    }
                    Direction::Past => -i16::from(month > now.month()),
                };
                Date::new(self.year.unwrap_or(now.year() + shift), month, day).ok()?
            }
        };
        Some(now.time_zone().to_timestamp(date.to_datetime(time)).ok()?.as_second())
    }
}

/// Skips the `T` or dash that joins a date to a time.
fn after_date(rest: &str) -> &str {
    let joined = rest.strip_prefix(['t', '-']);
    joined.filter(|time| time.starts_with(|c: char| c.is_ascii_digit())).unwrap_or(rest)
}
