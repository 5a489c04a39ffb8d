//! Serves queries. Each is linearizable, takes its turn among its user's, and works off the runtime's threads.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use muster_core::access::{Act, permit};
use muster_core::refusal::{Code, refuse_with};
use muster_core::units::{JobId, Uid};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, Query, User, WatchQuery};
use muster_raft::Runtime;
use tokio::time::{Instant, timeout};

use crate::answer::{Failure, Reading, Selection};
use crate::meter;
use crate::replica::lock;
use crate::service::{Controller, Unavailable, World};
use crate::turnstile::Place;

const LONGEST_WATCH: Duration = Duration::from_secs(5);

type Pages = BoxStream<'static, Answer>;

impl<W: World> Controller<W> {
    pub async fn read(self: Arc<Self>, user: User, query: Query) -> Result<Pages, Unavailable> {
        let (began, uid) = (Instant::now(), user.uid);
        let name = query.subject.as_ref().map(meter::query_name);
        let answered = self.answer(user, query).await;
        if let Some((name, office)) = name.zip(self.office().ok()) {
            office.meter.served(name, uid, began.elapsed());
        }
        match answered {
            Ok(pages) => Ok(pages),
            Err(Failure::Refused(refusal)) => {
                Ok(only(Answer { refused: Some(refusal), ..Answer::default() }))
            }
            Err(Failure::Storage(error)) => Err(self.storage_failed(error)),
            Err(Failure::Unavailable) => Err(Unavailable),
        }
    }

    async fn answer(&self, user: User, query: Query) -> Result<Pages, Failure> {
        let mut subject = query
            .subject
            .ok_or_else(|| refuse_with(Code::Malformed, "a query needs a known subject"))?;
        // Watches last long, so they are counted apart.
        let turnstile = if let Subject::Watch(_) = subject { &self.watches } else { &self.reads };
        let place = turnstile.join(Uid(user.uid))?;
        self.log.confirm_lead().await.or(Err(Failure::Unavailable))?;
        permit(&self.replica.state(), &user, Act::of_query(&subject), None)?;
        if let Subject::Watch(query) = &subject {
            self.watch(&user, *query).await;
        }
        if let Subject::Trial(spec) = &mut subject {
            self.office().or(Err(Failure::Unavailable))?;
            self.filter_trial(&user, spec).await?;
        }
        let outlook = self.office().map(|office| office.outlook).unwrap_or_default();
        let (state, history) = self.replica.view();
        let reading = Arc::new(Reading {
            now: self.world.now().max(state.now()),
            state,
            history,
            outlook,
            user,
        });

        let source = reading.clone();
        let selection = match subject {
            Subject::Queue(query) => Self::work(&place, move || source.queue(query)).await??,
            Subject::History(query) => Self::work(&place, move || source.history(query)).await??,
            Subject::Watch(query) => Self::work(&place, move || source.watched(query)).await??,
            Subject::Cluster(query) => {
                return Ok(only(Self::work(&place, move || source.cluster(&query)).await?));
            }
            Subject::Directory(query) => {
                return Ok(only(Self::work(&place, move || source.directory(query)).await?));
            }
            Subject::Usage(query) => {
                return Ok(only(Self::work(&place, move || source.usage(query)).await??));
            }
            Subject::Diagnostics(query) => {
                let meter = self.office().or(Err(Failure::Unavailable))?.meter;
                if query.reset {
                    meter.reset(reading.now);
                }
                let mut figures = Self::work(&place, move || meter.read(&source.state)).await?;
                figures.leader = self.log.status().me.name;
                return Ok(only(Answer { diagnostics: Some(figures), ..reading.heading() }));
            }
            Subject::Trial(spec) => {
                return Ok(only(Self::work(&place, move || source.trial(spec)).await??));
            }
            Subject::Payload(job) => {
                let names = Self::work(&place, move || source.payload(JobId(job))).await??;
                return Ok(only(Answer {
                    payload: Some(self.payload(names).await?),
                    ..reading.heading()
                }));
            }
        };
        Ok(Self::pages(reading, selection, place))
    }

    async fn watch(&self, user: &User, query: WatchQuery) {
        let (id, state) = (JobId(query.job), self.replica.state());
        if state.job(id).is_some_and(|job| permit(&state, user, Act::EnterJob, Some(job)).is_ok()) {
            lock(&self.watched).insert(id);
        }
        // The watcher must be back well before its job counts as abandoned.
        let inactive_limit = Duration::from_secs(state.config().inactive_limit_s.into());
        let limit = if inactive_limit.is_zero() {
            LONGEST_WATCH
        } else {
            LONGEST_WATCH.min(inactive_limit / 3)
        };
        drop(state);
        let _ = timeout(limit, self.replica.revised(id, query.revision)).await;
    }

    /// Each page takes its own turn, so a reader that stalls holds up nobody.
    fn pages(reading: Arc<Reading>, selection: Selection, place: Place) -> Pages {
        let pages = stream::unfold(Some((selection, place)), move |rest| {
            let reading = reading.clone();
            async move {
                let (mut selection, place) = rest?;
                let (page, rest) =
                    Self::work(&place, move || (reading.page(&mut selection), selection))
                        .await
                        .ok()?;
                Some((page, (!rest.is_empty()).then_some((rest, place))))
            }
        });
        pages.boxed()
    }

    async fn work<T: Send + 'static>(
        place: &Place,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Failure> {
        place.serve(W::Runtime::blocking(work)).await.or(Err(Failure::Unavailable))
    }
}

fn only(answer: Answer) -> Pages {
    stream::iter([answer]).boxed()
}
