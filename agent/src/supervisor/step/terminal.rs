//! Pseudo-terminals, for `--pty` and `--unbuffered`.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use bytes::Bytes;
use muster_proto::v1::TerminalSize;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::pty::{OpenptyResult, Winsize, openpty};
use nix::sys::termios::{
    InputFlags, SetArg, SpecialCharacterIndices, Termios, cfmakeraw, tcgetattr, tcsetattr,
};

/// How long a wrong size is set to prompt a redraw, because many programs redraw only when the size
/// changes.
const WRONG_SIZE_SPAN: Duration = Duration::from_millis(100);
const CONTROL_D: u8 = 4;

/// Returns the master and the slave, with the modes that `adjust` sets.
fn pair(adjust: impl FnOnce(&mut Termios)) -> io::Result<(OwnedFd, OwnedFd)> {
    let OpenptyResult { master, slave } = openpty(None, None)?;
    for fd in [&master, &slave] {
        fcntl(fd, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
    }
    let mut modes = tcgetattr(&slave)?;
    adjust(&mut modes);
    tcsetattr(&slave, SetArg::TCSANOW, &modes)?;
    Ok((master, slave))
}

/// Opens a pseudo-terminal that passes every byte unchanged.
pub fn transparent() -> io::Result<(OwnedFd, OwnedFd)> {
    pair(cfmakeraw)
}

pub struct PseudoTerminal {
    pub master: OwnedFd,
    /// The slave is kept open, or the master would read an end of file whenever no process had the
    /// terminal open.
    pub slave: OwnedFd,
    size: TerminalSize,
    is_wrong_until: Option<Instant>,
}

impl PseudoTerminal {
    pub fn open(size: Option<TerminalSize>) -> io::Result<Self> {
        let (master, slave) = pair(|modes| modes.input_flags |= InputFlags::IUTF8)?;
        let terminal = Self { master, slave, size: size.unwrap_or_default(), is_wrong_until: None };
        terminal.apply();
        Ok(terminal)
    }

    pub fn resize(&mut self, size: TerminalSize) {
        self.size = size;
        self.apply();
    }

    pub fn prompt_redraw(&mut self) {
        self.is_wrong_until = Some(Instant::now() + WRONG_SIZE_SPAN);
        self.apply();
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.is_wrong_until
    }

    pub fn handle_events(&mut self) {
        if self.is_wrong_until.take_if(|until| *until <= Instant::now()).is_some() {
            self.apply();
        }
    }

    /// Sets the window size. If the size changes, the kernel sends SIGWINCH to the foreground
    /// process group.
    fn apply(&self) {
        let rows = self.size.rows.saturating_sub(self.is_wrong_until.is_some().into());
        let [ws_row, ws_col] =
            [rows, self.size.columns].map(|it| it.try_into().unwrap_or(u16::MAX));
        let size = Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: this request only reads the `Winsize` that it is given.
        unsafe { libc::ioctl(self.master.as_raw_fd(), libc::TIOCSWINSZ, &size) };
    }

    /// What a person would type to end the input.
    pub fn end_of_file(&self) -> Bytes {
        let key = tcgetattr(&self.slave)
            .map(|modes| modes.control_chars[SpecialCharacterIndices::VEOF as usize]);
        vec![key.unwrap_or(CONTROL_D)].into()
    }
}
