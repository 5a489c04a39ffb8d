//! Compares what replicas apply, what clients are told and what nodes run.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use muster_proto::format;
use muster_proto::v1::command::Action;
use muster_proto::v1::event::Kind;
use muster_proto::v1::node_power::Phase;
use muster_proto::v1::outcome::Kind as Ending;
use muster_proto::v1::refusal::Code;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{
    Allocation, Batch, JobEnded, JobState, Launch, Outage, Outcome, Payload, Reply, Request, Share,
    StepEnded, UnitId, job_spec, reply, stop,
};
use muster_raft::{Committed, Position};

use super::log::{LogModel, mail_heading};
use super::overlap::OverlapChecker;
use super::reply::{as_logged, without_texts};
use super::{RuleResult, require};

/// Checks one simulated run as it happens.
///
/// The simulator calls a method for each thing that it observes: `applied` and `digested` for replicas,
/// `submitting` and `told` for clients, and `started`, `ended` and the like for nodes. A call returns a
/// violation if the observation contradicts the log or an earlier observation.
#[derive(Default)]
pub struct ClusterChecker {
    /// The model of every entry that any replica has applied.
    pub audit: LogModel,
    pub(super) positions: Vec<Position>,
    /// Every event, with its entry's index and its ordinal in that entry.
    pub(super) events: Vec<((u64, u32), Kind)>,
    /// The state's digest, by log index.
    pub(super) digests: BTreeMap<u64, [u8; 32]>,
    /// The payloads that clients sent, by request id. The simulator names each step after its request
    /// id.
    pub(super) payloads: BTreeMap<String, Payload>,
    refused_submissions: BTreeSet<Bytes>,
    runs: BTreeMap<UnitOnNode, UnitRun>,
    /// The job id and the type of each mail that the mailer has taken.
    mailed: BTreeSet<(String, String)>,
    /// How often `JobCompLoc` has been run for each job.
    completions: BTreeMap<u64, usize>,
    /// The nodes that have been out of reach for long enough to be taken for lost.
    absent: BTreeSet<String>,
    overlap: OverlapChecker,
    pub tree_roots: super::tree::TreeRoots,
    pub(super) statements: super::statements::KeptStatements,
    /// Whether any controller's disk has been full, or down to its reserve.
    pub was_disk_full: bool,
}

/// A job, an attempt, perhaps a step, and a node.
type UnitOnNode = (u64, u32, Option<u32>, String);

fn key(unit: UnitId, node: &str) -> UnitOnNode {
    (unit.job, unit.attempt, unit.step, node.to_owned())
}

/// One node's part of an attempt or a step, as it really ran.
struct UnitRun {
    share: Share,
    has_processes: bool,
    is_suspended: bool,
    outcome: Option<Outcome>,
    /// Whether the node's spool was lost. A report of the unit's end may have been sent before that.
    is_erased: bool,
}

/// What a command does, as far as that decides whether its reply must be in the log.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CommandPurpose {
    Submission,
    Ending,
    Other,
}

impl CommandPurpose {
    pub fn of(action: Option<&Action>) -> Self {
        match action {
            Some(Action::Submit(_)) => Self::Submission,
            Some(Action::Cancel(_) | Action::Release(_)) => Self::Ending,
            _ => Self::Other,
        }
    }
}

impl ClusterChecker {
    /// Records that a replica applies an entry. Returns the entry's batch, if no replica has applied it
    /// before and it is not void.
    pub fn applied(&mut self, entry: &Committed) -> RuleResult<Option<Batch>> {
        let Position { index, term, .. } = entry.position;
        if let Some(first) = self.positions.get(index as usize) {
            let what = format_args!("entry {index} was committed in term {}", first.term);
            require!(OneHistory, *first == entry.position, "{what}, and another in term {term}");
            return Ok(None);
        }
        require!(OneHistory, index == self.entries(), "entry {index} is applied out of turn");
        self.positions.push(entry.position);
        let batch = self.audit.follow(entry)?;
        let events = batch.iter().flat_map(|it| &it.transactions).flat_map(|it| &it.events);
        let events = (0..).zip(events.flat_map(|event| event.kind.clone()));
        self.events.extend(events.map(|(ordinal, event)| ((index, ordinal), event)));
        for transaction in batch.iter().flat_map(|batch| &batch.transactions) {
            for event in transaction.events.iter().flat_map(|event| &event.kind) {
                self.logged(event, transaction.origin.as_ref())?;
            }
        }
        Ok(batch)
    }

    /// How many entries are committed.
    pub fn entries(&self) -> u64 {
        self.positions.len() as u64
    }

    pub fn digested(&mut self, index: u64, digest: [u8; 32]) -> RuleResult {
        let first = *self.digests.entry(index).or_insert(digest);
        require!(SameDigest, first == digest, "two states differ at entry {index}");
        Ok(())
    }

    /// A client is about to submit a job or start a step.
    pub fn submitting(&mut self, name: String, payload: Payload) {
        self.payloads.insert(name, payload);
    }

    /// Checks a client's reply against the log.
    pub fn told(
        &mut self,
        uid: u32,
        request: &Bytes,
        asked: CommandPurpose,
        reply: &Reply,
    ) -> RuleResult {
        let submits = asked == CommandPurpose::Submission;
        let logged = self.audit.requests.get(&(uid, request.clone()));
        let mut kept = as_logged(reply.clone());
        format::lower(&mut kept, logged.map_or(format::NEWEST, |&(_, format)| format));
        if let Some((Request { reply: Some(logged), .. }, 2..)) = logged {
            kept = without_texts(kept, logged);
        }
        let logged = logged.and_then(|(request, _)| request.reply.as_ref());
        let is_refusal = matches!(reply.result, Some(reply::Result::Refused(_)));
        // An agent turns `DiskFull` into "ask again", so a later copy of the request may still be
        // accepted.
        let is_final = matches!(&reply.result, Some(reply::Result::Refused(it)) if it.code() != Code::DiskFull);
        if is_final && submits {
            self.refused_submissions.insert(request.clone());
        }
        let agrees = logged.map_or(is_refusal && submits, |logged| *logged == kept);
        // A late copy of another command may be taken after the first was refused.
        let agrees = agrees || is_refusal && !submits;
        // On a full disk, a command that finds no job to end is answered but not logged.
        let is_idle =
            !matches!(&reply.result, Some(reply::Result::JobsChanged(it)) if it.count > 0);
        let agrees = agrees
            || self.was_disk_full && asked == CommandPurpose::Ending && is_idle && logged.is_none();
        require!(ExactlyOnce, agrees, "a client is told {reply:?}, and the log has {logged:?}");
        Ok(())
    }

    /// A node with this much memory starts its part of an attempt or a step.
    pub fn started(&mut self, node: &str, memory_mib: u64, launch: &Launch) -> RuleResult {
        let unit = launch.unit.unwrap_or_default();
        let starts = format!("{node} starts {unit:?}");
        require!(StartsOnce, !self.runs.contains_key(&key(unit, node)), "{starts} again");
        let given = self.given(unit, node, launch);
        require!(CommitFirst, given.is_some(), "{starts}, which the log does not give it");
        let (share, payload) = given.unwrap_or_default();
        require!(CommitFirst, payload == launch.payload.as_ref(), "{starts} with another script");
        let is_nested = unit.step.is_none()
            || self.runs.contains_key(&key(UnitId { step: None, ..unit }, node));
        require!(CommitFirst, is_nested, "{starts} before its job");

        let mut memory = share.memory_mib;
        let is_other =
            |&(job, attempt, ..): &UnitOnNode| (job, attempt) != (unit.job, unit.attempt);
        for ((other, _, step, _), run) in
            self.runs.iter().filter(|(key, run)| is_other(key) && run.occupies(node))
        {
            let overlap = |ours: &[u32], theirs: &[u32]| ours.iter().any(|it| theirs.contains(it));
            let clash = !run.is_suspended && overlap(&share.cpus, &run.share.cpus)
                || overlap(&share.gpus, &run.share.gpus)
                || overlap(&share.gpus, run.share.shared_gpu.as_slice())
                || overlap(share.shared_gpu.as_slice(), &run.share.gpus);
            require!(Resources, !clash, "{starts} on what job {other} still uses");
            memory += if step.is_none() { run.share.memory_mib } else { 0 };
        }
        require!(Resources, memory <= memory_mib, "{starts}, and then uses {memory} MiB");
        self.runs.insert(
            key(unit, node),
            UnitRun {
                share,
                has_processes: true,
                is_suspended: false,
                outcome: None,
                is_erased: false,
            },
        );
        Ok(())
    }

    /// Returns the resources and the payload that the log gives a unit on a node. A unit that the log
    /// has ended may still start only if it was ended for the loss of its node.
    fn given(
        &self,
        unit: UnitId,
        node: &str,
        launch: &Launch,
    ) -> Option<(Share, Option<&Payload>)> {
        let logged_job = self.audit.jobs.get(&unit.job)?;
        let attempt = logged_job.attempts.get(unit.attempt as usize).filter(|it| {
            it.setup.is_none() && it.allocations().any(|it| is_described(Some(it), node, launch))
        })?;
        let (shares, name, end) = match unit.step {
            Some(id) => {
                let step = attempt.steps.get(&id)?;
                (
                    &step.shares,
                    Some(step.spec.name.clone()),
                    step.parts.get(node).or(step.end.as_ref().and_then(|end| end.outcome.as_ref())),
                )
            }
            None => {
                let runs_script = logged_job.runs_script() && attempt.host() == Some(node);
                let end = attempt.parts.get(node).or(attempt.outcome().filter(|_| runs_script));
                (
                    &attempt.allocations().next()?.shares,
                    runs_script.then(|| logged_job.submission()),
                    end,
                )
            }
        };
        let share = shares
            .iter()
            .find(|share| share.node == node)
            .filter(|_| end.is_none_or(|end| end.kind() == Ending::Lost))?;
        Some((share.clone(), name.and_then(|name| self.payloads.get(&name))))
    }

    /// Records that a node suspends or resumes a unit.
    pub fn suspended(&mut self, node: &str, unit: UnitId, is_suspended: bool) -> RuleResult {
        let Some(run) = self.runs.get_mut(&key(unit, node)) else { return Ok(()) };
        let resumes = std::mem::replace(&mut run.is_suspended, is_suspended) && !is_suspended;
        let cpus = if resumes && run.has_processes { run.share.cpus.clone() } else { Vec::new() };
        let mut others =
            self.runs.iter().filter(|(key, run)| key.0 != unit.job && run.occupies(node));
        let clash = others.find(|(_, run)| {
            !run.is_suspended && cpus.iter().any(|it| run.share.cpus.contains(it))
        });
        let clash = clash.map(|(key, _)| key.0);
        require!(
            Resources,
            clash.is_none(),
            "{node} resumes {unit:?} on the CPUs of job {clash:?}"
        );
        Ok(())
    }

    /// A lease has reached a node.
    pub fn leased(&mut self, node: &str, timeout_s: u32) {
        self.overlap.leased(node, timeout_s);
    }

    /// Records whether a unit is frozen for want of a lease, and returns whether that has changed.
    pub fn frozen(&mut self, node: &str, unit: UnitId, is_frozen: bool) -> RuleResult<bool> {
        self.overlap.frozen(node, unit, is_frozen)
    }

    /// A unit's processes have been told to end.
    pub fn killed(&mut self, node: &str, unit: UnitId) {
        self.overlap.ended(node, unit);
    }

    /// A unit's processes have exited, and its node has recorded the outcome.
    pub fn ended(&mut self, node: &str, unit: UnitId, outcome: Option<Outcome>) {
        self.overlap.ended(node, unit);
        if let Some(run) = self.runs.get_mut(&key(unit, node)) {
            run.has_processes = false;
            run.outcome = outcome;
        }
    }

    /// A unit's node has lost its spool.
    pub fn erased(&mut self, node: &str, unit: UnitId) {
        self.runs.entry(key(unit, node)).and_modify(|run| run.is_erased = true);
    }

    pub fn mailed(&mut self, job: String, kind: String) {
        self.mailed.insert((job, kind));
    }

    pub fn completed(&mut self, job: u64) {
        *self.completions.entry(job).or_default() += 1;
    }

    /// Checks, once no program is due, that `JobCompLoc` has run for each attempt that it was due for.
    pub fn check_completions(&self) -> RuleResult {
        let mut owed = BTreeMap::<_, usize>::new();
        for (_, event) in &self.events {
            if let Kind::JobEnded(ended) = event {
                *owed.entry(ended.attempt.unwrap_or_default().job).or_default() += 1;
            }
        }
        let is_short = |(job, count): &(u64, usize)| self.completions.get(job) < Some(count);
        let lost =
            owed.into_iter().find(is_short).filter(|_| self.audit.config.job_programs.is_some());
        require!(
            Programs,
            lost.is_none(),
            "{lost:?} are a job and its ends, and JobCompLoc missed one"
        );
        Ok(())
    }

    pub fn has_started(&self, job: u64, attempt: u32) -> bool {
        self.runs.keys().any(|key| (key.0, key.1) == (job, attempt))
    }

    /// Allows the leader to mark this node down from now on.
    pub fn excuse(&mut self, node: &str) {
        self.absent.insert(node.to_owned());
    }

    fn logged(&mut self, event: &Kind, origin: Option<&Origin>) -> RuleResult {
        match event {
            Kind::NodeChanged(changed)
                if origin.is_none()
                    && changed.outage.as_ref().is_some_and(|it| !is_for_power(it))
                    && self.audit.power.phase(&changed.node) == Phase::On =>
            {
                let node = &changed.node;
                require!(HealthyNodes, self.absent.contains(node), "{node} is marked down");
                let is_promised = |job| {
                    let spec = &self.audit.jobs[&job].spec;
                    spec.kind() == job_spec::Kind::Batch && spec.requeue() || spec.no_kill
                };
                self.overlap.given_up(node, self.audit.config.node_timeout_s, is_promised)?;
            }
            Kind::Founded(founded) => {
                self.overlap.began_without_leases = founded.format_version < 2
            }
            Kind::JobSubmitted(submitted) => {
                let Some(Origin::Request(request)) = origin else { return Ok(()) };
                let was_refused = self.refused_submissions.contains(&request.id);
                require!(ExactlyOnce, !was_refused, "job {} had been refused", submitted.job);
            }
            Kind::ShareEnded(ended) => {
                self.check_part(
                    ended.unit.unwrap_or_default(),
                    &ended.node,
                    ended.outcome.as_ref(),
                    origin,
                )?;
            }
            Kind::JobShrunk(shrunk) => {
                let id = shrunk.attempt.unwrap_or_default();
                let unit = UnitId { job: id.job, attempt: id.attempt, step: None };
                let lost = Outcome { kind: Ending::Lost.into(), ..Outcome::default() };
                for node in &shrunk.nodes {
                    self.check_part(unit, node, Some(&lost), origin)?;
                }
            }
            Kind::MailHandled(handled) => {
                let mail = mail_heading(&self.audit.mail_queue.due[&handled.serial]);
                require!(Mail, self.mailed.contains(&mail), "the mail {mail:?} is dropped unsent");
            }
            Kind::StepEnded(ended) => self.check_step(ended)?,
            Kind::JobEnded(ended) => self.check_end(ended, origin)?,
            // The audit has checked these, and nothing outside the log bears on them.
            Kind::ArrayThrottled(_)
            | Kind::Configured(_)
            | Kind::PartitionUpdated(_)
            | Kind::DirectoryEdited(_)
            | Kind::Erased(_)
            | Kind::Forked(_)
            | Kind::FormatRaised(_)
            | Kind::HostJoined(_)
            | Kind::SuspectsChanged(_)
            | Kind::HostRevoked(_)
            | Kind::HostsInvited(_)
            | Kind::InvitationRevoked(_)
            | Kind::JobAccruing(_)
            | Kind::JobRemarked(_)
            | Kind::NodeRemarked(_)
            | Kind::GpuError(_)
            | Kind::NodesPowered(_)
            | Kind::ProgramDue(_)
            | Kind::ProgramEnded(_)
            | Kind::JobReady(_)
            | Kind::CrontabSet(_)
            | Kind::TokenIssued(_)
            | Kind::JobHeld(_)
            | Kind::PeriodClosed(_)
            | Kind::JobCredited(_)
            | Kind::JobIdsTaken(_)
            | Kind::JobImported(_)
            | Kind::JobPreempted(_)
            | Kind::JobRevived(_)
            | Kind::JobAgeRestored(_)
            | Kind::Undone(_)
            | Kind::JobStarted(_)
            | Kind::JobSuspended(_)
            | Kind::JobThawed(_)
            | Kind::JobExpedited(_)
            | Kind::ExpediteLapsed(_)
            | Kind::JobUpdated(_)
            | Kind::JobWarned(_)
            | Kind::MailDue(_)
            | Kind::MilestonePassed(_)
            | Kind::NodeChanged(_)
            | Kind::NodeRegistered(_)
            | Kind::OwnerKeyMade(_)
            | Kind::PayloadRead(_)
            | Kind::RequestRefused(_)
            | Kind::Reserved(_)
            | Kind::Signalled(_)
            | Kind::StepStarted(_)
            | Kind::Stopping(_)
            | Kind::TasksSplit(_)
            | Kind::Unreserved(_)
            | Kind::UsageDecayed(_)
            | Kind::UsageImported(_) => {}
        }
        Ok(())
    }

    /// Checks the logged outcome of one node's part against what happened on that node.
    fn check_part(
        &self,
        unit: UnitId,
        node: &str,
        logged: Option<&Outcome>,
        origin: Option<&Origin>,
    ) -> RuleResult {
        let run = self.runs.get(&key(unit, node));
        let real = run.and_then(|run| run.outcome.as_ref());
        let attempt = &self.audit.jobs[&unit.job].attempts[unit.attempt as usize];
        let is_true = match (logged.map(Outcome::kind), origin) {
            (None | Some(Ending::NotStarted), _) => run.is_none(),
            // A step's part is lost with its job's.
            (Some(Ending::Lost), _) if unit.step.is_some() && attempt.has_lost(node) => true,
            (Some(Ending::Lost), Some(Origin::Node(_))) => {
                let has_none = real.is_none_or(|real| real.kind() == Ending::Lost);
                run.is_none_or(|run| !run.has_processes && (has_none || run.is_erased))
            }
            // The node was marked down, by an administrator or for a silence that `logged` checks.
            (Some(Ending::Lost), _) => true,
            _ => logged.map(status) == real.map(status),
        };
        require!(TrueExit, is_true, "{unit:?} ended on {node} with {real:?}, not {logged:?}");
        Ok(())
    }

    /// A step that ran everywhere has the highest exit code of all its nodes, and the digests of all.
    fn check_step(&self, ended: &StepEnded) -> RuleResult {
        let unit = ended.unit.unwrap_or_default();
        let Some(logged) = ended.outcome.as_ref().filter(|outcome| outcome.kind() == Ending::Ran)
        else {
            return Ok(());
        };
        let step = &self.audit.jobs[&unit.job].attempts[unit.attempt as usize].steps
            [&unit.step.unwrap_or_default()];
        let real =
            step.shares.iter().map(|it| self.runs.get(&key(unit, &it.node))?.outcome.as_ref());
        let real = real.collect::<Option<Vec<_>>>().unwrap_or_default();
        let pulled = BTreeSet::from_iter(real.iter().copied().flat_map(digests));
        require!(TrueExit, digests(logged).eq(pulled), "{unit:?} ran other images than {logged:?}");
        let highest = real.iter().map(|outcome| outcome.exit_code).max();
        require!(
            TrueExit,
            highest == Some(logged.exit_code),
            "{unit:?} ended with {highest:?}, not {logged:?}"
        );
        Ok(())
    }

    fn check_end(&self, ended: &JobEnded, origin: Option<&Origin>) -> RuleResult {
        let id = ended.attempt.unwrap_or_default();
        let job = id.job;
        let attempt = id.attempt;
        let logged_job = &self.audit.jobs[&id.job];
        let told = &logged_job.attempts[attempt as usize];
        let logged = ended.outcome.as_ref();
        let has_finished =
            ended.stop.as_ref().is_none_or(|stop| stop.cause() == stop::Cause::Finished);
        let host = told.host().unwrap_or_default();
        match (logged_job.runs_script(), told.parts.get(host)) {
            (true, _) if told.has_lost(host) => {
                let state = ended.state();
                require!(TrueExit, state != JobState::Completed, "{job}.{attempt} lost its script");
            }
            (true, None) => {
                self.check_part(UnitId { job, attempt, step: None }, host, logged, origin)?
            }
            (true, script) => {
                require!(
                    TrueExit,
                    script.map(status) == logged.map(status),
                    "{job}.{attempt} has not its script's end"
                );
            }
            _ => {
                let released =
                    ended.stop.as_ref().filter(|_| has_finished).map(|stop| stop.exit_code);
                let is_kept =
                    released.is_none() || released == logged.map(|outcome| outcome.exit_code);
                require!(
                    TrueExit,
                    is_kept,
                    "{job}.{attempt} was released with {released:?}, and has {logged:?}"
                );
            }
        }
        if let Some(ran) = logged.filter(|it| it.kind() == Ending::Ran && has_finished) {
            let due = match (ran.timed_out, ran.out_of_memory, ran.exit_code + ran.signal) {
                (true, ..) => JobState::Timeout,
                (_, true, _) => JobState::OutOfMemory,
                _ if ended.requeue => JobState::Requeued,
                (.., 0) => JobState::Completed,
                _ => JobState::Failed,
            };
            let state = ended.state();
            require!(TrueExit, state == due, "{job}.{attempt} is {state:?} after {ran:?}");
        }
        Ok(())
    }
}

/// Whether the leader has set a node down for a reboot, or because it did not come up.
fn is_for_power(outage: &Outage) -> bool {
    outage.reason.contains("reboot issued") || outage.reason == "ResumeTimeout reached"
}

fn status(outcome: &Outcome) -> (Ending, u32, u32, BTreeSet<&String>) {
    (outcome.kind(), outcome.exit_code, outcome.signal, digests(outcome).collect())
}

fn digests(outcome: &Outcome) -> impl Iterator<Item = &String> {
    outcome.container.iter().flat_map(|image| &image.digests)
}

impl UnitRun {
    fn occupies(&self, node: &str) -> bool {
        self.has_processes && self.share.node == node
    }
}

/// Whether a launch carries the node's own part of the allocation, and the allocation's number of nodes.
fn is_described(allocation: Option<&Allocation>, node: &str, launch: &Launch) -> bool {
    let Some((whole, sent)) = allocation.zip(launch.allocation.as_ref()) else { return false };
    let own = whole.shares.iter().filter(|share| share.node == node);
    let count = launch.job_outline.as_ref().map(|outline| outline.node_count as usize);
    own.eq(&sent.shares) && whole.partition == sent.partition && count == Some(whole.shares.len())
}
