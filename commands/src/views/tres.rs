//! Lists of trackable resources, such as `cpu=8,mem=2G,node=2,billing=8`.

use std::collections::BTreeMap;

use muster_proto::v1::{Counted, PartitionConfig, Totals};
use muster_slurm::syntax::weights;
use muster_slurm::syntax::weights::{BillingRule, price};
use muster_slurm::tres::MILLION;

use crate::table::MemoryUnits;

/// The resources that Slurm always lists, in the order of their ids.
pub(crate) const STANDARD: [&str; 8] =
    ["cpu", "mem", "energy", "node", "billing", "fs/disk", "vmem", "pages"];

pub(crate) const GRES: &str = "gres";
pub(crate) const LICENSE: &str = "license";

/// Amounts of trackable resources. An amount of 0 is left out when they are listed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DisplayedTres {
    pub cpus: u64,
    pub memory_mib: u64,
    pub nodes: u64,
    pub billing: u64,
    pub gpus: u64,
    /// Other resources, by names such as `gres/fpga` and `license/matlab`.
    pub others: BTreeMap<String, u64>,
}

impl DisplayedTres {
    /// Sets the billing, rounded down to a whole number as Slurm shows it.
    pub(crate) fn billed(self, millionths: u64) -> Self {
        Self { billing: millionths / 1_000_000, ..self }
    }

    /// The billing of these resources in a partition, as a whole number.
    pub(crate) fn cost(&self, partition: &PartitionConfig, rule: BillingRule) -> u64 {
        let mut all = muster_slurm::tres::Tres::of_job(self.cpus, self.memory_mib, self.nodes);
        all.set("gres/gpu", self.gpus.into());
        self.others.iter().for_each(|(name, count)| all.set(name, (*count).into()));
        let weights = weights::parse(&partition.billing_weights).unwrap_or_default();
        (price(&weights, rule, &all) / MILLION).try_into().unwrap_or(u64::MAX)
    }

    /// Adds each of `counted`, so many `times`, as a [`GRES`] or a [`LICENSE`].
    pub fn with<'a>(
        mut self,
        kind: &str,
        counted: impl IntoIterator<Item = &'a Counted>,
        times: u64,
    ) -> Self {
        for Counted { name, count, .. } in counted {
            self.add(format!("{kind}/{name}"), count.saturating_mul(times));
        }
        self
    }

    fn add(&mut self, name: String, count: u64) {
        let total = self.others.entry(name).or_default();
        *total = total.saturating_add(count);
    }

    /// Lists the amounts in the order of `squeue` and `scontrol`.
    pub fn list(&self, units: MemoryUnits) -> String {
        self.entries(units).join(",")
    }

    /// Lists the amounts alphabetically, as `sacct` does.
    pub(crate) fn sorted(&self, units: MemoryUnits) -> String {
        let mut entries = self.entries(units);
        entries.sort();
        entries.join(",")
    }

    /// Each amount with its name, in the order of the resources' ids.
    pub(crate) fn amounts(&self) -> impl Iterator<Item = (&str, u64)> {
        let fixed = [
            ("cpu", self.cpus),
            ("mem", self.memory_mib),
            ("node", self.nodes),
            ("billing", self.billing),
            ("gres/gpu", self.gpus),
        ];
        fixed.into_iter().chain(self.others.iter().map(|(name, count)| (&**name, *count)))
    }

    fn entries(&self, units: MemoryUnits) -> Vec<String> {
        let entry = |(name, count): (&str, u64)| match name {
            "mem" => format!("mem={}", units.mebibytes(count)),
            _ => format!("{name}={count}"),
        };
        self.amounts().filter(|(_, count)| *count > 0).map(entry).collect()
    }
}

impl From<Totals> for DisplayedTres {
    fn from(totals: Totals) -> Self {
        let cpus = totals.cpus.into();
        let nodes = totals.nodes.into();
        let gpus = totals.gpus.into();
        Self { cpus, memory_mib: totals.memory_mib, nodes, gpus, ..Self::default() }
    }
}

impl std::iter::Sum for DisplayedTres {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |mut sum, part| {
            sum.cpus += part.cpus;
            sum.memory_mib = sum.memory_mib.saturating_add(part.memory_mib);
            sum.nodes += part.nodes;
            sum.billing += part.billing;
            sum.gpus += part.gpus;
            part.others.into_iter().for_each(|(name, count)| sum.add(name, count));
            sum
        })
    }
}
