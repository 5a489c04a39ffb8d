//! The facts about a reservation that `sinfo` and `scontrol` show.

use std::collections::BTreeMap;
use std::ops::Range;

use muster_proto::v1::recurrence::Period;
use muster_proto::v1::{Answer, NodeConfig, Reservation};
use muster_slurm::config::threads;
use muster_slurm::recurrence;
use muster_slurm::syntax::gres;
use muster_slurm::units::Time;

use super::job::seconds_between;
use super::ranges;
use super::tres::{DisplayedTres, LICENSE};
use crate::table::CellValue;

pub(crate) const NONE: &str = "No reservations in the system";

pub struct DisplayedReservation<'a> {
    pub reservation: &'a Reservation,
    /// The present occurrence, or else the next.
    pub span: Range<Time>,
    now: Time,
    /// Each node that is still configured, with its reserved CPUs.
    nodes: Vec<(&'a NodeConfig, u32)>,
    has_all_nodes: bool,
}

impl<'a> DisplayedReservation<'a> {
    pub fn all(answer: &'a Answer) -> impl Iterator<Item = Self> {
        let configs = answer.config.iter().flat_map(|config| &config.nodes);
        let configs = BTreeMap::from_iter(configs.map(|node| (&node.name, node)));
        let now = Time(answer.now_ms);
        answer.reservations.iter().map(move |reservation| {
            let nodes = reservation.nodes.iter().enumerate().filter_map(|(index, name)| {
                let node = *configs.get(name)?;
                Some((node, reservation.parts.get(index).map_or(node.cpus, |part| part.cpus)))
            });
            Self {
                reservation,
                span: recurrence::occurrence(reservation, now),
                now,
                nodes: nodes.collect(),
                has_all_nodes: reservation.nodes.len() == configs.len(),
            }
        })
    }

    pub fn state(&self) -> CellValue<'static> {
        if self.span.contains(&self.now) { "ACTIVE" } else { "INACTIVE" }.into()
    }

    pub fn duration(&self) -> CellValue<'static> {
        CellValue::Padded(seconds_between(self.span.start.0, self.span.end.0))
    }

    /// Each node's name, with its reserved CPUs.
    pub fn cpus_by_node(&self) -> impl Iterator<Item = (&'a str, u32)> {
        self.nodes.iter().map(|(node, cpus)| (&*node.name, *cpus))
    }

    pub fn cores(&self) -> u32 {
        self.nodes.iter().map(|(node, cpus)| cpus / threads(node).max(1)).sum()
    }

    /// For a reservation of parts, each node's cores. They are numbered from 0 to give their count,
    /// since a job's own cores are chosen as it starts.
    pub fn core_ids(&self) -> impl Iterator<Item = (&'a str, String)> {
        let parts = self.nodes.iter().filter(|_| !self.reservation.parts.is_empty());
        parts.map(|(node, cpus)| {
            (&*node.name, ranges(&Vec::from_iter(0..cpus / threads(node).max(1))))
        })
    }

    pub fn tres(&self) -> DisplayedTres {
        let cpus = self.nodes.iter().map(|(_, cpus)| u64::from(*cpus)).sum();
        let gpus =
            self.reservation.parts.iter().flat_map(|part| &part.gpus).map(|it| u64::from(*it));
        let tres = DisplayedTres { cpus, gpus: gpus.sum(), ..DisplayedTres::default() };
        tres.with(LICENSE, &self.reservation.licenses, 1)
    }

    pub fn licenses(&self) -> CellValue<'static> {
        Vec::from_iter(self.reservation.licenses.iter().map(gres::format_counted)).join(",").into()
    }

    /// The flags' names, in Slurm's order.
    pub fn flags(&self) -> Vec<&'static str> {
        let Reservation { flags, recurrence, floating, purge_after_s, is_chosen, .. } =
            self.reservation;
        let set = flags.unwrap_or_default();
        let period = recurrence.as_ref().map_or(Period::None, |it| it.period());
        let is_named = !is_chosen && !self.nodes.is_empty();
        let all = [
            (set.maintenance, "MAINT"),
            (set.flex, "FLEX"),
            (set.overlap, "OVERLAP"),
            (set.ignore_jobs, "IGNORE_JOBS"),
            (period != Period::None, period.as_str_name()),
            (is_named, "SPEC_NODES"),
            (is_named && self.has_all_nodes && !set.follows_partition, "ALL_NODES"),
            (set.any_nodes, "ANY_NODES"),
            (set.is_static, "STATIC"),
            (set.follows_partition, "PART_NODES"),
            (floating.is_some(), "TIME_FLOAT"),
            (set.replaces_busy, "REPLACE"),
            (set.replaces_down, "REPLACE_DOWN"),
            (purge_after_s.is_some(), "PURGE_COMP"),
            (set.magnetic, "MAGNETIC"),
        ];
        all.into_iter().filter_map(|(is_set, name)| is_set.then_some(name)).collect()
    }
}
