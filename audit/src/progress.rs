//! A bar on standard error, if that is a terminal and the work turns out to be long.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const DELAY: Duration = Duration::from_millis(300);

/// It is cleared when it is dropped.
pub struct Bar {
    what: &'static str,
    began: Instant,
    shown: Option<ProgressBar>,
}

impl Bar {
    pub fn new(what: &'static str) -> Self {
        Self { what, began: Instant::now(), shown: None }
    }

    pub fn set(&mut self, (done, all): (u64, u64)) {
        if self.shown.is_none() && self.began.elapsed() >= DELAY {
            let style =
                ProgressStyle::with_template("{msg} [{wide_bar}] {percent:>3}%, {eta} left");
            let style = style.expect("the template is sound").progress_chars("=> ");
            let bar = ProgressBar::new(all).with_style(style).with_message(self.what);
            self.shown = Some(bar.with_finish(ProgressFinish::AndClear));
        }
        if let Some(bar) = &self.shown {
            bar.set_length(all);
            bar.set_position(done);
        }
    }

    /// Takes it away, for as long as it would take to appear.
    pub fn clear(&mut self) {
        *self = Self::new(self.what);
    }
}
