//! The jobs that answer a query. They are picked from one snapshot, and then shown a page at a
//! time. A long list holds only ids, and each job is read again for its page.

use std::collections::{BTreeMap, BTreeSet, btree_map};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use muster_core::decide::JobMatcher;
use muster_core::facts::Job;
use muster_core::view::{JobSearch, SoftState, StepSelection, TimeWindow, ViewCache, add_remarks};
use muster_proto::v1::{Answer, JobState, JobView, StepDefaults};
use muster_slurm::limits::JOBS_PER_ANSWER;
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::units::{Attempt, JobId, StepId, Time};
use prost::Message;

use super::context::QueryContext;
use crate::error::RequestError;
use crate::limiter::read_pool;
use crate::limiter::read_pool::MemoryClaim;

/// An imported job may have been submitted after the log's time, by another scheduler's clock.
const SUBMITTED_AHEAD: Duration = Duration::from_mins(5);
const PAGE_BYTES: usize = 128 << 10;
/// A row takes 2 KiB of memory however short it is on the wire. Small pages reuse that memory, and let
/// the reader work on one while the next is made.
const PAGE_ROWS: usize = 256;
/// The most bytes of steps in one row, before its last step. With that step, a page still fits a
/// message.
const STEPS_BYTES: usize = 3 << 20;
/// The memory for ended jobs that are held whole. Further ones are read again from the history.
const HELD_BYTES: usize = 32 << 20;
/// The memory that is charged for every picked job.
const PICK_BYTES: usize = 96;

/// What is needed to choose among a job's attempts. `job` is `None` if the job is to be read again
/// from the history.
struct PickedJob {
    job: Option<Arc<Job>>,
    state: JobState,
    tasks: u32,
    is_requeued: bool,
    imported_end: Option<Time>,
}

/// The jobs that have matched a query so far.
pub struct PickedJobs {
    jobs: BTreeMap<Attempt, PickedJob>,
    /// The latest attempt of each job that has had several.
    latest: BTreeMap<JobId, Attempt>,
    held_bytes: usize,
    claim: MemoryClaim,
}

#[derive(Clone, Copy)]
pub enum WhichAttempts {
    Last,
    Every,
}

/// The picked jobs that have not been shown yet.
pub struct JobPageCursor {
    jobs: btree_map::IntoIter<Attempt, PickedJob>,
    /// A job whose steps did not all fit its row, and its next step.
    unfinished: Option<(Arc<Job>, StepId)>,
    steps: StepSelection,
    pub priorities: bool,
    pub is_brief: bool,
    pub hopeless: Option<muster_core::view::HopelessJobs>,
    pub without_curves: bool,
    why: bool,
    /// This field, `found` and `found_tasks` go on the first page only.
    pub step_defaults: Option<StepDefaults>,
    found: BTreeMap<i32, u64>,
    found_tasks: BTreeMap<i32, u64>,
    soft_state: SoftState,
    view_cache: Box<ViewCache>,
    _claim: MemoryClaim,
}

impl PickedJobs {
    pub fn new(claim: MemoryClaim) -> Self {
        Self { jobs: BTreeMap::new(), latest: BTreeMap::new(), held_bytes: 0, claim }
    }

    /// Picks a job. `is_whole` says that the history would return the same job, so it need not be
    /// held.
    pub fn add(&mut self, job: Arc<Job>, is_whole: bool) -> Result<(), RequestError> {
        let end = job.end();
        let bytes = if end.is_some() { job.footprint() } else { 0 };
        let is_held = end.is_none() || !is_whole || self.held_bytes + bytes <= HELD_BYTES;
        let held = if is_held { bytes } else { 0 };
        self.held_bytes += held;
        self.claim.grow(PICK_BYTES + held)?;
        let pick = PickedJob {
            job: is_held.then(|| job.clone()),
            state: job.state(),
            tasks: job.task_count(),
            is_requeued: end.is_some_and(|end| end.requeued),
            imported_end: end.filter(|end| end.is_imported).map(|end| end.at),
        };
        self.jobs.insert(job.attempt, pick);
        if self.jobs.len() > JOBS_PER_ANSWER {
            let detail = format!("more than {JOBS_PER_ANSWER} jobs match; narrow the query");
            return Err(refuse_with(Code::TooLarge, detail).into());
        }
        Ok(())
    }

    fn keep_last_attempts(&mut self) {
        // Slurm reuses ids, so imported jobs may share one. As in Slurm, the last that matches
        // stands for the id.
        let mut last: Option<(Attempt, (Time, bool))> = None;
        for (attempt, pick) in &self.jobs {
            let Some(order) = pick.imported_end.map(|end| (end, !pick.is_requeued)) else {
                continue;
            };
            if last.is_none_or(|(known, best)| known.job != attempt.job || best <= order) {
                last = Some((*attempt, order));
            }
            // In a shadow's log, a live attempt may follow the imported ones.
            let is_over = |latest| self.jobs.get(latest).is_none_or(|it| it.imported_end.is_some());
            let is_replaced = self.latest.get(&attempt.job).is_some_and(is_over);
            if let Some((best, _)) = last.filter(|_| is_replaced) {
                self.latest.insert(attempt.job, best);
            }
        }
        let is_last = |attempt: &Attempt| {
            self.latest.get(&attempt.job).is_none_or(|latest| latest == attempt)
        };
        self.jobs.retain(|attempt, pick| is_last(attempt) && !pick.is_requeued);
    }

    pub fn into_selection(
        mut self,
        search: Option<JobSearch>,
        steps: StepSelection,
        soft_state: SoftState,
        now: Time,
    ) -> JobPageCursor {
        let mut found_tasks = BTreeMap::new();
        for pick in search.iter().flat_map(|_| self.jobs.values()) {
            *found_tasks.entry(pick.state.into()).or_default() += u64::from(pick.tasks);
        }
        let found = search.as_ref().map(|search| search.cut(&mut self.jobs, |pick| pick.state));
        JobPageCursor {
            jobs: self.jobs.into_iter(),
            unfinished: None,
            steps,
            priorities: false,
            is_brief: false,
            hopeless: None,
            without_curves: false,
            why: search.is_some_and(|search| search.explains()),
            step_defaults: None,
            found: found.unwrap_or_default(),
            found_tasks,
            soft_state,
            view_cache: ViewCache::new(now).into(),
            _claim: self.claim,
        }
    }
}

impl JobPageCursor {
    pub fn is_empty(&self) -> bool {
        self.jobs.len() == 0 && self.unfinished.is_none()
    }

    /// Adds as many steps as fit the row, beginning with `first`.
    fn add_steps(&mut self, row: &mut JobView, job: &Arc<Job>, first: StepId) {
        let mut bytes = 0;
        for step in self.steps.of(job, first) {
            if bytes >= STEPS_BYTES {
                self.unfinished = Some((job.clone(), StepId(step.id)));
                break;
            }
            bytes += step.encoded_len();
            row.steps.push(step);
        }
    }
}

impl QueryContext {
    /// Picks the live jobs that are `wanted`, and with a `window` the ended ones too. Jobs that the
    /// filter names are looked up by id, however long ago they ended.
    pub fn select(
        &self,
        filter: &JobMatcher,
        window: Option<TimeWindow>,
        attempts: WhichAttempts,
        wanted: impl Fn(&Job) -> bool,
    ) -> Result<PickedJobs, RequestError> {
        let mut picks = PickedJobs::new(self.claim());
        let mut failure = None;
        let privacy = self.privacy();
        let mut pick = |job: Arc<Job>| {
            read_pool::proceed()?;
            let is_known = self.state.has_seen(&job);
            if is_known && job.attempt.number > 0 {
                let latest = picks.latest.entry(job.id()).or_insert(job.attempt);
                *latest = job.attempt.max(*latest);
            }
            if !is_known || !wanted(&job) || !privacy.sees_job(&job) {
                return Ok(());
            }
            match filter.some_tasks(&job) {
                Some(tasks) => picks.add(Arc::new(job.split_off(job.id(), tasks)), false),
                None => picks.add(job, true),
            }
        };
        self.offer_jobs(filter, window, |job| {
            failure = failure.take().or_else(|| pick(job).err());
            if failure.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        failure.map_or(Ok(()), Err)?;
        if let WhichAttempts::Last = attempts {
            if !filter.is_named() && window.is_some_and(|window| window.until < self.state.now()) {
                // A job may have been revived after the window.
                for attempt in picks.jobs.keys() {
                    let last = self.last_attempt(attempt.job)?.map(|job| job.attempt);
                    picks
                        .latest
                        .extend(last.filter(|last| last != attempt).map(|last| (last.job, last)));
                }
            }
            picks.keep_last_attempts();
        }
        Ok(picks)
    }

    fn offer_jobs(
        &self,
        filter: &JobMatcher,
        window: Option<TimeWindow>,
        mut offer: impl FnMut(Arc<Job>) -> ControlFlow<()>,
    ) -> std::io::Result<()> {
        let _ = filter.candidates(&self.state, JobId(0)).cloned().try_for_each(&mut offer);
        let Some(window) = window else { return Ok(()) };
        if !filter.is_named() {
            // The history of a past moment has every later job too, which need not be read.
            let is_past = self.soft_state.is_none();
            let latest = if is_past { self.state.now() + SUBMITTED_AHEAD } else { Time::FOR_EVER };
            let until = window.until.min(latest);
            return self.history.alive_in(TimeWindow { until, ..window }, offer);
        }
        let may_have_ended = |id: &&JobId| {
            self.state.job(**id).is_none_or(|job| job.attempt.number > 0 || job.part.is_some())
        };
        let live = filter.ids.iter().filter_map(|id| self.state.job(*id));
        let mut components = BTreeSet::from_iter(live.flat_map(|job| filter.later_components(job)));
        for id in filter.ids.iter().filter(may_have_ended) {
            let attempts = self.history.attempts(*id)?;
            components.extend(attempts.iter().take(1).flat_map(|job| filter.later_components(job)));
            let is_plain =
                attempts.iter().any(|job| job.part.is_none() || job.submitted_id() != *id);
            let _ = attempts.into_iter().try_for_each(&mut offer);
            if !is_plain {
                self.history.parts(*id, None, &mut offer)?;
            }
        }
        for id in components {
            let live = self.state.job(id).cloned();
            let _ = self.history.attempts(id)?.into_iter().chain(live).try_for_each(&mut offer);
        }
        for (array, tasks) in &filter.tasks {
            // A later attempt of a job that held several tasks may no longer hold these tasks.
            let mut shared = BTreeSet::new();
            self.history.parts(*array, Some(tasks), |job| {
                shared.extend((job.task_count() > 1).then(|| job.id()));
                offer(job)
            })?;
            for id in shared {
                let _ = self.history.attempts(id)?.into_iter().try_for_each(&mut offer);
            }
        }
        Ok(())
    }

    /// Returns the next page, redacted, and the rest of the selection if any is left.
    pub fn next_page(
        &self,
        mut selection: Box<JobPageCursor>,
    ) -> Result<(Answer, Option<Box<JobPageCursor>>), RequestError> {
        let page = self.redacted(self.page(&mut selection)?)?;
        Ok((page, (!selection.is_empty()).then_some(selection)))
    }

    /// Takes one page of jobs from the selection.
    pub fn page(&self, selection: &mut JobPageCursor) -> std::io::Result<Answer> {
        let mut page = self.heading();
        let mut bytes = 0;
        page.priorities = self.state.config().priorities.filter(|_| selection.priorities);
        if selection.priorities {
            page.tres_weights.clone_from(&self.state.config().tres_weights);
        }
        page.step_defaults = selection.step_defaults.take();
        page.found = std::mem::take(&mut selection.found);
        page.found_tasks = std::mem::take(&mut selection.found_tasks);
        let soft_state = selection.soft_state.clone();
        let mut viewer = self.viewer(&soft_state);
        viewer.is_brief = selection.is_brief;
        viewer.swap_cache(&mut selection.view_cache);
        page.jobs.reserve(PAGE_ROWS.min(selection.jobs.len()));
        while bytes < PAGE_BYTES && page.jobs.len() < PAGE_ROWS && !selection.is_empty() {
            read_pool::proceed()?;
            let (job, first, mut row) = match selection.unfinished.take() {
                Some((job, first)) => {
                    let id = job.id().0;
                    let attempt = job.attempt.number;
                    (
                        job,
                        first,
                        JobView { id, attempt, is_continuation: true, ..JobView::default() },
                    )
                }
                None => {
                    let Some((attempt, pick)) = selection.jobs.next() else { break };
                    let job = pick.job.map_or_else(|| self.history.attempt(attempt), Ok)?;
                    let mut row = viewer.job(&job, StepSelection::None);
                    row.credited = job.end().is_some()
                        && self.history.is_credited(job.attempt, &self.state)?;
                    if job.end().is_some() && self.state.remarks() > 0 {
                        add_remarks(
                            &mut row,
                            self.history.remarks_on(job.id(), self.state.remarks())?,
                        );
                    }
                    if selection.priorities {
                        row.priorities = viewer.priorities(&job);
                    }
                    if let Some(hopeless) = &mut selection.hopeless {
                        row.never_starts = hopeless.reason(&self.state, &job).unwrap_or_default();
                    }
                    if selection.why && job.is_pending() {
                        row.why = viewer.explain_briefly(&job, &self.privacy());
                    }
                    (job, StepId(0), row)
                }
            };
            selection.add_steps(&mut row, &job, first);
            if selection.without_curves {
                let of_steps = row.steps.iter_mut().flat_map(|step| &mut step.outcome);
                row.outcome.iter_mut().chain(of_steps).for_each(|outcome| outcome.curves = None);
            }
            bytes += row.encoded_len();
            page.jobs.push(row);
        }
        viewer.swap_cache(&mut selection.view_cache);
        Ok(page)
    }
}
