//! Hands the committed outbox to `MailProg`, and tells the leader what became of each mail.

use std::io;
use std::ops::ControlFlow;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use muster_core::state::State;
use muster_proto::v1::{MailDue, MailHandled, MailType};
use muster_raft::Runtime;
use muster_slurm::limits::MAILS_WAITING;
use muster_slurm::private_texts;
use muster_slurm::units::{Attempt, JobId, Time};
use tokio::select;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::mail_message::{ExitSummary, MailMessage};
use crate::controller::Controller;
use crate::error::Unavailable;
use crate::leader::handle::LeaderRequest;
use crate::platform::{Platform, ProgramCall};
use crate::query::texts::TextReader;
use crate::replica::{HistoryIndex, ReplicaView};

/// How many mail programs run at once, and how many mails may be in delivery, including those that
/// wait for a retry.
const RUNNING: usize = 8;
const IN_DELIVERY: usize = 1024;
const TIME_LIMIT: Duration = Duration::from_secs(60);
/// The pause before each try, in seconds.
const PAUSES: [u64; 5] = [0, 1, 10, 60, 300];
/// How often a controller that sees mail waiting checks whether it has become the leader.
const LEAD_CHECK: Duration = Duration::from_millis(200);

impl<P: Platform> Controller<P> {
    pub(crate) async fn deliver_mail(&self) -> ! {
        loop {
            self.replica.when(|state| state.outbox().first_after(0)).await;
            if let Ok(handle) = self.leader() {
                select! {
                    biased;
                    () = handle.requests.closed() => {}
                    () = self.deliver_outbox(&handle.requests) => {}
                }
            }
            sleep(LEAD_CHECK).await;
        }
    }

    async fn deliver_outbox(&self, leader: &mpsc::Sender<LeaderRequest>) {
        let mails = stream::unfold(0, |after| async move {
            let mail = self.replica.when(|state| state.outbox().first_after(after)).await;
            let serial = mail.serial;
            Some((mail, serial))
        });
        let turns = &Semaphore::new(RUNNING);
        let handle = |mail: MailDue| async move {
            if let Ok(delivered) = self.deliver(&mail, turns).await {
                let _ = leader
                    .send(LeaderRequest::Mailed(MailHandled { serial: mail.serial, delivered }))
                    .await;
            }
        };
        mails.for_each_concurrent(IN_DELIVERY, handle).await;
    }

    /// Tries to send one mail, and returns whether the program accepted it.
    async fn deliver(&self, mail: &MailDue, turns: &Semaphore) -> Result<bool, Unavailable> {
        let job = mail.attempt.unwrap_or_default().job;
        for pause in PAUSES {
            sleep(Duration::from_secs(pause)).await;
            let _turn = turns.acquire().await;
            let Some(call) = self.call_for(mail.clone()).await? else { break };
            let program = call.program.clone();
            match timeout(TIME_LIMIT, self.run_program(call)).await {
                Ok(Ok(_)) => return Ok(true),
                Ok(Err(cause)) => warn!("{program} failed on mail about job {job}: {cause}"),
                Err(_) => warn!("{program} took over {TIME_LIMIT:?} on mail about job {job}"),
            }
        }
        warn!("giving up on mail about job {job}");
        Ok(false)
    }

    /// Returns the call that sends a mail, or `None` if there is no longer a mailer or an address.
    async fn call_for(&self, mail: MailDue) -> Result<Option<ProgramCall>, Unavailable> {
        let ReplicaView { state, history, .. } = self.replica.view();
        if state.outbox().waiting() >= MAILS_WAITING {
            warn!("{MAILS_WAITING} mails are waiting, so new ones are dropped");
        }
        let configured = Some(&*state.config().mail_program).filter(|path| !path.is_empty());
        let program = configured.or(self.platform.mailer()).map(String::from);
        let now = self.platform.now().max(state.now());
        let texts = self.text_reader(&history);
        let written =
            P::Runtime::blocking(move || write(&state, &history, &texts, now, mail)).await;
        let letter = written.or(Err(Unavailable))?.map_err(|error| self.storage_failed(error))?;
        Ok(program.zip(letter).map(|(program, MailMessage { subject, address, variables })| {
            ProgramCall {
                program,
                arguments: vec!["-s".into(), subject, address],
                variables,
                ..ProgramCall::default()
            }
        }))
    }
}

/// Writes a mail's text from its job, since the log does not hold the text. This blocks.
fn write(
    state: &State,
    history: &HistoryIndex,
    texts: &TextReader,
    now: Time,
    mail: MailDue,
) -> io::Result<Option<MailMessage>> {
    let attempt = Attempt::from(mail.attempt.unwrap_or_default());
    let job = history.live_or_ended(state, attempt)?;
    let mut exits = ExitSummary::default();
    match mail.array.filter(|_| matches!(mail.kind(), MailType::End | MailType::Fail)) {
        None => job.iter().for_each(|job| exits.add(job)),
        Some(array) => history.parts(JobId(array), None, |task| {
            exits.add(&task);
            ControlFlow::Continue(())
        })?,
    }
    // A mail that was queued in format 1 names no address, and its job's may have been withheld since.
    let of_job = || private_texts::name(&job.as_ref()?.spec.mail_attachment);
    let addresses = match private_texts::name(&mail.address).or_else(of_job) {
        Some(name) => texts.try_read(name)?.map(|texts| texts.concat()),
        None => job.as_ref().map(|job| job.spec.mail_user.clone()),
    };
    Ok(job
        .zip(addresses)
        .and_then(|(job, to)| MailMessage::new(state, now, mail, &job, &to, &exits)))
}
