//! The values that rows give to `scontrol show job` and to other output.

use std::borrow::Cow;

use muster_proto::v1::JobSpec;

pub(super) struct DisplayKey {
    pub name: &'static str,
    pub value: fn(&JobSpec) -> DisplayValue,
}

/// A field of a specification, ready for a command to print.
#[derive(Debug, PartialEq, Eq)]
pub enum DisplayValue<'a> {
    /// The job did not ask for the option.
    Blank,
    /// The text need not be UTF-8. Empty text counts as blank.
    Text(Cow<'a, [u8]>),
    Number(i64),
    /// Milliseconds since 1970. The command chooses the format.
    Time(i64),
}

pub(super) fn text(text: &impl AsRef<[u8]>) -> DisplayValue<'_> {
    DisplayValue::Text(text.as_ref().into())
}

pub(super) fn formatted(text: Option<String>) -> DisplayValue<'static> {
    text.map_or(DisplayValue::Blank, |text| DisplayValue::Text(text.into_bytes().into()))
}

pub(super) fn number(number: Option<impl Into<i64>>) -> DisplayValue<'static> {
    number.map_or(DisplayValue::Blank, |number| DisplayValue::Number(number.into()))
}

pub(super) fn time(time_ms: Option<i64>) -> DisplayValue<'static> {
    time_ms.map_or(DisplayValue::Blank, DisplayValue::Time)
}
