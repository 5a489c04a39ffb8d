//! Generic resources such as `gpu:2080ti:2`, as jobs ask for them and as nodes declare them.

use muster_proto::v1::{Counted, GpuGroup, GpuRequest};

use super::{ExpectedSyntax, look_up, number, split_digits};
use crate::limits::COUNTED_KINDS;

pub const GPU: &str = "gpu";
/// A part of a GPU.
pub const SHARD: &str = "shard";
const FORMS: ExpectedSyntax = ExpectedSyntax("NAME[:TYPE][:COUNT]");
const MULTIPLES: [(&str, u64); 5] =
    [("", 1), ("K", 1 << 10), ("M", 1 << 20), ("G", 1 << 30), ("T", 1 << 40)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gres<'a> {
    pub name: &'a str,
    /// The GRES type, which is empty if none was given.
    pub model: &'a str,
    pub count: u64,
    /// Whether the node marks the resource `no_consume`.
    pub is_shared: bool,
}

/// Parses `--gres` or a node's `Gres`. `none` gives an empty list.
pub fn parse(list: &str) -> Result<Vec<Gres<'_>>, ExpectedSyntax> {
    if list.is_empty() || list.eq_ignore_ascii_case("none") {
        return Ok(Vec::new());
    }
    list.split(',').map(|entry| parse_entry(entry).ok_or(FORMS)).collect()
}

fn parse_entry(entry: &str) -> Option<Gres<'_>> {
    let entry = entry.strip_prefix("gres:").or(entry.strip_prefix("gres/")).unwrap_or(entry);
    let (entry, shared_count) =
        entry.split_once(":no_consume").map_or((entry, None), |(head, count)| (head, Some(count)));
    let (name, amount) = entry.split_once(':').unwrap_or((entry, "1"));
    let (model, mut count) = parse_amount(amount)?;
    if let Some(text) = shared_count.filter(|text| !text.is_empty()) {
        count = parse_count(text.strip_prefix(':')?)?;
    }
    let name = if name.eq_ignore_ascii_case(GPU) { GPU } else { name };
    is_word(name).then_some(Gres { name, model, count, is_shared: shared_count.is_some() })
}

/// Parses `--gpus` and the `--gpus-per-*` options: a list of `[TYPE:]COUNT`.
pub fn parse_gpus(list: &str) -> Result<Vec<Gres<'_>>, ExpectedSyntax> {
    let entry = |entry| {
        parse_amount(entry).map(|(model, count)| Gres { name: GPU, model, count, is_shared: false })
    };
    list.split(',').map(entry).collect::<Option<_>>().ok_or(ExpectedSyntax("[TYPE:]COUNT"))
}

fn parse_amount(text: &str) -> Option<(&str, u64)> {
    match text.rsplit_once(':') {
        Some((model, count)) => Some((model, parse_count(count)?)).filter(|_| is_word(model)),
        None if text.bytes().all(|byte| byte.is_ascii_digit()) => Some(("", number(text)?)),
        None => parse_count(text).map(|count| ("", count)).or(is_word(text).then_some((text, 1))),
    }
}

fn parse_count(text: &str) -> Option<u64> {
    let (digits, multiple) = split_digits(text);
    number::<u64>(digits)?.checked_mul(look_up(&MULTIPLES, multiple)?)
}

fn is_word(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-.+".contains(c))
}

fn format_gpus(model: &str, count: u32) -> String {
    if model.is_empty() { format!("{GPU}:{count}") } else { format!("{GPU}:{model}:{count}") }
}

/// Formats a request as in `TresPerNode`, such as `gres/gpu:2080ti:2`.
pub fn format_request(request: &GpuRequest) -> String {
    format!("gres/{}", format_gpus(&request.model, request.count))
}

/// Formats a node's GPUs, such as `gpu:2080ti:2,gpu:v100:1`. The text is empty if the node has
/// none.
pub fn format_node(groups: &[GpuGroup]) -> String {
    groups.iter().map(|group| format_gpus(&group.model, group.count)).collect::<Vec<_>>().join(",")
}

impl From<Gres<'_>> for Counted {
    fn from(Gres { name, model, count, .. }: Gres) -> Self {
        Self { name: name.into(), model: model.into(), count }
    }
}

/// Parses `--licenses` or `Licenses`: a list of `NAME[:COUNT]`. The counts of a repeated name are
/// added up.
pub fn parse_licenses(list: &str) -> Result<Vec<Counted>, ExpectedSyntax> {
    let mut licenses: Vec<Counted> = Vec::new();
    for entry in list.split([',', ';']).filter(|entry| !entry.is_empty()) {
        let (name, count) = entry.split_once([':', '*', '=']).unwrap_or((entry, "1"));
        let is_name = name.splitn(2, '@').all(is_word) && licenses.len() < COUNTED_KINDS;
        let count = number::<u32>(count).filter(|_| is_name).map(u64::from);
        let count = count.ok_or(ExpectedSyntax("up to 256 of NAME[:COUNT]"))?;
        match licenses.iter_mut().find(|license| license.name == name) {
            Some(license) => license.count += count,
            None => licenses.push(Counted { name: name.into(), model: String::new(), count }),
        }
    }
    Ok(licenses)
}

/// Formats a resource or a licence, such as `fpga:xilinx:2` or `matlab:10`.
pub fn format_counted(Counted { name, model, count }: &Counted) -> String {
    if model.is_empty() { format!("{name}:{count}") } else { format!("{name}:{model}:{count}") }
}
