//! The user's terminal, while it stands for one on a node.

use std::io::stdin;
use std::os::fd::AsFd;

use muster_client::console::Exit;
use muster_proto::v1::TerminalSize;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetpgrp, tcgetwinsize, tcsetattr};

/// Standard input in raw mode, until this is dropped.
pub struct Terminal {
    saved: Termios,
    raw: Termios,
}

impl Terminal {
    pub fn raw() -> Result<Self, Exit> {
        let unusable = |error| Exit::error(format_args!("cannot use the terminal: {error}"));
        let saved = tcgetattr(stdin()).map_err(unusable)?;
        let mut raw = saved.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw).map_err(unusable)?;
        // A release build aborts on a panic, and drops nothing.
        let (for_panic, report) = (saved.clone(), std::panic::take_hook());
        std::panic::set_hook(Box::new(move |panic| {
            set(&for_panic);
            report(panic);
        }));
        Ok(Self { saved, raw })
    }

    pub fn reapply(&self) {
        set(&self.raw);
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        set(&self.saved);
    }
}

/// A terminal that is gone, or that another job has, is not this command's to set.
fn set(modes: &Termios) {
    if !is_background(stdin()) {
        tcsetattr(stdin(), OptionalActions::Now, modes).ok();
    }
}

pub fn is_background(terminal: impl AsFd) -> bool {
    tcgetpgrp(terminal).is_ok_and(|group| group != rustix::process::getpgrp())
}

/// `None` unless standard input is a terminal.
pub fn size() -> Option<TerminalSize> {
    let size = tcgetwinsize(stdin()).ok()?;
    Some(TerminalSize { rows: size.ws_row.into(), columns: size.ws_col.into() })
}
