//! Lists of trackable resources, such as `cpu=8,mem=2G,node=2,billing=8`.

use muster_proto::v1::Totals;

use crate::table::Units;

/// What is 0 is left out of the list.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tres {
    pub cpus: u64,
    pub memory_mib: u64,
    pub nodes: u64,
    pub billing: u64,
    pub gpus: u64,
}

impl Tres {
    /// Billing is by the CPU.
    pub fn billed(self) -> Self {
        Self { billing: self.cpus, ..self }
    }

    /// In the order of `squeue` and `scontrol`.
    pub fn list(self, units: Units) -> String {
        self.entries(units).join(",")
    }

    /// In the order of `sacct`.
    pub fn sorted(self, units: Units) -> String {
        let mut entries = self.entries(units);
        entries.sort();
        entries.join(",")
    }

    fn entries(self, units: Units) -> Vec<String> {
        let count = |name, count: u64| (count > 0).then(|| format!("{name}={count}"));
        let memory =
            (self.memory_mib > 0).then(|| format!("mem={}", units.mebibytes(self.memory_mib)));
        let entries = [
            count("cpu", self.cpus),
            memory,
            count("node", self.nodes),
            count("billing", self.billing),
            count("gres/gpu", self.gpus),
        ];
        entries.into_iter().flatten().collect()
    }
}

impl From<Totals> for Tres {
    fn from(totals: Totals) -> Self {
        let (cpus, nodes, gpus) = (totals.cpus.into(), totals.nodes.into(), totals.gpus.into());
        Self { cpus, memory_mib: totals.memory_mib, nodes, billing: 0, gpus }
    }
}

impl std::iter::Sum for Tres {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            cpus: sum.cpus + part.cpus,
            memory_mib: sum.memory_mib.saturating_add(part.memory_mib),
            nodes: sum.nodes + part.nodes,
            billing: sum.billing + part.billing,
            gpus: sum.gpus + part.gpus,
        })
    }
}
