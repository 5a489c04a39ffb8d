//! The ended attempts that the search works on, cut down to what it reads.

use std::collections::BTreeMap;

use muster_slurm::units::{Attempt, JobId, Time, Uid};

/// The most attempts in a sample, and the most places that they have together.
const MOST_RUNS: usize = 1_000_000;
const MOST_PLACES: usize = 4_000_000;
/// The memory that the whole search takes for an attempt, and for each of its places.
const RUN_BYTES: usize = 176;
const PLACE_BYTES: usize = 16;

/// A node or one of its GPUs, as an index among the sample's places.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PlaceId(u32);

impl PlaceId {
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Debug)]
pub struct Place {
    pub node: String,
    pub gpu: Option<u32>,
    /// The place of the whole node, which for a node is its own.
    pub(super) whole: PlaceId,
}

/// Attempts are compared only within their class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RunClass {
    pub(super) user: Uid,
    partition: u32,
    /// The counts of nodes and of GPUs, each as the power of two that holds it.
    size: (u8, Option<u8>),
}

impl RunClass {
    /// `partition` is any number that tells partitions apart.
    pub fn new(user: Uid, partition: u32, nodes: usize, gpus: usize) -> Self {
        let power = |count: usize| count.next_power_of_two().ilog2() as u8;
        Self { user, partition, size: (power(nodes), (gpus > 0).then(|| power(gpus))) }
    }
}

/// An attempt that succeeded or failed.
#[derive(Clone, Debug)]
pub struct Run {
    pub attempt: Attempt,
    pub class: RunClass,
    /// Attempts that probably run the same program have the same number here.
    pub program: u32,
    /// The array whose tasks form a batch by themselves, or else 0.
    pub array: JobId,
    pub submitted: Time,
    pub ended: Time,
    /// Each node, followed by the GPUs that the attempt had on it.
    pub places: Box<[PlaceId]>,
    pub failure: Option<Box<Failure>>,
}

#[derive(Clone, Debug, Default)]
pub struct Failure {
    /// The places that are known to have failed, if any are, sorted. A GPU comes with its node.
    pub blamed: Vec<PlaceId>,
    /// When the attempt lost the first of those nodes.
    pub lost: Option<Time>,
}

impl Run {
    /// The places on whose record the attempt goes. A failure of a known place is on no other's.
    pub(super) fn counted_places(&self) -> &[PlaceId] {
        let blamed = self.failure.as_ref().map(|failure| &failure.blamed[..]);
        blamed.filter(|blamed| !blamed.is_empty()).unwrap_or(&self.places)
    }
}

/// The attempts that ended in a span of time. The span is halved whenever it holds too many.
pub struct Sample {
    pub(super) since: Time,
    pub(super) until: Time,
    pub(super) runs: Vec<Run>,
    pub(super) places: Vec<Place>,
    nodes: BTreeMap<String, PlaceId>,
    gpus: BTreeMap<(PlaceId, u32), PlaceId>,
    places_of_runs: usize,
}

impl Sample {
    pub fn new(since: Time, until: Time) -> Self {
        let (nodes, gpus) = Default::default();
        Self { since, until, runs: Vec::new(), places: Vec::new(), nodes, gpus, places_of_runs: 0 }
    }

    pub fn node(&mut self, name: &str) -> PlaceId {
        if let Some(known) = self.nodes.get(name) {
            return *known;
        }
        let id = PlaceId(self.places.len() as u32);
        self.places.push(Place { node: name.to_owned(), gpu: None, whole: id });
        self.nodes.insert(name.to_owned(), id);
        id
    }

    pub fn gpu(&mut self, whole: PlaceId, index: u32) -> PlaceId {
        *self.gpus.entry((whole, index)).or_insert_with(|| {
            let node = self.places[whole.index()].node.clone();
            self.places.push(Place { node, gpu: Some(index), whole });
            PlaceId(self.places.len() as u32 - 1)
        })
    }

    pub fn place(&self, id: PlaceId) -> &Place {
        &self.places[id.index()]
    }

    pub(super) fn place_ids(&self) -> impl Iterator<Item = PlaceId> + use<> {
        (0..self.places.len() as u32).map(PlaceId)
    }

    /// Attempts may come in any order.
    pub fn add(&mut self, run: Run) {
        if !(self.since..=self.until).contains(&run.ended) {
            return;
        }
        self.places_of_runs += run.places.len();
        self.runs.push(run);
        while self.runs.len() > MOST_RUNS || self.places_of_runs > MOST_PLACES {
            let since = Time(self.since.0.midpoint(self.until.0) + 1);
            self.since = since;
            self.runs.retain(|run| run.ended >= since);
            self.places_of_runs = self.runs.iter().map(|run| run.places.len()).sum();
        }
    }

    pub(super) fn since(&self, time: Time) -> Vec<&Run> {
        self.runs.iter().filter(|run| run.ended >= time).collect()
    }

    /// Roughly how much memory a search of this sample takes.
    pub fn footprint(&self) -> usize {
        self.runs.len() * RUN_BYTES + self.places_of_runs * PLACE_BYTES
    }
}
