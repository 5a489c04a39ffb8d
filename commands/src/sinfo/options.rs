//! The command line of `sinfo`, and the nodes and partitions that it selects.

use std::collections::BTreeSet;

use muster_client::console::Exit;
use muster_proto::v1::PartitionConfig;
use muster_proto::v1::node_power::Phase;
use muster_slurm::syntax::hostlist;

use crate::options::{CommandSyntax, OperandOrder, Opt, OptionValue, parts, set};
use crate::table::listing::ListingOptions;
use crate::views::node::{DisplayedNode, NodeBaseState, NodeDisplayState};

type NodeStateTest = fn(&DisplayedNode) -> bool;

/// The states of `--states`. The states of Slurm's that Muster lacks are accepted, and match no
/// node.
const STATES: &[(&str, NodeStateTest)] = &[
    ("all", |_| true),
    ("allocated alloc", |n| matches!(n.base(), NodeBaseState::Allocated | NodeBaseState::Mixed)),
    ("completing comp", |n| n.view.completing),
    ("down", |n| n.base() == NodeBaseState::Down),
    ("drain", |n| n.is_drained()),
    ("drained", |n| n.display_state() == NodeDisplayState::Drained),
    ("draining drng", |n| n.display_state() == NodeDisplayState::Draining),
    ("fail", |n| n.is_failing()),
    ("failing", |n| n.display_state() == NodeDisplayState::Failing),
    ("future futr", |n| n.is_future()),
    ("idle", |n| n.base() == NodeBaseState::Idle),
    ("maint", |n| n.view.in_maintenance),
    ("mixed mix", |n| n.base() == NodeBaseState::Mixed),
    ("no_respond", |n| n.is_not_responding()),
    ("reserved resv", |n| n.view.reserved),
    ("unknown unk", |n| n.base() == NodeBaseState::Unknown),
    ("planned plnd", |n| n.is_planned()),
    ("cloud", |n| n.is_in_the_cloud()),
    ("power_down", |n| n.is_to_power_down()),
    ("power_up powering_up", |n| n.phase() == Phase::PoweringUp),
    ("powered_down", |n| n.phase() == Phase::PoweredDown),
    ("powering_down", |n| n.phase() == Phase::PoweringDown),
    ("reboot reboot_requested", |n| n.is_to_reboot()),
    ("reboot^ reboot_issued", |n| n.phase() == Phase::Rebooting),
    ("blocked npc perfctrs", |_| false),
];

#[derive(Default)]
pub struct SinfoSettings {
    pub listing: ListingOptions,
    pub sort: Option<String>,
    pub exact: bool,
    pub by_node: bool,
    pub reasons: bool,
    pub reservations: bool,
    pub summarize: bool,
    /// Whether hidden partitions are shown.
    pub all: bool,
    dead: bool,
    future: bool,
    responding: bool,
    nodes: Option<BTreeSet<String>>,
    partitions: Vec<String>,
    states: Vec<NodeStateTest>,
    /// Whether a node must be in all of `states`.
    every_state: bool,
}

parts!(SinfoSettings { listing: ListingOptions });

pub fn command() -> CommandSyntax<SinfoSettings> {
    type O = Opt<SinfoSettings>;
    let mut options = vec![
        O::flag("all")
            .short('a')
            .env(&["SINFO_ALL"])
            .does("Hidden partitions too", |s, _| set(&mut s.all, true)),
        O::flag("dead").short('d').does("Nodes that do not respond", |s, _| set(&mut s.dead, true)),
        O::flag("exact")
            .short('e')
            .does("Share a row only among nodes of the same size", |s, _| set(&mut s.exact, true)),
        O::flag("future")
            .short('F')
            .env(&["SINFO_FUTURE"])
            .does("Nodes in the state FUTURE too", |s, _| set(&mut s.future, true)),
        O::flag("hide").does("No hidden partitions", |s, _| set(&mut s.all, false)),
        O::flag("list-reasons")
            .short('R')
            .does("Why nodes are down or drained", |s, _| set(&mut s.reasons, true)),
        O::flag("noconvert").satisfied("Memory in mebibytes"),
        O::flag("Node")
            .short('N')
            .does("A row for each node in each partition", |s, _| set(&mut s.by_node, true)),
        O::value("nodes", "NODES").short('n').does("These nodes", |s, v| {
            let names = hostlist::expand(&v.text()).map_err(Exit::error)?;
            set(&mut s.nodes, Some(names.into_iter().collect()))
        }),
        O::value("partition", "NAMES")
            .short('p')
            .env(&["SINFO_PARTITION"])
            .does("These partitions", |s, v| set(&mut s.partitions, v.list())),
        O::flag("reservation")
            .short('T')
            .does("List reservations", |s, _| set(&mut s.reservations, true)),
        O::flag("responding")
            .short('r')
            .does("Nodes that respond", |s, _| set(&mut s.responding, true)),
        O::value("sort", "KEYS")
            .short('S')
            .env(&["SINFO_SORT"])
            .does("Sort by these letters of --format; - reverses one", |s, v| {
                set(&mut s.sort, Some(v.text().into()))
            }),
        O::value("states", "STATES")
            .short('t')
            .does("Nodes in any of these states, or with & between them in all", take_states),
        O::flag("summarize")
            .short('s')
            .does("A row for each partition", |s, _| set(&mut s.summarize, true)),
    ];
    options.extend(ListingOptions::options());
    CommandSyntax {
        name: "sinfo",
        operands: "",
        summary: "List partitions and the states of their nodes.",
        order: OperandOrder::Permute,
        misuse_status: 1,
        options,
    }
}

impl SinfoSettings {
    pub fn shows_partition(&self, partition: &PartitionConfig) -> bool {
        if self.partitions.is_empty() {
            self.all || !partition.hidden
        } else {
            self.partitions.contains(&partition.name)
        }
    }

    pub fn shows_node(&self, node: &DisplayedNode) -> bool {
        let mut tests = self.states.iter().map(|test| test(node));
        let in_state = match self.states[..] {
            [] => true,
            _ if self.every_state => tests.all(|passed| passed),
            _ => tests.any(|passed| passed),
        };
        in_state
            && (self.future || !node.is_future())
            && self.nodes.as_ref().is_none_or(|names| names.contains(&node.config.name))
            && if node.is_not_responding() { !self.responding } else { !self.dead }
            && (!self.reasons || node.outage().is_some() && !node.is_future())
    }
}

fn take_states(settings: &mut SinfoSettings, list: OptionValue) -> Result<(), Exit> {
    let list = list.text();
    let tests = list.split([',', '&']).filter(|state| !state.is_empty()).map(|state| {
        let named = |names: &str| names.split(' ').any(|name| name.eq_ignore_ascii_case(state));
        let test = STATES.iter().find(|(names, _)| named(names)).map(|&(_, test)| test);
        test.ok_or_else(|| {
            let valid: Vec<_> = STATES.iter().flat_map(|(names, _)| names.split(' ')).collect();
            Exit::error(format_args!("Bad state string: \"{state}\""))
                .and_error(format_args!("valid states: {}", valid.join(",")))
        })
    });
    settings.states = tests.collect::<Result<_, _>>()?;
    settings.every_state = list.contains('&');
    Ok(())
}
