//! `--distribution`: how ranks are dealt to nodes, and a node's CPUs to its ranks.

use super::{ExpectedSyntax, look_up, number};

const FORMS: ExpectedSyntax = ExpectedSyntax(
    "plane=N, or block, cyclic or arbitrary, then :SOCKETS[:CORES] of block, cyclic or fcyclic, then ,Pack or ,NoPack",
);

/// A level that is `None` was not given, or was given as `*`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Distribution {
    pub nodes: Option<NodeOrder>,
    pub sockets: Option<CpuOrder>,
    pub cores: Option<CpuOrder>,
    pub packs: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeOrder {
    Block,
    Cyclic,
    /// The nodes get this many ranks each, in turn.
    Plane(u32),
    /// A list gives each rank's node.
    Arbitrary,
}

/// How a node's sockets, or a socket's cores, take turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CpuOrder {
    /// Each is used up before the next.
    Block,
    /// The next takes over after each task.
    Cyclic,
    /// `fcyclic`: the next takes over after each CPU.
    FullyCyclic,
}

/// Parses `NODES[:SOCKETS[:CORES]][,Pack|NoPack]`. An empty text gives the default.
pub fn parse(text: &str) -> Result<Distribution, ExpectedSyntax> {
    let mut distribution = Distribution::default();
    for part in text.split(',').filter(|part| !part.is_empty()) {
        match look_up(&[("pack", true), ("nopack", false)], part) {
            Some(packs) => distribution.packs = Some(packs),
            None => distribution = with_levels(distribution, part).ok_or(FORMS)?,
        }
    }
    Ok(distribution)
}

fn with_levels(distribution: Distribution, text: &str) -> Option<Distribution> {
    if let Some(size) = super::without_prefix(text, "plane=") {
        let nodes = Some(NodeOrder::Plane(number(size).filter(|size| *size > 0)?));
        return Some(Distribution { nodes, ..distribution });
    }
    let node_orders = [
        ("*", None),
        ("block", Some(NodeOrder::Block)),
        ("cyclic", Some(NodeOrder::Cyclic)),
        ("arbitrary", Some(NodeOrder::Arbitrary)),
        ("hostfile", Some(NodeOrder::Arbitrary)),
    ];
    let cpu_orders = [
        ("*", None),
        ("block", Some(CpuOrder::Block)),
        ("cyclic", Some(CpuOrder::Cyclic)),
        ("fcyclic", Some(CpuOrder::FullyCyclic)),
    ];
    let mut levels = text.split(':');
    let nodes = look_up(&node_orders, levels.next()?)?;
    let sockets = look_up(&cpu_orders, levels.next().unwrap_or("*"))?;
    let cores = look_up(&cpu_orders, levels.next().unwrap_or("*"))?;
    levels.next().is_none().then_some(Distribution { nodes, sockets, cores, ..distribution })
}

impl Distribution {
    pub fn plane_size(self) -> Option<u32> {
        if let Some(NodeOrder::Plane(size)) = self.nodes { Some(size) } else { None }
    }

    /// A plane fills one socket before the next.
    pub fn socket_order(self) -> Option<CpuOrder> {
        self.sockets.or(self.plane_size().and(Some(CpuOrder::Block)))
    }
}

/// The value of `SLURM_DISTRIBUTION`, which leaves a plane's size to `SLURM_DIST_PLANESIZE`.
pub fn variable(text: &str) -> Option<String> {
    let is_plane = parse(text).ok()?.plane_size().is_some();
    (!text.is_empty()).then(|| if is_plane { "plane" } else { text }.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_level_is_read() {
        let all = Distribution {
            nodes: None,
            sockets: Some(CpuOrder::FullyCyclic),
            cores: Some(CpuOrder::Block),
            packs: Some(false),
        };
        assert_eq!(parse("*:fcyclic:Block,NoPack"), Ok(all));
        assert_eq!(parse("plane=4").unwrap().plane_size(), Some(4));
        assert_eq!(parse("pack").unwrap().packs, Some(true));
        for bad in ["fcyclic", "plane", "plane=0", "plane=2:block", "block:block:block:block"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }
}
