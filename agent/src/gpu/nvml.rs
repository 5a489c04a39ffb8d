//! Polls NVIDIA's library for the state of the machine's GPUs.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use tracing::warn;

use super::{Gpu, NvmlResult, RaisedXid, mig, xid};

pub const PAUSE: Duration = Duration::from_secs(1);
/// The driver may be loaded after the agent has started.
const RETRY_PAUSE: Duration = Duration::from_secs(10);
const LIBRARY_VARIABLE: &str = "MUSTER_NVML_LIBRARY";
const LIBRARY: &str = "libnvidia-ml.so.1";

/// Polls until `publish` returns false, and meanwhile passes each Xid error to `raise`. Returns at
/// once if the library is not installed.
pub fn survey(publish: impl Fn(NvmlResult) -> bool, raise: &(impl Fn(RaisedXid) + Sync)) {
    let named = std::env::var_os(LIBRARY_VARIABLE);
    let (nvml, count) = loop {
        let nvml = Nvml::builder().lib_path(named.as_deref().unwrap_or(LIBRARY.as_ref())).init();
        match nvml.and_then(|nvml| nvml.device_count().map(|count| (nvml, count))) {
            Ok(found) => break found,
            Err(NvmlError::LibloadingError(_)) if named.is_none() => {
                publish(NvmlResult::NoLibrary);
                return;
            }
            Err(error) if publish(NvmlResult::Failed(error.to_string())) => {
                std::thread::sleep(RETRY_PAUSE);
            }
            Err(_) => return,
        }
    };
    let nvml = &nvml;
    let is_over = &AtomicBool::new(false);
    std::thread::scope(|scope| {
        for index in 0..count {
            let watch = move || xid::watch(nvml, index, is_over, raise);
            let thread = std::thread::Builder::new().name("xid".into());
            if let Err(error) = thread.spawn_scoped(scope, watch) {
                warn!("cannot watch NVML's GPU {index} for Xid errors: {error}");
            }
        }
        poll(nvml, count, publish);
        is_over.store(true, Ordering::Relaxed);
    });
}

fn poll(nvml: &Nvml, count: u32, publish: impl Fn(NvmlResult) -> bool) {
    let mut gpus = vec![Gpu::default(); count as usize];
    loop {
        for (index, gpu) in (0..).zip(&mut gpus) {
            gpu.load = None;
            gpu.fault = examine(nvml, index, gpu).unwrap_or_else(|error| Some(explain(&error)));
        }
        let with_instances = gpus.iter().flat_map(|gpu| {
            let device = nvml.device_by_uuid(gpu.uuid.as_str()).ok();
            let instances = device.and_then(|device| mig::instances(nvml, &device, gpu));
            instances.unwrap_or_else(|| vec![gpu.clone()])
        });
        if !publish(NvmlResult::Gpus(with_instances.collect())) {
            return;
        }
        std::thread::sleep(PAUSE);
    }
}

/// Updates `gpu` and returns its fault, if any. A known GPU is looked up by UUID, because indexes
/// shift when a GPU is removed.
fn examine(nvml: &Nvml, index: u32, gpu: &mut Gpu) -> Result<Option<String>, NvmlError> {
    if gpu.uuid.is_empty() {
        *gpu = identify(&nvml.device_by_index(index)?)?;
    }
    let device = nvml.device_by_uuid(gpu.uuid.as_str())?;
    let rates = offered(device.utilization_rates())?;
    let used = offered(device.memory_info())?.map(|memory| memory.used);
    gpu.load = rates.as_ref().map(|rates| rates.gpu).zip(used);
    gpu.has_other_work =
        rates.is_some_and(|rates| rates.gpu == 0 && (rates.memory > 0 || may_code_video(&device)));
    let errors = offered(device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile))?;
    Ok(errors.filter(|&count| count > 0).map(|_| "has had an uncorrectable memory error".into()))
}

/// The video engines run no kernel, so the GPU's utilisation leaves them out.
fn may_code_video(device: &Device) -> bool {
    [Device::decoder_utilization, Device::encoder_utilization].into_iter().any(|read| {
        match read(device) {
            Ok(engine) => engine.utilization > 0,
            Err(error) => !matches!(error, NvmlError::NotSupported),
        }
    })
}

fn identify(device: &Device) -> Result<Gpu, NvmlError> {
    let pci = offered(device.pci_info())?;
    let address = pci.map(|pci| format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device));
    Ok(Gpu {
        uuid: device.uuid()?,
        name: offered(device.name())?.unwrap_or_default(),
        files: Vec::from_iter(
            offered(device.minor_number())?.map(|it| format!("/dev/nvidia{it}").into()),
        ),
        pci_address: address.unwrap_or_default(),
        ..Gpu::default()
    })
}

/// Turns an error into `None` unless the GPU has failed, because models and drivers differ in what
/// they report.
fn offered<T>(answer: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match answer {
        Err(error @ (NvmlError::GpuLost | NvmlError::ResetRequired)) => Err(error),
        answer => Ok(answer.ok()),
    }
}

fn explain(error: &NvmlError) -> String {
    match error {
        NvmlError::GpuLost | NvmlError::NotFound => "is lost".into(),
        NvmlError::ResetRequired => "needs a reset".into(),
        other => format!("cannot be reached: {other}"),
    }
}
