//! How values are written: the time zone, `SLURM_TIME_FORMAT`, and the units of memory.

use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};
use muster_slurm::syntax::{moment, size};
use muster_slurm::units::{Mib, Time};

/// The longest `strftime` pattern that is accepted, in bytes.
const LONGEST_PATTERN: usize = 256;

#[derive(Clone, Debug)]
pub struct TimeStyle {
    pub zone: TimeZone,
    times: TimeFormat,
}

#[derive(Clone, Debug)]
enum TimeFormat {
    Standard,
    Relative,
    Pattern(String),
}

impl TimeStyle {
    pub fn new(zone: TimeZone) -> Self {
        Self { zone, times: TimeFormat::Standard }
    }

    /// Applies a value of `SLURM_TIME_FORMAT`. Returns whether the value is valid.
    pub(crate) fn set_time_format(&mut self, format: &str) -> bool {
        self.times = match format {
            "" | "standard" => TimeFormat::Standard,
            "relative" => TimeFormat::Relative,
            _ if format.contains('%') && format.len() <= LONGEST_PATTERN => {
                TimeFormat::Pattern(format.into())
            }
            _ => return false,
        };
        true
    }

    pub fn time(&self, time_ms: i64, now_ms: i64) -> String {
        let written = match &self.times {
            TimeFormat::Standard => None,
            TimeFormat::Relative => self.relative(time_ms, now_ms),
            TimeFormat::Pattern(pattern) => self.strftime(time_ms, pattern),
        };
        written.unwrap_or_else(|| moment::format(Time(time_ms), &self.zone))
    }

    /// Writes a time as C's `ctime` does.
    pub(crate) fn date(&self, time_ms: i64) -> String {
        self.strftime(time_ms, "%c").unwrap_or_default()
    }

    fn relative(&self, time_ms: i64, now_ms: i64) -> Option<String> {
        let days = (self.zoned(time_ms)?.date() - self.zoned(now_ms)?.date()).get_days();
        let pattern = match days {
            -1 => "Ystday %H:%M",
            0 => "%H:%M:%S",
            1 => "Tomorr %H:%M",
            2..=6 => "%a %H:%M",
            -365..=365 => "%-d %b %H:%M",
            _ => "%-d %b %Y",
        };
        self.strftime(time_ms, pattern)
    }

    fn strftime(&self, time_ms: i64, pattern: &str) -> Option<String> {
        let config = Config::new().custom(PosixCustom::new()).lenient(true);
        BrokenDownTime::from(&self.zoned(time_ms)?).to_string_with_config(&config, pattern).ok()
    }

    fn zoned(&self, time_ms: i64) -> Option<ZonedDateTime> {
        Some(Timestamp::from_millisecond(time_ms).ok()?.to_zoned_datetime(self.zone.clone()))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MemoryUnits {
    /// The largest unit that shows the amount exactly.
    #[default]
    Fitting,
    /// The unit in which the amount is stored.
    Original,
    /// One unit for all amounts: its letter, and the power of two that it stands for.
    Fixed(char, u32),
}

impl MemoryUnits {
    pub(crate) fn fixed(letter: char) -> Option<Self> {
        let letter = letter.to_ascii_uppercase();
        let (_, power) = "KMGTP".chars().zip(1..).find(|&(known, _)| known == letter)?;
        Some(Self::Fixed(letter, 10 * power))
    }

    pub fn mebibytes(self, count: u64) -> String {
        match self {
            Self::Original if count > 0 => format!("{count}M"),
            _ => self.bytes(count.saturating_mul(1 << 20)),
        }
    }

    pub fn bytes(self, count: u64) -> String {
        match self {
            _ if count == 0 => "0".into(),
            Self::Original => count.to_string(),
            Self::Fitting if count.is_multiple_of(1 << 20) => size::format(Mib(count >> 20)),
            Self::Fitting => format!("{}K", count.div_ceil(1024)),
            Self::Fixed(letter, power) if count.is_multiple_of(1 << power) => {
                format!("{}{letter}", count >> power)
            }
            Self::Fixed(letter, power) => {
                format!("{:.2}{letter}", count as f64 / (1u64 << power) as f64)
            }
        }
    }
}
