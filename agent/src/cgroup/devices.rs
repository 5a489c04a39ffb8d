//! Denies a cgroup and its descendants access to some character devices.
//!
//! Cgroup v1 has `devices.deny` for this. On v2 the kernel runs a BPF program, which stays attached
//! until the cgroup is removed.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::errno::Errno;

use super::{at, set};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceNumber {
    pub major: u32,
    pub minor: u32,
}

/// The GPU devices that a job's cgroup denies, and the GPUs that the job can still see.
#[derive(Clone, PartialEq, prost::Message)]
pub struct GpuFilter {
    /// The device numbers of all the GPUs that are not the job's.
    #[prost(uint64, repeated, tag = "1")]
    pub denied: Vec<u64>,
    /// The node's indexes of the job's GPUs, in the order in which the job's programs enumerate
    /// them.
    #[prost(uint32, repeated, tag = "2")]
    pub visible: Vec<u32>,
}

impl GpuFilter {
    pub fn denied(&self) -> Vec<DeviceNumber> {
        let split =
            |&number| DeviceNumber { major: libc::major(number), minor: libc::minor(number) };
        self.denied.iter().map(split).collect()
    }
}

/// Tests whether devices can be denied. Both cgroup versions need privileges that a container's
/// root may lack.
pub(super) fn can_deny(folder: &str, unified: bool) -> bool {
    match unified {
        true => load(&program(&[])).is_ok(),
        false => set(folder, "devices.allow", "c 1:3 r").is_ok(),
    }
}

pub(super) fn deny(folder: &str, unified: bool, devices: &[DeviceNumber]) -> io::Result<()> {
    if unified {
        let attached = load(&program(devices)).and_then(|it| attach(&it, &File::open(folder)?));
        return attached.map_err(|error| at(folder.as_ref(), error));
    }
    devices.iter().try_for_each(|DeviceNumber { major, minor }| {
        set(folder, "devices.deny", &format!("c {major}:{minor} rwm"))
    })
}

// From `linux/bpf.h`.
const BPF_PROG_LOAD: libc::c_int = 5;
const BPF_PROG_ATTACH: libc::c_int = 8;
const BPF_PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const BPF_CGROUP_DEVICE: u32 = 6;
const BPF_F_ALLOW_MULTI: u32 = 2;
const BPF_DEVCG_DEV_CHAR: u32 = 2;

const LOAD_WORD: u8 = 0x61;
const AND: u8 = 0x57;
const MOVE: u8 = 0xb7;
const SKIP_UNLESS_EQUAL: u8 = 0x55;
const EXIT: u8 = 0x95;

#[repr(C)]
struct BpfInstruction {
    code: u8,
    registers: u8,
    offset: i16,
    immediate: u32,
}

fn op(code: u8, target: u8, source: u8, offset: i16, immediate: u32) -> BpfInstruction {
    let registers =
        if cfg!(target_endian = "little") { source << 4 | target } else { target << 4 | source };
    BpfInstruction { code, registers, offset, immediate }
}

/// On entry, register 1 points at three words: the kind of access and device, the major number and
/// the minor number. The program leaves 1 in register 0 to allow the access, and 0 to deny it.
fn program(denied: &[DeviceNumber]) -> Vec<BpfInstruction> {
    let verdict = |allowed| [op(MOVE, 0, 0, 0, allowed), op(EXIT, 0, 0, 0, 0)];
    let mut program = vec![
        op(LOAD_WORD, 2, 1, 0, 0),
        op(AND, 2, 0, 0, 0xffff),
        op(LOAD_WORD, 3, 1, 4, 0),
        op(LOAD_WORD, 4, 1, 8, 0),
    ];
    for device in denied {
        program.extend([
            op(SKIP_UNLESS_EQUAL, 2, 0, 4, BPF_DEVCG_DEV_CHAR),
            op(SKIP_UNLESS_EQUAL, 3, 0, 3, device.major),
            op(SKIP_UNLESS_EQUAL, 4, 0, 2, device.minor),
        ]);
        program.extend(verdict(0));
    }
    program.extend(verdict(1));
    program
}

fn load(program: &[BpfInstruction]) -> io::Result<OwnedFd> {
    #[repr(C)]
    struct Load {
        kind: u32,
        length: u32,
        instructions: u64,
        license: u64,
    }
    let load = Load {
        kind: BPF_PROG_TYPE_CGROUP_DEVICE,
        length: program.len() as u32,
        instructions: program.as_ptr() as u64,
        license: c"Apache-2.0".as_ptr() as u64,
    };
    // SAFETY: this is the start of the command's `bpf_attr`, and what it points at outlives the call.
    let fd = unsafe { libc::syscall(libc::SYS_bpf, BPF_PROG_LOAD, &load, size_of::<Load>()) };
    // SAFETY: the descriptor is new.
    Ok(unsafe { OwnedFd::from_raw_fd(Errno::result(fd)? as i32) })
}

/// The programs of parent and child cgroups run too, and any of them can deny an access.
fn attach(program: &OwnedFd, cgroup: &File) -> io::Result<()> {
    let cgroup = cgroup.as_raw_fd() as u32;
    let program = program.as_raw_fd() as u32;
    let attach = [cgroup, program, BPF_CGROUP_DEVICE, BPF_F_ALLOW_MULTI];
    // SAFETY: this is the start of the command's `bpf_attr`, and holds no pointer.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, BPF_PROG_ATTACH, &attach, size_of_val(&attach)) };
    Ok(Errno::result(result).map(drop)?)
}
