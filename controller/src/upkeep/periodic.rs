//! Runs a duty at intervals while this controller leads.

use std::io;
use std::time::Duration;

use muster_core::state::State;
use tokio::time::{Instant, sleep};
use tracing::warn;

use crate::controller::Controller;
use crate::platform::Platform;

/// How often a controller checks whether a periodic duty is due, and how soon a failed one is tried
/// again.
const CHECK: Duration = Duration::from_millis(500);
pub const RETRY: Duration = Duration::from_secs(10);

impl<P: Platform> Controller<P> {
    /// Runs `duty` when this controller starts to lead, and then every `period_s` seconds for as
    /// long as the configuration gives a period.
    pub(super) async fn while_leading<F: Future<Output = io::Result<()>>>(
        &self,
        what: &str,
        period_s: fn(&State) -> Option<u64>,
        duty: impl Fn() -> F,
    ) -> ! {
        let mut last: Option<(Instant, bool)> = None;
        loop {
            let period = Duration::from_secs(self.replica.when(period_s).await);
            let is_due = last.is_none_or(|(when, failed)| {
                when.elapsed() >= if failed { period.min(RETRY) } else { period }
            });
            if self.leader().is_err() {
                last = None;
            } else if is_due {
                let began = Instant::now();
                let done = duty().await;
                last = Some((
                    began,
                    done.inspect_err(|cause| warn!("cannot {what}: {cause}")).is_err(),
                ));
            }
            sleep(CHECK).await;
        }
    }
}
