//! `scontrol show topology`.

use muster_proto::v1::Config;
use muster_proto::v1::topology::Kind;
use muster_slurm::network::{Branch, Network};
use muster_slurm::syntax::hostlist;

/// A line for each switch or block. A name picks a switch, or all that are above a node.
pub fn lines(config: &Config, name: Option<&str>) -> Result<Vec<String>, String> {
    let network = Network::new(config)?;
    let groups = config.topology.iter().flat_map(|topology| &topology.groups);
    let node = config.nodes.iter().position(|node| Some(&*node.name) == name);
    let is_named = |branch: &Branch| {
        name.is_none_or(|name| name == branch.name)
            || node.is_some_and(|it| branch.nodes.contains(&it))
    };
    let named = network.branches.iter().zip(groups).enumerate().filter(|(_, (it, _))| is_named(it));
    let lines = Vec::from_iter(named.map(|(index, (Branch { name, level, nodes, .. }, group))| {
        let nodes = hostlist::fold(nodes.iter().map(|node| &config.nodes[*node].name));
        match (network.block_sizes.first(), &*group.switches, group.link_speed.max(1)) {
            (Some(size), ..) => format!("BlockName={name} BlockIndex={index} Nodes={nodes} BlockSize={size}"),
            (None, "", speed) => format!("SwitchName={name} Level={level} LinkSpeed={speed} Nodes={nodes}"),
            (None, below, speed) => {
                format!("SwitchName={name} Level={level} LinkSpeed={speed} Nodes={nodes} Switches={below}")
            }
        }
    }));
    match name.filter(|_| lines.is_empty() && network.kind != Kind::Flat) {
        Some(name) => {
            let kind = if network.kind == Kind::Block { "block" } else { "switch" };
            Err(format!("Topology information contains no {kind} or node named {name}"))
        }
        None => Ok(lines),
    }
}
