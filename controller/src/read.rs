//! Serves queries. Each is linearizable, takes its turn among its user's, and works off the runtime's threads.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use muster_core::access::{Act, permit};
use muster_core::state::Job;
use muster_core::view::as_its_owner_named_it;
use muster_proto::pages::split;
use muster_proto::v1::payload::Part;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{
    Answer, Caller, DiagnosticsQuery, PayloadRead, Query, Refusal, User, WatchQuery,
};
use muster_raft::Runtime;
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::units::{JobId, Uid};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

use crate::answer::{Begun, Failure, Reading};
use crate::leader::Errand;
use crate::names;
use crate::pool::Pool;
use crate::replica::lock;
use crate::selection::Selection;
use crate::service::{Controller, Unavailable, World, assemble};
use crate::turnstile::Place;
use crate::wakeups::is_due;

const LONGEST_WATCH: Duration = Duration::from_secs(5);
/// How often a caller is told that reads are getting on. A command waits at least a second for a word.
const PULSE: Duration = Duration::from_millis(500);
/// How long an answer, and the snapshot under it, waits for its caller to take a page.
const LONGEST_UNREAD: Duration = Duration::from_mins(1);

/// In the order of a job's attachments.
const PARTS: [Part; 3] = [Part::Script, Part::Environment, Part::Invocation];

type Pages = BoxStream<'static, Result<Answer, Unavailable>>;

impl<W: World> Controller<W> {
    /// Work on it stops when the pages are dropped.
    pub async fn read(self: Arc<Self>, caller: Caller, query: Query) -> Result<Pages, Unavailable> {
        let (began, user) = (Instant::now(), caller.user.clone().unwrap_or_default());
        let name = query.subject.as_ref().map(names::of_query);
        // These last long, so they are counted apart. Each answers within seconds.
        let (turnstile, pulses) = match query.subject {
            Some(Subject::Watch(_)) => (&self.watches, None),
            Some(Subject::Events(_)) => (&self.followers, None),
            _ => (&self.reads, Some(self.pool.clone())),
        };
        let place = turnstile.join(Uid(user.uid));
        if place.is_ok() {
            self.log.confirm_lead().await.or(Err(Unavailable))?;
        }
        let answer = async move {
            let answered = match place {
                Ok(place) => self.answer(&caller, user.clone(), query, place).await,
                Err(refusal) => Err(refusal.into()),
            };
            if let Some((name, office)) = name.zip(self.office().ok()) {
                office.meter.served(name.slurm, user.uid, began.elapsed());
            }
            answered.or_else(|failure| {
                let refusal = self.refusal(failure)?;
                name.iter().for_each(|name| self.note_denial(&caller, name.own, &refusal));
                Ok(only(Answer { refused: Some(refusal), ..Answer::default() }))
            })
        };
        let pages = answer.into_stream().try_flatten().boxed();
        let mut pages = match pulses {
            Some(pool) => with_pulse(pages, pool),
            None => pages,
        };
        let first = pages.next().await.ok_or(Unavailable)??;
        Ok(stream::iter([Ok(first)]).chain(pages).boxed())
    }

    /// A query is logged only if it was denied, and its answer does not wait for that.
    pub(crate) fn note_denial(&self, caller: &Caller, call: &'static str, refusal: &Refusal) {
        if let (Code::AccessDenied, Ok(office)) = (refusal.code(), self.office()) {
            let _ = office.errands.try_send(Errand::Denied(caller.clone(), call));
        }
    }

    async fn answer(
        self: &Arc<Self>,
        caller: &Caller,
        user: User,
        query: Query,
        place: Place,
    ) -> Result<Pages, Failure> {
        let mut subject = query
            .subject
            .ok_or_else(|| refuse_with(Code::Malformed, "a query needs a known subject"))?;
        let is_watch = matches!(subject, Subject::Watch(_));
        permit(&self.replica.state(), &user, Act::of_query(&subject), None)?;
        let reading = match (query.at, &mut subject) {
            (_, &mut Subject::Payload(job)) => {
                return self
                    .read_payload(caller, self.present(user), JobId(job), &place)
                    .await
                    .map(only);
            }
            (Some(moment), _) => self.past(user, moment, &place).await?,
            (None, Subject::Events(query)) => {
                return self.events(user, std::mem::take(query), &place).await.map(only);
            }
            (None, &mut Subject::Diagnostics(query)) => {
                return self.diagnostics(self.present(user), query, &place).await.map(only);
            }
            (None, Subject::Head(_)) => {
                let reading = self.present(user);
                return Ok(only(Answer {
                    head: Some(self.sign(reading.head())?),
                    ..reading.heading()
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
            (None, Subject::Trial(spec)) => {
                self.office().or(Err(Failure::Unavailable))?;
                self.filter_trial(&user, spec).await?;
                self.present(user)
            }
            (None, _) => self.present(user),
        };
        let reading = Arc::new(Reading { pool: Some(self.pool.clone()), ..reading });
        let begin = {
            let reading = reading.clone();
            move || match reading.begin(subject)? {
                Begun::Whole(answer) => Ok((split(reading.redacted(*answer)), None)),
                Begun::Paged(selection) => {
                    reading.turn_page(selection).map(|(page, rest)| (vec![page], rest))
                }
            }
        };
        let (first, rest) = place.work::<W, _>(begin).await??;
        let rest = rest.map(|selection| self.clone().later_pages(reading, selection, place));
        let pages = stream::iter(first).map(Ok).chain(stream::iter(rest).flatten());
        Ok(if is_watch { pages.map_ok(for_srun).boxed() } else { pages.boxed() })
    }

    pub(crate) fn present(&self, user: User) -> Reading {
        let outlook = self.office().map(|office| office.outlook).unwrap_or_default();
        let view = self.replica.view();
        let (now, today) = (self.world.now().max(view.state.now()), view.state.clone());
        Reading { outlook: Some(outlook), ..Reading::new(view, now, user, today) }
    }

    async fn diagnostics(
        &self,
        reading: Reading,
        query: DiagnosticsQuery,
        place: &Place,
    ) -> Result<Answer, Failure> {
        let (meter, heading) =
            (self.office().or(Err(Failure::Unavailable))?.meter, reading.heading());
        if query.reset {
            meter.reset(reading.now);
        }
        let mut figures = place
            .work::<W, _>(move || {
                let mut figures = meter.read(&reading.state);
                reading.sight().redact_diagnostics(&mut figures);
                figures
            })
            .await?;
        figures.leader = self.log.status().me.name;
        Ok(Answer { diagnostics: Some(figures), ..heading })
    }

    /// Another's is given only once the log says who asked for it.
    async fn read_payload(
        &self,
        caller: &Caller,
        reading: Reading,
        id: JobId,
        place: &Place,
    ) -> Result<Answer, Failure> {
        let (heading, uid) = (reading.heading(), Uid(reading.user.uid));
        let (job, lost) = place.work::<W, _>(move || reading.payload(id)).await??;
        if job.uid() != uid && lost.contains(&false) {
            let read = PayloadRead { job: id.0, owner: Some(job.owner.clone()) };
            self.errand(|done| Errand::Read(caller.clone(), read, done))
                .await
                .or(Err(Failure::Unavailable))?;
        }
        let mut parts = self.parts(job.payload).await?;
        let mut erased = Vec::new();
        for ((part, is_lost), name) in parts.iter_mut().zip(lost).zip(PARTS) {
            part.take_if(|_| is_lost);
            erased.extend(part.is_none().then_some(name as i32));
        }
        Ok(Answer { payload: Some(assemble(parts)?), erased, ..heading })
    }

    /// Returns whether what it waited for has happened.
    async fn watch(&self, host: &str, user: &User, query: &mut WatchQuery) -> bool {
        let (id, state) = (JobId(query.job), self.replica.state());
        // The watcher must be back well before its job counts as abandoned.
        let inactive_limit = Duration::from_secs(state.config().inactive_limit_s.into());
        let limit = if inactive_limit.is_zero() {
            LONGEST_WATCH
        } else {
            LONGEST_WATCH.min(inactive_limit / 3)
        };
        if state.job(id).is_some_and(|job| permit(&state, user, Act::EnterJob, Some(job)).is_ok()) {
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

    /// Each page takes its own turn, so a reader that stalls holds up nobody.
    fn later_pages(
        self: Arc<Self>,
        reading: Arc<Reading>,
        selection: Box<Selection>,
        place: Place,
    ) -> Pages {
        let (sender, receiver) = mpsc::channel(1);
        W::Runtime::spawn(async move {
            let mut rest = Some(selection);
            while let Some(selection) = rest {
                let (reading, page) = (reading.clone(), sender.reserve());
                let page = timeout(LONGEST_UNREAD, page).await.ok()?.ok()?;
                let turned = tokio::select! {
                    biased;
                    () = sender.closed() => return None,
                    turned = place.work::<W, _>(move || reading.turn_page(selection)) => turned,
                };
                let answer;
                (answer, rest) = match turned.flatten().map_err(|failure| self.refusal(failure)) {
                    Ok(turned) => turned,
                    Err(refusal) => {
                        (Answer { refused: Some(refusal.ok()?), ..Answer::default() }, None)
                    }
                };
                page.send((answer, rest.is_some()));
            }
            Some(())
        });
        let pages = stream::unfold(Some(receiver), |receiver| async {
            let mut receiver = receiver?;
            Some(match receiver.recv().await {
                Some((page, has_more)) => (Ok(page), has_more.then_some(receiver)),
                None => (Err(Unavailable), None),
            })
        });
        pages.boxed()
    }
}

/// Puts an empty page into each silence in which any read has got on. One that waits its turn behind
/// others is getting on too.
pub(crate) fn with_pulse(pages: Pages, pool: Arc<Pool>) -> Pages {
    let pages = stream::unfold((pages, pool), |(mut pages, pool)| async {
        let before = pool.progress();
        let page = loop {
            match timeout(PULSE, pages.next()).await {
                Ok(page) => break page?,
                Err(_) if pool.progress() != before => break Ok(Answer::default()),
                Err(_) => {}
            }
        };
        Some((page, (pages, pool)))
    });
    pages.boxed()
}

impl Reading {
    /// A job that is live or has ended. One that cannot be read counts as hidden.
    pub(crate) fn find(&self, id: JobId) -> Option<Arc<Job>> {
        let ended = || self.history.last_attempt(id, &self.state).ok().flatten();
        self.state.job(id).cloned().or_else(ended)
    }

    /// The next page, and what is left if anything is.
    fn turn_page(
        &self,
        mut selection: Box<Selection>,
    ) -> Result<(Answer, Option<Box<Selection>>), Failure> {
        let page = self.redacted(self.page(&mut selection)?);
        Ok((page, (!selection.is_empty()).then_some(selection)))
    }

    fn redacted(&self, mut answer: Answer) -> Answer {
        let sight = self.sight();
        answer.jobs.iter_mut().for_each(|job| sight.redact_job(job, |id| self.find(id)));
        let outages = answer.nodes.iter_mut().flat_map(|node| &mut node.outage);
        outages.for_each(|outage| sight.redact_outage(outage));
        answer
    }
}

/// `srun` makes its files' names from the job that it watches.
fn for_srun(mut page: Answer) -> Answer {
    page.jobs.iter_mut().flat_map(|job| &mut job.spec).for_each(as_its_owner_named_it);
    page
}

fn only(answer: Answer) -> Pages {
    stream::iter([Ok(answer)]).boxed()
}
