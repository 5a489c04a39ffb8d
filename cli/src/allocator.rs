//! Chooses the memory allocator by the name that the binary is called under.
//!
//! With the C library's allocator, a fifth of a busy controller's time goes to allocation. But
//! mimalloc touches a hundred pages as it starts, which is a quarter of a short command's time.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::{CStr, c_char};
use std::sync::LazyLock;

use mimalloc::MiMalloc;

/// The programs that allocate too little to repay mimalloc's start.
const SHORT_LIVED: [&CStr; 8] = [
    c"salloc",
    c"sbatch",
    c"scancel",
    c"scontrol",
    c"sinfo",
    c"squeue",
    c"srun",
    muster_agent::SUPERVISOR_NAME,
];

unsafe extern "C" {
    /// The last part of `argv[0]`. The C library sets it before any other code runs.
    static program_invocation_short_name: *const c_char;
}

static IS_SHORT_LIVED: LazyLock<bool> = LazyLock::new(|| {
    // SAFETY: the pointer is to a string that lasts as long as the process, even if `argv` is empty.
    SHORT_LIVED.contains(&unsafe { CStr::from_ptr(program_invocation_short_name) })
});

pub struct ByProgram;

// SAFETY: each call is passed on unchanged, and always to the same allocator in one process.
unsafe impl GlobalAlloc for ByProgram {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the trait's contract.
        unsafe { if *IS_SHORT_LIVED { System.alloc(layout) } else { MiMalloc.alloc(layout) } }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the trait's contract.
        unsafe {
            if *IS_SHORT_LIVED {
                System.alloc_zeroed(layout)
            } else {
                MiMalloc.alloc_zeroed(layout)
            }
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the trait's contract.
        unsafe {
            if *IS_SHORT_LIVED {
                System.dealloc(block, layout)
            } else {
                MiMalloc.dealloc(block, layout)
            }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller keeps the trait's contract.
        unsafe {
            match *IS_SHORT_LIVED {
                true => System.realloc(block, layout, size),
                false => MiMalloc.realloc(block, layout, size),
            }
        }
    }
}
