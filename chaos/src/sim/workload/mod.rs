//! The random workload, which has every kind of command and query.
//!
//! A new kind needs a line in one of the tables below. Until it has one, this file does not compile.

mod billing;
mod compute_node;
mod control;
mod hostile;
mod jobs;
mod parallel;
mod rehearsal;
mod sharing;
mod site;
mod undo;

use std::ops::Range;
use std::sync::Arc;

pub use billing::import;
use fastrand::Rng;
use futures_util::future::join_all;
pub use jobs::job;
use muster_proto::v1::command::Action;
use muster_proto::v1::job_spec::Kind;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{
    ClusterQuery, Component, Config, CrontabQuery, DiagnosticsQuery, DirectoryQuery, EventsQuery,
    HeadQuery, HistoryQuery, JobFilter, JobState, QueueQuery, Resources, TokenCheck, TokenRequest,
    UsageQuery, WatchQuery,
};
pub use sharing::{ACCOUNTS, directory};
use tokio::time::sleep;

use super::site::{USERS, user};
use super::{ROOT, Script, Sim, millis, pick};

/// Every run has at least this many jobs.
const JOBS: usize = 100;
/// How many commands and queries a run begins with.
const CALLS: usize = 270;
const HOSTILE_ONE_IN: u32 = 80;

pub const ALL_TIME: UsageQuery =
    UsageQuery { since_ms: 0, until_ms: i64::MAX, by_wckey: false, by_size: false };

/// One kind of call: its name, its weight, and how to make one.
type RequestGenerator<T> = (&'static str, usize, fn(&mut WorkloadInputs) -> T);

macro_rules! generators {
    ($table:ident: $kinds:ident { $($kind:ident, $weight:literal, $make:expr;)+ }) => {
        const $table: &[RequestGenerator<$kinds>] = &[$(
            (concat!("sent: ", stringify!($kind)), $weight, |draw| $kinds::$kind($make(draw)))
        ),+];
        const _: fn($kinds) = |every| match every { $($kinds::$kind(_) => ()),+ };
    };
}

generators!(COMMANDS: Action {
    Submit, 36, parallel::submit;
    StartStep, 12, parallel::start_step;
    Release, 3, jobs::release;
    Cancel, 7, control::cancel;
    SetHold, 5, control::set_hold;
    Requeue, 4, control::requeue;
    Suspend, 3, control::suspend;
    UpdateJobs, 5, control::update_jobs;
    UpdateNodes, 3, control::update_nodes;
    Configure, 1, control::configure;
    Amend, 1, control::amend;
    Reserve, 2, control::reserve;
    Unreserve, 1, control::unreserve;
    EditDirectory, 3, sharing::edit_directory;
    Erase, 2, control::erase;
    Top, 1, control::top;
    Notify, 1, control::notify;
    Remark, 1, control::remark;
    Invite, 1, site::invite;
    Revoke, 1, site::revoke;
    RevokeInvitation, 1, site::revoke_invitation;
    RaiseFormat, 1, site::raise_format;
    Import, 1, site::import;
    ClosePeriod, 3, billing::close_period;
    Credit, 3, billing::credit;
    SwitchNodes, 2, site::switch_nodes;
    SetCrontab, 1, site::set_crontab;
    Undo, 1, undo::unplanned;
});

generators!(QUERIES: Subject {
    Queue, 3, queue;
    History, 2, history;
    Cluster, 2, |_| ClusterQuery::default();
    Watch, 3, watch;
    Directory, 1, |draw: &mut WorkloadInputs| DirectoryQuery { shares: true, deleted: draw.rng.bool(), limit_usage: true };
    Payload, 3, WorkloadInputs::job;
    Usage, 1, |_| ALL_TIME;
    Goodput, 3, billing::goodput;
    Suspects, 1, |_| Default::default();
    Statement, 4, billing::statement;
    Periods, 1, |_| muster_proto::v1::PeriodsQuery {};
    Diagnostics, 1, |_| DiagnosticsQuery { reset: false };
    Events, 2, events;
    Head, 1, |_| HeadQuery {};
    Checkpoint, 1, |draw: &mut WorkloadInputs| muster_proto::v1::CheckpointQuery { old_size: draw.rng.u64(..=draw.entries) };
    Receipt, 3, |draw: &mut WorkloadInputs| muster_proto::v1::ReceiptQuery { job: draw.job(), attempt: None };
    Crontab, 1, |_| CrontabQuery {};
    StepCommands, 1, |draw: &mut WorkloadInputs| draw.own_job(|_| true);
    IssueToken, 1, |draw: &mut WorkloadInputs| TokenRequest { user: user(pick(&mut draw.rng, &USERS)).name, lifespan_s: 60 };
    CheckToken, 1, |_| TokenCheck { token: "made.up.token".into(), user: String::new() };
    Hosts, 1, |draw: &mut WorkloadInputs| muster_proto::v1::HostsQuery { tokens: draw.rng.bool() };
    Rehearsal, 2, rehearsal::query;
    Why, 2, WorkloadInputs::job;
    Undo, 1, undo::query;
    Trial, 1, |draw| parallel::submit(draw).spec.unwrap_or_default();
});

/// What a generator of random requests may look at: a random source, the caller, and a summary of the
/// log.
pub struct WorkloadInputs {
    rng: Rng,
    uid: u32,
    /// The configuration that the run began with.
    config: Arc<Config>,
    now_ms: i64,
    last_job: u64,
    /// Each running job, with its owner and its kind.
    running: Vec<(u64, u32, Kind)>,
    /// The components of each running heterogeneous job, with its owner.
    heterogeneous: Vec<(Range<u64>, u32)>,
    /// The ids of the last few submissions. `arrays` has those of the last few arrays.
    families: Vec<u64>,
    arrays: Vec<u64>,
    reservations: Vec<String>,
    closed_periods: Vec<muster_proto::v1::BillingPeriod>,
    /// The revision of the accounts.
    revision: u64,
    /// The length of the log.
    entries: u64,
}

impl WorkloadInputs {
    fn one_in(&mut self, count: u32) -> bool {
        self.rng.u32(..count) == 0
    }

    /// Picks a job id: usually a recent job's, and sometimes one that does not exist yet.
    fn job(&mut self) -> u64 {
        let reach = pick(&mut self.rng, &[6, 12, self.last_job]);
        let id = (self.last_job + 1).saturating_sub(self.rng.u64(..=reach));
        if id == billing::IMPORTED_ID { 0 } else { id }
    }

    /// Picks a job: usually a running job of a kind that `suits`. The caller then usually becomes its
    /// owner.
    fn own_job(&mut self, suits: fn(Kind) -> bool) -> u64 {
        let suitable: Vec<_> = self.running.iter().copied().filter(|job| suits(job.2)).collect();
        let Some((job, owner, _)) = self.rng.choice(suitable).filter(|_| !self.one_in(8)) else {
            return self.job();
        };
        if !self.one_in(8) {
            self.uid = owner;
        }
        job
    }

    fn jobs(&mut self) -> Option<JobFilter> {
        if self.one_in(6) {
            let uid = pick(&mut self.rng, &[self.uid, USERS[2]]);
            return Some(JobFilter { uids: vec![uid], ..JobFilter::default() });
        }
        if self.one_in(8) {
            let running = self.rng.choice(&self.heterogeneous).map(|(ids, _)| ids.start);
            let first = running.unwrap_or_else(|| self.job());
            let components = vec![Component { first, offset: self.rng.u32(..3), count: 0 }];
            return Some(JobFilter { components, ..JobFilter::default() });
        }
        named((0..self.rng.u32(1..4)).map(|_| self.job()).collect::<Vec<_>>())
    }

    fn mostly_as_root(&mut self) {
        if !self.one_in(5) {
            self.uid = ROOT;
        }
    }

    fn array(&mut self) -> Option<u64> {
        self.rng.choice(&self.arrays).copied()
    }

    fn reservation(&mut self) -> Option<String> {
        self.rng.choice(&self.reservations).cloned()
    }

    fn generate<T>(&mut self, table: &[RequestGenerator<T>]) -> (&'static str, T) {
        let weighted = table.iter().flat_map(|line| std::iter::repeat_n(line, line.1));
        let (name, _, make) = pick(&mut self.rng, &weighted.collect::<Vec<_>>());
        (name, make(self))
    }
}

pub fn named(ids: impl IntoIterator<Item = u64>) -> Option<JobFilter> {
    Some(JobFilter { ids: ids.into_iter().collect(), ..JobFilter::default() })
}

fn watch(draw: &mut WorkloadInputs) -> WatchQuery {
    WatchQuery {
        job: draw.own_job(|_| true),
        revision: draw.rng.u64(..4),
        step: Some(0),
        room_for: draw.one_in(3).then(<_>::default),
    }
}

fn events(draw: &mut WorkloadInputs) -> EventsQuery {
    let from_index = draw.entries.saturating_sub(draw.rng.u64(..20));
    EventsQuery {
        from_index,
        from_ordinal: draw.rng.u32(..2),
        follow: draw.rng.bool(),
        ..<_>::default()
    }
}

fn queue(draw: &mut WorkloadInputs) -> QueueQuery {
    let filter = draw.jobs().filter(|_| draw.rng.bool());
    QueueQuery {
        filter,
        recently_ended: draw.one_in(4),
        skip_hidden: false,
        steps: draw.rng.bool(),
        priorities: draw.rng.bool(),
        brief: draw.one_in(4),
        ..QueueQuery::default()
    }
}

fn history(draw: &mut WorkloadInputs) -> HistoryQuery {
    let filter = draw.jobs().filter(|_| !draw.one_in(4));
    HistoryQuery { filter, every_attempt: draw.rng.bool(), steps: true, ..HistoryQuery::default() }
}

impl Sim {
    /// Sends requests from many users at once, in bursts.
    pub(super) async fn work(self: &Arc<Self>) {
        let mut rng = self.rng();
        let mut clients = Vec::new();
        for _ in 0..CALLS {
            clients.push(tokio::spawn(self.clone().call_at_random()));
            if rng.u32(..compute_node::ONE_IN) == 0 {
                clients.push(tokio::spawn(self.clone().call_from_a_compute_node()));
            }
            let longest = pick(&mut rng, &[0, 5, 50, 400]);
            sleep(millis(rng.u64(..=longest))).await;
        }
        join_all(clients).await;
    }

    /// Makes up for the submissions that were refused or given up.
    pub(super) async fn top_up(self: &Arc<Self>) {
        let lacking = JOBS.saturating_sub(self.checker().audit.jobs.len());
        // The leader learns a second late that a disk has room again. A real command would ask again too.
        let submit = async || {
            for _ in 0..3 {
                if self.submit(ROOT, job(Script::default(), Resources::default())).await.is_some() {
                    return;
                }
                sleep(millis(1000)).await;
            }
        };
        join_all((0..lacking).map(|_| submit())).await;
        self.until("a run has its jobs", || self.checker().audit.jobs.len() >= JOBS).await;
    }

    fn draw(&self) -> WorkloadInputs {
        let mut rng = self.rng();
        let checker = self.checker();
        let jobs = &checker.audit.jobs;
        let running = jobs.iter().filter(|(_, logged_job)| logged_job.state() == JobState::Running);
        let families = Vec::from_iter(checker.audit.families.keys().copied());
        let arrays =
            Vec::from_iter(families.iter().copied().filter(|id| !jobs[id].tasks.is_empty()));
        let last = |ids: &[u64], count| ids[ids.len().saturating_sub(count)..].to_vec();
        WorkloadInputs {
            uid: pick(&mut rng, &USERS),
            rng,
            now_ms: self.now().0,
            last_job: jobs.keys().next_back().copied().unwrap_or(0),
            config: self.config.clone(),
            heterogeneous: running
                .clone()
                .filter(|(id, logged_job)| logged_job.component_ids().start == **id)
                .map(|(_, logged_job)| (logged_job.component_ids(), logged_job.owner.uid))
                .collect(),
            running: running
                .map(|(id, logged_job)| (*id, logged_job.owner.uid, logged_job.spec.kind()))
                .collect(),
            revision: checker.audit.accounts.revision,
            entries: checker.entries(),
            families: last(&families, 12),
            arrays: last(&arrays, 3),
            reservations: checker.audit.reservations.keys().cloned().collect(),
            closed_periods: checker.audit.periods.iter().map(|it| it.period).collect(),
        }
    }

    async fn call_at_random(self: Arc<Self>) {
        let mut draw = self.draw();
        let uid = draw.uid;
        if draw.one_in(5) {
            let (name, subject) = draw.generate(QUERIES);
            self.count(name, 1);
            self.read(draw.uid, subject).await;
            return;
        }
        let (name, action) = match draw.one_in(HOSTILE_ONE_IN) {
            true => ("sent: hostile", hostile::command(&mut draw)),
            false => draw.generate(COMMANDS),
        };
        self.count(name, 1);
        match action {
            Action::Submit(job) => drop(self.submit(uid, job).await),
            action => {
                self.execute(draw.uid, action).await;
                self.undo_at_random(&mut draw).await;
                self.read(
                    uid,
                    Subject::Queue(QueueQuery { filter: draw.jobs(), ..<_>::default() }),
                )
                .await;
            }
        }
    }
}
