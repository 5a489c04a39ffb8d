//! Pseudo-terminals: the one that `--pty` gives, and those that `--unbuffered` does.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use bytes::Bytes;
use muster_proto::v1::TerminalSize;
use nix::pty::{OpenptyResult, Winsize, openpty};
use nix::sys::termios::{
    InputFlags, SetArg, SpecialCharacterIndices, Termios, cfmakeraw, tcgetattr, tcsetattr,
};
use rustix::io::{FdFlags, fcntl_setfd};

/// Many programs draw again only if the size has changed, so it is wrong for long enough to be seen.
const WRONG_SIZE_SPAN: Duration = Duration::from_millis(100);
const CONTROL_D: u8 = 4;

/// The master and the slave.
fn pair(adjust: impl FnOnce(&mut Termios)) -> io::Result<(OwnedFd, OwnedFd)> {
    let OpenptyResult { master, slave } = openpty(None, None)?;
    [&master, &slave].into_iter().try_for_each(|fd| fcntl_setfd(fd, FdFlags::CLOEXEC))?;
    let mut modes = tcgetattr(&slave)?;
    adjust(&mut modes);
    tcsetattr(&slave, SetArg::TCSANOW, &modes)?;
    Ok((master, slave))
}

/// One that changes no byte.
pub fn transparent() -> io::Result<(OwnedFd, OwnedFd)> {
    pair(cfmakeraw)
}

pub struct Terminal {
    pub master: OwnedFd,
    /// Kept open, or the master would read as ended whenever no process had the terminal open.
    pub slave: OwnedFd,
    size: TerminalSize,
    is_wrong_until: Option<Instant>,
}

impl Terminal {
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

    pub fn attend(&mut self) {
        if self.is_wrong_until.take_if(|until| *until <= Instant::now()).is_some() {
            self.apply();
        }
    }

    /// The kernel sends SIGWINCH to the foreground job if this changes anything.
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
