//! Matches the GPUs that a node declares with device files, and with what NVML finds.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::PathBuf;

use muster_proto::v1::{NodeConfig, Site};

use super::{Gpu, NvmlResult, models};
use crate::cgroup::GpuFilter;
use crate::machine::topology::{SYSFS, cpus_near};

/// What a supervisor needs to know of a GPU.
#[derive(Clone, PartialEq, prost::Message)]
pub struct GpuTraits {
    /// The UUID of a MIG instance, which is its only name in `CUDA_VISIBLE_DEVICES`.
    #[prost(string, optional, tag = "1")]
    pub instance: Option<String>,
    /// As the kernel numbers them.
    #[prost(uint32, repeated, tag = "2")]
    pub near_cpus: Vec<u32>,
}

struct NodeGpu {
    /// The numbers of its devices. Empty if a file is missing or is not a character device.
    numbers: Vec<u64>,
    pci_address: String,
    is_instance: bool,
    /// The GPU's position in NVML's list, and its UUID.
    found: Option<(usize, String)>,
    /// Whether the GPU's model differs from the type that the node declares for it.
    is_of_other_type: bool,
}

#[derive(Default)]
pub struct GpuInventory {
    /// The declared GPUs in index order, then the undeclared ones. Empty if GPUs are only counted.
    devices: Vec<NodeGpu>,
    declared: usize,
    /// Why the node should be drained.
    pub trouble: Option<String>,
    config_overrides: bool,
}

impl GpuInventory {
    pub(super) fn wants_nvml(site: &Site) -> bool {
        site.node.as_ref().is_some_and(|node| declared(node) > 0 && is_surveyed(node))
    }

    pub(super) fn take(site: &Site, result: &NvmlResult) -> Self {
        let Some(node) = site.node.as_ref().filter(|node| declared(node) > 0) else {
            return Self::default();
        };
        let result = if is_surveyed(node) { result } else { &NvmlResult::NoLibrary };
        let declared = declared(node);
        let config_overrides = site.config_overrides;
        let mut inventory = Self { declared, config_overrides, ..Self::default() };
        let found = result.gpus();
        if node.gpu_devices.is_empty() && found.len() < declared {
            inventory.trouble = shortfall(result, node).filter(|_| !config_overrides);
            return inventory;
        }
        let order = models::assign(&node.gpus, found);
        let mut unlisted = Vec::from_iter(order.iter().map(|&place| (place, &found[place])));
        for device in &node.gpu_devices {
            let files = Vec::from_iter(
                [&device.file].into_iter().chain(&device.more_files).map(PathBuf::from),
            );
            let real =
                files.iter().map(|file| file.canonicalize().unwrap_or_else(|_| file.clone()));
            let real = Vec::from_iter(real);
            let is_listed =
                |own: &PathBuf| real.iter().any(|file| file.file_name() == own.file_name());
            let is_it = |gpu: &Gpu| !gpu.files.is_empty() && gpu.files.iter().all(is_listed);
            let place = unlisted.iter().position(|(_, gpu)| is_it(gpu));
            inventory.add(&files, place.map(|place| unlisted.remove(place)));
        }
        for (place, gpu) in unlisted {
            inventory.add(&gpu.files, Some((place, gpu)));
        }
        if node.gpu_devices.is_empty() && !config_overrides {
            inventory.check_types(node, &Vec::from_iter(order.iter().map(|&place| &found[place])));
        }
        inventory
    }

    /// Unless `gres.conf` asks for NVIDIA's GPUs, a type that names no device at all is only a label.
    fn check_types(&mut self, node: &NodeConfig, assigned: &[&Gpu]) {
        let is_strict = node.gpu_variables.is_some_and(|vendors| vendors.nvidia);
        for (index, (model, gpu)) in
            models::declared(&node.gpus).into_iter().zip(assigned).enumerate()
        {
            if !models::is_named(gpu, model)
                && (is_strict || assigned.iter().any(|other| models::is_named(other, model)))
            {
                self.devices[index].is_of_other_type = true;
                let Gpu { uuid, name, .. } = gpu;
                self.trouble.get_or_insert(format!(
                    "GPU {index} ({uuid}) is {name:?}, not of type {model}"
                ));
            }
        }
    }

    fn add(&mut self, files: &[PathBuf], found: Option<(usize, &Gpu)>) {
        let index = self.devices.len();
        let number = |file: &PathBuf| {
            file.metadata().ok().filter(|it| it.file_type().is_char_device()).map(|it| it.rdev())
        };
        let numbers: Option<Vec<_>> = files.iter().map(number).collect();
        let file = files.iter().find(|file| number(file).is_none()).or(files.first());
        let fault = found.and_then(|(_, gpu)| gpu.fault.clone()).or_else(|| match file {
            Some(file) if file.exists() && (numbers.is_some() || self.config_overrides) => None,
            Some(file) if file.exists() => Some("is not a character device".into()),
            _ => Some("has no device file".into()),
        });
        if let Some(fault) = fault.filter(|_| index < self.declared) {
            let uuid = found.map(|(_, gpu)| gpu.uuid.clone()).filter(|uuid| !uuid.is_empty());
            let names =
                Vec::from_iter(file.map(|path| path.display().to_string()).into_iter().chain(uuid));
            let names =
                if names.is_empty() { "".into() } else { format!(" ({})", names.join(", ")) };
            self.trouble.get_or_insert(format!("GPU {index}{names} {fault}"));
        }
        self.devices.push(NodeGpu {
            numbers: numbers.unwrap_or_default(),
            pci_address: found.map(|(_, gpu)| gpu.pci_address.clone()).unwrap_or_default(),
            is_instance: found.is_some_and(|(_, gpu)| gpu.is_instance()),
            found: found.map(|(place, gpu)| (place, gpu.uuid.clone())),
            is_of_other_type: false,
        });
    }

    /// Returns the filter for a job that has the GPUs at the indexes `own`, or `None` if GPUs are
    /// only counted. Fails if one of the job's GPUs lacks its device file or is of the wrong type.
    pub fn gpu_filter(&self, own: &[u32]) -> Result<Option<GpuFilter>, String> {
        let device = |index: u32| self.devices.get(index as usize);
        let is_unfit = |device: &NodeGpu| device.numbers.is_empty() || device.is_of_other_type;
        if own.iter().any(|&index| device(index).is_none_or(is_unfit)) {
            return self.trouble.clone().map_or(Ok(None), Err);
        }
        let allowed = Vec::from_iter(
            own.iter().filter_map(|&index| device(index)).flat_map(|it| &it.numbers),
        );
        let all = self.devices.iter().flat_map(|device| &device.numbers);
        let mut denied = Vec::from_iter(all.filter(|number| !allowed.contains(number)).copied());
        denied.sort_unstable();
        denied.dedup();
        let mut visible = own.to_vec();
        visible.sort_by_key(|&index| (device(index).and_then(|gpu| gpu.found.clone()), index));
        Ok(self.has_devices().then_some(GpuFilter { denied, visible }))
    }

    pub fn has_devices(&self) -> bool {
        self.devices.iter().any(|device| !device.numbers.is_empty())
    }

    pub fn traits(&self) -> Vec<GpuTraits> {
        let traits = self.devices.iter().map(|device| GpuTraits {
            instance: device.found.clone().filter(|_| device.is_instance).map(|(_, uuid)| uuid),
            near_cpus: cpus_near(SYSFS.as_ref(), &device.pci_address),
        });
        traits.collect()
    }

    /// The index and the UUID of each declared GPU that the surveys cover.
    pub fn measured(&self) -> impl Iterator<Item = (u32, &str)> {
        let declared = (0..).zip(&self.devices).take(self.declared);
        declared.filter_map(|(index, device)| Some((index, device.found.as_ref()?.1.as_str())))
    }

    /// Returns the UUIDs of the GPUs at `indexes`, leaving out any that NVML does not know.
    pub fn uuids(&self, indexes: &[u32]) -> Vec<String> {
        let found =
            indexes.iter().filter_map(|&index| self.devices.get(index as usize)?.found.clone());
        found.map(|(_, uuid)| uuid).collect()
    }
}

fn declared(node: &NodeConfig) -> usize {
    node.gpus.iter().map(|group| group.count as usize).sum()
}

fn is_surveyed(node: &NodeConfig) -> bool {
    !node.ignores_nvml || node.finds_amd_gpus
}

fn shortfall(result: &NvmlResult, node: &NodeConfig) -> Option<String> {
    let (finder, declared) = (if node.finds_amd_gpus { "sysfs" } else { "NVML" }, declared(node));
    match result {
        NvmlResult::Closed | NvmlResult::Pending | NvmlResult::NoLibrary => None,
        NvmlResult::Failed(error) => Some(format!("no GPU can be found: {error}")),
        NvmlResult::Gpus(found) => {
            Some(format!("GPU {0} is missing: {finder} finds {0} of {declared}", found.len()))
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use muster_proto::v1::{GpuDevice, GpuGroup};

    use super::*;

    fn site(count: u32, files: &[&str]) -> Site {
        let device = |file: &&str| GpuDevice { file: file.to_string(), ..GpuDevice::default() };
        let node = NodeConfig {
            gpus: vec![GpuGroup { model: String::new(), count }],
            gpu_devices: files.iter().map(device).collect(),
            ..NodeConfig::default()
        };
        Site { node: Some(node), ..Site::default() }
    }

    fn found(minors: &[u32]) -> NvmlResult {
        let gpu = |&minor| Gpu {
            uuid: format!("GPU-{minor}"),
            files: vec![format!("/dev/nvidia{minor}").into()],
            ..Gpu::default()
        };
        NvmlResult::Gpus(minors.iter().map(gpu).collect())
    }

    #[test]
    fn with_no_files_and_no_library_gpus_are_only_counted() {
        let inventory = GpuInventory::take(&site(2, &[]), &NvmlResult::NoLibrary);
        assert_eq!((inventory.gpu_filter(&[1]), inventory.gpu_filter(&[])), (Ok(None), Ok(None)));
        assert_eq!(inventory.trouble, None);
    }

    #[test]
    fn too_few_gpus_are_trouble_unless_the_configuration_stands() {
        let trouble = |site: &Site| GpuInventory::take(site, &found(&[900])).trouble;
        let mut short = site(2, &[]);
        assert_eq!(trouble(&short).unwrap(), "GPU 1 is missing: NVML finds 1 of 2");
        assert!(GpuInventory::take(&short, &found(&[900])).gpu_filter(&[0]).is_err());
        assert_eq!(trouble(&Site { config_overrides: true, ..short.clone() }), None);
        short.node.as_mut().unwrap().ignores_nvml = true;
        assert_eq!(trouble(&short), None);
        assert_eq!(
            trouble(&site(1, &[])).unwrap(),
            "GPU 0 (/dev/nvidia900, GPU-900) has no device file"
        );
        assert_eq!(trouble(&site(0, &[])), None);
    }

    #[test]
    fn a_job_is_denied_the_devices_of_others() {
        let inventory =
            GpuInventory::take(&site(2, &["/dev/null", "/dev/zero"]), &NvmlResult::NoLibrary);
        let minors = |own| {
            let denied = inventory.gpu_filter(own).unwrap().unwrap().denied();
            Vec::from_iter(denied.iter().map(|it| it.minor))
        };
        assert_eq!([minors(&[]), minors(&[1]), minors(&[0, 1])], [vec![3, 5], vec![3], vec![]]);
    }

    #[test]
    fn instances_share_their_gpus_device_and_no_other() {
        let mut site = site(2, &["/dev/null", "/dev/null"]);
        let devices = site.node.iter_mut().flat_map(|node| &mut node.gpu_devices);
        devices
            .zip(["/dev/zero", "/dev/full"])
            .for_each(|(it, own)| it.more_files.push(own.into()));
        let inventory = GpuInventory::take(&site, &NvmlResult::NoLibrary);
        let minors = |own| {
            let denied = inventory.gpu_filter(own).unwrap().unwrap().denied();
            Vec::from_iter(denied.iter().map(|it| it.minor))
        };
        assert_eq!([minors(&[]), minors(&[0]), minors(&[1])], [vec![3, 5, 7], vec![7], vec![5]]);
    }

    #[test]
    fn a_file_is_matched_with_its_gpu_by_minor_number() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name).display().to_string();
        std::fs::write(path("nvidia900"), "").unwrap();
        symlink("nvidia900", path("link")).unwrap();
        let inventory = GpuInventory::take(&site(1, &[&path("link")]), &found(&[901, 900]));
        assert_eq!(inventory.uuids(&[0]), ["GPU-900"]);
        assert!(inventory.trouble.unwrap().ends_with("GPU-900) is not a character device"));
    }
}
