//! A node's part of a step: its tasks, from their start until their last output has been taken.

mod audience;
mod binding;
mod plan;
mod scribe;
mod streams;
mod task;
mod terminal;
mod variables;

use std::fs::File;
use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use muster_proto::v1::item::Kind;
use muster_proto::v1::{
    Chunk, Finished, Opened, Outcome, Payload, Task, TaskEnd, job_spec, outcome,
};
use muster_slurm::units::StepId;
use tonic::Code;

use self::audience::Audience;
use self::plan::Plan;
use self::streams::Streams;
use self::task::Shared;
use super::ending::Ending;
use super::family::Family;
use super::job::{Blame, Fault, Job};
use super::start::umask_of;
use super::sys::{self, Wait};
use super::task_hook::TaskEpilog;
use super::watch::{Watch, conclude};
use super::wire::{Answer, Ask, Desk, Reply, Request, Wire};
use super::{Assignment, notice};
use crate::cgroup::{Cgroup, MemoryLimit, Tree};
use crate::spool::Folder;

/// How long a step that was stopped waits for a client to take its last output, and for one to come.
pub const DELIVERY_LIMIT: Duration = Duration::from_secs(10);
const ARRIVAL_LIMIT: Duration = Duration::from_secs(1);
/// How often a step that has no client looks whether its node has an agent.
const AGENT_CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// How many times longer than `InactiveLimit` a terminal waits, since a person has to come back to it.
const TERMINAL_PATIENCE: u32 = 10;

pub fn run(
    folder: &Folder,
    job: &Job,
    id: StepId,
    assignment: Assignment,
    control: &File,
    desk: Desk,
) -> Result<Outcome, Fault> {
    let Assignment { launch, fence, .. } = assignment;
    let incomplete = || Fault::job("the launch order is incomplete");
    let (view, payload) = launch.step.zip(launch.payload).ok_or_else(incomplete)?;
    let mut watch = Watch::new(job, folder, control, None)?;
    let (job_wire, tree) = join(folder, job, &mut watch)?;
    let plan = Plan::new(job, id, view, launch.step_outline, tree)?;
    let cgroup = Cgroup::for_step(&plan.job_cgroups, id, &plan.share, &job.site, fence.as_ref());
    watch.confine(cgroup.blame(Fault::job, "cannot make the step's cgroup")?)?;
    watch.limit_time(plan.time_limit);
    let epilog = TaskEpilog::prepare(job, &payload);
    let streams = start(&plan, payload, &mut watch.family)
        .inspect_err(|_| drop(watch.finish(None::<fn(&mut Family)>)))?;
    watch.begin();
    let task = |(&rank, pid)| Task { rank, pid };
    let pids = watch.family.leaders.iter().map(|it| it.process.pid.as_raw_pid() as u32);
    let opened = Opened { tasks: plan.ranks.iter().zip(pids).map(task).collect() };
    let patience = if plan.options.terminal { TERMINAL_PATIENCE } else { 1 };
    let inactive_limit = Duration::from_secs(launch.inactive_limit_s.into()) * patience;
    let step = Step {
        audience: Audience::new(opened, plan.options.terminal),
        ends: vec![None; plan.ranks.len()],
        inactive_limit: Some(inactive_limit).filter(|limit| !limit.is_zero()),
        folder,
        agent_missed_at: None,
        job_wire: Some(job_wire),
        fault: None,
        finished_at: None,
        stopped_at: None,
        epilog,
        plan,
        watch,
        desk,
        streams,
    };
    Ok(step.run())
}

/// Waits for the job's supervisor to have run the Prolog and made the job's cgroup.
fn join(folder: &Folder, job: &Job, watch: &mut Watch) -> Result<(Wire, Tree), Fault> {
    let over = || {
        let detail = format!("the job is not running on {}", job.share.node);
        Fault(Box::new(Outcome {
            kind: outcome::Kind::NotStarted.into(),
            detail,
            ..Outcome::default()
        }))
    };
    let doing = "cannot call the job's supervisor";
    let stream = Folder(folder.0.with_file_name(job.attempt.to_string())).call();
    let stream = stream.blame(Fault::job, doing)?.ok_or_else(over)?;
    let mut wire = Wire::new(stream).blame(Fault::job, doing)?;
    wire.send(&Request { ask: Some(Ask::Join(())) });
    // `None` once the job has said to wait.
    let mut deadline = Some(Instant::now() + job.unkillable_after);
    while deadline.is_none_or(|at| Instant::now() < at) {
        match wire.next() {
            Some(Reply { answer: Some(Answer::Joined(tree)) }) => return Ok((wire, tree)),
            Some(Reply { answer: Some(Answer::Wait(())) }) => deadline = None,
            None if !wire.is_closed() => {
                let mut wait = Wait::default();
                wait.until(deadline);
                wire.interests(&mut wait);
                if deadline.is_none() {
                    watch.interests(&mut wait);
                }
                wait.finish();
                wire.fill();
                if deadline.is_none() && !watch.attend().is_empty() {
                    return Err(over());
                }
            }
            Some(_) | None => return Err(over()),
        }
    }
    Err(Fault::job("the job's supervisor does not answer"))
}

/// Takes the payload, so that it is freed once the tasks have it.
fn start(plan: &Plan, payload: Payload, family: &mut Family) -> Result<Streams, Fault> {
    let doing = "cannot connect a task's input and output";
    let mut streams = Streams::default();
    let scribes = plan.options.label.then(|| streams.expect_scribes()).transpose();
    let mut shared = Shared::new(plan, &payload, scribes.blame(Fault::job, doing)?)?;
    for index in 0..plan.ranks.len() {
        let ends = streams.connect(plan, index).blame(Fault::job, doing)?;
        let keep = [ends.descriptors(), shared.descriptors()].concat();
        family.start(plan.job, &keep, |start| task::run(start, &mut shared, index, &ends))?;
    }
    Ok(streams)
}

struct Step<'a> {
    plan: Plan<'a>,
    watch: Watch<'a>,
    desk: Desk,
    /// To the job's supervisor, while that lives.
    job_wire: Option<Wire>,
    streams: Streams,
    audience: Audience,
    epilog: Option<TaskEpilog>,
    /// By the tasks' order on this node.
    ends: Vec<Option<TaskEnd>>,
    /// Why the first task that could not be set up was not.
    fault: Option<Outcome>,
    inactive_limit: Option<Duration>,
    folder: &'a Folder,
    /// No client can reach the step while its node has no agent.
    agent_missed_at: Option<Instant>,
    /// When the last process went, and when the step was first told to end.
    finished_at: Option<Instant>,
    stopped_at: Option<Instant>,
}

impl Step<'_> {
    fn run(mut self) -> Outcome {
        // An ending may have come with the job's first answer.
        self.hear_job();
        while !self.watch.must_kill() && self.fault.is_none() && !self.has_run_out() {
            self.turn();
        }
        let outcome = self.finish();
        self.audience.speak();
        while !self.audience.is_served() && self.leave_at().is_none_or(|at| Instant::now() < at) {
            self.turn();
        }
        self.audience.dismiss();
        outcome
    }

    fn has_run_out(&mut self) -> bool {
        self.ends.iter().all(Option::is_some) && self.streams.dismiss_scribes()
    }

    fn turn(&mut self) {
        let mut wait = Wait::default();
        wait.until(self.abandoned_at().map(|at| at.min(Instant::now() + AGENT_CHECK_INTERVAL)));
        wait.until(self.leave_at());
        self.watch.interests(&mut wait);
        self.desk.interests(&mut wait);
        self.job_wire.iter().for_each(|wire| wire.interests(&mut wait));
        self.streams.interests(&mut wait, &self.audience);
        self.audience.interests(&mut wait);
        let ready = wait.finish();

        let endings = self.watch.attend();
        // The job has the better reason, if both have one.
        self.hear_job();
        endings.into_iter().for_each(|ending| self.end(ending));
        self.desk.calls().into_iter().for_each(|(ask, wire)| self.answer(ask, wire));
        self.audience.listen();
        if self.abandoned_at().is_some() && !self.folder.has_agent() {
            self.agent_missed_at = Some(Instant::now());
        }
        if self.abandoned_at().is_some_and(|at| at <= Instant::now()) {
            self.end(Ending::Abandoned);
        }
        while let Some(kind) = self.audience.take_urgent() {
            self.obey(kind);
        }
        self.streams.pass(&ready, &mut self.audience);
        for index in 0..self.ends.len() {
            if self.watch.family.leaders[index].status.is_some() {
                self.report_end(index, false);
            }
        }
        self.audience.speak();
    }

    fn abandoned_at(&self) -> Option<Instant> {
        let limit = self.inactive_limit.filter(|_| self.stopped_at.is_none())?;
        let since = self.audience.deserted_since()?.max(self.watch.running_since()?);
        Some(self.agent_missed_at.map_or(since, |missed| missed.max(since)) + limit)
    }

    /// When a step that was stopped gives up on delivering its output.
    fn leave_at(&self) -> Option<Instant> {
        let since = self.finished_at?.max(self.stopped_at?);
        let deserted = self.audience.deserted_since().map(|at| at + ARRIVAL_LIMIT);
        deserted.into_iter().chain([since + DELIVERY_LIMIT]).min()
    }

    fn hear_job(&mut self) {
        let Some(mut wire) = self.job_wire.take() else { return };
        wire.fill();
        while let Some(Reply { answer }) = wire.next() {
            match answer {
                Some(Answer::Displaced(by)) => self.watch.displaced_by = Some(by),
                Some(Answer::End(ending)) => self.end(ending.try_into().unwrap_or_default()),
                _ => {}
            }
        }
        match wire.is_closed() {
            true => self.end(Ending::Superseded),
            false => self.job_wire = Some(wire),
        }
    }

    fn end(&mut self, ending: Ending) {
        let is_first = self.stopped_at.is_none();
        self.stopped_at.get_or_insert_with(Instant::now);
        if self.finished_at.is_some() {
            return;
        }
        if !ending.is_immediate() {
            self.watch.follow_lease();
        }
        if is_first
            && self.plan.outline.node_index == 0
            && let Some(text) = notice::cancelled(self.plan.job, ending)
        {
            self.announce(&text);
        }
        self.watch.end(ending);
    }

    /// Adds a line to the standard error of the node's first task.
    fn announce(&mut self, text: &str) {
        if self.watch.is_frozen() {
            return;
        }
        let (plan, line) = (&self.plan, notice::line(text));
        let chunk = |line: String| Chunk { rank: plan.ranks[0], data: line.into() };
        match plan.file(&plan.options.stderr, 0) {
            Some(path) => notice::append(&plan.job.owner, &path, text),
            None if plan.options.terminal => {
                self.audience.push(Kind::Stdout(chunk(line.replace('\n', "\r\n"))));
            }
            None => self.audience.push(Kind::Stderr(chunk(line))),
        }
    }

    fn answer(&mut self, ask: Ask, mut wire: Wire) {
        let job = self.plan.job;
        match ask {
            Ask::Frame(frame) => {
                let open = frame.open.unwrap_or_default();
                if !open.target.as_ref().is_some_and(|target| job.admits(target.uid)) {
                    wire.answer(Job::refusal());
                } else if self.audience.admit(&open, wire) {
                    self.streams.prompt_redraw();
                }
            }
            Ask::Measure(uid) if !job.admits(uid) => wire.answer(Job::refusal()),
            Ask::Measure(_) if self.finished_at.is_none() => {
                let mut live = self.watch.family.live_usage();
                self.plan.name_largest_task(&mut live.usage);
                wire.answer(Answer::Usage(live));
            }
            _ => wire.answer(Answer::refused(Code::FailedPrecondition, "its tasks have ended")),
        }
    }

    fn obey(&mut self, kind: Kind) {
        match kind {
            Kind::Signal(number) if self.finished_at.is_none() => {
                self.watch.family.signal_all(sys::signal_numbered(number).as_slice());
            }
            Kind::Resize(size) => self.streams.resize(size),
            Kind::Pmi(chunk) => self.streams.pass_pmi(chunk),
            _ => {}
        }
    }

    fn report_end(&mut self, index: usize, is_out_of_memory: bool) {
        if self.ends[index].is_some() {
            return;
        }
        self.streams.drain(index, &mut self.audience);
        let family = &mut self.watch.family;
        let (exit_code, signal) = family.leaders[index].exit();
        let has_failed = (exit_code, signal) != (0, 0);
        // If the kernel took only a task's child, `srun` learns of it from the last task to end.
        let is_last_chance = self.ends.iter().flatten().filter(|end| !end.out_of_memory).count()
            == self.ends.len() - 1;
        let mut end = TaskEnd {
            rank: self.plan.ranks[index],
            exit_code,
            signal,
            core_dumped: family.leaders[index].status.is_some_and(|it| it.core_dumped()),
            out_of_memory: (has_failed || is_last_chance)
                && (is_out_of_memory || family.oom_kills() > 0),
            failure: String::new(),
        };
        if let Some(fault) = family.leaders[index].progress().filter(|it| !it.detail.is_empty()) {
            (end.exit_code, end.signal) = (fault.exit_code.max(1), 0);
            end.failure = fault.detail.clone();
            if fault.kind() != outcome::Kind::Ran {
                self.fault.get_or_insert(Outcome { exit_code: end.exit_code, ..fault.clone() });
            }
        }
        self.audience.push(Kind::Ended(end.clone()));
        self.ends[index] = Some(end);
    }

    fn finish(&mut self) -> Outcome {
        let plan = &self.plan;
        let (mut finished, oom_kills) = self.watch.finish(self.epilog.take().map(|epilog| {
            move |family: &mut Family| {
                family.follow_leaders(plan.job, |start, index, pid| {
                    epilog.run(start, plan.work_dir(), |given, payload| {
                        variables::compose(plan, index, pid, given, umask_of(payload), None)
                    })
                })
            }
        }));
        self.plan.name_largest_task(&mut finished.usage);
        self.finished_at = Some(Instant::now());
        (0..self.ends.len()).for_each(|index| self.streams.drain(index, &mut self.audience));
        if oom_kills > 0 {
            let Job { site, share, .. } = self.plan.job;
            let limit = MemoryLimit::of_share(site, self.plan.share.memory_mib)
                .or_else(|| MemoryLimit::of_job(site, share.memory_mib))
                .map_or(0, MemoryLimit::ram_mib);
            self.announce(&notice::out_of_memory(self.plan.job, oom_kills, limit));
        }
        // A script's supervisor has the last word, where there is one.
        if self.plan.outline.node_index == 0
            && self.plan.job.spec.kind() != job_spec::Kind::Batch
            && self.watch.ending() == Some(Ending::Preempted)
            && let Some(text) = notice::last_words(self.plan.job, &self.watch)
        {
            self.announce(&text);
        }
        (0..self.ends.len()).for_each(|index| self.report_end(index, oom_kills > 0));
        self.streams = Streams::default();
        if self.fault.is_some() {
            // Until the controllers hear of this, the step's other nodes wait for nothing.
            self.stopped_at.get_or_insert_with(Instant::now);
        }
        let tasks = Vec::from_iter(self.ends.iter().flatten().cloned());
        let highest = |part: fn(&TaskEnd) -> u32| tasks.iter().map(part).max().unwrap_or(0);
        let ran = Outcome {
            kind: outcome::Kind::Ran.into(),
            exit_code: highest(|end| end.exit_code),
            signal: highest(|end| end.signal),
            ..Outcome::default()
        };
        self.audience.finish(Finished { tasks });
        conclude(finished, self.fault.take().unwrap_or(ran))
    }
}
