//! Hands the committed outbox to `MailProg`, and tells the leader what became of each mail.

use std::io;
use std::ops::ControlFlow;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use muster_core::mail::{Exits, Letter};
use muster_core::state::State;
use muster_proto::v1::{MailDue, MailHandled, MailType};
use muster_raft::Runtime;
use muster_slurm::limits::MAILS_WAITING;
use muster_slurm::units::{Attempt, JobId, Time};
use tokio::select;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::Call;
use crate::leader::Errand;
use crate::replica::{History, View};
use crate::service::{Controller, Unavailable, World};

/// The programs that run at once, and the mails that may be between two tries.
const RUNNING: usize = 8;
const IN_HAND: usize = 1024;
const TIME_LIMIT: Duration = Duration::from_secs(60);
/// In seconds, before each try.
const PAUSES: [u64; 5] = [0, 1, 10, 60, 300];
/// How often a controller that sees mail waiting looks whether it has come to lead.
const LEAD_CHECK: Duration = Duration::from_millis(200);

impl<W: World> Controller<W> {
    pub(crate) async fn deliver_mail(&self) -> ! {
        loop {
            self.replica.when(|state| state.outbox().first_after(0)).await;
            if let Ok(office) = self.office() {
                select! {
                    biased;
                    () = office.errands.closed() => {}
                    () = self.make_rounds(&office.errands) => {}
                }
            }
            sleep(LEAD_CHECK).await;
        }
    }

    async fn make_rounds(&self, leader: &mpsc::Sender<Errand>) {
        let mails = stream::unfold(0, |after| async move {
            let mail = self.replica.when(|state| state.outbox().first_after(after)).await;
            Some((mail, mail.serial))
        });
        let turns = &Semaphore::new(RUNNING);
        let handle = |mail: MailDue| async move {
            if let Ok(delivered) = self.deliver(mail, turns).await {
                let _ = leader
                    .send(Errand::Mailed(MailHandled { serial: mail.serial, delivered }))
                    .await;
            }
        };
        mails.for_each_concurrent(IN_HAND, handle).await;
    }

    /// Returns whether the program took it.
    async fn deliver(&self, mail: MailDue, turns: &Semaphore) -> Result<bool, Unavailable> {
        let job = mail.attempt.unwrap_or_default().job;
        for pause in PAUSES {
            sleep(Duration::from_secs(pause)).await;
            let _turn = turns.acquire().await;
            let Some(call) = self.call_for(mail).await? else { break };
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

    /// `None` if there is no longer a mailer, or no address.
    async fn call_for(&self, mail: MailDue) -> Result<Option<Call>, Unavailable> {
        let View { state, history, .. } = self.replica.view();
        if state.outbox().waiting() >= MAILS_WAITING {
            warn!("{MAILS_WAITING} mails are waiting, so new ones are dropped");
        }
        let configured = Some(&*state.config().mail_program).filter(|path| !path.is_empty());
        let program = configured.or(self.world.mailer()).map(String::from);
        let now = self.world.now().max(state.now());
        let written = W::Runtime::blocking(move || write(&state, &history, now, mail)).await;
        let letter = written.or(Err(Unavailable))?.map_err(|error| self.storage_failed(error))?;
        Ok(program.zip(letter).map(|(program, Letter { subject, address, variables })| Call {
            program,
            arguments: vec!["-s".into(), subject, address],
            variables,
            ..Call::default()
        }))
    }
}

/// The log holds no word of a mail: it is written from its job. This blocks.
fn write(state: &State, history: &History, now: Time, mail: MailDue) -> io::Result<Option<Letter>> {
    let attempt = Attempt::from(mail.attempt.unwrap_or_default());
    let job = match state.job(attempt.job).filter(|job| job.attempt == attempt) {
        Some(live) => Some(live.clone()),
        None => history.attempts(attempt.job)?.into_iter().find(|job| job.attempt == attempt),
    };
    let mut exits = Exits::default();
    match mail.array.filter(|_| matches!(mail.kind(), MailType::End | MailType::Fail)) {
        None => job.iter().for_each(|job| exits.add(job)),
        Some(array) => history.parts(JobId(array), None, |task| {
            exits.add(&task);
            ControlFlow::Continue(())
        })?,
    }
    Ok(job.and_then(|job| Letter::new(state, now, mail, &job, &exits)))
}
