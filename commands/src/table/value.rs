//! The value of a table cell. A value keeps its type until it is printed, so that it sorts by that
//! type.

use std::borrow::Cow;
use std::cmp::Ordering;

use muster_slurm::syntax::hostlist;

pub const BLANK: CellValue = CellValue::word("");
pub const NA: CellValue = CellValue::word("N/A");
pub const NULL: CellValue = CellValue::word("(null)");

/// One cell of a listing. Text sorts after every other kind, so `UNLIMITED` and `N/A` come last.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CellValue<'a> {
    Number(i128),
    /// A share of `u32::MAX`.
    Fraction(u32),
    /// Text that sorts by the number beside it.
    Ranked(u64, Cow<'a, str>),
    /// The id of a job or a step, which sorts by job, task and step.
    Id((u64, u32), Option<u32>, String),
    /// Milliseconds since 1970.
    Time(i64),
    /// Seconds, as `5:00`.
    Compact(u64),
    /// Seconds, as `00:05:00`.
    Padded(u64),
    Hosts(FoldedHostList),
    /// Text, which need not be UTF-8.
    Text(Cow<'a, [u8]>),
}

impl<'a> CellValue<'a> {
    pub const fn word(text: &'a str) -> Self {
        Self::Text(Cow::Borrowed(text.as_bytes()))
    }

    /// Folds the names into a host list.
    pub fn hosts(names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self::host_list(hostlist::fold(names))
    }

    pub(crate) fn host_list(list: String) -> Self {
        if list.is_empty() { BLANK } else { Self::Hosts(FoldedHostList(list)) }
    }

    /// Gives `absent` if the value is blank.
    pub fn or(self, absent: Self) -> Self {
        if self == BLANK { absent } else { self }
    }

    /// Gives text, names and numbers unescaped. Times and fractions give an empty string.
    pub fn plain(self) -> String {
        match self {
            Self::Number(number) => number.to_string(),
            Self::Ranked(_, text) => text.into(),
            Self::Id(.., text) | Self::Hosts(FoldedHostList(text)) => text,
            Self::Text(bytes) => String::from_utf8_lossy(&bytes).into(),
            Self::Fraction(_) | Self::Time(_) | Self::Compact(_) | Self::Padded(_) => String::new(),
        }
    }

    pub(super) fn into_owned(self) -> CellValue<'static> {
        match self {
            Self::Number(number) => CellValue::Number(number),
            Self::Fraction(share) => CellValue::Fraction(share),
            Self::Ranked(rank, text) => CellValue::Ranked(rank, text.into_owned().into()),
            Self::Id(rank, step, text) => CellValue::Id(rank, step, text),
            Self::Time(time_ms) => CellValue::Time(time_ms),
            Self::Compact(seconds) => CellValue::Compact(seconds),
            Self::Padded(seconds) => CellValue::Padded(seconds),
            Self::Hosts(hosts) => CellValue::Hosts(hosts),
            Self::Text(text) => text.into_owned().into(),
        }
    }

    /// Cuts a time to the second, so that times which print alike also sort and group alike.
    pub fn time(time_ms: i64) -> Self {
        Self::Time(time_ms.saturating_sub(time_ms.rem_euclid(1000)))
    }

    pub(crate) fn time_or(time_ms: Option<i64>, absent: &'a str) -> Self {
        time_ms.map_or(Self::word(absent), Self::time)
    }
}

/// A folded host list. It sorts by its first host, with `n2` before `n10`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FoldedHostList(pub(super) String);

impl Ord for FoldedHostList {
    fn cmp(&self, other: &Self) -> Ordering {
        fn parts(list: &str) -> impl Iterator<Item = (&str, usize, &str)> {
            let key = hostlist::natural_key(list);
            key.map(|(text, length, digits)| (text.trim_end_matches('['), length, digits))
        }
        parts(&self.0).cmp(parts(&other.0)).then_with(|| self.0.cmp(&other.0))
    }
}

impl PartialOrd for FoldedHostList {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<'a> From<&'a str> for CellValue<'a> {
    fn from(text: &'a str) -> Self {
        Self::word(text)
    }
}

impl<'a> From<&'a String> for CellValue<'a> {
    fn from(text: &'a String) -> Self {
        Self::word(text)
    }
}

impl<'a> From<&'a bytes::Bytes> for CellValue<'a> {
    fn from(text: &'a bytes::Bytes) -> Self {
        Self::Text(Cow::Borrowed(text))
    }
}

impl From<String> for CellValue<'_> {
    fn from(text: String) -> Self {
        text.into_bytes().into()
    }
}

impl From<Vec<u8>> for CellValue<'_> {
    fn from(text: Vec<u8>) -> Self {
        Self::Text(text.into())
    }
}

/// `None` is blank.
impl<'a, T: Into<CellValue<'a>>> From<Option<T>> for CellValue<'a> {
    fn from(value: Option<T>) -> Self {
        value.map_or(BLANK, Into::into)
    }
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl From<$number> for CellValue<'_> {
            fn from(number: $number) -> Self {
                Self::Number(number as i128)
            }
        }
    )*};
}

numbers!(bool, i32, u32, u64, usize);
