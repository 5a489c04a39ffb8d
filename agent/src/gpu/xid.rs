//! Waits for the Xid errors of one of NVIDIA's GPUs.
//!
//! Each GPU has a thread and a set of events of its own. NVML keeps only the last Xid, so one that is
//! not taken at once may be lost, and `nvml-wrapper` frees a whole set if one GPU offers no events.

use std::sync::atomic::{AtomicBool, Ordering};

use nvml_wrapper::Nvml;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use tracing::warn;

use super::nvml::PAUSE;

/// An error that the driver has raised.
#[derive(Clone, Debug)]
pub struct RaisedXid {
    pub uuid: String,
    /// 0 if the driver does not say.
    pub xid: u32,
}

/// Passes each error of the GPU at `index` to `raise`, until `is_over` is set.
pub fn watch(nvml: &Nvml, index: u32, is_over: &AtomicBool, raise: impl Fn(RaisedXid)) {
    let subscribe = || {
        let device = nvml.device_by_index(index)?;
        let events =
            device.register_events(EventTypes::CRITICAL_XID_ERROR, nvml.create_event_set()?);
        Ok::<_, NvmlError>((device.uuid()?, events.map_err(|failure| failure.error)?))
    };
    let (uuid, events) = match subscribe() {
        Ok(subscribed) => subscribed,
        Err(error) => return warn!("cannot watch NVML's GPU {index} for Xid errors: {error}"),
    };
    while !is_over.load(Ordering::Relaxed) {
        let xid = match events.wait(PAUSE.as_millis() as u32).map(|event| event.event_data) {
            Ok(Some(XidError::Value(xid))) => xid.try_into().unwrap_or(0),
            Ok(Some(XidError::Unknown)) => 0,
            Ok(None) | Err(NvmlError::Timeout) => continue,
            // The survey reports a GPU that is lost.
            Err(_) => {
                std::thread::sleep(PAUSE);
                continue;
            }
        };
        raise(RaisedXid { uuid: uuid.clone(), xid });
    }
}
