//! A node's part of an attempt: the job's cgroup, its script if it is here, and a hold on its steps.

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::Instant;

use muster_proto::v1::{AdoptReply, Outcome, Payload, outcome};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tonic::Code;

use super::ending::Ending;
use super::family::Family;
use super::job::{Blame, Fault, Job};
use super::step::DELIVERY_LIMIT;
use super::sys::{Wait, wait_for};
use super::watch::{UNKILLABLE, Watch, conclude};
use super::wire::{Adoption, Answer, Ask, Desk, Wire};
use super::{Assignment, notice, script};
use crate::cgroup::{Cgroup, Tree};
use crate::process::parent;
use crate::spool::Folder;

pub fn run(
    folder: &Folder,
    job: &Job,
    assignment: Assignment,
    control: &File,
    desk: Desk,
) -> Result<Outcome, Fault> {
    let Assignment { launch, cgroups, .. } = assignment;
    let cgroup = Cgroup::for_job(&cgroups, job.attempt, &job.share, launch.node_cpus)
        .blame(Fault::node, "cannot make the job's cgroup")?;
    let tree = cgroup.as_ref().map(|cgroup| cgroup.tree().clone()).unwrap_or_default();
    let outcome = start(job, &tree, launch.payload, &folder.script()).map(|family| {
        let watch = Watch::new(job, family, control, job.time_limit());
        let (steps, logins, unwritten) = Default::default();
        Attempt { job, watch, desk, tree, steps, logins, unwritten, is_over: false }.run()
    });
    let is_gone = cgroup.is_none_or(|cgroup| cgroup.members.destroy(job.unkillable_after));
    match outcome? {
        outcome if is_gone => Ok(outcome),
        outcome => Ok(Outcome { unkillable: true, detail: UNKILLABLE.into(), ..outcome }),
    }
}

/// Takes the payload, so that it is freed once the script has it.
fn start(job: &Job, tree: &Tree, payload: Option<Payload>, path: &Path) -> Result<Family, Fault> {
    let Some(payload) = payload else { return Family::new(None) };
    let cgroup = Cgroup::for_script(tree, &job.share);
    let mut family = Family::new(cgroup.blame(Fault::node, "cannot make the script's cgroup")?)?;
    family.start(job, &[], |start| script::run(start, &payload, path))?;
    Ok(family)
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
    /// Whether only steps are left.
    is_over: bool,
}

impl Attempt<'_> {
    fn run(mut self) -> Outcome {
        while self.goes_on() {
            self.turn(None);
        }
        self.is_over = true;
        self.tell_steps(Ending::Finished);
        let (finished, oom_kills) = self.watch.finish();
        if self.write_notice() && oom_kills > 0 {
            let text = notice::out_of_memory(self.job, oom_kills, self.job.share.memory_mib);
            notice::append(self.job, &self.job.stderr(), &text);
        }
        self.watch.family.reap();
        let outcome = conclude(finished, self.script_outcome(oom_kills > 0));
        let limit = self.job.kill_wait + self.job.unkillable_after + DELIVERY_LIMIT;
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
        for ending in self.watch.attend() {
            self.end(ending);
        }
        for (ask, mut wire) in self.desk.calls() {
            let answer = self.answer(ask);
            let has_joined = matches!(answer, Answer::Joined(_));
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
        self.tell_steps(ending.for_steps());
        if self.watch.ending().is_none() {
            // What comes after the script's own end does not change how the job ended.
            if self.is_over || !self.goes_on() {
                return;
            }
            self.unwritten = notice::cancelled(self.job, ending);
            self.write_notice();
        }
        self.watch.end(ending);
    }

    fn tell_steps(&mut self, ending: Ending) {
        self.steps.iter_mut().for_each(|step| step.answer(Answer::End(ending.into())));
    }

    fn answer(&mut self, ask: Ask) -> Answer {
        let is_open = !self.is_over && self.watch.ending().is_none();
        let has_script = !self.is_over && !self.watch.family.leaders.is_empty();
        match ask {
            Ask::Join(()) if is_open => Answer::Joined(self.tree.clone()),
            Ask::Join(()) => Answer::End(Ending::Finished.into()),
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
            Ask::Measure(_) => Answer::refused(Code::FailedPrecondition, "no script runs there"),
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

    /// Returns whether the job has got as far as its script.
    fn write_notice(&mut self) -> bool {
        let has_begun = self.watch.family.has_begun();
        if let Some(text) = self.unwritten.take_if(|_| has_begun) {
            notice::append(self.job, &self.job.stderr(), &text);
        }
        has_begun
    }

    fn script_outcome(&mut self, out_of_memory: bool) -> Outcome {
        let ending = self.watch.ending();
        let of_kind = |kind: outcome::Kind| Outcome { kind: kind.into(), ..Outcome::default() };
        let Some(script) = self.watch.family.leaders.first_mut() else {
            return of_kind(outcome::Kind::Ran);
        };
        let (exit_code, signal) = script.exit();
        let unstarted = |why| Fault::job(format!("{why} before its script could start")).0;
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
