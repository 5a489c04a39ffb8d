//! The node's GPUs: which devices they are, whether they work, and how much jobs use them.
//!
//! Only `nvml` and `xid` call NVIDIA's library, on their own threads, because a call hangs if the
//! driver does. The library is open only while the node's configuration needs it, because an open library
//! prevents GPU resets. All other code reads the latest `NvmlSurvey`. Supervisors never load the
//! library. Under `AutoDetect=rsmi`, the same thread surveys AMD's GPUs instead.

mod amd;
mod idle;
mod inventory;
mod meter;
mod mig;
mod models;
mod nvml;
mod xid;

use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use inventory::{GpuInventory, GpuTraits};
pub use meter::{GpuSample, GpuUsageMeter};
use muster_proto::v1::{IdleGpus, Site};
use tokio::sync::{broadcast, watch};
use tokio::time::timeout;
pub use xid::RaisedXid;

use self::idle::IdleTimes;
use crate::machine::topology::SYSFS;

/// How long NVML may take over one survey before it counts as hung.
const SURVEY_LIMIT: Duration = Duration::from_secs(120);
/// The longest time that one survey stands for. It says nothing about a longer gap.
const LONGEST_GAP: Duration = Duration::from_secs(10);
/// How many Xid errors may wait to be read.
const XIDS_WAITING: usize = 256;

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
    /// Whether the GPU runs no kernel, but may be copying memory or coding video.
    pub has_other_work: bool,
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
    idle: IdleTimes,
}

impl NvmlSurvey {
    fn restart(&mut self, result: NvmlResult) {
        self.serial += 1;
        self.note(result);
    }

    fn note(&mut self, result: NvmlResult) {
        self.at = Instant::now();
        self.idle.note(self.at, result.gpus());
        self.result = result;
    }
}

/// A shared handle on the latest NVML survey. `follow` opens or closes the library, and `inventory`
/// and `meter` read the results.
#[derive(Clone)]
pub struct GpuMonitor {
    survey: watch::Sender<NvmlSurvey>,
    xids: broadcast::Sender<RaisedXid>,
}

impl GpuMonitor {
    fn new(result: NvmlResult) -> Self {
        let idle = IdleTimes::default();
        let survey = NvmlSurvey { result, at: Instant::now(), serial: 0, is_amd: false, idle };
        Self { survey: watch::Sender::new(survey), xids: broadcast::Sender::new(XIDS_WAITING) }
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
            false => self.survey.send_modify(|survey| survey.restart(NvmlResult::Closed)),
        }
    }

    fn open(&self, is_amd: bool) {
        let mut opened = None;
        self.survey.send_if_modified(|survey| {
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
                let raise = |error| drop(gpus.xids.send(error));
                return nvml::survey(|result| gpus.publish(serial, result), &raise);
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
        self.survey.send_if_modified(|survey| {
            let is_current = survey.serial == serial;
            if is_current {
                survey.note(result);
            }
            is_current
        })
    }

    /// Returns the GPUs that NVML finds, with the declared ones first and in index order.
    pub fn found(&self, site: &Site) -> Vec<Gpu> {
        let survey = self.survey.borrow();
        let found = survey.result.gpus();
        let groups = site.node.as_ref().map_or(&[][..], |node| &node.gpus);
        models::assign(groups, found).into_iter().map(|place| found[place].clone()).collect()
    }

    /// Waits up to `limit` for the first survey since the library was opened.
    pub async fn wait_for_survey(&self, limit: Duration) {
        let mut surveys = self.survey.subscribe();
        let _ =
            timeout(limit, surveys.wait_for(|survey| survey.result != NvmlResult::Pending)).await;
    }

    /// Waits for the first survey if the node uses NVML, and then takes the inventory.
    pub async fn inventory(&self, site: &Site) -> GpuInventory {
        if GpuInventory::wants_nvml(site) {
            let age = self.survey.borrow().at.elapsed();
            self.wait_for_survey(SURVEY_LIMIT.saturating_sub(age)).await;
        }
        self.inventory_now(site)
    }

    pub fn inventory_now(&self, site: &Site) -> GpuInventory {
        let survey = self.survey.borrow();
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

    /// The Xid errors from now on.
    pub fn xids(&self) -> broadcast::Receiver<RaisedXid> {
        self.xids.subscribe()
    }

    /// Returns `None` if no GPU is known to be idle.
    pub fn idle(&self, site: &Site) -> Option<IdleGpus> {
        let inventory = self.inventory_now(site);
        let survey = self.survey.borrow();
        let now = Instant::now();
        let idle = |(index, uuid)| Some((index, survey.idle.of(now, uuid)?.as_millis() as u64));
        let report = IdleGpus {
            idle_ms: inventory.measured().filter_map(idle).collect(),
            age_ms: (now - survey.at).as_millis() as u64,
        };
        (!report.idle_ms.is_empty()).then_some(report)
    }

    /// Opens the library if no leader has sent a configuration yet, so that a job adopted from an
    /// earlier agent is still measured.
    pub fn meter(self, uuids: Vec<String>) -> GpuUsageMeter {
        let is_unconfigured = self.survey.borrow().serial == 0;
        if is_unconfigured && !uuids.is_empty() {
            self.open(false);
        }
        GpuUsageMeter { surveys: self.survey.subscribe(), uuids, since: Instant::now() }
    }
}
