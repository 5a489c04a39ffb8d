//! Parses the value of `--cpu-bind`, such as `verbose,map_cpu:0,4*2`.

use muster_proto::v1::cpu_bind::Kind;
use muster_proto::v1::{CpuBind, CpuList};
use muster_slurm::limits::NODE_CPUS;
use muster_slurm::syntax::number;

/// The limit on the CPUs in all lists together.
const MOST_CPUS: usize = 1 << 16;

/// The error is the word that is not understood.
pub fn parse(text: &str) -> Result<CpuBind, &str> {
    let mut bind = CpuBind::default();
    let mut room = MOST_CPUS;
    for word in text.split(',') {
        let (name, first) =
            word.split_once([':', '=']).map_or((word, None), |(name, it)| (name, Some(it)));
        let (kind, entry) = match (name.to_ascii_lowercase().as_str(), first) {
            ("q" | "quiet", None) | ("v" | "verbose", None) => {
                bind.verbose = name.starts_with(['v', 'V']);
                continue;
            }
            ("no" | "none", None) => (Kind::None, None),
            ("thread" | "threads", None) => (Kind::Threads, None),
            ("core" | "cores", None) => (Kind::Cores, None),
            ("socket" | "sockets", None) => (Kind::Sockets, None),
            ("rank", None) => (Kind::Rank, None),
            ("map_cpu" | "mapcpu", Some(entry)) => (Kind::Map, Some(entry)),
            ("mask_cpu" | "maskcpu", Some(entry)) => (Kind::Mask, Some(entry)),
            _ if !bind.lists.is_empty() => (bind.kind(), Some(word)),
            _ => return Err(word),
        };
        if kind != bind.kind() {
            bind = CpuBind { kind: kind.into(), lists: Vec::new(), ..bind };
        }
        if let Some(entry) = entry {
            let (cpus, times) = repeated(kind, entry).ok_or(word)?;
            room = room.checked_sub(cpus.len().saturating_mul(times)).ok_or(word)?;
            bind.lists.extend(std::iter::repeat_n(CpuList { cpus }, times));
        }
    }
    Ok(bind)
}

/// Parses `ENTRY[*TIMES]`.
fn repeated(kind: Kind, text: &str) -> Option<(Vec<u32>, usize)> {
    let (entry, times) = text.split_once('*').unwrap_or((text, "1"));
    let hexadecimal = entry.strip_prefix("0x").or(entry.strip_prefix("0X"));
    let cpus = match (kind, hexadecimal) {
        (Kind::Map, Some(digits)) => vec![u32::from_str_radix(digits, 16).ok()?],
        (Kind::Map, None) => vec![number(entry)?],
        (_, digits) => mask(digits.unwrap_or(entry))?,
    };
    let times = number(times).filter(|&times| times > 0)?;
    cpus.last().is_some_and(|&last| last < NODE_CPUS).then_some((cpus, times))
}

fn mask(digits: &str) -> Option<Vec<u32>> {
    let mut cpus = Vec::new();
    for (digit, place) in digits.chars().rev().zip(0..) {
        let bits = digit.to_digit(16)?;
        cpus.extend((0..4).filter(|bit| bits >> bit & 1 == 1).map(|bit| place * 4 + bit));
    }
    Some(cpus)
}
