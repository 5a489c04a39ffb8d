//! Reads and sets the modes and size of the user's terminal.

use std::io;
use std::io::stdin;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Mutex;

use muster_client::console::Exit;
use muster_proto::v1::TerminalSize;
use nix::sys::termios::{
    InputFlags, LocalFlags, OutputFlags, SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr,
};
use nix::unistd::{getpgrp, tcgetpgrp};

/// Keeps standard input in raw mode until it is dropped.
pub struct RawTerminal {
    saved: Termios,
    raw: Termios,
}

impl RawTerminal {
    pub fn raw() -> Result<Self, Exit> {
        let unusable = |error| {
            Exit::error(format_args!("cannot use the terminal: {}", io::Error::from(error)))
        };
        let saved = current_modes().map_err(unusable)?;
        let mut raw = saved.clone();
        cfmakeraw(&mut raw);
        tcsetattr(stdin(), SetArg::TCSANOW, &raw).map_err(unusable)?;
        // A release build aborts on a panic without running destructors, so a hook restores the
        // modes.
        let for_panic = Mutex::new(saved.clone());
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if let Ok(saved) = for_panic.lock() {
                set(&saved);
            }
            report(panic);
        }));
        Ok(Self { saved, raw })
    }

    pub fn reapply(&self) {
        set(&self.raw);
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        set(&self.saved);
    }
}

/// Sets the modes, unless another process group has the terminal. An error means that the terminal
/// is gone, and is ignored.
fn set(modes: &Termios) {
    if !is_background(stdin()) {
        tcsetattr(stdin(), SetArg::TCSANOW, modes).ok();
    }
}

/// The modes of standard input. The flags that nix has no name for are kept, so that restoring the
/// modes loses none.
pub fn current_modes() -> nix::Result<Termios> {
    let mut modes = tcgetattr(stdin())?;
    let all = libc::termios::from(modes.clone());
    modes.input_flags = InputFlags::from_bits_retain(all.c_iflag);
    modes.output_flags = OutputFlags::from_bits_retain(all.c_oflag);
    modes.local_flags = LocalFlags::from_bits_retain(all.c_lflag);
    Ok(modes)
}

pub fn is_background(terminal: impl AsFd) -> bool {
    // The group is 0 if the terminal has no foreground group that this process can see.
    tcgetpgrp(terminal).is_ok_and(|group| group.as_raw() != 0 && group != getpgrp())
}

/// The size of the terminal on standard input, or `None` if that is not a terminal.
pub fn size() -> Option<TerminalSize> {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: TIOCGWINSZ writes one `winsize` through the pointer, which is valid for the call.
    let status = unsafe { libc::ioctl(stdin().as_raw_fd(), libc::TIOCGWINSZ, &raw mut size) };
    (status == 0).then(|| TerminalSize { rows: size.ws_row.into(), columns: size.ws_col.into() })
}
