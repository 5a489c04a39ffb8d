//! What the Xid errors of NVIDIA's driver mean.

/// What an Xid most often points at. No number is proof: failing memory can cause any of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum XidCause {
    Application,
    Hardware,
    /// The driver, or the GPU's firmware.
    Driver,
    Unclear,
}

use XidCause::{Application, Driver, Hardware, Unclear};

const XIDS: &[(u32, XidCause, &str)] = &[
    (8, Unclear, "a GPU that stopped processing"),
    (13, Application, "an exception in a running kernel"),
    (31, Application, "an access to an invalid address"),
    (32, Unclear, "a corrupted stream of commands"),
    (38, Driver, "an error in the driver's firmware"),
    (43, Application, "a program that was stopped after its own fault"),
    (45, Unclear, "a clean-up after a killed program or an earlier error"),
    (48, Hardware, "an uncorrectable memory error"),
    (61, Driver, "a warning from a microcontroller"),
    (62, Driver, "a halted microcontroller"),
    (63, Hardware, "failing memory that is to be remapped"),
    (64, Hardware, "failing memory that could not be remapped"),
    (68, Unclear, "an exception in the video decoder"),
    (69, Unclear, "an invalid command to the graphics engine"),
    (74, Hardware, "an NVLink error"),
    (79, Hardware, "a GPU that has fallen off the bus"),
    (92, Hardware, "a high rate of corrected memory errors"),
    (94, Hardware, "an uncorrectable memory error that reached one program"),
    (95, Hardware, "an uncorrectable memory error that may have reached every program"),
    (109, Unclear, "a context switch that timed out"),
    (119, Driver, "a call to the GPU's system processor that timed out"),
    (120, Driver, "an error in the GPU's system processor"),
    (136, Hardware, "an NVLink that could not be trained"),
    (137, Application, "an access over NVLink without the right to it"),
    (140, Hardware, "an uncorrectable memory error from which the driver could not recover"),
    (143, Hardware, "a GPU that could not be initialised"),
    (144, Hardware, "an NVLink error"),
    (145, Hardware, "an NVLink error"),
    (146, Hardware, "an NVLink error"),
    (147, Hardware, "an NVLink error"),
    (148, Hardware, "an NVLink error"),
    (149, Hardware, "an NVLink error"),
    (150, Hardware, "an NVLink error"),
    (154, Unclear, "a request for recovery after another error"),
];

fn find(xid: u32) -> Option<(u32, XidCause, &'static str)> {
    XIDS.iter().copied().find(|row| row.0 == xid)
}

pub fn cause(xid: u32) -> XidCause {
    find(xid).map_or(Unclear, |row| row.1)
}

/// Whether the Xid points at the GPU or its driver, and not at a program.
pub fn is_a_fault(xid: u32) -> bool {
    matches!(cause(xid), Hardware | Driver)
}

/// Such as `Xid 74, an NVLink error, which points at the hardware`.
pub fn explain(xid: u32) -> String {
    let Some((_, cause, meaning)) = find(xid) else {
        return match xid {
            0 => "an Xid without a number, which the kernel's log may have".into(),
            _ => format!("Xid {xid}, which only NVIDIA's catalogue explains"),
        };
    };
    let culprit = match cause {
        Application => "the application",
        Hardware => "the hardware",
        Driver => "the driver or the firmware",
        Unclear => "neither the hardware nor the application by itself",
    };
    format!("Xid {xid}, {meaning}, which points at {culprit}")
}
