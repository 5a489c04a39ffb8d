//! The node's GPUs: which devices they are, whether they work, and how much jobs use them.
//!
//! Only `nvml` calls NVIDIA's library, on a thread of its own, because a call can hang with the driver.
//! The library is open only while the node's configuration has a use for it, since no GPU can be reset
//! meanwhile. All else reads the last `Survey`. Supervisors never load the library.

mod inventory;
mod models;
mod nvml;

use std::time::{Duration, Instant};

pub use inventory::{Fence, Inventory};
use muster_proto::v1::{GpuUsage, Site};
use tokio::sync::watch;
use tokio::time::timeout;

/// How long NVML may take over one survey before it counts as hung.
const SURVEY_LIMIT: Duration = Duration::from_secs(120);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gpu {
    /// Empty if it was already lost when it was found.
    pub uuid: String,
    pub name: String,
    pub minor: Option<u32>,
    /// As sysfs spells it.
    pub pci_address: String,
    /// What is wrong, to follow its name.
    pub fault: Option<String>,
    /// The share of the time for which it is busy, in percent, and the bytes in use.
    pub load: Option<(u32, u64)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Finding {
    Closed,
    Pending,
    NoLibrary,
    Failed(String),
    /// In NVML's order, which is that of the PCI bus.
    Gpus(Vec<Gpu>),
}

impl Finding {
    pub fn gpus(&self) -> &[Gpu] {
        if let Self::Gpus(gpus) = self { gpus } else { &[] }
    }
}

struct Survey {
    finding: Finding,
    at: Instant,
    /// Counts the times that the library was opened or closed. A thread surveys until it changes.
    serial: u64,
}

impl Survey {
    fn restart(&mut self, finding: Finding) {
        *self = Self { finding, at: Instant::now(), serial: self.serial + 1 };
    }
}

#[derive(Clone)]
pub struct Gpus(watch::Sender<Survey>);

impl Gpus {
    fn new(finding: Finding) -> Self {
        Self(watch::Sender::new(Survey { finding, at: Instant::now(), serial: 0 }))
    }

    pub fn none() -> Self {
        Self::new(Finding::NoLibrary)
    }

    pub fn closed() -> Self {
        Self::new(Finding::Closed)
    }

    /// Opens the library or closes it.
    pub fn follow(&self, site: &Site) {
        match Inventory::wants_nvml(site) {
            true => self.open(),
            false => self.0.send_modify(|survey| survey.restart(Finding::Closed)),
        }
    }

    fn open(&self) {
        let mut opened = None;
        self.0.send_if_modified(|survey| {
            if survey.finding == Finding::Closed {
                survey.restart(Finding::Pending);
                opened = Some(survey.serial);
            }
            opened.is_some()
        });
        let Some(serial) = opened else { return };
        let gpus = self.clone();
        let survey = move || nvml::survey(|finding| gpus.publish(serial, finding));
        if let Err(error) = std::thread::Builder::new().name("nvml".into()).spawn(survey) {
            self.publish(serial, Finding::Failed(error.to_string()));
        }
    }

    /// Returns whether more is wanted.
    fn publish(&self, serial: u64, finding: Finding) -> bool {
        self.0.send_if_modified(|survey| {
            let is_current = survey.serial == serial;
            if is_current {
                *survey = Survey { finding, at: Instant::now(), serial };
            }
            is_current
        })
    }

    /// What NVML finds, with the node's declared GPUs first and in their order.
    pub fn found(&self, site: &Site) -> Vec<Gpu> {
        let survey = self.0.borrow();
        let found = survey.finding.gpus();
        let groups = site.node.as_ref().map_or(&[][..], |node| &node.gpus);
        models::deal(groups, found).into_iter().map(|place| found[place].clone()).collect()
    }

    /// Waits for the first survey.
    pub async fn settle(&self, limit: Duration) {
        let mut surveys = self.0.subscribe();
        let _ = timeout(limit, surveys.wait_for(|it| it.finding != Finding::Pending)).await;
    }

    /// Waits for the first survey if it could matter.
    pub async fn inventory(&self, site: &Site) -> Inventory {
        if Inventory::wants_nvml(site) {
            let age = self.0.borrow().at.elapsed();
            self.settle(SURVEY_LIMIT.saturating_sub(age)).await;
        }
        self.inventory_now(site)
    }

    pub fn inventory_now(&self, site: &Site) -> Inventory {
        let survey = self.0.borrow();
        let is_open = !matches!(survey.finding, Finding::Closed | Finding::NoLibrary);
        let is_hung = is_open && survey.at.elapsed() >= SURVEY_LIMIT;
        let finding = survey.finding.clone();
        drop(survey);
        let mut inventory = Inventory::take(site, &finding);
        if is_hung && Inventory::wants_nvml(site) {
            let seconds = SURVEY_LIMIT.as_secs();
            inventory.trouble.get_or_insert(format!("NVML has not answered for {seconds} s"));
        }
        inventory
    }

    /// A job that an earlier agent measured is measured again, even before a leader is heard from.
    pub fn meter(self, uuids: Vec<String>) -> Meter {
        let is_unconfigured = self.0.borrow().serial == 0;
        if is_unconfigured && !uuids.is_empty() {
            self.open();
        }
        Meter { surveys: self.0.subscribe(), uuids, since: Instant::now() }
    }
}

/// Follows one job's GPUs.
pub struct Meter {
    surveys: watch::Receiver<Survey>,
    uuids: Vec<String>,
    since: Instant,
}

impl Meter {
    /// Waits for a survey, and returns what they have done since the last. `None` if none will come.
    pub async fn next(&mut self) -> Option<GpuUsage> {
        while !self.uuids.is_empty() && self.surveys.changed().await.is_ok() {
            let span = std::mem::replace(&mut self.since, Instant::now()).elapsed();
            if let Some(usage) = measure(self.surveys.borrow().finding.gpus(), &self.uuids, span) {
                return Some(usage);
            }
        }
        None
    }
}

/// One sample says nothing of a long gap before it.
fn measure(gpus: &[Gpu], uuids: &[String], span: Duration) -> Option<GpuUsage> {
    let span_ms = span.min(nvml::PAUSE * 10).as_millis() as u64;
    let loads = gpus.iter().filter(|gpu| uuids.contains(&gpu.uuid)).filter_map(|gpu| gpu.load);
    let usage = |(percent, peak_memory_bytes): (u32, u64)| GpuUsage {
        busy_ms: span_ms * u64::from(percent.min(100)) / 100,
        peak_memory_bytes,
    };
    loads.map(usage).reduce(add)
}

pub fn add(a: GpuUsage, b: GpuUsage) -> GpuUsage {
    GpuUsage {
        busy_ms: a.busy_ms + b.busy_ms,
        peak_memory_bytes: a.peak_memory_bytes.max(b.peak_memory_bytes),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn busy_time_adds_up_and_memory_does_not() {
        let gpu = |uuid: &str, load| Gpu { uuid: uuid.into(), load, ..Gpu::default() };
        let gpus = [
            gpu("a", Some((50, 7))),
            gpu("b", Some((100, 99))),
            gpu("c", Some((25, 9))),
            gpu("d", None),
        ];
        let of =
            |uuids: [&str; 2]| measure(&gpus, &uuids.map(String::from), Duration::from_secs(2));
        assert_eq!(of(["a", "c"]), Some(GpuUsage { busy_ms: 1500, peak_memory_bytes: 9 }));
        assert_eq!(of(["d", "e"]), None);
    }
}
