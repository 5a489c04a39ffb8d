//! The signals that a command catches, as one stream.

use std::ffi::CStr;
use std::future::poll_fn;
use std::task::Poll;

use muster_client::console::Exit;
pub use nix::sys::signal::Signal;
use tokio::signal::unix::{self, SignalKind};

pub struct CaughtSignals(Vec<(Signal, unix::Signal)>);

impl CaughtSignals {
    /// Catches these signals from now on, except that SIGHUP stays ignored under `nohup`.
    pub fn catch(signals: &[Signal]) -> Result<Self, Exit> {
        let wanted =
            signals.iter().filter(|&&signal| signal != Signal::SIGHUP || !is_ignored(signal));
        let streams =
            wanted.map(|&signal| Ok((signal, unix::signal(SignalKind::from_raw(signal as i32))?)));
        let streams: std::io::Result<_> = streams.collect();
        streams
            .map(Self)
            .map_err(|error| Exit::error(format_args!("cannot catch signals: {error}")))
    }

    pub async fn next(&mut self) -> Signal {
        self.next_among(|_| true).await
    }

    /// Waits for a signal that asks the command to end. Others are kept for `next`.
    pub async fn termination(&mut self) {
        use Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
        self.next_among(|signal| [SIGHUP, SIGINT, SIGQUIT, SIGTERM].contains(&signal)).await;
    }

    async fn next_among(&mut self, is_wanted: fn(Signal) -> bool) -> Signal {
        poll_fn(|context| {
            let mut streams = self.0.iter_mut().filter(|(it, _)| is_wanted(*it));
            let arrived = streams.find_map(|(signal, stream)| {
                stream.poll_recv(context).is_ready().then_some(*signal)
            });
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Runs `work`. Gives `None` if a signal that asks the command to end comes first.
    pub async fn unless_terminated<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.termination() => None,
            result = work => Some(result),
        }
    }
}

fn is_ignored(signal: Signal) -> bool {
    // SAFETY: zero is a valid `sigaction`, and without a new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Describes a signal in the C library's words, such as `Segmentation fault`.
pub fn describe(number: u32) -> String {
    // SAFETY: `strsignal` gives a string for any number, and the string is copied before this
    // thread calls it again.
    unsafe { CStr::from_ptr(libc::strsignal(number.cast_signed())) }.to_string_lossy().into()
}
