//! Serves queries. Each query is linearizable, waits its turn among its user's queries, and does
//! its work off the async runtime's threads.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use muster_core::facts::Job;
use muster_core::policy::access::{Permission, permit, permit_query};
use muster_core::policy::trust;
use muster_core::view::StepSelection;
use muster_core::view::as_its_owner_named_it;
use muster_core::view::audit::statement;
use muster_proto::pages::split;
use muster_proto::v1::event::Kind;
use muster_proto::v1::payload::Part;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{
    Answer, Caller, DiagnosticsQuery, Head, PayloadRead, Query, Refusal, User, WatchQuery,
};
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::units::{AttachmentName, StepId};
use muster_slurm::units::{JobId, Uid};
use tokio::time::{Instant, sleep, timeout};

use super::pages::{AnswerPages, only, with_keepalive};
use crate::controller::Controller;
use crate::controller::wakeups::is_due;
use crate::error::{RequestError, Unavailable};
use crate::leader::handle::LeaderRequest;
use crate::limiter::per_user::CallSlot;
use crate::lock::lock;
use crate::platform::Platform;
use crate::query::answer::StartedAnswer;
use crate::query::context::QueryContext;
use crate::{call_names, payload};

const LONGEST_WATCH: Duration = Duration::from_secs(5);

/// The parts of a payload, in the order of a job's attachments.
const PARTS: [Part; 3] = [Part::Script, Part::Environment, Part::Invocation];

/// How many of a job's steps have their command lines given, and the bytes of all those lines.
const STEP_COMMANDS: usize = 10_000;
const STEP_COMMANDS_BYTES: usize = 3 << 20;

impl<P: Platform> Controller<P> {
    /// Answers a query as a stream of pages. Dropping the stream stops the work.
    pub async fn read(
        self: Arc<Self>,
        mut caller: Caller,
        query: Query,
    ) -> Result<AnswerPages, Unavailable> {
        let began = Instant::now();
        let uid = caller.user.as_ref().map_or(0, |user| user.uid);
        let name = query.subject.as_ref().map(call_names::of_query);
        // Watches and event queries wait for something to happen, so they have limiters of their
        // own. They answer within seconds, and need no keepalive.
        let (limiter, keepalive_pool) = match query.subject {
            Some(Subject::Watch(_)) => (&self.watches, None),
            Some(Subject::Events(_)) => (&self.followers, None),
            _ => (&self.reads, Some(self.pool.clone())),
        };
        let slot = limiter.admit(Uid(uid));
        if slot.is_ok() {
            self.log.confirm_lead().await.or(Err(Unavailable))?;
        }
        trust::vouch(&self.replica.state(), &mut caller);
        let user = caller.user.clone().unwrap_or_default();
        let answer = async move {
            let answered = match slot {
                Ok(slot) => self.answer(&caller, user, query, slot).await,
                Err(refusal) => Err(refusal.into()),
            };
            if let Some((name, handle)) = name.zip(self.leader().ok()) {
                handle.stats.served(name.slurm, uid, began.elapsed());
            }
            answered.or_else(|failure| {
                let refusal = self.refusal(failure)?;
                name.iter().for_each(|name| self.note_denial(&caller, name.own, &refusal));
                Ok(only(Answer { refused: Some(refusal), ..Answer::default() }))
            })
        };
        let pages = answer.into_stream().try_flatten().boxed();
        let mut pages = match keepalive_pool {
            Some(pool) => with_keepalive(pages, pool),
            None => pages,
        };
        let first = pages.next().await.ok_or(Unavailable)??;
        Ok(stream::iter([Ok(first)]).chain(pages).boxed())
    }

    /// Logs a query if it was denied. The answer does not wait for the commit.
    pub(crate) fn note_denial(&self, caller: &Caller, call: &'static str, refusal: &Refusal) {
        if let (Code::AccessDenied, Ok(handle)) = (refusal.code(), self.leader()) {
            let _ = handle.requests.try_send(LeaderRequest::Denied(caller.clone(), call));
        }
    }

    async fn answer(
        self: &Arc<Self>,
        caller: &Caller,
        user: User,
        query: Query,
        slot: CallSlot,
    ) -> Result<AnswerPages, RequestError> {
        let mut subject = query
            .subject
            .ok_or_else(|| refuse_with(Code::Malformed, "a query needs a known subject"))?;
        let is_watch = matches!(subject, Subject::Watch(_));
        permit_query(&self.replica.state(), &user, &subject)?;
        let mut filter_message = String::new();
        let context = match (query.at, &mut subject) {
            (_, &mut Subject::Payload(job)) => {
                return self
                    .read_payload(caller, self.present(user), JobId(job), &slot)
                    .await
                    .map(only);
            }
            (_, &mut Subject::StepCommands(job)) => {
                let context = self.present(user);
                return self.step_commands(caller, context, JobId(job), &slot).await.map(only);
            }
            (None, Subject::Crontab(_)) => return self.crontab(self.present(user)).await.map(only),
            (None, Subject::IssueToken(request)) => {
                return self.issue_token(caller, self.present(user), request).await.map(only);
            }
            (None, Subject::CheckToken(check)) => {
                return Ok(only(self.check_token(&self.present(user), check)?));
            }
            (None, &mut Subject::Checkpoint(query)) => {
                let heading = self.present(user).heading();
                return self.checkpoint(heading, query, &slot).await.map(only);
            }
            (None, &mut Subject::Receipt(query)) => {
                return self.receipt(self.present(user), query, &slot).await.map(only);
            }
            (None, &mut Subject::Hosts(query)) => return self.hosts(user, query, &slot).await,
            (Some(moment), _) => self.past(user, moment, &slot).await?,
            (None, Subject::Events(query)) => {
                return self.events(user, std::mem::take(query), &slot).await.map(only);
            }
            (None, &mut Subject::Diagnostics(query)) => {
                return self.diagnostics(self.present(user), query, &slot).await.map(only);
            }
            (None, &mut Subject::Undo(query)) => {
                let undo = Some(Box::pin(self.plan_undo(caller, query, &slot)).await?);
                return Ok(only(Answer { undo, ..self.present(user).heading() }));
            }
            (None, Subject::Head(_)) => {
                let context = self.present(user);
                return Ok(only(Answer {
                    head: Some(self.sign(context.head())?),
                    may_verify: context.may_verify(),
                    ..context.heading()
                }));
            }
            (None, Subject::Watch(query)) => {
                if !self.watch(&caller.host, &user, query).await && query.room_for.is_some() {
                    return Ok(only(Answer {
                        is_still_busy: true,
                        ..self.present(user).heading()
                    }));
                }
                self.present(user)
            }
            (None, Subject::Rehearsal(query)) => {
                return self.rehearse(caller, user, std::mem::take(query), &slot).await.map(only);
            }
            (None, Subject::Trial(spec)) => {
                self.leader().or(Err(RequestError::Unavailable))?;
                filter_message = self.filter_trial(&user, spec).await?;
                self.present(user)
            }
            (None, _) => self.present(user),
        };
        let texts = Some(self.text_reader(&context.history));
        let context = Arc::new(QueryContext { pool: Some(self.pool.clone()), texts, ..context });
        let begin = {
            let context = context.clone();
            move || match context.begin(subject)? {
                StartedAnswer::Whole(answer) => {
                    Ok((split(context.redacted(Answer { filter_message, ..*answer })?), None))
                }
                StartedAnswer::Paged(selection) => {
                    context.next_page(selection).map(|(page, rest)| (vec![page], rest))
                }
            }
        };
        let (first, rest) = slot.run_blocking::<P, _>(begin).await??;
        let rest = rest.map(|selection| self.clone().later_pages(context, selection, slot));
        let pages = stream::iter(first).map(Ok).chain(stream::iter(rest).flatten());
        Ok(if is_watch { pages.map_ok(for_srun).boxed() } else { pages.boxed() })
    }

    /// Returns the context for a query about the committed state as it is now.
    pub(crate) fn present(&self, user: User) -> QueryContext {
        let soft_state = self.leader().map(|handle| handle.soft_state).unwrap_or_default();
        let view = self.replica.view();
        let now = self.platform.now().max(view.state.now());
        let current = view.state.clone();
        QueryContext { soft_state: Some(soft_state), ..QueryContext::new(view, now, user, current) }
    }

    pub(crate) fn sign(&self, head: Head) -> io::Result<Head> {
        let signed = self.platform.sign(&statement(&head))?;
        Ok(Head { certificate: signed.certificate.into(), signature: signed.bytes.into(), ..head })
    }

    async fn diagnostics(
        &self,
        context: QueryContext,
        query: DiagnosticsQuery,
        slot: &CallSlot,
    ) -> Result<Answer, RequestError> {
        let stats = self.leader().or(Err(RequestError::Unavailable))?.stats;
        let heading = context.heading();
        if query.reset {
            stats.reset(context.now);
        }
        let mut figures = slot
            .run_blocking::<P, _>(move || {
                let mut figures = stats.read(&context.state);
                context.privacy().redact_diagnostics(&mut figures);
                figures
            })
            .await?;
        figures.leader = self.log.status().me.name;
        Ok(Answer { diagnostics: Some(figures), ..heading })
    }

    /// Returns a job's payload. Another user's payload is returned only once the log records who
    /// asked for it.
    async fn read_payload(
        self: &Arc<Self>,
        caller: &Caller,
        context: QueryContext,
        id: JobId,
        slot: &CallSlot,
    ) -> Result<Answer, RequestError> {
        let heading = context.heading();
        let uid = Uid(context.user.uid);
        let (job, lost) = slot.run_blocking::<P, _>(move || context.payload(id)).await??;
        if job.uid() != uid && lost.contains(&false) {
            self.record_payload_read(caller, &job).await?;
        }
        let mut parts = self.payload_parts(job.payload).await?;
        let mut erased = Vec::new();
        for ((part, is_lost), name) in parts.iter_mut().zip(lost).zip(PARTS) {
            part.take_if(|_| is_lost);
            erased.extend(part.is_none().then_some(name as i32));
        }
        Ok(Answer {
            payload: Some(payload::join(parts).map_err(io::Error::from)?),
            erased,
            ..heading
        })
    }

    /// Returns the command lines of a job's steps, on the terms of its payload.
    async fn step_commands(
        self: &Arc<Self>,
        caller: &Caller,
        context: QueryContext,
        id: JobId,
        slot: &CallSlot,
    ) -> Result<Answer, RequestError> {
        let mut answer = context.heading();
        let uid = Uid(context.user.uid);
        let (job, _) = slot.run_blocking::<P, _>(move || context.payload(id)).await??;
        if job.uid() != uid {
            self.record_payload_read(caller, &job).await?;
        }
        let mut room = STEP_COMMANDS_BYTES;
        for step in StepSelection::All.of(&job, StepId(0)).take(STEP_COMMANDS) {
            let Ok(name) = step.invocation[..].try_into() else { continue };
            let Some(stored) = self.attachment(AttachmentName(name)).await? else { continue };
            let payload = payload::join([None, None, Some(stored)]).map_err(io::Error::from)?;
            let line = payload.invocation.unwrap_or_default().command_line.join(&b' ');
            let Some(left) = room.checked_sub(line.len()) else { break };
            room = left;
            answer.step_commands.insert(step.id, line.into());
        }
        Ok(answer)
    }

    async fn crontab(&self, context: QueryContext) -> Result<Answer, RequestError> {
        let Some(crontab) = context.state.crontab(Uid(context.user.uid)) else {
            return Ok(context.heading());
        };
        let text =
            self.attachment(crontab.text).await?.map(|it| payload::join([Some(it), None, None]));
        let text = text.transpose().map_err(io::Error::from)?.map(|payload| payload.script);
        let shown =
            text.map(|text| muster_core::view::crontab_text(&context.state, crontab, &text).into());
        Ok(Answer { crontab: shown, ..context.heading() })
    }

    async fn record_payload_read(&self, caller: &Caller, job: &Job) -> Result<(), RequestError> {
        let read = PayloadRead { job: job.id().0, owner: Some((*job.owner).clone()) };
        self.record_read(caller, Kind::PayloadRead(read)).await
    }

    /// Returns once the log has an event that records a query.
    pub(super) async fn record_read(
        &self,
        caller: &Caller,
        event: Kind,
    ) -> Result<(), RequestError> {
        let request = |done| LeaderRequest::Read(caller.clone(), Box::new(event), done);
        self.ask_leader(request).await.map(drop).or(Err(RequestError::Unavailable))
    }

    /// Waits for a change to a job, and renews its client's lease. Returns whether the awaited
    /// change has happened.
    async fn watch(&self, host: &str, user: &User, query: &mut WatchQuery) -> bool {
        let id = JobId(query.job);
        let state = self.replica.state();
        // The watcher must ask again well before its job counts as abandoned.
        let inactive_limit = Duration::from_secs(state.config().inactive_limit_s.into());
        let limit = if inactive_limit.is_zero() {
            LONGEST_WATCH
        } else {
            LONGEST_WATCH.min(inactive_limit / 3)
        };
        if state
            .job(id)
            .is_some_and(|job| permit(&state, user, Permission::EnterJob, Some(job)).is_ok())
        {
            lock(&self.watchers).note(id, host, limit);
        } else {
            query.room_for = None;
        }
        drop(state);
        if query.room_for.is_some() && self.room().is_full() {
            sleep(limit).await;
            return false;
        }
        timeout(limit, self.wakeups.wait(&self.replica, query)).await.is_ok()
            || is_due(&self.replica.state(), query)
    }
}

/// Restores the job's own name, from which `srun` makes the names of its files.
fn for_srun(mut page: Answer) -> Answer {
    page.jobs.iter_mut().flat_map(|job| &mut job.spec).for_each(as_its_owner_named_it);
    page
}
