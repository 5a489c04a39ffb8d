//! What controllers do for auditors unasked. Each removes erased bytes from its own disk. The leader also
//! erases what has outlived its retention, and hands out heads.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use muster_core::audit::{Retention, statement};
use muster_core::state::State;
use muster_proto::json::Json;
use muster_proto::v1::{Head, User};
use muster_raft::Runtime;
use muster_slurm::limits::NAMES_PER_ERASURE;
use muster_slurm::units::Time;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use crate::leader::Errand;
use crate::replica::{Expired, View, lock};
use crate::service::{Controller, World};
use crate::site::Call;

/// How often a controller looks whether a chore is due, and how soon one that failed is tried again.
const CHECK: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(10);
const HEAD_TIME_LIMIT: Duration = Duration::from_secs(60);
/// Expired attachments are looked for so many times in each span of retention, and at least daily.
const SWEEPS: u64 = 10;
const LONGEST_SWEEP_S: u64 = 86_400;

impl<W: World> Controller<W> {
    pub(crate) async fn shred(&self) -> ! {
        loop {
            let View { state, history, .. } = self.replica.view();
            let revision = state.history_revision();
            drop(state);
            let done = async {
                let Some(erasure) = W::Runtime::blocking(move || history.next_erasure()).await??
                else {
                    self.auditing.shredded.store(revision + 1, Relaxed);
                    self.replica
                        .when(|state| (state.history_revision() != revision).then_some(()))
                        .await;
                    return io::Result::Ok(());
                };
                let (replica, done) = (self.replica.clone(), erasure.clone());
                self.log.erase(erasure).await?;
                W::Runtime::blocking(move || replica.note_shredded(&done)).await
            };
            if let Err(error) = done.await {
                warn!("cannot remove erased attachments: {error}");
                sleep(RETRY).await;
            }
        }
    }

    /// 0 while an erasure is still to be done.
    pub(crate) fn erased_through(&self) -> u64 {
        let View { position, state, .. } = self.replica.view();
        if self.auditing.shredded.load(Relaxed) > state.history_revision() {
            position.index
        } else {
            0
        }
    }

    pub(crate) async fn expire(&self) -> ! {
        let period = |state: &State| {
            Some((Retention::of(state)?.age().as_secs() / SWEEPS).clamp(1, LONGEST_SWEEP_S))
        };
        self.while_leading("erase what has outlived its retention", period, || self.sweep()).await
    }

    async fn sweep(&self) -> io::Result<()> {
        let lost = || io::Error::other("the lead was lost");
        // One office throughout, since it is the one that knows what has been handed in meanwhile.
        let errands = self.office().map_err(|_| lost())?.errands;
        loop {
            let View { state, history, .. } = self.replica.view();
            let Some(retention) = Retention::of(&state) else { return Ok(()) };
            let swept = lock(&self.auditing.swept).filter(|(earlier, _)| *earlier == retention);
            let since = swept.map_or(Time(0), |(_, resume)| resume);
            // What has yet to be committed is then after the cutoff, where the vault protects it.
            let cutoff = (self.world.now() - retention.age()).min(state.now());
            let find = move || history.expired(&state, retention, since, cutoff);
            let Expired { names, resume } = W::Runtime::blocking(find).await??;
            *lock(&self.auditing.swept) = Some((retention, resume));
            let has_more = names.len() == NAMES_PER_ERASURE;
            if !names.is_empty() {
                let (done, committed) = oneshot::channel();
                errands
                    .send(Errand::Expire(names, retention, cutoff, done))
                    .await
                    .map_err(|_| lost())?;
                committed.await.map_err(|_| lost())?;
            }
            if !has_more {
                return Ok(());
            }
        }
    }

    pub(crate) fn sign(&self, head: Head) -> io::Result<Head> {
        let signed = self.world.sign(&statement(&head))?;
        Ok(Head { certificate: signed.certificate.into(), signature: signed.bytes.into(), ..head })
    }

    pub(crate) async fn hand_out_heads(&self) -> ! {
        let period = |state: &State| {
            let config = state.config();
            (!config.head_program.is_empty()).then_some(config.head_interval_s.into())
        };
        self.while_leading("hand a head to HeadProgram", period, || self.hand_out_head()).await
    }

    async fn hand_out_head(&self) -> io::Result<()> {
        self.log.confirm_lead().await.map_err(io::Error::other)?;
        let reading = self.present(User::default());
        let input = (self.sign(reading.head())?.to_json() + "\n").into();
        let call =
            Call { program: reading.state.config().head_program.clone(), input, ..Call::default() };
        drop(reading);
        timeout(HEAD_TIME_LIMIT, self.run_program(call)).await?.map(drop)
    }

    /// Does a chore on coming to lead, and then every `period_s` for as long as the configuration has one.
    async fn while_leading<F: Future<Output = io::Result<()>>>(
        &self,
        what: &str,
        period_s: fn(&State) -> Option<u64>,
        chore: impl Fn() -> F,
    ) -> ! {
        let mut last: Option<(Instant, bool)> = None;
        loop {
            let period = Duration::from_secs(self.replica.when(period_s).await);
            let is_due = last.is_none_or(|(when, failed)| {
                when.elapsed() >= if failed { period.min(RETRY) } else { period }
            });
            if self.office().is_err() {
                last = None;
            } else if is_due {
                let (began, done) = (Instant::now(), chore().await);
                last = Some((
                    began,
                    done.inspect_err(|cause| warn!("cannot {what}: {cause}")).is_err(),
                ));
            }
            sleep(CHECK).await;
        }
    }
}
