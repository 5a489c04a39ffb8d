//! The node's GPUs: which devices they are, whether they work, and how much jobs use them.
//!
//! Only `nvml` calls NVIDIA's library, on its own thread, because a call hangs if the driver does.
//! The library is open only while the node's configuration needs it, because an open library
//! prevents GPU resets. All other code reads the latest `NvmlSurvey`. Supervisors never load the
//! library. Under `AutoDetect=rsmi`, the same thread surveys AMD's GPUs instead.

mod amd;
mod inventory;
mod mig;
mod models;
mod nvml;

use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use inventory::{GpuInventory, GpuTraits};
use muster_proto::v1::{GpuUsage, Site};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::machine::topology::SYSFS;

/// How long NVML may take over one survey before it counts as hung.
const SURVEY_LIMIT: Duration = Duration::from_secs(120);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gpu {
    /// Empty if the GPU was already lost at the first survey.
    pub uuid: String,
    pub name: String,
    /// The device files that a job needs for it. MIG instances share the first with each other.
    pub files: Vec<PathBuf>,
    /// The PCI address, spelled as in sysfs.
    pub pci_address: String,
    /// What is wrong with the GPU, worded to follow its name, as in "is lost".
    pub fault: Option<String>,
    /// The utilisation in percent, and the bytes of memory in use.
    pub load: Option<(u32, u64)>,
}

impl Gpu {
    fn is_instance(&self) -> bool {
        self.uuid.starts_with("MIG-")
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum NvmlResult {
    Closed,
    Pending,
    NoLibrary,
    Failed(String),
    /// The GPUs in NVML's order, which is that of the PCI bus.
    Gpus(Vec<Gpu>),
}

impl NvmlResult {
    pub fn gpus(&self) -> &[Gpu] {
        if let Self::Gpus(gpus) = self { gpus } else { &[] }
    }
}

struct NvmlSurvey {
    result: NvmlResult,
    at: Instant,
    /// Counts how often the library was opened or closed. A survey thread exits when this changes.
    serial: u64,
    is_amd: bool,
}

impl NvmlSurvey {
    fn restart(&mut self, result: NvmlResult) {
        *self = Self { result, at: Instant::now(), serial: self.serial + 1, ..*self };
    }
}

/// A shared handle on the latest NVML survey. `follow` opens or closes the library, and `inventory`
/// and `meter` read the results.
#[derive(Clone)]
pub struct GpuMonitor(watch::Sender<NvmlSurvey>);

impl GpuMonitor {
    fn new(result: NvmlResult) -> Self {
        Self(watch::Sender::new(NvmlSurvey {
            result,
            at: Instant::now(),
            serial: 0,
            is_amd: false,
        }))
    }

    pub fn none() -> Self {
        Self::new(NvmlResult::NoLibrary)
    }

    pub fn closed() -> Self {
        Self::new(NvmlResult::Closed)
    }

    /// Opens or closes the library, as the node's configuration requires.
    pub fn follow(&self, site: &Site) {
        match GpuInventory::wants_nvml(site) {
            true => self.open(site.node.as_ref().is_some_and(|node| node.finds_amd_gpus)),
            false => self.0.send_modify(|survey| survey.restart(NvmlResult::Closed)),
        }
    }

    fn open(&self, is_amd: bool) {
        let mut opened = None;
        self.0.send_if_modified(|survey| {
            if std::mem::replace(&mut survey.is_amd, is_amd) != is_amd
                || survey.result == NvmlResult::Closed
            {
                survey.restart(NvmlResult::Pending);
                opened = Some(survey.serial);
            }
            opened.is_some()
        });
        let Some(serial) = opened else { return };
        let gpus = self.clone();
        let survey = move || {
            if !is_amd {
                return nvml::survey(|result| gpus.publish(serial, result));
            }
            while gpus.publish(serial, NvmlResult::Gpus(amd::survey(SYSFS.as_ref()))) {
                std::thread::sleep(nvml::PAUSE);
            }
        };
        if let Err(error) = std::thread::Builder::new().name("nvml".into()).spawn(survey) {
            self.publish(serial, NvmlResult::Failed(error.to_string()));
        }
    }

    /// Stores a survey's result. Returns whether the thread with this `serial` should continue.
    fn publish(&self, serial: u64, result: NvmlResult) -> bool {
        self.0.send_if_modified(|survey| {
            let is_current = survey.serial == serial;
            if is_current {
                *survey = NvmlSurvey { result, at: Instant::now(), ..*survey };
            }
            is_current
        })
    }

    /// Returns the GPUs that NVML finds, with the declared ones first and in index order.
    pub fn found(&self, site: &Site) -> Vec<Gpu> {
        let survey = self.0.borrow();
        let found = survey.result.gpus();
        let groups = site.node.as_ref().map_or(&[][..], |node| &node.gpus);
        models::assign(groups, found).into_iter().map(|place| found[place].clone()).collect()
    }

    /// Waits up to `limit` for the first survey since the library was opened.
    pub async fn wait_for_survey(&self, limit: Duration) {
        let mut surveys = self.0.subscribe();
        let _ =
            timeout(limit, surveys.wait_for(|survey| survey.result != NvmlResult::Pending)).await;
    }

    /// Waits for the first survey if the node uses NVML, and then takes the inventory.
    pub async fn inventory(&self, site: &Site) -> GpuInventory {
        if GpuInventory::wants_nvml(site) {
            let age = self.0.borrow().at.elapsed();
            self.wait_for_survey(SURVEY_LIMIT.saturating_sub(age)).await;
        }
        self.inventory_now(site)
    }

    pub fn inventory_now(&self, site: &Site) -> GpuInventory {
        let survey = self.0.borrow();
        let is_open = !matches!(survey.result, NvmlResult::Closed | NvmlResult::NoLibrary);
        let is_hung = is_open && survey.at.elapsed() >= SURVEY_LIMIT;
        let result = survey.result.clone();
        drop(survey);
        let mut inventory = GpuInventory::take(site, &result);
        if is_hung && GpuInventory::wants_nvml(site) {
            let seconds = SURVEY_LIMIT.as_secs();
            inventory.trouble.get_or_insert(format!("the GPUs have not answered for {seconds} s"));
        }
        inventory
    }

    /// Opens the library if no leader has sent a configuration yet, so that a job adopted from an
    /// earlier agent is still measured.
    pub fn meter(self, uuids: Vec<String>) -> GpuUsageMeter {
        let is_unconfigured = self.0.borrow().serial == 0;
        if is_unconfigured && !uuids.is_empty() {
            self.open(false);
        }
        GpuUsageMeter { surveys: self.0.subscribe(), uuids, since: Instant::now() }
    }
}

/// Measures the usage of one job's GPUs.
pub struct GpuUsageMeter {
    surveys: watch::Receiver<NvmlSurvey>,
    uuids: Vec<String>,
    since: Instant,
}

impl GpuUsageMeter {
    /// Waits for a survey, and returns the GPUs' usage since the previous one. Returns `None` if no
    /// survey will come.
    pub async fn next(&mut self) -> Option<GpuUsage> {
        while !self.uuids.is_empty() && self.surveys.changed().await.is_ok() {
            let span = std::mem::replace(&mut self.since, Instant::now()).elapsed();
            if let Some(usage) = measure(self.surveys.borrow().result.gpus(), &self.uuids, span) {
                return Some(usage);
            }
        }
        None
    }
}

/// One sample stands for at most ten survey pauses, because it says nothing about a longer gap.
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
