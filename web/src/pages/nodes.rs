//! The grid of nodes by state and use. In a large cluster a cell stands for several neighbours.

use std::collections::BTreeMap;

use maud::{Markup, html};
use muster_commands::table::MemoryUnits;
use muster_commands::views::node::{DisplayedNode, NodeDisplayState};
use muster_commands::views::tres::DisplayedTres;
use muster_proto::v1::ClusterQuery;
use muster_proto::v1::query::Subject;
use muster_slurm::syntax::{counted, hostlist};

use crate::request::{PageError, PageRequest};
use crate::url::{DashboardPage, PageUrl, UrlParam};
use crate::widgets::escaped;

const MOST_CELLS: usize = 500;
/// Up to this many nodes are shown as tiles, with their names and figures.
const MOST_TILES: usize = 48;

/// The variants are in order of severity. A cell takes the colour of its most severe node.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum NodeCondition {
    Idle,
    Working,
    Reserved,
    Drained,
    Down,
}

impl NodeCondition {
    fn of(node: &DisplayedNode) -> Self {
        match node.display_state() {
            NodeDisplayState::Down | NodeDisplayState::Unknown | NodeDisplayState::Future => {
                Self::Down
            }
            _ if node.is_not_responding() && node.power_mark().is_none() => Self::Down,
            NodeDisplayState::Drained
            | NodeDisplayState::Draining
            | NodeDisplayState::Rebooting
            | NodeDisplayState::Failed
            | NodeDisplayState::Failing => Self::Drained,
            NodeDisplayState::Reserved | NodeDisplayState::Maintenance => Self::Reserved,
            NodeDisplayState::Idle | NodeDisplayState::Planned => Self::Idle,
            NodeDisplayState::Mixed
            | NodeDisplayState::Allocated
            | NodeDisplayState::Completing => Self::Working,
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

pub async fn render(request: &mut PageRequest<'_>) -> Result<Markup, PageError> {
    let cluster = request.read(Subject::Cluster(ClusterQuery::default())).await?;
    let url = request.url;
    let nodes = request.nodes(&cluster);
    let totals = nodes.as_ref().ok().map(|nodes| usage(nodes).1);
    let grid = request.or_refusal(nodes.map(|nodes| grid(url, &nodes)))?;
    Ok(html! {
        section #nodes data-live {
            h2 {
                "Nodes " small { (totals.unwrap_or_default()) }
                @if !url.get(UrlParam::Nodes).is_empty() { " " a href=(url.with(UrlParam::Nodes, "")) { "Show all" } }
            }
            (grid)
        }
    })
}

fn grid(url: &PageUrl, nodes: &[DisplayedNode]) -> Markup {
    let per_cell = nodes.len().div_ceil(MOST_CELLS).max(1);
    let as_tiles = nodes.len() <= MOST_TILES;
    html! {
        p {
            @for ((health, state), count) in states(nodes) { span.badge.(health.tone()) { (count) " " (state) } " " }
            @if per_cell > 1 { small { "A cell is " (per_cell) " nodes, filled by their CPUs in use." } }
        }
        div.grid.tiles[as_tiles] role="group" aria-label="Nodes" data-arrows {
            @for group in nodes.chunks(per_cell) { (cell(url, group, as_tiles)) }
        }
    }
}

fn cell(url: &PageUrl, nodes: &[DisplayedNode], is_tile: bool) -> Markup {
    let names = hostlist::fold(nodes.iter().map(|node| &node.config.name));
    let (tenths, usage) = usage(nodes);
    let health = nodes.iter().map(NodeCondition::of).max().unwrap_or(NodeCondition::Idle);
    let (link, state) = match nodes {
        [node] => {
            let reason = node.outage().map(|outage| format!(": {}", escaped(&outage.reason)));
            (url.to(DashboardPage::Schedule), state(node) + &reason.unwrap_or_default())
        }
        _ => {
            let counts =
                states(nodes).into_iter().map(|((_, state), count)| format!("{count} {state}"));
            (url.clone(), Vec::from_iter(counts).join(", "))
        }
    };
    html! {
        a.(health.tone()) data-use=(tenths) href=(link.with(UrlParam::Nodes, &names)) tabindex="-1"
            title={ (names) ": " (state) ". " (usage) } {
            @if is_tile { strong { (names) } " " (state) small { (usage) } }
        }
    }
}

/// Returns the name that `sinfo` has for the node's state.
pub fn state(node: &DisplayedNode) -> String {
    format!(
        "{}{}",
        node.display_state().names()[1],
        node.power_mark().unwrap_or(if node.is_not_responding() { ", silent" } else { "" })
    )
}

fn states(nodes: &[DisplayedNode]) -> BTreeMap<(NodeCondition, String), usize> {
    let mut counts = BTreeMap::new();
    nodes
        .iter()
        .for_each(|node| *counts.entry((NodeCondition::of(node), state(node))).or_default() += 1);
    counts
}

/// Returns how many tenths of the nodes' CPUs are allocated, and their whole allocation in words.
fn usage(nodes: &[DisplayedNode]) -> (u64, String) {
    let [used, all]: [DisplayedTres; 2] = [DisplayedNode::allocated, DisplayedNode::configured]
        .map(|part| nodes.iter().map(part).sum());
    let percent = (used.memory_mib * 100).checked_div(all.memory_mib).unwrap_or(0);
    let memory = MemoryUnits::default().mebibytes(all.memory_mib);
    let gpus = (all.gpus > 0).then(|| format!(" · {} of {}", used.gpus, counted(all.gpus, "GPU")));
    let words = format!(
        "{} of {} · {percent}% of {memory}{}",
        used.cpus,
        counted(all.cpus, "CPU"),
        gpus.unwrap_or_default()
    );
    ((used.cpus * 10).div_ceil(all.cpus.max(1)).min(10), words)
}
