//! The keys of `topology.conf`, which groups nodes under switches or into blocks.

use muster_proto::v1::topology::Kind;
use muster_proto::v1::{Config, NetworkGroup, Topology};

use crate::config::table::key::{KeyTable, key, put, unsupported};
use crate::config::table::unbuilt::changes;
use crate::config::table::value::{ValueError, is_any, list, positive, short_text, whole};
use crate::syntax::{ExpectedSyntax, hostlist, look_up, without_prefix};

pub const FILE_NAME: &str = "topology.conf";

/// The values of one line of `topology.conf`.
#[derive(Default)]
pub struct TopologyLine {
    /// Which plugin reads the line.
    kind: Option<Kind>,
    group: NetworkGroup,
    block_sizes: Vec<u32>,
}

pub const TABLE: KeyTable<TopologyLine> = KeyTable {
    place: FILE_NAME,
    supported: &[&[
        key("BlockLevels", |l, v| {
            l.kind = Some(Kind::Block);
            unsupported([v])
        }),
        key("BlockName", |l, v| l.name(Kind::Block, v)),
        key("BlockSizes", |l, v| {
            l.kind = Some(Kind::Block);
            put(&mut l.block_sizes, list(v).map(positive).collect())
        }),
        key("LinkSpeed", |l, v| put(&mut l.group.link_speed, whole(v))),
        key("Nodes", |l, v| put(&mut l.group.nodes, hosts(v))),
        key("Switches", |l, v| put(&mut l.group.switches, hosts(v))),
        key("SwitchName", |l, v| l.name(Kind::Tree, v)),
    ]],
    unbuilt: &[changes("BlockLevels", "blocks would be joined only as BlockSizes says")],
};

fn hosts(text: &str) -> Result<String, ExpectedSyntax> {
    hostlist::expand(text).map(hostlist::fold).map_err(|_| ExpectedSyntax("a list of names"))
}

impl TopologyLine {
    fn name(&mut self, kind: Kind, text: &str) -> Result<(), ValueError> {
        self.kind = Some(kind);
        put(&mut self.group.name, short_text(text))
    }

    pub fn add_to(self, topology: &mut Topology) -> Result<(), String> {
        if self.kind != Some(topology.kind()) {
            return Err(match topology.kind() {
                Kind::Block => "under topology/block, a line has BlockName or BlockSizes",
                Kind::Tree | Kind::Flat => "under topology/tree, a line has SwitchName",
            }
            .into());
        }
        if !self.block_sizes.is_empty() {
            topology.block_sizes = self.block_sizes;
        }
        topology.groups.extend(Some(self.group).filter(|group| *group != NetworkGroup::default()));
        Ok(())
    }
}

pub fn plugin(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let kinds = [
        ("tree", Kind::Tree),
        ("block", Kind::Block),
        ("default", Kind::Flat),
        ("flat", Kind::Flat),
        ("none", Kind::Flat),
        ("", Kind::Flat),
    ];
    let kind = look_up(&kinds, without_prefix(text, "topology/").unwrap_or(text));
    config.topology.get_or_insert_default().set_kind(kind.unwrap_or(Kind::Flat));
    unsupported(kind.is_none().then_some(text))
}

pub fn show_plugin(config: &Config) -> Option<String> {
    let name = match config.topology.as_ref().map_or(Kind::Flat, Topology::kind) {
        Kind::Flat => "default",
        Kind::Tree => "tree",
        Kind::Block => "block",
    };
    Some(format!("topology/{name}"))
}

pub const OPTIONAL: &str = "TopoOptional";

pub fn parameters(config: &mut Config, text: &str) -> Result<(), ValueError> {
    config.topology.get_or_insert_default().is_optional =
        list(text).any(|word| is_any(word, &[OPTIONAL]));
    unsupported(list(text).filter(|word| !is_any(word, &[OPTIONAL])))
}

/// Lists each switch or block with its keys.
pub fn describe(config: &Config) -> impl Iterator<Item = (String, Vec<(&'static str, String)>)> {
    let groups = config.topology.iter().flat_map(|topology| &topology.groups);
    groups.map(|NetworkGroup { name, nodes, switches, link_speed }| {
        let speed = link_speed.to_string();
        let keys = [("Nodes", nodes), ("Switches", switches), ("LinkSpeed", &speed)];
        (name.clone(), keys.map(|(key, value)| (key, value.clone())).into())
    })
}
