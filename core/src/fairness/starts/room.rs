//! When a waiting job could run, if every running job lasts to its limit. There is a hopeful answer, which
//! no scheduler could better, and a sure one, which every scheduler must find.

use std::time::Duration;

use muster_slurm::units::{Minutes, Time};

use super::start::Start;
use crate::facts::Job;
use crate::fairness::queue::Waiting;
use crate::index::{
    NodePortion, NodePosition, NodeSharing, ResourceAmounts, barrier, is_open, is_within, place,
    place_now, reserved,
};
use crate::policy::overrun::expected_end;
use crate::policy::preemption;
use crate::schedule::{SLACK, has_licenses};
use crate::state::State;

/// Times that differ by less than this count as the same, since a plan is acted on a little late and
/// lengthens each booking for that.
pub const MARGIN: Duration = SLACK.saturating_mul(3);

/// A time at which a job has room, and on which nodes.
pub type Opening = (Time, Vec<NodePosition>);

pub struct Outlook<'a> {
    pub state: &'a State,
    pub waiting: &'a Waiting,
}

impl<'a> Outlook<'a> {
    /// Where the job might run from `at`, with `beside` running too. This supposes that every node
    /// answers, that no other job waits, and that the job preempts all that it may.
    pub fn hopeful(&self, at: Time, beside: Option<&Start>) -> Option<Vec<NodePortion>> {
        let Self { state, waiting } = *self;
        let (demand, partition) = (&waiting.group.demand, waiting.partition(state));
        let is_reserved =
            |node, at: Time| barrier(state, demand, node, &(at..Time(at.0 + 1))).is_some();
        let stays =
            |job: &Job| preemption::terms(state, &waiting.job.spec.qos, partition, job).is_none();
        place(demand, partition, state, |node| {
            let is_usable = state.takes_jobs(node, |_| true)
                && is_within(state, demand, node)
                && !(is_reserved(node, state.now()) && is_reserved(node, at));
            let jobs = is_usable.then(|| self.jobs_at(node, at))?;
            let room = self.left_by(jobs.filter(|job| stays(job)), node);
            Some(beside.and_then(|it| it.load_on(node)).map(|it| room.without(it)).unwrap_or(room))
        })
    }

    /// The first second at which [`hopeful`](Self::hopeful) finds room.
    pub fn soonest(&self) -> Option<Opening> {
        let after = |seconds| self.state.now() + Duration::from_secs(seconds);
        let (mut least, mut enough) = (0, Minutes::UNLIMITED.horizon().as_secs());
        let mut portions = self.hopeful(after(enough), None)?;
        while least < enough {
            let middle = least.midpoint(enough);
            match self.hopeful(after(middle), None) {
                Some(found) => (enough, portions) = (middle, found),
                None => least = middle + 1,
            }
        }
        Some((after(enough), portions.iter().map(|portion| portion.node).collect()))
    }

    /// Where the job could start now, with no more of each node than `most` gives.
    pub fn sure_now<'m>(
        &self,
        most: impl Fn(NodePosition) -> Option<&'m ResourceAmounts>,
    ) -> Option<Vec<NodePortion>> {
        let Self { state, waiting } = *self;
        let demand = &waiting.group.demand;
        let span = reserved::span(state, demand, state.now() + MARGIN);
        let spans = [reserved::span(state, demand, state.now()), span];
        has_licenses(state, demand).then_some(())?;
        place_now(demand, waiting.partition(state), state, |node| {
            let most = most(node).filter(|_| state.takes_jobs(node, |_| true))?;
            spans.iter().all(|span| is_open(state, demand, node, span)).then_some(())?;
            let mut room = waiting.group.sharing.room(state, 0, node)?;
            room.lower(most);
            Some(room)
        })
    }

    /// The first end of a job from which the nodes of `start` alone are sure to do, if that is well before
    /// `start` ends. Licences and `MaxCPUsPerNode` are not counted.
    pub fn sure_later(&self, start: &Start) -> Option<(Time, Vec<NodePortion>)> {
        let Self { state, waiting } = *self;
        let demand = &waiting.group.demand;
        let running = start.nodes().flat_map(|node| self.jobs_at(node, state.now()));
        let mut ends = Vec::from_iter(running.filter_map(|job| self.end_of(job)));
        ends.retain(|end| *end + MARGIN < start.end && !demand.is_too_late(*end + MARGIN));
        ends.sort();
        ends.dedup();
        let excludes = |job: &Job| {
            let theirs = job.partitions().first().and_then(|it| state.layout().find_partition(it));
            waiting.group.sharing.conflicts_with(NodeSharing::new(job, theirs))
        };
        let place_at = |at: Time| {
            let spans = [at, at + MARGIN].map(|at| reserved::span(state, demand, at));
            place(demand, waiting.partition(state), state, |node| {
                let is_usable = start.load_on(node).is_some()
                    && state.takes_jobs(node, |_| true)
                    && state.parts_of(node).is_empty()
                    && spans.iter().all(|span| is_open(state, demand, node, span))
                    && !self.jobs_at(node, at).any(excludes);
                is_usable.then(|| self.left_by(self.jobs_at(node, at), node))
            })
        };
        let at = *ends.get(ends.partition_point(|end| place_at(*end).is_none()))?;
        Some((at, place_at(at)?))
    }

    /// The running jobs that are still on a node then.
    fn jobs_at(&self, node: NodePosition, at: Time) -> impl Iterator<Item = &'a Job> {
        let state = self.state;
        let jobs = state.usage(node).jobs().filter_map(move |id| Some(&**state.job(id)?));
        jobs.filter(move |job| self.end_of(job) > Some(at))
    }

    fn end_of(&self, job: &Job) -> Option<Time> {
        let (run, end) = job.running().zip(expected_end(self.state, job))?;
        let now = self.state.now();
        let told = run.progress.stop.as_ref().map(|_| now);
        let early = told.or(run.preemption.map(|it| it.grace_end));
        Some(early.map_or(end, |early| early.min(end)).max(now + SLACK))
    }

    fn left_by(&self, jobs: impl Iterator<Item = &'a Job>, node: NodePosition) -> ResourceAmounts {
        let config = self.state.layout().node(node);
        let mut room = self.state.layout().capacity(node).clone();
        let shares = jobs.filter_map(Job::running).flat_map(|run| run.held());
        for share in shares.filter(|share| share.node == config.name) {
            room.subtract(&ResourceAmounts::of_share(&share, config));
        }
        room
    }
}
