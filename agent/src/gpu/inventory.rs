//! Matches the GPUs that a node declares with device files, and with what NVML finds.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use muster_proto::v1::{NodeConfig, Site};

use super::{Gpu, NvmlResult, models};
use crate::cgroup::GpuFilter;

struct NodeGpu {
    /// The device number, or `None` if the file is missing or is not a character device.
    number: Option<u64>,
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
        site.node.as_ref().is_some_and(|node| declared(node) > 0 && !node.ignores_nvml)
    }

    pub(super) fn take(site: &Site, result: &NvmlResult) -> Self {
        let Some(node) = site.node.as_ref().filter(|node| declared(node) > 0) else {
            return Self::default();
        };
        let result = if node.ignores_nvml { &NvmlResult::NoLibrary } else { result };
        let declared = declared(node);
        let config_overrides = site.config_overrides;
        let mut inventory = Self { declared, config_overrides, ..Self::default() };
        let found = result.gpus();
        if node.gpu_devices.is_empty() && found.len() < declared {
            inventory.trouble = shortfall(result, declared).filter(|_| !config_overrides);
            return inventory;
        }
        let order = models::assign(&node.gpus, found);
        let mut unlisted = Vec::from_iter(order.iter().map(|&place| (place, &found[place])));
        for file in node.gpu_devices.iter().map(|device| Path::new(&device.file)) {
            let real = file.canonicalize().unwrap_or_else(|_| file.into());
            let is_it =
                |gpu: &Gpu| file_of(gpu).is_some_and(|path| path.file_name() == real.file_name());
            let place = unlisted.iter().position(|(_, gpu)| is_it(gpu));
            inventory.add(Some(file.into()), place.map(|place| unlisted.remove(place)));
        }
        for (place, gpu) in unlisted {
            inventory.add(file_of(gpu), Some((place, gpu)));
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

    fn add(&mut self, file: Option<PathBuf>, found: Option<(usize, &Gpu)>) {
        let index = self.devices.len();
        let metadata = file.as_ref().and_then(|file| file.metadata().ok());
        let number = metadata
            .as_ref()
            .filter(|metadata| metadata.file_type().is_char_device())
            .map(MetadataExt::rdev);
        let fault = found.and_then(|(_, gpu)| gpu.fault.clone()).or_else(|| match metadata {
            None => Some("has no device file".into()),
            Some(_) if number.is_some() || self.config_overrides => None,
            Some(_) => Some("is not a character device".into()),
        });
        if let Some(fault) = fault.filter(|_| index < self.declared) {
            let uuid = found.map(|(_, gpu)| gpu.uuid.clone()).filter(|uuid| !uuid.is_empty());
            let names =
                Vec::from_iter(file.map(|path| path.display().to_string()).into_iter().chain(uuid));
            let names =
                if names.is_empty() { "".into() } else { format!(" ({})", names.join(", ")) };
            self.trouble.get_or_insert(format!("GPU {index}{names} {fault}"));
        }
        let found = found.map(|(place, gpu)| (place, gpu.uuid.clone()));
        self.devices.push(NodeGpu { number, found, is_of_other_type: false });
    }

    /// Returns the filter for a job that has the GPUs at the indexes `own`, or `None` if GPUs are
    /// only counted. Fails if one of the job's GPUs lacks its device file or is of the wrong type.
    pub fn gpu_filter(&self, own: &[u32]) -> Result<Option<GpuFilter>, String> {
        let device = |index: u32| self.devices.get(index as usize);
        let is_unfit = |device: &NodeGpu| device.number.is_none() || device.is_of_other_type;
        if own.iter().any(|&index| device(index).is_none_or(is_unfit)) {
            return self.trouble.clone().map_or(Ok(None), Err);
        }
        let others = (0..).zip(&self.devices).filter(|(index, _)| !own.contains(index));
        let denied = others.filter_map(|(_, device)| device.number).collect();
        let mut visible = own.to_vec();
        visible.sort_by_key(|&index| (device(index).and_then(|gpu| gpu.found.clone()), index));
        Ok(self.has_devices().then_some(GpuFilter { denied, visible }))
    }

    pub fn has_devices(&self) -> bool {
        self.devices.iter().any(|device| device.number.is_some())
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

fn file_of(gpu: &Gpu) -> Option<PathBuf> {
    gpu.minor.map(|minor| format!("/dev/nvidia{minor}").into())
}

fn shortfall(result: &NvmlResult, declared: usize) -> Option<String> {
    match result {
        NvmlResult::Closed | NvmlResult::Pending | NvmlResult::NoLibrary => None,
        NvmlResult::Failed(error) => Some(format!("no GPU can be found: {error}")),
        NvmlResult::Gpus(found) => {
            Some(format!("GPU {0} is missing: NVML finds {0} of {declared}", found.len()))
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use muster_proto::v1::{GpuDevice, GpuGroup};

    use super::*;

    fn site(count: u32, files: &[&str]) -> Site {
        let device = |file: &&str| GpuDevice { file: file.to_string(), near_cpus: Vec::new() };
        let node = NodeConfig {
            gpus: vec![GpuGroup { model: String::new(), count }],
            gpu_devices: files.iter().map(device).collect(),
            ..NodeConfig::default()
        };
        Site { node: Some(node), ..Site::default() }
    }

    fn found(minors: &[u32]) -> NvmlResult {
        let gpu =
            |&minor| Gpu { uuid: format!("GPU-{minor}"), minor: Some(minor), ..Gpu::default() };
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
