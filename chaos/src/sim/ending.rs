//! The end of a run: an operator lifts all holds, drains and limits, every job must finish, and the
//! replicas must agree.

use std::sync::Arc;
use std::time::Duration;

use muster_controller::replica::digest;
use muster_core::facts::FORMAT_VERSION;
use muster_proto::v1::command::Action;
use muster_proto::v1::node_power::Phase;
use muster_proto::v1::query::Subject;
use muster_proto::v1::topology::Kind;
use muster_proto::v1::update_nodes::Change;
use muster_proto::v1::{
    Cancel, ClusterQuery, Config, HistoryQuery, Hold, JobState, Outage, QueueQuery, Resources,
    SetCrontab, SetHold, Suspend, Topology, UpdateNodes, reply,
};
use muster_raft::SimulatedProcess;
use tokio::time::{Instant, sleep};

use super::workload::{ALL_TIME, directory};
use super::{CONTROLLERS, LONGEST_WAIT, NODES, ROOT, Sim, lock, named};
use crate::check::log::{LoggedAttempt, LoggedJob};
use crate::check::replay::replay;
use crate::check::{Rule, RuleResult};

/// Enough for an idle controller to write down its commit index.
const REST: Duration = Duration::from_millis(300);

impl Sim {
    pub(super) async fn configure(self: &Arc<Self>) {
        let reply = self.execute(ROOT, Action::Configure(Config::clone(&self.config))).await;
        if !matches!(reply, Some(reply::Result::Done(_))) {
            self.judge(Err(Rule::Progress.broken(format!("configuring is answered {reply:?}"))));
        }
    }

    /// Loads the accounts, with no limits.
    pub(super) async fn load_accounts(self: &Arc<Self>) {
        let revision = self.checker().audit.accounts.revision;
        self.execute(ROOT, Action::EditDirectory(directory(revision))).await;
    }

    pub(super) async fn finish(self: &Arc<Self>) {
        self.note("end", "there are no more faults");
        let mut began = Instant::now();
        let mut ends = 0;
        // A late copy of a command may undo the operator's changes or add to the log, so this repeats
        // until nothing changes.
        loop {
            self.lift_restrictions().await;
            let entries = self.checker().entries();
            let was_at_rest = self.unfinished().is_none();
            sleep(REST).await;
            // Long jobs may have to run one after another, so the wait is counted from the last end of
            // an attempt.
            let attempts = self
                .checker()
                .audit
                .jobs
                .values()
                .flat_map(|job| &job.attempts)
                .filter(|it| it.end.is_some())
                .count();
            if std::mem::replace(&mut ends, attempts) < attempts {
                began = Instant::now();
            }
            match self.unfinished() {
                None if was_at_rest && entries == self.checker().entries() => break,
                Some(work) if began.elapsed() > LONGEST_WAIT => {
                    let queue = self.read(ROOT, Subject::Queue(QueueQuery::default())).await;
                    let reasons =
                        queue.iter().flat_map(|it| &it.jobs).map(|it| (it.id, &it.reason));
                    let work = format!("{work}; the queue has {:?}", Vec::from_iter(reasons));
                    return self.judge(Err(Rule::Progress.broken(work)));
                }
                _ => {}
            }
        }
        self.judge(self.compare_replicas());
        let mailed = self.checker().audit.check_endings_were_mailed();
        self.judge(mailed);
        let completions = self.checker().check_completions();
        self.judge(completions);
        let history = HistoryQuery { every_attempt: true, steps: true, ..HistoryQuery::default() };
        let queue = QueueQuery::default();
        for subject in [
            Subject::History(history),
            Subject::Queue(queue),
            Subject::Usage(ALL_TIME),
            Subject::Suspects(Default::default()),
            Subject::Cluster(ClusterQuery::default()),
        ] {
            if self.read(ROOT, subject).await.is_none() {
                self.judge(Err(Rule::Progress.broken("a query is never answered")));
            }
        }
        self.read_all_statements().await;
        self.read_all_goodput().await;
        self.recollect().await;
        self.count_outcomes();
    }

    /// Lifts whatever keeps jobs from finishing. A node that is down only for its silence must come back
    /// by itself.
    async fn lift_restrictions(self: &Arc<Self>) {
        if self.checker().audit.format < FORMAT_VERSION {
            self.execute(ROOT, Action::RaiseFormat(FORMAT_VERSION)).await;
        }
        if self.checker().audit.config != *self.config {
            self.configure().await;
        }
        let has_limits = {
            let accounts = &self.checker().audit.accounts;
            let limits = accounts.associations.values().map(|it| &it.limits);
            limits.chain(accounts.qos.values().map(|it| &it.limits)).any(|it| !it.is_empty())
        };
        if has_limits {
            self.load_accounts().await;
        }
        let users = Vec::from_iter(self.checker().audit.crontabs.keys().copied());
        for uid in users {
            self.execute(uid, Action::SetCrontab(SetCrontab::default())).await;
        }
        let outages = self.checker().audit.outages.clone();
        let phase = |node: &str| self.checker().audit.power.phase(node);
        let needs_resuming = |(node, outage): &(String, Outage)| match phase(node) {
            Phase::On => outage.drained || !outage.silent,
            phase => phase == Phase::PoweredDown,
        };
        for (nodes, _) in outages.into_iter().filter(needs_resuming) {
            let resume = UpdateNodes { nodes, change: Change::Resume.into(), ..<_>::default() };
            self.execute(ROOT, Action::UpdateNodes(resume)).await;
        }
        let is_held = |job: &LoggedJob| !job.has_ended() && job.last().hold != Hold::None;
        if self.checker().audit.jobs.values().any(is_held) {
            self.execute(ROOT, Action::SetHold(SetHold::default())).await;
        }
        if self.checker().audit.jobs.values().any(|job| job.state() == JobState::Suspended) {
            self.execute(ROOT, Action::Suspend(Suspend { resume: true, ..<_>::default() })).await;
        }
        // Cancelling an array's id also cancels its running tasks, which does no harm.
        let hopeless: Vec<_> = {
            let audit = &self.checker().audit;
            // After most clocks have leapt ahead, the log's time stands still, and so does a wait for switches.
            let stands_still = audit.time_ms > (self.now() + LONGEST_WAIT).0;
            let awaits_switches = |job: &LoggedJob| {
                job.state() == JobState::Pending
                    && job.spec.resources.as_ref().is_some_and(|it| it.switches.is_some())
            };
            audit
                .jobs
                .iter()
                .filter(|(_, job)| {
                    audit.can_never_start(job) || stands_still && awaits_switches(job)
                })
                .map(|(id, _)| *id)
                .collect()
        };
        if !hopeless.is_empty() {
            self.execute(
                ROOT,
                Action::Cancel(Cancel { filter: named(hopeless), ..<_>::default() }),
            )
            .await;
        }
    }

    fn unfinished(&self) -> Option<String> {
        let checker = self.checker();
        let job = checker.audit.jobs.iter().find(|(_, logged_job)| !logged_job.has_ended());
        let job = job.map(|(id, logged_job)| {
            format!("job {id} stays {:?}, and asks for {:?}", logged_job.state(), logged_job.spec)
        });
        let entries = checker.entries();
        let outage = checker.audit.outages.keys().next().cloned();
        let mail =
            checker.audit.mail_queue.waiting.first().map(|it| format!("mail {it} is never sent"));
        let program = checker.audit.programs.values().next().map(|it| format!("{it:?} never ends"));
        let power =
            checker.audit.power.unsettled().map(|it| format!("the power of {it} never settles"));
        drop(checker);
        let spool = || {
            let node = (0..NODES.len()).find(|&it| !lock(&self.machines[it]).spool.is_empty())?;
            Some(format!("{} never empties its spool", NODES[node]))
        };
        let is_level = |index| self.status(index).is_some_and(|it| it.applied + 1 == entries);
        // A follower applies what is committed before its own disk has it.
        let is_writing = |index: usize| {
            lock(&self.servers[index]).host.as_ref().is_some_and(SimulatedProcess::awaits_disk)
        };
        let has_erased = |index| {
            self.process(index).is_some_and(|it| it.1.status().erased_through + 1 == entries)
        };
        let is_level = |index| is_level(index) && !is_writing(index) && has_erased(index);
        let are_level = self.is_whole() && (0..CONTROLLERS.len()).all(is_level);
        job.or_else(|| outage.map(|node| format!("{node} stays out of service")))
            .or(mail)
            .or(program)
            .or(power)
            .or_else(spool)
            .or_else(|| (!are_level).then(|| "the controllers never come level".to_owned()))
    }

    fn compare_replicas(&self) -> RuleResult {
        let replicas: Vec<_> = (0..CONTROLLERS.len()).filter_map(|it| self.replica(it)).collect();
        let disks: Vec<_> = self.servers.iter().map(|server| lock(server).disk.clone()).collect();
        let mut checker = self.checker();
        let last = checker.entries() - 1;
        for replica in replicas {
            checker.digested(last, digest(&replica.state()))?;
        }
        replay(&checker, disks)
    }

    fn count_outcomes(&self) {
        let term = self.status(0).map_or(0, |status| status.term);
        let checker = self.checker();
        let jobs = checker.audit.jobs.values();
        self.count("jobs", jobs.len() as u64);
        self.count("simulated seconds", self.began.elapsed().as_secs());
        self.count("seen: GPU errors", checker.audit.gpu_errors.len() as u64);
        self.count("seen: log entries", checker.entries());
        self.count("seen: requeues", jobs.map(|job| job.attempts.len() as u64 - 1).sum());
        let attempts = checker.audit.jobs.values().flat_map(|job| &job.attempts);
        self.count("seen: steps", attempts.map(|attempt| attempt.steps.len() as u64).sum());
        let seen = |name, has: fn(&&LoggedAttempt) -> bool| {
            self.count(
                name,
                checker.audit.jobs.values().flat_map(|job| &job.attempts).filter(has).count()
                    as u64,
            )
        };
        seen("seen: backfilled jobs", |it| it.was_backfilled);
        seen("seen: suspended jobs", |it| it.was_suspended());
        seen("seen: preempted jobs", |it| it.state() == JobState::Preempted);
        seen("seen: jobs with idle GPUs", |it| it.stop.as_ref().is_some_and(|it| it.idle_s > 0));
        seen("seen: credits", |it| it.is_credited);
        seen("seen: revived jobs", |it| it.is_revived);
        seen("seen: jobs that outlived a node", |it| !it.losses.is_empty());
        seen("seen: expedited jobs", |it| it.expedited.is_some());
        seen("seen: undone cancellations", |it| it.was_undone);
        seen("seen: missed deadlines", |it| it.state() == JobState::Deadline);
        seen("seen: jobs with shards", |it| it.shares().any(|share| share.shared_gpu.is_some()));
        seen("seen: jobs with --core-spec", |it| it.shares().any(|it| !it.system_cpus.is_empty()));
        seen("seen: jobs with idle threads", |it| it.shares().any(|share| share.idle_threads > 0));
        seen("seen: jobs with heterogeneous steps", |it| {
            it.steps.values().any(|step| step.spec.world.is_some())
        });
        let ran = |name, asks: &dyn Fn(&LoggedJob, &Resources) -> bool| {
            let started =
                checker.audit.jobs.values().filter(|it| it.attempts[0].allocation.is_some());
            let asking = started.filter(|it| it.spec.resources.iter().any(|asked| asks(it, asked)));
            self.count(name, asking.count() as u64)
        };
        let topology = self.config.topology.as_ref().map(Topology::kind);
        ran("seen: later components", &|job, _| job.is_later_component());
        ran("seen: requeued components", &|job, _| {
            job.is_later_component() && job.attempts.len() > 1
        });
        ran("seen: contiguous jobs", &|_, asked| asked.contiguous);
        ran("seen: jobs with paired GPUs", &|_, asked| !asked.same_gpus.is_empty());
        ran("seen: jobs with --switches", &|_, it| {
            it.switches.is_some() && topology == Some(Kind::Tree)
        });
        ran("seen: jobs with --segment", &|_, it| {
            it.segment.is_some() && topology == Some(Kind::Block)
        });
        self.count("seen: mails", checker.audit.mail_queue.due.len() as u64);
        let tasks = checker.audit.jobs.values().map(|job| job.tasks.len() as u64);
        self.count("seen: array tasks", tasks.sum());
        self.count("seen: erased attachments", checker.audit.erased.len() as u64);
        self.count("seen: terms", term);
        self.count("seen: void batches", checker.audit.void_batches);
    }
}
