//! Verifies a running controller's own files at an auditor's request.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::stream::{BoxStream, StreamExt};
use muster_core::policy::access::{Permission, permit};
use muster_core::policy::trust;
use muster_proto::v1::{Caller, Verification, VerifyRequest, verification};
use muster_raft::Runtime;
use muster_slurm::limits::HEADS;
use muster_slurm::refusal;
use muster_slurm::units::Uid;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;

use crate::audit::LogVerifier;
use crate::controller::Controller;
use crate::platform::Platform;

/// How long to wait until a follower's disk has the last entry to be checked.
const LONGEST_WAIT: Duration = Duration::from_secs(10);
const REPORT_INTERVAL: Duration = Duration::from_millis(200);

impl<P: Platform> Controller<P> {
    /// Streams the progress of a verification. The last item has the result, and dropping the
    /// stream stops the work.
    pub fn verify(
        self: Arc<Self>,
        caller: Caller,
        request: VerifyRequest,
    ) -> BoxStream<'static, Verification> {
        let (reports, received) = mpsc::channel(1);
        P::Runtime::spawn(async move {
            let last = self
                .verify_own_files(caller, request, reports.clone())
                .await
                .unwrap_or_else(|excuse| Verification {
                    result: Some(verification::Result::Excuse(excuse)),
                    ..<_>::default()
                });
            let _ = reports.send(last).await;
        });
        ReceiverStream::new(received).boxed()
    }

    async fn verify_own_files(
        &self,
        mut caller: Caller,
        VerifyRequest { through, heads }: VerifyRequest,
        reports: mpsc::Sender<Verification>,
    ) -> Result<Verification, String> {
        let uid = caller.user.as_ref().map_or(0, |user| user.uid);
        let _slot = self.watches.admit(Uid(uid)).map_err(|busy| refusal::message(busy.code()))?;
        // The wait comes before the check of rights, since a follower may not yet know that the
        // caller is an auditor.
        let files = timeout(LONGEST_WAIT, self.log.files(through)).await;
        trust::vouch(&self.replica.state(), &mut caller);
        let user = caller.user.clone().unwrap_or_default();
        if let Err(denied) = permit(&self.replica.state(), &user, Permission::Audit, None) {
            self.note_denial(&caller, "verify", &denied);
            return Err(refusal::message(denied.code()).into());
        }
        if heads.len() > HEADS {
            return Err(format!("at most {HEADS} heads are checked at once"));
        }
        let _turn = self.verifying.try_lock().or(Err("it is being verified already"))?;
        let files = files.map_err(|_| format!("it has not yet caught up with #{through}"))?;
        let (reader, packs) = files.map_err(|error| error.to_string())?;
        let replica = self.replica.clone();
        let mut reported = Instant::now();
        let verifier = LogVerifier {
            reader,
            packs: Some(packs),
            through: Some(through),
            heads,
            digests: replica.digests(),
        };
        let report = move |so_far: &Verification, _| {
            if reported.elapsed() >= REPORT_INTERVAL {
                let _ = reports.try_send(so_far.clone());
                reported = Instant::now();
            }
            if reports.is_closed() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let was_erased = move |name| {
            let indexed = replica.view().history.attachment_entry(name);
            indexed.is_ok_and(|indexed| indexed.erased.is_some_and(|(index, _)| index > through))
        };
        P::Runtime::blocking(|| verifier.run(report, was_erased))
            .await
            .map_err(|error| error.to_string())
    }
}
