//! Lets package managers work in a container whose root is the user.
//!
//! Such a container has only one uid and one gid, so a change to any other would fail. As under pyxis,
//! those calls report success and do nothing.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_long, sock_filter};
use nix::errno::Errno;

const FEIGNED: &[c_long] = &[
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chown,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_lchown,
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_setgid,
    libc::SYS_setgroups,
    libc::SYS_setregid,
    libc::SYS_setresgid,
    libc::SYS_setresuid,
    libc::SYS_setreuid,
    libc::SYS_setuid,
];
/// `AUDIT_ARCH_X86_64` or `AUDIT_ARCH_AARCH64`.
const ARCHITECTURE: u32 = if cfg!(target_arch = "x86_64") { 0xc000_003e } else { 0xc000_00b7 };

/// The caller must have set `no_new_privs`.
pub fn feign_changes_of_ids() -> nix::Result<()> {
    let step = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0);
    let skip = |value, if_equal, if_not| step(BPF_JMP | BPF_JEQ | BPF_K, value, if_equal, if_not);
    let count = FEIGNED.len() as u8;
    let mut filter = vec![
        load(std::mem::offset_of!(libc::seccomp_data, arch)),
        skip(ARCHITECTURE, 0, count + 1),
        load(std::mem::offset_of!(libc::seccomp_data, nr)),
    ];
    filter.extend((0..).zip(FEIGNED).map(|(index, &call)| skip(call as u32, count - index, 0)));
    // An errno of 0 is a success.
    filter.extend(
        [libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_ERRNO].map(|it| step(BPF_RET, it, 0, 0)),
    );
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // Without the flag, older kernels would slow the task down with a mitigation for Spectre.
    let flags = libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: the kernel only reads the program, which outlives the call.
    let set =
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) };
    Errno::result(set).map(drop)
}
