//! Describes the machine's CPUs, memory and GPUs to the leader, and checks the GPUs against the
//! node's configuration.

use muster_proto::v1::{FoundGpu, Hardware, IdleGpus, Site};
use nix::sys::utsname::{UtsName, uname};
use std::ffi::OsStr;
use tokio::sync::watch;
use tracing::warn;

use crate::gpu::{Gpu, GpuMonitor};
use crate::machine;
use crate::machine::topology::Topology;

/// Returns the node's name in the configuration, which differs from the host's name under
/// `NodeHostname`.
pub fn node_name<'a>(site: Option<&'a Site>, host: &'a str) -> &'a str {
    let name = site.and_then(|site| site.node.as_ref()).map(|node| &*node.name);
    name.filter(|name| !name.is_empty()).unwrap_or(host)
}

pub struct NodeHardware {
    topology: Topology,
    pub gpus: GpuMonitor,
    can_deny_devices: bool,
    pub unenforced: Option<String>,
    site: watch::Sender<Site>,
}

impl NodeHardware {
    pub fn new(topology: Topology, gpus: GpuMonitor, can_deny_devices: bool) -> Self {
        Self { topology, gpus, can_deny_devices, unenforced: None, site: watch::Sender::default() }
    }

    pub fn describe(&self) -> Hardware {
        let describe = |gpu: &Gpu| FoundGpu {
            uuid: gpu.uuid.clone(),
            name: gpu.name.clone(),
            near_domains: self.topology.domains_near(&gpu.pci_address),
        };
        let system = uname().ok();
        let field = |get: fn(&UtsName) -> &OsStr| {
            system.as_ref().map_or(String::new(), |system| get(system).to_string_lossy().into())
        };
        Hardware {
            memory_mib: machine::memory_mib(),
            gpus: self.gpus.found(&self.site.borrow()).iter().map(describe).collect(),
            unenforced: self.unenforced.clone().unwrap_or_default(),
            architecture: field(|system| system.machine()),
            operating_system: [
                field(|it| it.sysname()),
                field(|it| it.release()),
                field(|it| it.version()),
            ]
            .join(" "),
            ..self.topology.hardware()
        }
    }

    pub fn uuids(&self) -> Vec<String> {
        self.gpus.found(&self.site.borrow()).into_iter().map(|gpu| gpu.uuid).collect()
    }

    pub fn configure(&self, site: Site) {
        self.gpus.follow(&site);
        if *self.site.borrow() == site {
            return;
        }
        if !self.can_deny_devices && self.gpus.inventory_now(&site).has_devices() {
            warn!("jobs can open each other's GPUs, because no device can be denied here");
        }
        self.site.send_replace(site);
    }

    pub fn site(&self) -> watch::Receiver<Site> {
        self.site.subscribe()
    }

    pub fn idle_gpus(&self) -> Option<IdleGpus> {
        self.gpus.idle(&self.site.borrow())
    }

    /// Why the node should be drained.
    pub fn trouble(&self) -> Option<String> {
        self.gpus.inventory_now(&self.site.borrow()).trouble
    }
}
