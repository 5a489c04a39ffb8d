//! Every field of `sinfo`. A field's kind says whether it splits nodes into rows.

use muster_proto::v1::PartitionConfig;
use muster_proto::v1::partition_config::State;
use muster_slurm::config::{node_addr, node_hostname};
use muster_slurm::units::Minutes;

use crate::table::{CellValue, FormatField, NA, NULL};
use crate::views::node::{DisplayedNode, NodeDisplayState, cpu_counts, hundredths, node_counts};

pub enum SinfoGetter {
    /// A value of the partition. Partitions with different values get separate rows.
    Partition(for<'a> fn(&'a PartitionConfig) -> CellValue<'a>),
    /// A value of the node. Nodes with different values get separate rows. The text is shown in a
    /// row without nodes.
    Node(for<'a> fn(&DisplayedNode<'a>) -> CellValue<'a>, &'static str),
    /// A number, of which a row shows the least and the most among its nodes. Only `--exact` splits
    /// rows by it.
    Amount(fn(&DisplayedNode) -> Option<u64>, fn(u64, u64) -> String),
    /// A summary of the row's nodes. Only `--exact` splits rows by it.
    Summary(for<'a> fn(&[DisplayedNode<'a>]) -> CellValue<'a>),
    /// A count or a list of the row's nodes, which never splits them.
    Total(for<'a> fn(&[DisplayedNode<'a>]) -> CellValue<'a>),
}

use SinfoGetter::{Amount, Partition, Summary, Total};

const fn field(
    letter: char,
    names: &'static str,
    heading: &'static str,
    get: SinfoGetter,
) -> FormatField<SinfoGetter> {
    FormatField { letter: Some(letter), names, heading, get }
}

const fn named(
    names: &'static str,
    heading: &'static str,
    get: SinfoGetter,
) -> FormatField<SinfoGetter> {
    FormatField { letter: None, names, heading, get }
}

#[rustfmt::skip]
pub static FIELDS: &[FormatField<SinfoGetter>] = &[
    field('a', "Available", "AVAIL", Partition(availability)),
    field('b', "features_act", "ACTIVE_FEATURES", SinfoGetter::Node(|n| n.active_features(), "(null)")),
    field('c', "CPUs", "CPUS", Amount(|n| Some(n.config.cpus.into()), at_least)),
    field('d', "Disk", "TMP_DISK", Amount(|n| Some(n.config.tmp_disk_mib), at_least)),
    field('e', "FreeMem", "FREE_MEM", Amount(|n| n.free_memory_mib(), between)),
    field('f', "Features", "AVAIL_FEATURES", SinfoGetter::Node(|n| n.features(), "(null)")),
    field('g', "Groups", "GROUPS", Partition(|p| CellValue::from(p.allow_groups.join(",")).or("all".into()))),
    field('h', "OverSubscribe", "OVERSUBSCRIBE", Partition(over_subscribe)),
    field('i', "Reservation", "RESERVATION", SinfoGetter::Node(|n| (&n.view.reservation).into(), "")),
    field('l', "Time", "TIMELIMIT", Partition(|p| limit(p.max_time_minutes))),
    field('m', "Memory", "MEMORY", Amount(|n| Some(n.config.memory_mib), at_least)),
    field('n', "NodeHost", "HOSTNAMES", SinfoGetter::Node(|n| CellValue::hosts([node_hostname(n.config)]), "")),
    field('o', "NodeAddr", "NODE_ADDR", SinfoGetter::Node(|n| CellValue::hosts([node_addr(n.config)]), "")),
    field('p', "PriorityTier Priority", "PRIO_TIER", Partition(|p| p.priority_tier.into())),
    field('r', "Root", "ROOT", Partition(|p| if p.root_only { "yes" } else { "no" }.into())),
    field('s', "Size", "JOB_SIZE", Partition(job_size)),
    field('t', "StateCompact", "STATE", SinfoGetter::Node(|n| state(n, n.display_state().names()[0]), "n/a")),
    field('u', "User", "USER", SinfoGetter::Node(|n| n.outage_by().unwrap_or("Unknown").into(), "Unknown")),
    field('v', "Version", "VERSION", SinfoGetter::Node(|n| n.version(), "N/A")),
    field('w', "Weight", "WEIGHT", Amount(|n| Some(n.config.weight.into()), at_least)),
    field('z', "SocketCoreThread", "S:C:T", Summary(geometry)),
    field('A', "NodeAI", "NODES(A/I)", Total(|nodes| slashed(&node_counts(nodes)[..2]))),
    field('B', "MaxCPUsPerNode", "MAX_CPUS_PER_NODE", Partition(|p| CellValue::from(p.max_cpus_per_node).or("UNLIMITED".into()))),
    field('C', "CPUsState", "CPUS(A/I/O/T)", Total(|nodes| slashed(&cpu_counts(nodes)))),
    field('D', "Nodes", "NODES", Total(|nodes| nodes.len().into())),
    field('E', "Reason", "REASON", SinfoGetter::Node(|n| n.explained_outage().map_or("none", |o| &o.reason).into(), "none")),
    field('F', "NodeAIOT", "NODES(A/I/O/T)", Total(|nodes| slashed(&node_counts(nodes)))),
    field('G', "Gres", "GRES", SinfoGetter::Node(|n| n.gres(), "(null)")),
    field('H', "TimeStamp", "TIMESTAMP", SinfoGetter::Node(outage_time, "Unknown")),
    field('I', "PriorityJobFactor", "PRIO_JOB_FACTOR", Partition(|p| p.priority_factor.into())),
    field('L', "DefaultTime", "DEFAULTTIME", Partition(|p| p.default_time_minutes.map_or("n/a".into(), limit))),
    field('M', "PreemptMode", "PREEMPT_MODE", Partition(|p| crate::views::partition::preempt_mode(p).into())),
    field('N', "NodeList", "NODELIST", Total(|nodes| CellValue::hosts(nodes.iter().map(|n| &n.config.name)))),
    field('O', "CPUsLoad", "CPU_LOAD", Amount(|n| n.load(), loads)),
    field('P', "Partition", "PARTITION", Partition(|p| marked_name(p).into())),
    field('R', "PartitionName", "PARTITION", Partition(|p| (&p.name).into())),
    field('S', "AllocNodes", "ALLOCNODES", Partition(|p| CellValue::from(&p.submit_hosts).or("all".into()))),
    field('T', "StateLong", "STATE", SinfoGetter::Node(|n| state(n, n.display_state().names()[1]), "n/a")),
    field('U', "UserLong", "USER", SinfoGetter::Node(user_with_id, "Unknown")),
    field('V', "Cluster", "CLUSTER", Total(|_| NA)),
    field('X', "Sockets", "SOCKETS", Amount(|n| Some(n.geometry()[0].into()), at_least)),
    field('Y', "Cores", "CORES", Amount(|n| Some(n.geometry()[1].into()), at_least)),
    field('Z', "Threads", "THREADS", Amount(|n| Some(n.geometry()[2].into()), at_least)),
    named("AllocMem", "ALLOCMEM", SinfoGetter::Node(|n| n.view.allocated_memory_mib.into(), "0")),
    named("Comment", "COMMENT", SinfoGetter::Node(|n| CellValue::from(&n.view.comment).or(NULL), "(null)")),
    named("Extra", "EXTRA", SinfoGetter::Node(|n| CellValue::from(&n.view.extra).or(NULL), "(null)")),
    named("GresUsed", "GRES_USED", SinfoGetter::Node(|n| n.gres_used(), "(null)")),
    named("Port", "PORT", SinfoGetter::Node(|n| u32::from(n.port()).into(), "0")),
    named("StateComplete", "STATECOMPLETE", SinfoGetter::Node(|n| n.complete_state().into(), "n/a")),
];

impl SinfoGetter {
    pub fn value<'a>(
        &self,
        partition: &'a PartitionConfig,
        nodes: &[DisplayedNode<'a>],
    ) -> CellValue<'a> {
        match self {
            Partition(get) => get(partition),
            Self::Node(get, empty) => nodes.first().map_or(CellValue::word(empty), get),
            Amount(..) if nodes.is_empty() => CellValue::Ranked(0, "0".into()),
            Amount(get, write) => match extremes(nodes.iter().filter_map(get)) {
                Some((least, most)) => CellValue::Ranked(least, write(least, most).into()),
                None => NA,
            },
            Summary(get) | Total(get) => get(nodes),
        }
    }

    pub fn splits(&self, exact: bool) -> bool {
        match self {
            Partition(_) | Self::Node(..) => true,
            Amount(..) | Summary(_) => exact,
            Total(_) => false,
        }
    }
}

pub fn marked_name(partition: &PartitionConfig) -> String {
    format!("{}{}", partition.name, if partition.is_default { "*" } else { "" })
}

fn availability(partition: &PartitionConfig) -> CellValue<'_> {
    CellValue::word(match partition.state() {
        State::Up => "up",
        State::Down => "down",
        State::Drain => "drain",
        State::Inactive => "inact",
    })
}

fn over_subscribe(partition: &PartitionConfig) -> CellValue<'_> {
    if partition.whole_nodes { "EXCLUSIVE" } else { "NO" }.into()
}

fn limit(minutes: u32) -> CellValue<'static> {
    Minutes(minutes)
        .duration()
        .map_or("infinite".into(), |limit| CellValue::Compact(limit.as_secs()))
}

fn job_size(partition: &PartitionConfig) -> CellValue<'_> {
    let least = partition.min_nodes.max(1).into();
    match partition.max_nodes.map(u64::from) {
        Some(most) => CellValue::Ranked(most, between(least, most).into()),
        None => CellValue::Ranked(u64::MAX, format!("{least}-infinite").into()),
    }
}

/// The state with its mark: `$` for maintenance, one for its power, `*` for not responding, or `-` for
/// planned. Nodes that do not respond sort after all others.
fn state<'a>(node: &DisplayedNode, name: &'a str) -> CellValue<'a> {
    let rank = u64::from(node.is_not_responding()) << 8 | node.display_state() as u64;
    let mark = match node.display_state() {
        shown if shown != NodeDisplayState::Maintenance && node.view.in_maintenance => "$",
        _ if let Some(mark) = node.power_mark() => mark,
        _ if node.is_not_responding() => "*",
        NodeDisplayState::Mixed if node.is_planned() => "-",
        _ => "",
    };
    CellValue::Ranked(rank, format!("{name}{mark}").into())
}

fn outage_time<'a>(node: &DisplayedNode<'a>) -> CellValue<'a> {
    CellValue::time_or(node.explained_outage().map(|outage| outage.since_ms), "Unknown")
}

fn user_with_id<'a>(node: &DisplayedNode<'a>) -> CellValue<'a> {
    node.outage_by().map_or("Unknown".into(), |name| crate::host::users::with_id(name).into())
}

fn extremes(amounts: impl Iterator<Item = u64>) -> Option<(u64, u64)> {
    amounts.map(|amount| (amount, amount)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
}

fn at_least(least: u64, most: u64) -> String {
    format!("{least}{}", if most > least { "+" } else { "" })
}

fn between(least: u64, most: u64) -> String {
    if least == most { least.to_string() } else { format!("{least}-{most}") }
}

fn loads(least: u64, most: u64) -> String {
    if least == most { hundredths(least) } else { [least, most].map(hundredths).join("-") }
}

fn geometry<'a>(nodes: &[DisplayedNode<'a>]) -> CellValue<'a> {
    let parts = [0, 1, 2].map(|part| {
        let (least, most) =
            extremes(nodes.iter().map(|n| n.geometry()[part].into())).unwrap_or_default();
        at_least(least, most)
    });
    parts.join(":").into()
}

fn slashed(counts: &[u64]) -> CellValue<'static> {
    let text = counts.iter().map(u64::to_string).collect::<Vec<_>>().join("/");
    CellValue::Ranked(counts[0], text.into())
}
