//! Takes a decoded command through the checks, the submit filter and the history to the leader's
//! loop.

use muster_core::decide::{EndedJobs, FilterVerdicts, HistoryLookup};
use muster_core::policy::access::{Permission, permit, permit_command};
use muster_proto::v1::{Caller, Command, Refusal, Reply, User, reply};
use muster_slurm::refusal::{Code, refuse};
use muster_slurm::units::{RequestId, Uid};
use tokio::sync::oneshot;
use tokio::time::Instant;
use tracing::info;

use crate::call_names;
use crate::controller::Controller;
use crate::error::{RequestError, Unavailable, refused};
use crate::leader::handle::{FilterOutcome, UserCommand};
use crate::lock::lock;
use crate::panic_guard::{Panicked, contain};
use crate::platform::Platform;
use crate::query::recall;
use crate::replica::ReplicaView;
use crate::site::filter_report::FilterReport;

/// The most times that the history is read again for one command.
const RECALLS: u32 = 8;

impl<P: Platform> Controller<P> {
    /// Serves a command. The reply comes once the state that it reflects is committed.
    pub async fn execute(&self, caller: Caller, command: Command) -> Result<Reply, Unavailable> {
        self.answer_command(caller, Box::new(command), None).await
    }

    /// Serves one command. If `refusal` is set, the command is refused with it, and needs only its
    /// request id and its kind.
    pub(crate) async fn answer_command(
        &self,
        caller: Caller,
        mut command: Box<Command>,
        refusal: Option<Refusal>,
    ) -> Result<Reply, Unavailable> {
        let user = caller.user.clone().unwrap_or_default();
        let slot = match self.commands.admit(Uid(user.uid)) {
            Ok(slot) => slot,
            Err(refusal) => return Ok(refused(refusal)),
        };
        // Fails unless the leader's loop runs: only then is the state sure to have the latest submit filter.
        let stats = self.leader()?.stats;
        let began = Instant::now();
        let uid = user.uid;
        let name = command.action.as_ref().map(call_names::of_command);
        let request = command.request_id.clone();
        let has_failed = lock(&self.failed_requests).contains(&(Uid(uid), request.clone()));
        let filtered = match refusal.or(has_failed.then(|| Panicked.into())) {
            Some(refusal) => Err(refusal),
            None => self.check_and_filter(&caller, &user, &mut command).await?,
        };
        let mut reply = slot.serve(self.send_to_leader_loop(&caller, command, filtered)).await?;
        // A repeated request gets the reply that was logged.
        if let Some(texts) = muster_slurm::private_texts::of_reply(&mut reply) {
            self.restore_texts(texts).await.map_err(|error| self.storage_failed(error))?;
        }
        if let Some(name) = name {
            stats.served(name.slurm, uid, began.elapsed());
            trace(&caller, &request, name.own, &reply);
        }
        Ok(reply)
    }

    /// Checks the user's rights, prepares the command and runs the submit filter. A command that
    /// already has a reply is not filtered again.
    ///
    /// Even a refusal goes through the leader's loop, which alone knows whether an earlier copy of
    /// the command is about to be committed.
    async fn check_and_filter(
        &self,
        caller: &Caller,
        user: &User,
        command: &mut Command,
    ) -> Result<Result<FilterReport, Refusal>, Unavailable> {
        let id = command.request_id[..].try_into().map(RequestId);
        let state = self.replica.state();
        let is_new = id.is_ok_and(|id| state.reply(Uid(user.uid), id).is_none());
        let Some(action) = command.action.as_mut().filter(|_| is_new) else {
            // The loop sends the remembered reply. If that reply has just expired, this refusal
            // keeps the command from passing unfiltered.
            return Ok(Err(refuse(Code::Busy)));
        };
        if let Err(denied) = permit_command(&state, caller, action) {
            // Users' rights are known only once the founding event is committed.
            return state.founded().map(|_| Err(denied)).ok_or(Unavailable);
        }
        drop(state);
        match self.prepare(action).await {
            Ok(()) => Ok(self.filter(user, action).await),
            Err(failure) => self.refusal(failure).map(Err),
        }
    }

    /// Sends a command to the leader's loop, and waits for its reply.
    ///
    /// The history is read here, so that the loop never waits for it. If the state has since
    /// changed what the command needs of the history, the loop replies `Busy` once that change is
    /// committed, and the history is read again.
    async fn send_to_leader_loop(
        &self,
        caller: &Caller,
        command: Box<Command>,
        filtered: Result<FilterReport, Refusal>,
    ) -> Result<Reply, Unavailable> {
        let (filtered, verdicts) = match filtered {
            Ok(FilterReport { amendments, verdicts }) => (Ok(amendments), verdicts),
            Err(refusal) => (Err(refusal), FilterVerdicts::default()),
        };
        if filtered.is_err() || command.action.as_ref().is_none_or(HistoryLookup::is_never_needed) {
            let past = EndedJobs { filtered: verdicts, ..EndedJobs::default() };
            return self.send_once(caller, command, past, filtered).await;
        }
        let mut tries = 1..=RECALLS;
        let user = caller.user.clone().unwrap_or_default();
        loop {
            // The box keeps the futures of all other commands small.
            let recalled = Box::pin(async {
                let past = self.recall(&user, &command).await?;
                let past = self.with_undo(caller, &command, past).await?;
                self.with_owners(&user, &command, past).await
            });
            let past = match recalled.await {
                Ok(past) => EndedJobs { filtered: verdicts.clone(), ..past },
                Err(failure) => return self.refusal(failure).map(refused),
            };
            let reply = self.send_once(caller, command.clone(), past, filtered.clone()).await?;
            if reply != refused(refuse(Code::Busy)) || tries.next().is_none() {
                return Ok(reply);
            }
        }
    }

    async fn send_once(
        &self,
        caller: &Caller,
        command: Box<Command>,
        past: EndedJobs,
        filtered: FilterOutcome,
    ) -> Result<Reply, Unavailable> {
        let (answer, answered) = oneshot::channel();
        let request = UserCommand { caller: caller.clone(), command, past, filtered, answer };
        self.leader()?.users.send(request).await.or(Err(Unavailable))?;
        answered.await.or(Err(Unavailable))
    }

    async fn recall(&self, user: &User, command: &Command) -> Result<EndedJobs, RequestError> {
        let ReplicaView { state, history, .. } = self.replica.view();
        let recall =
            contain(|| command.action.as_ref().map(|action| HistoryLookup::new(&state, action)));
        let recall = recall.map_err(Refusal::from)?;
        let Some(recall) = recall.filter(|recall| !recall.is_empty()) else {
            return Ok(EndedJobs::default());
        };
        // Finding a user's attachments is costly, so it is done only for a caller who may erase
        // them.
        if recall.secrets.is_some() && permit(&state, user, Permission::Erase, None).is_err() {
            return Ok(EndedJobs::default());
        }
        let slot = self.recalls.admit(Uid(user.uid))?;
        slot.run_blocking::<P, _>(move || recall::read(&state, &history, recall)).await?
    }
}

fn trace(caller: &Caller, request: &[u8], call: &str, reply: &Reply) {
    let (job, refused) = match &reply.result {
        Some(reply::Result::Submitted(submitted)) => (Some(submitted.job), None),
        Some(reply::Result::Refused(refusal)) => (None, Some(refusal.code().as_str_name())),
        _ => (None, None),
    };
    let uid = caller.user.as_ref().map(|user| user.uid);
    let host = &caller.host;
    let request = &request[..request.len().min(size_of::<RequestId>())];
    info!(request = %hex::encode(request), uid, %host, job, refused, "{call}");
}
