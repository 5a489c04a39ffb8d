//! Splits a batch into events that each carry their time, caller and job.

use std::borrow::Cow;
use std::sync::Arc;

use muster_proto::v1::event::Kind;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{
    Batch, Event, JobRemarks, JobScope, JobTag, LoggedEvent, Replaced, ReplacedByEntry, Tasks, User,
};
use muster_slurm::units::{Attempt, JobId};

use super::changes::changes;
use super::replaced::{scope, scope_of_spec};
use crate::facts::Job;
use crate::facts::event_traits::{EventSubject, EventTraits};

#[derive(Clone, Default)]
pub struct AnnotatedEvent {
    /// The event, as yet without its changes.
    pub logged: LoggedEvent,
    /// The job as it is now or was at its end, which decides who may see the event.
    pub job: Option<Arc<AttemptSummary>>,
    pub replaced: Option<Box<Replaced>>,
}

impl AnnotatedEvent {
    pub(super) fn kind(&self) -> Option<&Kind> {
        self.logged.event.as_ref()?.kind.as_ref()
    }

    /// The event with all that it changed, for a reader who may see everything.
    pub fn with_changes(&self) -> LoggedEvent {
        let changes = self.kind().map(|kind| changes(kind, self.replaced.as_deref()));
        let ended = ended_in(self.replaced.as_deref());
        LoggedEvent { changes: changes.unwrap_or_default(), ended, ..self.logged.clone() }
    }

    /// For a remark on an ended job: that job, and how many remarks on any job came before.
    pub fn remark(&self) -> Option<(JobId, u64)> {
        let Kind::JobRemarked(remarks) = self.kind()? else { return None };
        Some((JobId(remarks.job), self.replaced.as_ref()?.remarks))
    }

    /// Gives a remark what it replaced. `attempts` are its job's ended ones, and `earlier` is what the
    /// remarks before it had set.
    pub fn add_remarked(&mut self, attempts: &[Arc<Job>], earlier: JobRemarks) {
        let Some(replaced) = &mut self.replaced else { return };
        let ended =
            attempts.iter().filter(|job| job.end().is_some_and(|it| it.serial < replaced.endings));
        let Some(job) = ended.max_by_key(|job| job.sequence()) else { return };
        let or_own = |remark: Option<String>, own: &str| remark.or_else(|| Some(own.to_owned()));
        let spec = job.whole_spec();
        let exit_code = job.run().map_or(0, |run| run.derived_exit().0);
        let record = JobRemarks {
            job: job.id().0,
            comment: or_own(earlier.comment, &spec.comment),
            extra: or_own(earlier.extra, &spec.extra),
            derived_exit_code: earlier.derived_exit_code.or(Some(exit_code)),
            admin_comment: or_own(earlier.admin_comment, &spec.admin_comment),
            system_comment: or_own(earlier.system_comment, ""),
            wckey: or_own(earlier.wckey, &spec.wckey),
        };
        replaced.earlier = vec![Event { kind: Some(Kind::JobRemarked(record)) }];
    }

    /// Where the event's job belonged at the time. An update has one scope from before and one from
    /// after.
    pub(super) fn scopes(&self) -> impl Iterator<Item = Cow<'_, JobScope>> {
        let spec = match self.kind() {
            Some(Kind::JobSubmitted(it)) => it.spec.as_ref(),
            Some(Kind::JobUpdated(it)) => it.spec.as_ref(),
            Some(Kind::JobRevived(it)) => it.spec.as_ref(),
            _ => None,
        };
        let before = self.replaced.as_ref().and_then(|replaced| replaced.job.as_ref());
        let latest = self.job.as_ref().filter(|_| spec.is_none()).map(|job| &job.scope);
        before
            .or(latest)
            .map(Cow::Borrowed)
            .into_iter()
            .chain(spec.map(scope_of_spec).map(Cow::Owned))
    }
}

/// The outage or the reservation that an event replaced.
pub(super) fn ended_in(replaced: Option<&Replaced>) -> Option<Event> {
    let earlier = replaced?.earlier.first()?;
    matches!(earlier.kind, Some(Kind::NodeChanged(_) | Kind::Reserved(_))).then(|| earlier.clone())
}

/// What events need of an attempt. The full record may have tens of thousands of steps.
pub struct AttemptSummary {
    number: u32,
    pub owner: User,
    pub scope: JobScope,
    nodes: Vec<String>,
}

impl From<&Job> for AttemptSummary {
    fn from(job: &Job) -> Self {
        Self {
            number: job.attempt.number,
            owner: (*job.owner).clone(),
            scope: scope(job),
            nodes: job.run().into_iter().flat_map(|run| run.nodes()).map(String::from).collect(),
        }
    }
}

/// `find` returns the job's attempt with this number if it can, and otherwise any other attempt of
/// the job.
pub fn annotate<E>(
    index: u64,
    batch: Batch,
    mut find: impl FnMut(Attempt) -> Result<Option<Arc<AttemptSummary>>, E>,
) -> Result<Vec<AnnotatedEvent>, E> {
    let mut all = Vec::new();
    for transaction in batch.transactions {
        let mut common = LoggedEvent { index, time_ms: batch.time_ms, ..LoggedEvent::default() };
        match transaction.origin {
            Some(Origin::Request(it)) => {
                common.caller = it.caller;
                common.request_id = it.id;
                common.amendments = it.amendments;
            }
            Some(Origin::Caller(caller)) => common.caller = Some(caller),
            Some(Origin::Node(node)) => common.reporter = node,
            None => {}
        }
        for event in transaction.events {
            let Some(EventTraits { name, subject, .. }) = event.kind.as_ref().map(EventTraits::of)
            else {
                continue;
            };
            let told_of = event.kind.as_ref().and_then(attempt_told_of);
            let (mut tag, job) = identify(subject, told_of, &mut find)?;
            if let Some((tag, kind)) = tag.as_mut().zip(event.kind.as_ref()) {
                let latest = job.as_ref().and_then(|job| job.scope.tasks.as_ref());
                tag.tasks = tasks(kind, latest);
            }
            let ordinal = all.len() as u32;
            let kind = name.to_owned();
            // These two kinds may come before the event that the filter amended.
            let amendments = match event.kind {
                Some(Kind::OwnerKeyMade(_) | Kind::TasksSplit(_)) => Vec::new(),
                _ => std::mem::take(&mut common.amendments),
            };
            let event = Some(event);
            let logged =
                LoggedEvent { ordinal, kind, job: tag, event, amendments, ..common.clone() };
            all.push(AnnotatedEvent { logged, job, replaced: None });
        }
    }
    Ok(all)
}

/// Gives the events of one entry what they replaced.
pub fn add_replaced(events: &mut [AnnotatedEvent], replaced: ReplacedByEntry) {
    for replaced in replaced.events {
        let Some(event) = events.get_mut(replaced.ordinal as usize) else { continue };
        let own = event.logged.job.as_mut().and_then(|tag| tag.tasks.as_mut());
        if let Some((own, then)) = own.zip(replaced.job.as_ref().and_then(|it| it.tasks.as_ref())) {
            own.clone_from(then);
        }
        event.replaced = Some(replaced.into());
    }
}

/// The tasks that an event concerns. `latest` are those that its job has now, or had at its end.
fn tasks(event: &Kind, latest: Option<&Tasks>) -> Option<Tasks> {
    let ranges = match event {
        Kind::JobSubmitted(it) => &it.tasks,
        Kind::TasksSplit(it) => &it.tasks,
        Kind::ArrayThrottled(_) => return None,
        Kind::MailDue(it) if it.array.is_some() => return None,
        _ => &latest?.ranges,
    };
    Some(Tasks { array: latest?.array, ranges: ranges.clone() })
}

/// The attempt that a mail or a site's program is about. An array's tasks differ between attempts.
fn attempt_told_of(event: &Kind) -> Option<u32> {
    let attempt = match event {
        Kind::ProgramDue(it) => it.attempt,
        Kind::MilestonePassed(it) => it.attempt,
        Kind::MailDue(it) => it.attempt,
        _ => None,
    };
    attempt.map(|id| id.attempt)
}

fn identify<E>(
    subject: EventSubject,
    told_of: Option<u32>,
    find: &mut impl FnMut(Attempt) -> Result<Option<Arc<AttemptSummary>>, E>,
) -> Result<(Option<JobTag>, Option<Arc<AttemptSummary>>), E> {
    let (id, number) = match subject {
        EventSubject::Cluster => return Ok((None, None)),
        EventSubject::Named(id, owner) => {
            let tag = id.map(|id| JobTag { id, owner: owner.cloned(), ..JobTag::default() });
            return Ok((tag, None));
        }
        EventSubject::Job(id) => (id, None),
        EventSubject::Share(id, _) => (id.unwrap_or_default().job, None),
        EventSubject::Run(id) => id.map_or((0, None), |id| (id.job, Some(id.attempt))),
        EventSubject::Unit(id) => id.map_or((0, None), |id| (id.job, Some(id.attempt))),
    };
    let job = find(Attempt { job: JobId(id), number: number.or(told_of).unwrap_or(0) })?;
    let run = job.as_ref().filter(|job| Some(job.number) == number);
    let tag = JobTag {
        id,
        array: job.as_ref().and_then(|job| Some(job.scope.tasks.as_ref()?.array)),
        tasks: None,
        owner: job.as_ref().map(|job| job.owner.clone()),
        nodes: match subject {
            EventSubject::Share(_, node) => vec![node.to_owned()],
            _ => run.map(|run| run.nodes.clone()).unwrap_or_default(),
        },
    };
    Ok((Some(tag), job))
}
