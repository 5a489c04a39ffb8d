//! What a cell holds. A value keeps its type until it is printed, so that it sorts as it should.

use std::borrow::Cow;
use std::cmp::Ordering;

use muster_slurm::syntax::hostlist;

pub const BLANK: Value = Value::word("");
pub const NA: Value = Value::word("N/A");
pub const NULL: Value = Value::word("(null)");

/// Words come after every other kind, so `UNLIMITED` and `N/A` sort last.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Value<'a> {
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
    Hosts(Hosts),
    /// Need not be UTF-8.
    Text(Cow<'a, [u8]>),
}

impl<'a> Value<'a> {
    pub const fn word(text: &'a str) -> Self {
        Self::Text(Cow::Borrowed(text.as_bytes()))
    }

    /// Folds the names into a host list.
    pub fn hosts(names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self::host_list(hostlist::fold(names))
    }

    pub fn host_list(list: String) -> Self {
        if list.is_empty() { BLANK } else { Self::Hosts(Hosts(list)) }
    }

    /// `absent` in place of empty text.
    pub fn or(self, absent: Self) -> Self {
        if self == BLANK { absent } else { self }
    }

    /// For words, names and numbers: as they are, with nothing escaped. Others are empty.
    pub fn plain(self) -> String {
        match self {
            Self::Number(number) => number.to_string(),
            Self::Ranked(_, text) => text.into(),
            Self::Id(.., text) | Self::Hosts(Hosts(text)) => text,
            Self::Text(bytes) => String::from_utf8_lossy(&bytes).into(),
            Self::Fraction(_) | Self::Time(_) | Self::Compact(_) | Self::Padded(_) => String::new(),
        }
    }

    /// To the second, so that times which print alike also sort and group alike.
    pub fn time(time_ms: i64) -> Self {
        Self::Time(time_ms.saturating_sub(time_ms.rem_euclid(1000)))
    }

    pub fn time_or(time_ms: Option<i64>, absent: &'a str) -> Self {
        time_ms.map_or(Self::word(absent), Self::time)
    }
}

/// A folded host list. It sorts by its first host, with `n2` before `n10`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hosts(pub(super) String);

impl Ord for Hosts {
    fn cmp(&self, other: &Self) -> Ordering {
        fn parts(list: &str) -> impl Iterator<Item = (&str, usize, &str)> {
            let key = hostlist::natural_key(list);
            key.map(|(text, length, digits)| (text.trim_end_matches('['), length, digits))
        }
        parts(&self.0).cmp(parts(&other.0)).then_with(|| self.0.cmp(&other.0))
    }
}

impl PartialOrd for Hosts {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<'a> From<&'a str> for Value<'a> {
    fn from(text: &'a str) -> Self {
        Self::word(text)
    }
}

impl<'a> From<&'a String> for Value<'a> {
    fn from(text: &'a String) -> Self {
        Self::word(text)
    }
}

impl<'a> From<&'a bytes::Bytes> for Value<'a> {
    fn from(text: &'a bytes::Bytes) -> Self {
        Self::Text(Cow::Borrowed(text))
    }
}

impl From<String> for Value<'_> {
    fn from(text: String) -> Self {
        text.into_bytes().into()
    }
}

impl From<Vec<u8>> for Value<'_> {
    fn from(text: Vec<u8>) -> Self {
        Self::Text(text.into())
    }
}

/// `None` is blank.
impl<'a, T: Into<Value<'a>>> From<Option<T>> for Value<'a> {
    fn from(value: Option<T>) -> Self {
        value.map_or(BLANK, Into::into)
    }
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl From<$number> for Value<'_> {
            fn from(number: $number) -> Self {
                Self::Number(number as i128)
            }
        }
    )*};
}

numbers!(bool, i32, u32, u64, usize);
