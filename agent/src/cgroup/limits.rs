//! The memory limits of a job or a step, from its share and the site's `cgroup.conf`.

use muster_proto::v1::Site;

/// The memory of a node that has no `RealMemory` in the configuration.
const UNDECLARED_MIB: u64 = 1;
const WHOLE: u64 = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MemoryLimit {
    pub ram_bytes: u64,
    /// The swap allowed in addition to the RAM. `None` leaves swap unlimited.
    pub swap_bytes: Option<u64>,
}

impl MemoryLimit {
    pub fn ram_mib(self) -> u64 {
        self.ram_bytes >> 20
    }

    /// A job that was allocated no memory may use all of the node's. Returns `None` if nothing is
    /// limited.
    pub fn of_job(site: &Site, share_mib: u64) -> Option<Self> {
        let is_node_wide = share_mib == 0 && site.enforcement.is_some();
        Self::of_share(site, if is_node_wide { node_mib(site)? } else { share_mib })
    }

    /// Returns `None` if nothing is limited. A step with no memory of its own has only its job's
    /// limit.
    pub fn of_share(site: &Site, share_mib: u64) -> Option<Self> {
        let rules = site.enforcement.unwrap_or_default();
        let node_mib = node_mib(site);
        if share_mib == 0
            || node_mib == Some(UNDECLARED_MIB)
            || rules.ignores_ram && rules.ignores_swap
        {
            return None;
        }
        let of_node = |millionths: Option<u64>| {
            node_mib.map_or(u64::MAX, |mib| bytes(mib, millionths.unwrap_or(WHOLE)))
        };
        let least = bytes(rules.min_ram_mib, WHOLE);
        let most_ram = of_node(rules.max_ram_millionths);
        let most_total = most_ram.saturating_add(of_node(rules.max_swap_millionths));

        let allowed = rules.ram_millionths.filter(|_| !rules.ignores_ram).unwrap_or(WHOLE);
        let ram = bytes(share_mib, allowed).min(most_ram).max(least);
        let swap = bytes(share_mib, rules.swap_millionths);
        let total = ram.saturating_add(swap).min(most_total).max(ram);
        // With only ConstrainSwapSpace, the whole sum may be in RAM.
        let ram_bytes = if rules.ignores_ram { total } else { ram };
        Some(Self { ram_bytes, swap_bytes: (!rules.ignores_swap).then_some(total - ram_bytes) })
    }
}

fn node_mib(site: &Site) -> Option<u64> {
    site.node.as_ref().map(|node| node.memory_mib).filter(|&mib| mib > 0)
}

fn bytes(mib: u64, millionths: u64) -> u64 {
    let bytes = (u128::from(mib) << 20).saturating_mul(millionths.into()) / u128::from(WHOLE);
    bytes.try_into().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::{Enforcement, NodeConfig};

    use super::*;

    /// The MiB of RAM and of swap that a job gets.
    fn limit(
        node_mib: u64,
        share_mib: u64,
        enforcement: Option<Enforcement>,
    ) -> Option<(u64, Option<u64>)> {
        let node = Some(NodeConfig { memory_mib: node_mib, ..NodeConfig::default() });
        let limit = MemoryLimit::of_job(&Site { node, enforcement, ..Site::default() }, share_mib)?;
        Some((limit.ram_mib(), limit.swap_bytes.map(|bytes| bytes >> 20)))
    }

    fn rules(change: impl FnOnce(&mut Enforcement)) -> Option<Enforcement> {
        let mut rules = Enforcement::default();
        change(&mut rules);
        Some(rules)
    }

    #[test]
    fn by_default_a_job_has_its_share_and_no_swap() {
        assert_eq!(limit(1000, 100, None), Some((100, Some(0))));
        assert_eq!(limit(1000, 0, None), None);
    }

    #[test]
    fn a_node_without_real_memory_limits_nothing() {
        assert_eq!(limit(1, 1, None), None);
        assert_eq!(limit(1, 0, rules(|it| it.min_ram_mib = 30)), None);
    }

    #[test]
    fn what_is_not_constrained_is_not_limited() {
        let neither = rules(|rules| {
            rules.ignores_ram = true;
            rules.ignores_swap = true;
        });
        assert_eq!(limit(1000, 100, neither), None);
        assert_eq!(limit(1000, 100, rules(|rules| rules.ignores_swap = true)), Some((100, None)));
        let only_swap = rules(|rules| {
            rules.ignores_ram = true;
            rules.ram_millionths = Some(2 * WHOLE);
            rules.swap_millionths = WHOLE / 2;
        });
        assert_eq!(limit(1000, 100, only_swap), Some((150, Some(0))));
    }

    #[test]
    fn percentages_and_bounds_act() {
        let generous = rules(|rules| {
            rules.ram_millionths = Some(1_500_000);
            rules.swap_millionths = 200_000;
            rules.max_ram_millionths = Some(900_000);
            rules.max_swap_millionths = Some(100_000);
            rules.min_ram_mib = 30;
        });
        assert_eq!(limit(1000, 100, generous), Some((150, Some(20))));
        assert_eq!(limit(1000, 10, generous), Some((30, Some(2))));
        assert_eq!(limit(1000, 800, generous), Some((900, Some(100))));
        assert_eq!(limit(1000, 0, generous), Some((900, Some(100))));
    }
}
