//! Parsers for the values of `scontrol update`'s keys. Each returns `None` for a bad value.

use std::os::unix::ffi::OsStringExt;

use bytes::Bytes;
use muster_proto::v1::job_change::{CountedList, Gres, MailTypes, NodeRange};
use muster_proto::v1::{Memory, memory};

use super::parse;
use super::value::OptionInput;
use crate::syntax::{self, mail, size};

pub fn text(value: OptionInput) -> Option<String> {
    Some(value.text().into())
}

pub fn path(value: OptionInput) -> Option<Bytes> {
    Some(Bytes::copy_from_slice(value.bytes()))
}

pub fn absolute_path(value: OptionInput) -> Option<Bytes> {
    let path = (value.environment.absolute)(value.os().as_ref()).ok()?;
    Some(path.into_os_string().into_vec().into())
}

pub fn number(value: OptionInput) -> Option<u32> {
    syntax::number(&value.text())
}

/// Any number but 0 is true.
pub fn switch(value: OptionInput) -> Option<bool> {
    number(value).map(|number| number > 0)
}

/// An empty value gives 0, which clears the time.
pub fn time(value: OptionInput) -> Option<i64> {
    if value.bytes().is_empty() { Some(0) } else { parse::future_time(value).ok() }
}

pub fn mebibytes(value: OptionInput) -> Option<u64> {
    Some(size::parse(&value.text()).ok()?.0)
}

pub fn memory(value: OptionInput, per: memory::Per) -> Option<Memory> {
    Some(Memory { mib: mebibytes(value)?, per: per.into() })
}

pub fn gres(value: OptionInput) -> Option<Gres> {
    parse::gres(value).ok()
}

pub fn licenses(value: OptionInput) -> Option<CountedList> {
    Some(CountedList { counted: parse::licenses(value).ok()? })
}

pub fn mail_types(value: OptionInput) -> Option<MailTypes> {
    let types = mail::parse(&value.text()).ok()?.into_iter().map(i32::from).collect();
    Some(MailTypes { types })
}

pub fn nice(value: OptionInput) -> Option<i32> {
    parse::nice(value).ok()
}

pub fn nodes(value: OptionInput) -> Option<NodeRange> {
    let text = value.text();
    let (min, max) = text.split_once('-').unwrap_or((&text, &text));
    let min = syntax::number(min)?;
    let max = syntax::number(max)?;
    (min <= max).then_some(NodeRange { min, max: Some(max).filter(|&max| max > 0) })
}

/// Reads `OverSubscribe`, and returns whether the job is exclusive.
pub fn exclusive(value: OptionInput) -> Option<bool> {
    match value.text().to_ascii_lowercase().as_str() {
        "y" | "ye" | "yes" | "ok" | "1" => Some(false),
        "n" | "no" | "0" => Some(true),
        _ => None,
    }
}

pub fn minutes(value: OptionInput) -> Option<u32> {
    Some(syntax::duration::parse_limit(&value.text()).ok()?.0)
}
