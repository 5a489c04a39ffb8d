//! One copy of the snapshot, on which commands and the scheduler act as they do on the leader.

use std::collections::BTreeMap;

use muster_proto::v1::affected_jobs::Effect;
use muster_proto::v1::command::Action;
use muster_proto::v1::event::Kind;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{Event, JobsChanged, Transaction, User, reply};
use muster_slurm::cost::{CostGauge, SLICE};
use muster_slurm::syntax::hostlist;
use muster_slurm::units::JobId;

use super::RehearsalHost;
use super::job_set::{JobSet, NamedJob};
use super::report::RehearsalReport;
use crate::decide::{self, HistoryLookup};
use crate::facts::event_traits::{EventTraits, LeaderEffect};
use crate::facts::{Job, JobEnd, PayloadNames};
use crate::policy::privacy::PrivacyFilter;
use crate::schedule::{Pass, PassProgress, Plan};
use crate::state::State;
use crate::view::SoftState;

/// The most plans that are made for one branch. Another is needed only after a plan has started or
/// preempted jobs.
const PLANS: usize = 16;

/// Call [`execute`](Self::execute) for each command, and then [`settle`](Self::settle).
pub(super) struct Branch<'a, H> {
    pub host: &'a H,
    pub privacy: &'a PrivacyFilter<'a>,
    pub soft_state: &'a SoftState,
    pub state: State,
    /// What has happened to jobs, by effect and detail.
    events: BTreeMap<(Effect, String), JobSet>,
    transactions: usize,
}

impl<'a, H: RehearsalHost> Branch<'a, H> {
    /// Copies the state that `privacy` was made for.
    pub fn new(host: &'a H, privacy: &'a PrivacyFilter<'a>, soft_state: &'a SoftState) -> Self {
        let state = privacy.state.clone();
        Self { host, privacy, soft_state, state, events: BTreeMap::new(), transactions: 0 }
    }

    pub fn has_changed(&self) -> bool {
        self.transactions > 0
    }

    pub fn name(&self, job: &Job) -> NamedJob {
        NamedJob::new(job, self.privacy)
    }

    pub fn started(&self) -> Option<&JobSet> {
        self.events.get(&(Effect::Started, String::new()))
    }

    /// Adds what has happened to jobs here, and not in `other`.
    pub fn report_events(&self, other: &Self, report: &mut RehearsalReport) {
        let none = JobSet::default();
        for (event @ (effect, detail), jobs) in &self.events {
            let anyway = other.events.get(event).unwrap_or(&none);
            for job in jobs.iter().filter_map(|job| anyway.divide(job.clone()).1) {
                report.add(*effect, detail, job);
            }
        }
    }

    /// Decides and applies a command, with all its pages.
    pub fn execute(&mut self, user: &User, action: Action) -> Result<reply::Result, H::Error> {
        let Action::Cancel(mut cancel) = action else { return self.execute_page(user, action) };
        let mut all = JobsChanged::default();
        loop {
            let page = match self.execute_page(user, Action::Cancel(cancel.clone()))? {
                reply::Result::JobsChanged(page) => page,
                other => return Ok(other),
            };
            all.count = all.count.saturating_add(page.count);
            all.refusals.extend(page.refusals);
            match page.resume_after {
                Some(after) => cancel.after = after,
                None => return Ok(reply::Result::JobsChanged(all)),
            }
        }
    }

    fn execute_page(&mut self, user: &User, action: Action) -> Result<reply::Result, H::Error> {
        self.host.proceed()?;
        let past = self.host.recall(HistoryLookup::new(&self.state, &action))?;
        let decision =
            decide::command(&self.state, &past, user, action, |_| PayloadNames::default())?;
        self.host.admit(&decision.events)?;
        self.apply(decision.events)?;
        Ok(decision.result)
    }

    /// Does all that the leader would do next, until nothing more starts or ends.
    pub fn settle(&mut self) -> Result<(), H::Error> {
        self.catch_up()?;
        for _ in 0..PLANS {
            self.start_in_order()?;
            let has_planned = self.follow_plan()?;
            for check in decide::review() {
                self.apply(check(&self.state))?;
            }
            if !self.catch_up()? && !has_planned {
                break;
            }
        }
        Ok(())
    }

    /// Fires the deadlines, and ends the jobs that are being stopped or preempted. Returns whether
    /// there were any.
    fn catch_up(&mut self) -> Result<bool, H::Error> {
        let at_first = self.transactions;
        loop {
            while self.apply(decide::due(&self.state))? {}
            let is_leaving = |job: &&Job| job.running().is_some_and(|run| run.is_leaving());
            let mut has_moved = false;
            for id in Vec::from_iter(self.state.running().filter(is_leaving).map(Job::id)) {
                let events = self.state.job(id).map(|job| decide::hasten_end(&self.state, job));
                has_moved |= self.apply(events.unwrap_or_default())?;
            }
            if !has_moved {
                return Ok(self.transactions > at_first);
            }
        }
    }

    fn start_in_order(&mut self) -> Result<(), H::Error> {
        let mut pass = Pass::new(&self.state);
        loop {
            let gauge = CostGauge::start();
            match pass.advance(&self.state, self.readiness(), || gauge.read() >= SLICE) {
                PassProgress::Start(events) => _ = self.apply(events)?,
                PassProgress::Paused => self.host.proceed()?,
                PassProgress::Done => return Ok(()),
            }
        }
    }

    /// Returns whether the plan started or preempted any job.
    fn follow_plan(&mut self) -> Result<bool, H::Error> {
        let mut plan = Plan::new(&self.state, self.readiness(), None);
        let mut has_moved = false;
        while let Some(events) = plan.next(&self.state, self.readiness()) {
            has_moved |= self.apply(events)?;
        }
        Ok(has_moved)
    }

    /// Tells whether a node's agent can be given a job.
    fn readiness(&self) -> impl Fn(&str) -> bool {
        let hooks = self.state.config().hooks.as_ref();
        let has_health_check = hooks.is_some_and(|hooks| !hooks.health_check.is_empty());
        move |node| {
            self.soft_state.presence.get(node).is_some_and(|heard| {
                let is_unchecked = heard.vitals.is_some_and(|vitals| vitals.is_unchecked);
                heard.attending && heard.responding && !(has_health_check && is_unchecked)
            })
        }
    }

    /// Applies events, and those that follow from them and bear on jobs. Returns whether there were any.
    fn apply(&mut self, events: Vec<Kind>) -> Result<bool, H::Error> {
        let events = events.into_iter().map(|kind| Event { kind: Some(kind) }).collect();
        let mut transaction = Transaction { origin: None, events };
        decide::fit_to_format(&self.state, &mut transaction);
        if transaction.events.is_empty() {
            return Ok(false);
        }
        self.host.proceed()?;
        self.transactions += 1;
        let ended = self.state.transact(&transaction);
        let ended = ended.expect("a decision fits the state that it was made on");
        let kinds = || transaction.events.iter().filter_map(|event| event.kind.as_ref());
        kinds().for_each(|event| self.note_event(event));
        // An event that amends the record of an ended job returns that job too.
        if kinds().any(|event| matches!(event, Kind::JobEnded(_))) {
            ended.iter().for_each(|job| self.note_end(job));
        }

        self.apply(decide::follow_components(&self.state, &transaction.events, &ended))?;
        let reconfigures =
            |event| matches!(EventTraits::of(event).leader_effect, Some(LeaderEffect::Reconfigure));
        if kinds().any(reconfigures) {
            let nodes = self.state.config().nodes.iter();
            let drains = nodes.flat_map(|node| decide::drain_if_unfit(&self.state, &node.name));
            self.apply(drains.collect())?;
        }
        Ok(true)
    }

    /// Notes a start, a signal, a lost node, or the cancellation of a step.
    fn note_event(&mut self, event: &Kind) {
        let noted = if let Kind::JobStarted(started) = event {
            started.attempt.map(|attempt| (attempt.job, Effect::Started, String::new()))
        } else if let Kind::Signalled(sent) = event {
            let detail = format!("signal {}", sent.signal.unwrap_or_default().number);
            sent.unit.map(|unit| (unit.job, Effect::Signalled, detail))
        } else if let Kind::JobShrunk(shrunk) = event {
            let detail = format!("without {}", hostlist::fold(&shrunk.nodes));
            shrunk.attempt.map(|attempt| (attempt.job, Effect::Shrunk, detail))
        } else if let Kind::Stopping(stopping) = event {
            let step = stopping.unit.and_then(|unit| Some((unit.job, unit.step?)));
            step.map(|(job, step)| (job, Effect::StepCancelled, format!("step {step}")))
        } else {
            None
        };
        if let Some((id, effect, detail)) = noted
            && let Some(job) = self.state.job(JobId(id))
        {
            let job = self.name(job);
            self.events.entry((effect, detail)).or_default().insert(job);
        }
    }

    fn note_end(&mut self, job: &Job) {
        if let Some((effect, detail)) = job.end().map(effect_of_end) {
            let job = self.name(job);
            self.events.entry((effect, detail.into())).or_default().insert(job);
        }
    }
}

fn effect_of_end(end: &JobEnd) -> (Effect, &'static str) {
    match end.stop.as_ref().map_or(Cause::Unspecified, |stop| stop.cause()) {
        Cause::Cancelled if end.run.is_some() => (Effect::Cancelled, "running"),
        Cause::Cancelled => (Effect::Cancelled, "pending"),
        Cause::Preempted | Cause::Requeued if end.requeued => (Effect::Preempted, "requeued"),
        Cause::Preempted | Cause::Requeued => (Effect::Preempted, "ended"),
        Cause::DependencyFailed => (Effect::Ended, "DependencyNeverSatisfied"),
        Cause::Deadline => (Effect::Ended, "DeadLine"),
        Cause::BudgetSpent => (Effect::Ended, "GrpWall or GrpTRESMins is used up"),
        Cause::IdleGpus => (Effect::Ended, "IdleGpus"),
        Cause::NodeLost => (Effect::Ended, "NodeDown"),
        Cause::ReservationEnded => (Effect::Ended, "Reservation"),
        Cause::Unspecified | Cause::Superseded | Cause::Finished | Cause::Abandoned => {
            (Effect::Ended, "")
        }
    }
}
