#!/usr/bin/python3
"""Runs a command, and all that it starts, without the system calls that came after Linux 4.18.

Among them are close_range, clone3, pidfd_open and pidfd_send_signal. Usage: old_kernel.py COMMAND...
"""

import ctypes
import errno
import os
import signal
import struct
import sys

# Since Linux 5.1, new calls have the same numbers on every architecture, from this one up.
FIRST_NEW_CALL = 424
LOAD_WORD, JUMP_IF_AT_LEAST, RETURN = 0x20, 0x35, 0x06
FAIL_WITH, ALLOW = 0x0005_0000, 0x7FFF_0000
PR_SET_SECCOMP, MODE_FILTER = 22, 2

instructions = [
    (LOAD_WORD, 0, 0, 0),
    (JUMP_IF_AT_LEAST, 0, 1, FIRST_NEW_CALL),
    (RETURN, 0, 0, FAIL_WITH | errno.ENOSYS),
    (RETURN, 0, 0, ALLOW),
]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *it) for it in instructions))
program = struct.pack("HP", len(instructions), ctypes.addressof(code))
if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_SECCOMP, ctypes.c_ulong(MODE_FILTER), program):
    sys.exit(f"old_kernel.py: cannot install the filter: {os.strerror(ctypes.get_errno())}")

try:
    os.pidfd_open(os.getpid())
except OSError:
    # Python ignores these, and the command would inherit that.
    for ignored in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(ignored, signal.SIG_DFL)
    os.execvp(sys.argv[1], sys.argv[1:])
sys.exit("old_kernel.py: the filter has no effect")
