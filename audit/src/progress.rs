//! A progress bar on standard error. It appears only on a terminal, and only if the work takes long.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const DELAY: Duration = Duration::from_millis(300);

/// Call `set` as the work goes on. Dropping the value clears the bar.
pub struct TerminalProgress {
    what: &'static str,
    began: Instant,
    shown: Option<ProgressBar>,
}

impl TerminalProgress {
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

    /// Hides the bar, which may appear again after the usual delay.
    pub fn clear(&mut self) {
        *self = Self::new(self.what);
    }
}
