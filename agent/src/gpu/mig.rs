//! The MIG instances of an NVIDIA GPU. Each is scheduled and fenced as a GPU of its own.

use std::ffi::c_uint;
use std::fs;
use std::path::PathBuf;

use nvml_wrapper::{Device, Nvml};

use super::Gpu;

/// The driver's table of the devices that grant access to instances.
const CAPABILITIES: &str = "/proc/driver/nvidia-caps/mig-minors";

/// The instances on `parent`, which NVML knows as `device`. `None` unless the GPU is in MIG mode.
pub fn instances(nvml: &Nvml, device: &Device, parent: &Gpu) -> Option<Vec<Gpu>> {
    device.mig_mode().ok().filter(|mode| mode.current == 1)?;
    let table = fs::read_to_string(CAPABILITIES).unwrap_or_default();
    let minor = device.minor_number().ok()?;
    let slots = (0..device.mig_device_count().ok()?)
        .filter_map(|slot| device.mig_device_by_index(slot).ok());
    let instances = slots.filter_map(|instance| {
        let library = nvml.lib();
        let [gpu_instance, compute_instance] =
            [&library.nvmlDeviceGetGpuInstanceId, &library.nvmlDeviceGetComputeInstanceId].map(
                |get| {
                    let mut id: c_uint = 0;
                    // SAFETY: the handle is NVML's own, and the call writes only the id.
                    (unsafe { get.as_ref().ok()?(instance.handle(), &mut id) } == 0).then_some(id)
                },
            );
        let capabilities = capability_files(&table, minor, gpu_instance?, compute_instance?)?;
        Some(Gpu {
            uuid: instance.uuid().ok()?,
            name: instance.name().ok()?,
            files: parent.files.iter().cloned().chain(capabilities).collect(),
            load: None,
            ..parent.clone()
        })
    });
    Some(instances.collect())
}

fn capability_files(table: &str, gpu: u32, instance: u32, compute: u32) -> Option<[PathBuf; 2]> {
    let file = |name: String| {
        let minor = table.lines().find_map(|line| line.strip_prefix(&name)?.strip_prefix(' '))?;
        Some(PathBuf::from(format!("/dev/nvidia-caps/nvidia-cap{}", minor.trim())))
    };
    let own = format!("gpu{gpu}/gi{instance}");
    Some([file(format!("{own}/access"))?, file(format!("{own}/ci{compute}/access"))?])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_instance_needs_two_capabilities() {
        let table = "config 1\ngpu0/gi1/access 12\ngpu0/gi1/ci0/access 13\ngpu0/gi10/access 93\n";
        let files = [12, 13].map(|minor| format!("/dev/nvidia-caps/nvidia-cap{minor}").into());
        assert_eq!(capability_files(table, 0, 1, 0), Some(files));
        assert_eq!(capability_files(table, 0, 10, 0), None);
    }
}
