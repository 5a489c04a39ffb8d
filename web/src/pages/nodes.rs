//! The grid of nodes by state and use. In a large cluster a cell stands for several neighbours.

use std::collections::BTreeMap;

use maud::{Markup, html};
use muster_commands::table::Units;
use muster_commands::views::node::{Node, Shown};
use muster_commands::views::tres::Tres;
use muster_proto::v1::ClusterQuery;
use muster_proto::v1::query::Subject;
use muster_slurm::syntax::{counted, hostlist};

use crate::address::{Address, Page, Param};
use crate::parts::plain;
use crate::visit::{Trouble, Visit};

const MOST_CELLS: usize = 500;
/// Up to so many nodes are shown with their names and figures.
const MOST_TILES: usize = 48;

/// A cell has the colour of the last of these that any of its nodes has.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Health {
    Idle,
    Working,
    Reserved,
    Drained,
    Down,
}

impl Health {
    fn of(node: &Node) -> Self {
        match node.shown() {
            Shown::Down | Shown::Unknown | Shown::Future => Self::Down,
            _ if node.is_silent() => Self::Down,
            Shown::Drained | Shown::Draining | Shown::Failed | Shown::Failing => Self::Drained,
            Shown::Reserved | Shown::Maintenance => Self::Reserved,
            Shown::Idle => Self::Idle,
            Shown::Mixed | Shown::Allocated | Shown::Completing => Self::Working,
        }
    }

    fn tone(self) -> &'static str {
        match self {
            Self::Idle => "idle",
            Self::Working => "busy",
            Self::Reserved => "calm",
            Self::Drained => "wait",
            Self::Down => "bad",
        }
    }
}

pub async fn render(visit: &mut Visit<'_>) -> Result<Markup, Trouble> {
    let cluster = visit.read(Subject::Cluster(ClusterQuery::default())).await?;
    let (address, nodes) = (visit.address, visit.nodes(&cluster)?);
    let (per_cell, as_tiles) = (nodes.len().div_ceil(MOST_CELLS).max(1), nodes.len() <= MOST_TILES);
    Ok(html! {
        section #nodes data-live {
            h2 {
                "Nodes " small { (usage(&nodes).1) }
                @if !address.get(Param::Nodes).is_empty() { " " a href=(address.with(Param::Nodes, "")) { "Show all" } }
            }
            p {
                @for ((health, state), count) in states(&nodes) { span.badge.(health.tone()) { (count) " " (state) } " " }
                @if per_cell > 1 { small { "A cell is " (per_cell) " nodes, filled by their CPUs in use." } }
            }
            div.grid.tiles[as_tiles] role="group" aria-label="Nodes" data-arrows {
                @for group in nodes.chunks(per_cell) { (cell(address, group, as_tiles)) }
            }
        }
    })
}

fn cell(address: &Address, nodes: &[Node], is_tile: bool) -> Markup {
    let (names, (tenths, usage)) =
        (hostlist::fold(nodes.iter().map(|node| &node.config.name)), usage(nodes));
    let health = nodes.iter().map(Health::of).max().unwrap_or(Health::Idle);
    let (link, state) = match nodes {
        [node] => {
            let reason = node.outage().map(|outage| format!(": {}", plain(&outage.reason)));
            (address.to(Page::Schedule), state(node) + &reason.unwrap_or_default())
        }
        _ => {
            let counts =
                states(nodes).into_iter().map(|((_, state), count)| format!("{count} {state}"));
            (address.clone(), Vec::from_iter(counts).join(", "))
        }
    };
    html! {
        a.(health.tone()) data-use=(tenths) href=(link.with(Param::Nodes, &names)) tabindex="-1"
            title={ (names) ": " (state) ". " (usage) } {
            @if is_tile { strong { (names) } " " (state) small { (usage) } }
        }
    }
}

fn state(node: &Node) -> String {
    format!("{}{}", node.shown().names()[1], if node.is_silent() { ", silent" } else { "" })
}

fn states(nodes: &[Node]) -> BTreeMap<(Health, String), usize> {
    let mut counts = BTreeMap::new();
    nodes.iter().for_each(|node| *counts.entry((Health::of(node), state(node))).or_default() += 1);
    counts
}

/// The tenths of their CPUs that are given out, and all their use in words.
fn usage(nodes: &[Node]) -> (u64, String) {
    let [used, all]: [Tres; 2] =
        [Node::allocated, Node::configured].map(|part| nodes.iter().map(part).sum());
    let percent = (used.memory_mib * 100).checked_div(all.memory_mib).unwrap_or(0);
    let memory = Units::default().mebibytes(all.memory_mib);
    let gpus = (all.gpus > 0).then(|| format!(" · {} of {}", used.gpus, counted(all.gpus, "GPU")));
    let words = format!(
        "{} of {} · {percent}% of {memory}{}",
        used.cpus,
        counted(all.cpus, "CPU"),
        gpus.unwrap_or_default()
    );
    ((used.cpus * 10).div_ceil(all.cpus.max(1)).min(10), words)
}
