//! A node's part of an attempt: its Prolog and Epilog, the job's cgroup, its script if it is here, and a
//! hold on its steps.

use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

use muster_proto::v1::{AdoptReply, LiveUsage, Outcome, Payload, outcome};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tonic::Code;

use super::ending::Ending;
use super::epitaph::Epitaph;
use super::family::Family;
use super::job::{Blame, Fault, Job};
use super::node_hook::NodeHook;
use super::step::DELIVERY_LIMIT;
use super::sys::{Wait, wait_for};
use super::task_hook::{EPILOG_LIMIT, TaskEpilog};
use super::watch::{UNKILLABLE, Watch, conclude};
use super::wire::{Adoption, Answer, Ask, Desk, Wire};
use super::{Assignment, aftermath, environment, notice, script};
use crate::cgroup::{Cgroup, MemoryLimit, Tree};
use crate::process::parent;
use crate::spool::Folder;

/// How long an Epilog may hold up a node that is shutting down.
const SHUTDOWN_EPILOG_LIMIT: Duration = Duration::from_secs(10);

pub fn run(
    folder: &Folder,
    job: &Job,
    mut assignment: Assignment,
    control: &File,
    desk: Desk,
) -> Result<Outcome, Fault> {
    let has_script = assignment.launch.payload.is_some();
    if !job.hooks.epilog.is_empty() {
        aftermath::owe_epilog(folder, &mut assignment)
            .blame(Fault::node, "cannot write to the spool")?;
    }
    let watch = Watch::new(job, folder, control, job.time_limit())?;
    let awaits_prologs = !assignment.awaited_nodes().is_empty();
    let Assignment { launch, cgroups, fence, .. } = assignment;
    let make_cgroup = || {
        Cgroup::for_job(&cgroups, job.attempt, &job.share, &job.site, fence.as_ref())
            .blame(Fault::node, "cannot make the job's cgroup")
    };
    let (tree, steps, logins, unwritten) = Default::default();
    let mut attempt = Attempt {
        job,
        watch,
        desk,
        tree,
        steps,
        logins,
        unwritten,
        awaits_prologs,
        phase: Phase::Prolog,
    };
    let outcome = make_cgroup().and_then(|cgroup| attempt.confine(cgroup, launch.payload, folder));
    let mut outcome = outcome.unwrap_or_else(|Fault(outcome)| *outcome);
    // Whoever calls or waits is now told that the job is over.
    let Attempt { mut watch, desk, steps, .. } = attempt;
    drop((desk, steps));
    // Under `RunInJob` the Epilog has a new cgroup, since the job's has gone with its processes.
    let is_confined = job.hooks.runs_in_job && !job.hooks.epilog.is_empty();
    let cgroup = is_confined.then(make_cgroup).and_then(Result::ok).flatten();
    let within = cgroup.as_ref().map(|cgroup| cgroup.tree().clone()).unwrap_or_default();
    let result = epilog(job, folder, &mut watch, &within, has_script.then_some(&outcome));
    outcome.unkillable |= cgroup.is_some_and(|it| !it.members.destroy(job.unkillable_after));
    if let Err(failure) = result {
        super::log(folder, &io::Error::other(failure));
        // The shutdown may have killed it, which is no fault of the node's.
        watch.reboot.await_signal(None);
        outcome.epilog_failed = !watch.reboot.has_begun();
    }
    Ok(outcome)
}

fn epilog(
    job: &Job,
    folder: &Folder,
    watch: &mut Watch,
    within: &Tree,
    script: Option<&Outcome>,
) -> Result<(), String> {
    if job.hooks.epilog.is_empty() {
        return Ok(());
    }
    let mut hook = NodeHook::epilog(job, folder, &mut watch.family, within, script)
        .map_err(|it| it.0.detail)?;
    let mut endings = Vec::from_iter(watch.ending());
    watch.retire();
    while hook.goes_on(&mut watch.family) {
        if endings.contains(&Ending::Shutdown) || watch.reboot.has_begun() {
            hook.end_within(SHUTDOWN_EPILOG_LIMIT);
        }
        let mut wait = Wait::default();
        wait.until(hook.next_check());
        watch.interests(&mut wait);
        wait.finish();
        endings = watch.attend();
    }
    hook.finish(job, &mut watch.family)
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Prolog,
    Running,
    /// Only steps are left.
    Over,
}

struct Attempt<'a> {
    job: &'a Job,
    watch: Watch<'a>,
    desk: Desk,
    tree: Tree,
    /// A connection from the supervisor of each step.
    steps: Vec<Wire>,
    logins: Option<Cgroup>,
    /// A line that waits for the script to open its standard error.
    unwritten: Option<String>,
    /// Whether the script has yet to hear that the job's other nodes have run their Prologs.
    awaits_prologs: bool,
    phase: Phase,
}

impl Attempt<'_> {
    /// A Prolog that is cut short because the job is stopped has not failed.
    fn prolog(&mut self, folder: &Folder) -> Result<(), Fault> {
        if self.job.hooks.prolog.is_empty() {
            return Ok(());
        }
        let within = if self.job.hooks.runs_in_job { self.tree.clone() } else { Tree::default() };
        let mut hook = NodeHook::prolog(self.job, folder, &mut self.watch.family, &within)?;
        while hook.goes_on(&mut self.watch.family) && !self.watch.must_kill() {
            self.turn(hook.next_check());
        }
        let result = hook.finish(self.job, &mut self.watch.family);
        while result.is_ok() && self.awaits_prologs && self.watch.ending().is_none() {
            self.turn(None);
        }
        if (result.is_err() || self.watch.ending().is_some())
            && let Some(lost) = self.watch.lost_to_reboot()
        {
            return Err(Fault(Box::new(lost)));
        }
        let Some(ending) = self.watch.ending() else { return result.map_err(Fault::prolog) };
        let (kind, timed_out) = (outcome::Kind::NotStarted.into(), ending == Ending::TimeLimit);
        Err(Fault(Box::new(Outcome { kind, timed_out, ..Outcome::default() })))
    }

    /// A script would open its files before it could be frozen.
    fn await_lease(&mut self) -> Result<(), Fault> {
        self.watch.follow_lease();
        while self.watch.is_frozen() && self.watch.ending().is_none() {
            self.turn(None);
        }
        if self.watch.ending().is_none() {
            return Ok(());
        }
        let unstarted = Outcome { kind: outcome::Kind::NotStarted.into(), ..Outcome::default() };
        Err(Fault(Box::new(self.watch.lost_to_reboot().unwrap_or(unstarted))))
    }

    /// Runs the Prolog and the job, and then removes the job's cgroup.
    fn confine(
        &mut self,
        cgroup: Option<Cgroup>,
        payload: Option<Payload>,
        folder: &Folder,
    ) -> Result<Outcome, Fault> {
        let job = self.job;
        self.tree = cgroup.as_ref().map(|cgroup| cgroup.tree().clone()).unwrap_or_default();
        let task_epilog = payload.as_ref().and_then(|it| TaskEpilog::prepare(job, it));
        let started = self
            .prolog(folder)
            .and_then(|()| self.await_lease())
            .and_then(|()| payload.map_or(Ok(()), |payload| self.start(payload, folder)));
        let outcome = started.map(|()| self.run(task_epilog));
        let is_gone = cgroup.is_none_or(|cgroup| cgroup.members.destroy(job.unkillable_after));
        match outcome? {
            outcome if is_gone => Ok(outcome),
            outcome => Ok(Outcome { unkillable: true, detail: UNKILLABLE.into(), ..outcome }),
        }
    }

    /// Takes the payload, so that it is freed once the script has it.
    fn start(&mut self, payload: Payload, folder: &Folder) -> Result<(), Fault> {
        Epitaph::prepare(self.job, folder).blame(Fault::node, "cannot write to the spool")?;
        let cgroup = Cgroup::for_script(&self.tree, &self.job.share)
            .blame(Fault::job, "cannot make the script's cgroup")?;
        self.watch.confine(cgroup)?;
        self.watch.family.start(self.job, &[], |start| {
            script::run(start, &self.tree, &payload, &folder.script())
        })
    }

    fn run(&mut self, task_epilog: Option<TaskEpilog>) -> Outcome {
        self.phase = Phase::Running;
        self.watch.begin();
        self.steps.iter_mut().for_each(|step| step.answer(Answer::Joined(self.tree.clone())));
        while self.goes_on() {
            self.turn(None);
        }
        self.phase = Phase::Over;
        self.tell_steps(Ending::Finished);
        let (job, tree) = (self.job, &self.tree);
        let (finished, oom_kills) = self.watch.finish(task_epilog.map(|epilog| {
            move |family: &mut Family| {
                family.follow_leaders(job, |start, _, pid| {
                    epilog.run(start, job.work_dir(), |given, _| {
                        environment::compose(job, tree, given, pid)
                    })
                })
            }
        }));
        let limit =
            MemoryLimit::of_job(&job.site, job.share.memory_mib).map_or(0, MemoryLimit::ram_mib);
        let memory = (oom_kills > 0).then(|| notice::out_of_memory(job, oom_kills, limit));
        if self.write_notice() {
            for text in memory.into_iter().chain(notice::last_words(job, &self.watch)) {
                notice::append(&job.owner, &job.stderr(), &text);
            }
        }
        self.watch.family.reap();
        let outcome = conclude(finished, self.script_outcome(oom_kills > 0));
        let limit = job.kill_wait + job.unkillable_after + EPILOG_LIMIT + DELIVERY_LIMIT;
        let deadline = Instant::now() + limit;
        while !self.steps.is_empty() && Instant::now() < deadline {
            self.turn(Some(deadline));
        }
        outcome
    }

    /// A script that is told to end leaves its `srun` the time to write what the steps say last.
    fn goes_on(&self) -> bool {
        let is_ending = self.watch.ending().is_some();
        match self.watch.family.leaders.first() {
            _ if self.watch.must_kill() => false,
            Some(script) => script.status.is_none() || is_ending && !self.steps.is_empty(),
            None => !is_ending,
        }
    }

    fn turn(&mut self, deadline: Option<Instant>) {
        let mut wait = Wait::default();
        wait.until(deadline);
        self.watch.interests(&mut wait);
        self.desk.interests(&mut wait);
        self.steps.iter().for_each(|step| step.interests(&mut wait));
        wait.finish();
        let was_frozen = self.watch.is_frozen();
        for ending in self.watch.attend() {
            self.end(ending);
        }
        if let Some(logins) = self.logins.as_ref().filter(|_| self.watch.is_frozen() != was_frozen)
        {
            logins.members.set_frozen(!was_frozen);
        }
        for (ask, mut wire) in self.desk.calls() {
            let answer = self.answer(ask);
            let has_joined = matches!(answer, Answer::Joined(_) | Answer::Wait(()));
            wire.answer(answer);
            self.steps.extend(has_joined.then_some(wire));
        }
        self.steps.retain_mut(|step| {
            step.flush();
            step.fill();
            !step.is_closed()
        });
    }

    fn end(&mut self, ending: Ending) {
        if !ending.is_immediate() {
            self.watch.follow_lease();
        }
        self.tell_steps(ending.for_steps());
        if self.watch.ending().is_none() && self.phase != Phase::Prolog {
            // What comes after the script's own end does not change how the job ended.
            if self.phase == Phase::Over || !self.goes_on() {
                return;
            }
            self.unwritten = notice::cancelled(self.job, ending);
            self.write_notice();
        }
        self.watch.end(ending);
    }

    fn tell_steps(&mut self, ending: Ending) {
        for step in &mut self.steps {
            self.watch.displaced_by.into_iter().for_each(|by| step.answer(Answer::Displaced(by)));
            step.answer(Answer::End(ending.into()));
        }
    }

    fn answer(&mut self, ask: Ask) -> Answer {
        let is_running = self.phase == Phase::Running;
        let is_open = is_running && self.watch.ending().is_none();
        let has_script = is_running && !self.watch.family.leaders.is_empty();
        match ask {
            Ask::Join(()) if is_open => Answer::Joined(self.tree.clone()),
            Ask::Join(()) if self.phase == Phase::Prolog && self.watch.ending().is_none() => {
                Answer::Wait(())
            }
            Ask::Join(()) => Answer::End(Ending::Finished.into()),
            Ask::Adopt(_) if self.watch.is_frozen() => Answer::Adopted(AdoptReply::default()),
            Ask::Adopt(asked) if is_open && asked.request.uid == self.job.owner.uid => {
                match asked.request.pid.map_or(Ok(false), |pid| self.adopt(pid, &asked)) {
                    Ok(moved) => {
                        Answer::Adopted(AdoptReply { job: Some(self.job.attempt.job.0), moved })
                    }
                    Err(error) => {
                        Answer::refused(Code::Aborted, format!("cannot adopt it: {error}"))
                    }
                }
            }
            Ask::Adopt(_) => Answer::Adopted(AdoptReply::default()),
            Ask::Measure(uid) if !self.job.admits(uid) => Job::refusal(),
            Ask::Measure(_) if has_script => Answer::Usage(self.watch.family.live_usage()),
            Ask::Measure(_) if self.phase == Phase::Over => {
                Answer::refused(Code::FailedPrecondition, "the job has ended there")
            }
            Ask::Measure(_) => {
                Answer::Usage(LiveUsage { in_prolog: !is_running, ..LiveUsage::default() })
            }
            Ask::Proceed(()) => {
                self.awaits_prologs = false;
                Answer::Over(())
            }
            Ask::Frame(_) => {
                Answer::refused(Code::InvalidArgument, "only a step can be attached to")
            }
        }
    }

    /// Cgroups take only pids. A pidfd shows that this one named the same process all along.
    fn adopt(&mut self, pid: u32, asked: &Adoption) -> io::Result<bool> {
        let pid = Pid::from_raw(pid.try_into().unwrap_or(0)).filter(|pid| !pid.is_init());
        let pid = pid.ok_or(io::ErrorKind::InvalidInput)?;
        let pidfd = pidfd_open(pid, PidfdFlags::empty())?;
        if self.logins.is_none() {
            self.logins = Cgroup::for_logins(&self.tree)?;
        }
        let Some(logins) = &self.logins else { return Ok(false) };
        let mut lineage = std::iter::successors(Some(asked.caller), |&pid| parent(pid));
        if !lineage.any(|ancestor| ancestor == pid.as_raw_pid()) {
            return Err(io::Error::other("it is neither the caller nor an ancestor of the caller"));
        }
        let is_alive = || match wait_for(&[&pidfd], Some(Instant::now())) {
            true => Err(io::Error::other("it has ended")),
            false => Ok(true),
        };
        is_alive()?;
        logins.admit(pid.as_raw_pid())?;
        is_alive()
    }

    /// Returns whether the job has got as far as its script, and its files are still its own.
    fn write_notice(&mut self) -> bool {
        let may_write = self.watch.family.has_begun() && !self.watch.is_frozen();
        if let Some(text) = self.unwritten.take_if(|_| may_write) {
            notice::append(&self.job.owner, &self.job.stderr(), &text);
        }
        may_write
    }

    fn script_outcome(&mut self, out_of_memory: bool) -> Outcome {
        let ending = self.watch.ending();
        let of_kind = |kind: outcome::Kind| Outcome { kind: kind.into(), ..Outcome::default() };
        let Some(script) = self.watch.family.leaders.first_mut() else {
            return of_kind(outcome::Kind::Ran);
        };
        let (exit_code, signal) = script.exit();
        let unstarted = |why| *Fault::job(format!("{why} before its script could start")).0;
        match (script.progress(), ending) {
            (Some(ran), _) if ran.kind() == outcome::Kind::Ran => {
                Outcome { exit_code, signal, ..ran.clone() }
            }
            (Some(fault), _) => fault.clone(),
            (None, Some(Ending::TimeLimit)) => unstarted("the job ran out of time"),
            (None, Some(_)) => of_kind(outcome::Kind::NotStarted),
            (None, None) if out_of_memory => unstarted("the job ran out of memory"),
            (None, None) => Outcome { signal, ..unstarted("the job was killed") },
        }
    }
}
