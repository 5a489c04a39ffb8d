//! Parses and prints times and positions in the log.

use jiff::Timestamp;
use jiff::tz::TimeZone;
use muster_proto::v1::Moment;
use muster_slurm::syntax::moment::Direction;
use muster_slurm::syntax::{moment, number};
use muster_slurm::units::Time;

/// Formats a time to the millisecond.
pub fn format(time_ms: i64, zone: &TimeZone) -> String {
    format!("{}.{:03}", moment::format(Time(time_ms), zone), time_ms.rem_euclid(1000))
}

/// Formats a time in RFC 3339, with the zone's offset, so that it means the same to any reader.
pub(crate) fn with_offset(time_ms: i64, zone: &TimeZone) -> String {
    match Timestamp::from_millisecond(time_ms) {
        Ok(time) => time.display_with_offset(zone.to_offset(time)).to_string(),
        Err(_) => "Unknown".into(),
    }
}

/// Formats the time of the restore or rebuild that began an epoch. The epoch is that second.
pub(crate) fn of_epoch(epoch: u64) -> String {
    with_offset(i64::try_from(epoch).unwrap_or(i64::MAX).saturating_mul(1000), &TimeZone::system())
}

/// Returns the first and the last millisecond of the period that `text` names. That is a second, in any
/// form that `sacct` takes, or a single millisecond.
fn span(text: &str) -> Result<(i64, i64), String> {
    let (second, millis) = match text.rsplit_once('.') {
        Some((second, digits)) if digits.len() == 3 && second.contains(':') => {
            (second, number::<i64>(digits))
        }
        _ => (text, None),
    };
    let first = match text.parse::<Timestamp>() {
        Ok(exact) if text.contains('.') => {
            return Ok((exact.as_millisecond(), exact.as_millisecond()));
        }
        Ok(exact) => exact.as_millisecond(),
        Err(_) => {
            let now = Timestamp::now().to_zoned_datetime(TimeZone::system());
            let parsed =
                moment::parse(if millis.is_some() { second } else { text }, &now, Direction::Past);
            parsed.map_err(|expected| expected.to_string())?.0
        }
    };
    Ok(millis.map_or((first, first + 999), |millis| (first + millis, first + millis)))
}

pub(crate) fn since(text: &str) -> Result<i64, String> {
    Ok(span(text)?.0)
}

pub(crate) fn until(text: &str) -> Result<i64, String> {
    Ok(span(text)?.1)
}

pub(crate) fn index(text: &str) -> Result<u64, String> {
    number(text.strip_prefix('#').unwrap_or(text)).ok_or("expected an index such as 120".into())
}

/// Parses a time, `#INDEX`, `#INDEX@MILLISECONDS` or `end`.
pub fn moment(text: &str) -> Result<Moment, String> {
    let Some(rest) = text.strip_prefix('#') else {
        let time_ms = (text != "end").then(|| until(text)).transpose();
        return Ok(Moment {
            index: None,
            time_ms: time_ms.map_err(|it| it + ", or '#INDEX' or end")?,
        });
    };
    let (at, clock) = rest.split_once('@').map_or((rest, None), |(at, clock)| (at, Some(clock)));
    let clock = clock.map(|digits| {
        number(digits)
            .filter(|time_ms| Timestamp::from_millisecond(*time_ms).is_ok())
            .ok_or("expected milliseconds since 1970 after @")
    });
    Ok(Moment { index: Some(index(at)?), time_ms: clock.transpose()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_printed_time_names_its_own_millisecond_and_a_second_names_all_of_its_own() {
        let time = 1_800_000_000_042;
        let printed = format(1_800_000_000_042, &TimeZone::system());
        assert_eq!(span(&printed), Ok((time, time)));
        assert_eq!(span(&printed[..19]), Ok((time - 42, time + 957)));
        assert_eq!(span("2027-01-15T08:00:00.042Z"), Ok((time, time)));
        assert_eq!(span("2027-01-15T09:00:00+01:00"), Ok((time - 42, time + 957)));
    }

    #[test]
    fn a_moment_is_an_index_a_time_or_the_end() {
        assert_eq!(moment("#12"), Ok(Moment { index: Some(12), time_ms: None }));
        assert_eq!(moment("#12@34"), Ok(Moment { index: Some(12), time_ms: Some(34) }));
        assert_eq!(moment("end"), Ok(Moment::default()));
        for text in ["", "#", "#-1", "#1@", "#1@99999999999999999", "12", "10:00.12x"] {
            assert!(moment(text).is_err(), "{text}");
        }
    }
}
