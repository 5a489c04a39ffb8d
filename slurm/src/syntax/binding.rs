//! `--cpu-bind`, `--mem-bind` and `--gpu-bind`, such as `verbose,map_cpu:0,4*2`.
//!
//! Each parser's error is the word that it does not understand.

use muster_proto::v1::cpu_bind::Kind;
use muster_proto::v1::{CpuBind, CpuList};

use super::{look_up, number};
use crate::limits::NODE_CPUS;

/// The limit on the numbers in all lists of one option together.
const MOST_NUMBERS: usize = 1 << 16;

/// The kinds of `--cpu-bind`. The first name of each is the one in `SLURM_CPU_BIND`.
const CPU_KINDS: [(&str, Kind); 20] = [
    ("none", Kind::None),
    ("no", Kind::None),
    ("threads", Kind::Threads),
    ("thread", Kind::Threads),
    ("cores", Kind::Cores),
    ("core", Kind::Cores),
    ("sockets", Kind::Sockets),
    ("socket", Kind::Sockets),
    ("ldoms", Kind::Ldoms),
    ("ldom", Kind::Ldoms),
    ("rank", Kind::Rank),
    ("rank_ldom", Kind::RankLdom),
    ("map_cpu:", Kind::Map),
    ("mapcpu:", Kind::Map),
    ("mask_cpu:", Kind::Mask),
    ("maskcpu:", Kind::Mask),
    ("map_ldom:", Kind::MapLdom),
    ("mapldom:", Kind::MapLdom),
    ("mask_ldom:", Kind::MaskLdom),
    ("maskldom:", Kind::MaskLdom),
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MemoryKind {
    #[default]
    None,
    /// The NUMA nodes of the task's CPUs.
    Local,
    /// A node's Nth task has its Nth NUMA node.
    Rank,
    Map,
    Mask,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum GpuKind {
    #[default]
    None,
    Closest,
    /// The list's one number is the tasks for each GPU.
    Single,
    /// The list's one number is the GPUs for each task.
    PerTask,
    Map,
    Mask,
}

/// A parsed option. A node's Nth task has the Nth of `lists`, which start over if they run out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Binding<K> {
    pub kind: Option<K>,
    pub lists: Vec<Vec<u32>>,
    pub verbose: bool,
    /// `prefer`, of `--mem-bind`.
    pub is_preference: bool,
}

impl<K> Binding<K> {
    pub fn list_of(&self, task: usize) -> &[u32] {
        self.lists.get(task % self.lists.len().max(1)).map_or(&[], Vec::as_slice)
    }
}

pub fn parse_cpus(text: &str) -> Result<CpuBind, &str> {
    let Binding { kind, lists, verbose, .. } = parse(text, &CPU_KINDS, &[])?;
    Ok(CpuBind {
        kind: kind.unwrap_or(Kind::None).into(),
        lists: lists.into_iter().map(|cpus| CpuList { cpus }).collect(),
        verbose,
        is_default: kind.is_none(),
    })
}

pub fn cpu_kind_name(kind: Kind) -> &'static str {
    CPU_KINDS.iter().find(|(_, known)| *known == kind).map_or("", |(name, _)| name)
}

/// A kind that `CpuBind` and `TaskPluginParam` can name.
pub fn default_cpu_kind(word: &str) -> Option<Kind> {
    let plain = [Kind::None, Kind::Threads, Kind::Cores, Kind::Sockets, Kind::Ldoms];
    look_up(&CPU_KINDS, word).filter(|kind| plain.contains(kind))
}

/// `sort` and `nosort` are for hardware that Linux no longer supports, and do nothing without it.
pub fn parse_memory(text: &str) -> Result<Binding<MemoryKind>, &str> {
    let kinds = [
        ("none", MemoryKind::None),
        ("no", MemoryKind::None),
        ("local", MemoryKind::Local),
        ("rank", MemoryKind::Rank),
        ("map_mem:", MemoryKind::Map),
        ("mapmem:", MemoryKind::Map),
        ("mask_mem:", MemoryKind::Mask),
        ("maskmem:", MemoryKind::Mask),
    ];
    parse(text, &kinds, &["p", "prefer", "sort", "nosort"])
}

pub fn parse_gpus(text: &str) -> Result<Binding<GpuKind>, &str> {
    let kinds = [
        ("none", GpuKind::None),
        ("closest", GpuKind::Closest),
        ("single:", GpuKind::Single),
        ("per_task:", GpuKind::PerTask),
        ("map:", GpuKind::Map),
        ("map_gpu:", GpuKind::Map),
        ("mask:", GpuKind::Mask),
        ("mask_gpu:", GpuKind::Mask),
    ];
    let binding = parse(text, &kinds, &[])?;
    let is_counted = matches!(binding.kind, Some(GpuKind::Single | GpuKind::PerTask));
    if is_counted && (binding.lists.len() > 1 || binding.list_of(0) == [0]) {
        return Err(text);
    }
    Ok(binding)
}

/// A name in `kinds` that ends with a colon takes a list, which is of masks if the name says so.
fn parse<'a, K: Copy>(
    text: &'a str,
    kinds: &[(&str, K)],
    switches: &[&str],
) -> Result<Binding<K>, &'a str> {
    let mut binding =
        Binding { kind: None, lists: Vec::new(), verbose: false, is_preference: false };
    let mut room = MOST_NUMBERS;
    let mut is_mask = false;
    for word in text.split(',').filter(|word| !word.is_empty()) {
        let (name, first) = match word.split_once([':', '=']) {
            Some((name, first)) => (format!("{}:", name.to_ascii_lowercase()), Some(first)),
            None => (word.to_ascii_lowercase(), None),
        };
        let entry = match look_up(kinds, &name) {
            Some(kind) => {
                binding = Binding { kind: Some(kind), lists: Vec::new(), ..binding };
                is_mask = name.starts_with("mask");
                first
            }
            None if ["q", "quiet", "v", "verbose"].contains(&&*name) => {
                binding.verbose = name.starts_with('v');
                None
            }
            None if switches.contains(&&*name) => {
                binding.is_preference |= name.starts_with('p');
                None
            }
            None if binding.lists.is_empty() => return Err(word),
            None => Some(word),
        };
        if let Some(entry) = entry {
            let (numbers, times) = repeated(entry, is_mask).ok_or(word)?;
            room = room.checked_sub(numbers.len().saturating_mul(times)).ok_or(word)?;
            binding.lists.extend(std::iter::repeat_n(numbers, times));
        }
    }
    Ok(binding)
}

/// Parses `ENTRY[*TIMES]`.
fn repeated(text: &str, is_mask: bool) -> Option<(Vec<u32>, usize)> {
    let (entry, times) = text.split_once('*').unwrap_or((text, "1"));
    let numbers = match (is_mask, super::without_prefix(entry, "0x")) {
        (false, Some(digits)) => vec![u32::from_str_radix(digits, 16).ok()?],
        (false, None) => vec![number(entry)?],
        (true, digits) => parse_mask(digits.unwrap_or(entry))?,
    };
    let times = number(times).filter(|&times| times > 0)?;
    numbers.last().is_some_and(|&last| last < NODE_CPUS).then_some((numbers, times))
}

fn parse_mask(digits: &str) -> Option<Vec<u32>> {
    let mut numbers = Vec::new();
    for (digit, place) in digits.chars().rev().zip(0..) {
        let bits = digit.to_digit(16)?;
        numbers.extend((0..4).filter(|bit| bits >> bit & 1 == 1).map(|bit| place * 4 + bit));
    }
    Some(numbers)
}

/// Formats numbers as a hexadecimal mask, leaving out any beyond the most CPUs that a node may have.
pub fn mask(numbers: impl IntoIterator<Item = u32>) -> String {
    let mut digits = vec![0_u8];
    for number in numbers.into_iter().filter(|&number| number < NODE_CPUS) {
        digits.resize(digits.len().max(number as usize / 4 + 1), 0);
        digits[number as usize / 4] |= 1 << (number % 4);
    }
    format!("0x{}", String::from_iter(digits.iter().rev().map(|digit| format!("{digit:x}"))))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn lists_take_repeats() {
        let read = |text| {
            let bind = parse_cpus(text).unwrap();
            (bind.kind(), bind.verbose, Vec::from_iter(bind.lists.into_iter().map(|it| it.cpus)))
        };
        assert_eq!(read("q"), (Kind::None, false, vec![]));
        assert_eq!(read("map_cpu:0x10,4*2,v"), (Kind::Map, true, vec![vec![16], vec![4], vec![4]]));
        assert_eq!(read("mask_ldom:0x3,c"), (Kind::MaskLdom, false, vec![vec![0, 1], vec![2, 3]]));
        for bad in ["boards", "mask_cpu:0", "map_cpu:1*99999999999", "map_cpu:99999", "cores:1"] {
            assert_eq!(parse_cpus(bad), Err(bad));
        }
    }

    #[test]
    fn only_a_named_kind_replaces_the_default() {
        assert!(parse_cpus("verbose").unwrap().is_default);
        assert!(!parse_cpus("verbose,none").unwrap().is_default);
    }

    #[test]
    fn memory_and_gpus_have_kinds_of_their_own() {
        let memory = parse_memory("prefer,map_mem:1,0").unwrap();
        assert_eq!((memory.kind, memory.is_preference), (Some(MemoryKind::Map), true));
        assert_eq!([memory.list_of(0), memory.list_of(1), memory.list_of(2)], [[1], [0], [1]]);
        assert_eq!(parse_gpus("verbose,single:2").unwrap().list_of(0), [2]);
        for bad in ["single:0", "single", "per_task:1,2", "local"] {
            assert!(parse_gpus(bad).is_err(), "{bad}");
        }
    }

    proptest! {
        #![proptest_config(crate::syntax::tests::seeded())]

        #[test]
        fn any_binding_is_bounded(text in "(map_cpu:|mask_cpu:|0x|[0-9f]{1,6}|[*,]|cores|.){0,12}") {
            prop_assert!(parse_cpus(&text).map_or(0, |bind| bind.lists.len()) <= MOST_NUMBERS);
        }
    }
}
