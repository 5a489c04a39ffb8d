//! Serves queries. Each is linearizable, takes its turn among its user's, and works off the runtime's threads.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use muster_core::access::{Act, permit};
use muster_core::refusal::{Code, refuse_with};
use muster_core::state::Job;
use muster_core::units::{JobId, Uid};
use muster_core::view::as_its_owner_named_it;
use muster_proto::v1::payload::Part;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{
    Answer, Caller, DiagnosticsQuery, PayloadRead, Query, Refusal, User, WatchQuery,
};
use muster_raft::Runtime;
use tokio::time::{Instant, timeout};

use crate::answer::{Begun, Failure, Reading, Selection};
use crate::leader::Errand;
use crate::names;
use crate::replica::lock;
use crate::service::{Controller, Unavailable, World, assemble};
use crate::turnstile::Place;

const LONGEST_WATCH: Duration = Duration::from_secs(5);

/// In the order of a job's attachments.
const PARTS: [Part; 3] = [Part::Script, Part::Environment, Part::Invocation];

type Pages = BoxStream<'static, Answer>;

impl<W: World> Controller<W> {
    pub async fn read(self: Arc<Self>, caller: Caller, query: Query) -> Result<Pages, Unavailable> {
        let (began, user) = (Instant::now(), caller.user.clone().unwrap_or_default());
        let name = query.subject.as_ref().map(names::of_query);
        let answered = self.answer(&caller, user.clone(), query).await;
        if let Some((name, office)) = name.zip(self.office().ok()) {
            office.meter.served(name.slurm, user.uid, began.elapsed());
        }
        answered.or_else(|failure| {
            let refusal = self.refusal(failure)?;
            name.iter().for_each(|name| self.note_denial(&caller, name.own, &refusal));
            Ok(only(Answer { refused: Some(refusal), ..Answer::default() }))
        })
    }

    /// A query is logged only if it was denied, and its answer does not wait for that.
    pub(crate) fn note_denial(&self, caller: &Caller, call: &'static str, refusal: &Refusal) {
        if let (Code::AccessDenied, Ok(office)) = (refusal.code(), self.office()) {
            let _ = office.errands.try_send(Errand::Denied(caller.clone(), call));
        }
    }

    async fn answer(&self, caller: &Caller, user: User, query: Query) -> Result<Pages, Failure> {
        let mut subject = query
            .subject
            .ok_or_else(|| refuse_with(Code::Malformed, "a query needs a known subject"))?;
        let is_watch = matches!(subject, Subject::Watch(_));
        // These last long, so they are counted apart.
        let is_lasting = matches!(subject, Subject::Watch(_) | Subject::Events(_));
        let place = if is_lasting { &self.watches } else { &self.reads }.join(Uid(user.uid))?;
        self.log.confirm_lead().await.or(Err(Failure::Unavailable))?;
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
                self.watch(&caller.host, &user, *query).await;
                self.present(user)
            }
            (None, Subject::Trial(spec)) => {
                self.office().or(Err(Failure::Unavailable))?;
                self.filter_trial(&user, spec).await?;
                self.present(user)
            }
            (None, _) => self.present(user),
        };
        let (reading, begun) = Self::work(&place, move || {
            let begun = reading.begin(subject).map(|begun| match begun {
                Begun::Whole(answer) => Begun::Whole(reading.redacted(*answer).into()),
                paged => paged,
            });
            (reading, begun)
        })
        .await?;
        let pages = match begun? {
            Begun::Whole(answer) => only(*answer),
            Begun::Paged(selection) => Self::pages(Arc::new(reading), selection, place),
        };
        Ok(if is_watch { pages.map(for_srun).boxed() } else { pages })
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
        let mut figures = Self::work(place, move || {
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
        let (job, lost) = Self::work(place, move || reading.payload(id)).await??;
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

    async fn watch(&self, host: &str, user: &User, query: WatchQuery) {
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
        }
        drop(state);
        let _ = timeout(limit, self.replica.revised(id, query.revision)).await;
    }

    /// Each page takes its own turn, so a reader that stalls holds up nobody.
    fn pages(reading: Arc<Reading>, selection: Selection, place: Place) -> Pages {
        let pages = stream::unfold(Some((selection, place)), move |rest| {
            let reading = reading.clone();
            async move {
                let (mut selection, place) = rest?;
                let (page, rest) = Self::work(&place, move || {
                    (reading.redacted(reading.page(&mut selection)), selection)
                })
                .await
                .ok()?;
                Some((page, (!rest.is_empty()).then_some((rest, place))))
            }
        });
        pages.boxed()
    }

    pub(crate) async fn work<T: Send + 'static>(
        place: &Place,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Failure> {
        place.serve(W::Runtime::blocking(work)).await.or(Err(Failure::Unavailable))
    }
}

impl Reading {
    /// A job that is live or has ended. One that cannot be read counts as hidden.
    pub(crate) fn find(&self, id: JobId) -> Option<Arc<Job>> {
        let ended = || self.history.last_attempt(id, &self.state).ok().flatten();
        self.state.job(id).cloned().or_else(ended)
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
    stream::iter([answer]).boxed()
}
