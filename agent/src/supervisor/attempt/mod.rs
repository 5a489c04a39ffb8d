//! Supervises a node's part of an attempt: the Prolog, the job's cgroup, private folders and
//! displays, the script if it runs here, the end of the steps, and the Epilog.

mod calls;

use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

use muster_proto::v1::{Outcome, Payload, outcome};

use super::container::{ContainerEntry, JobContainers, UnitContainer};
use super::error_line::log;
use super::fault::{OrFault, StartFault};
use super::hooks::node::NodeHook;
use super::hooks::task::TaskEpilog;
use super::job::LaunchedJob;
use super::monitor::{UNKILLABLE, UnitMonitor, merge_outcomes};
use super::notice::lost_job::LostJobNotice;
use super::private_dirs::{Chore, JobPrivateDirs};
use super::process::tree::{ProcessTree, TASK_EPILOG_LIMIT};
use super::protocol::ending::EndReason;
use super::protocol::orders::UnitAssignment;
use super::protocol::socket::{SupervisorConnection, SupervisorListener, SupervisorReply};
use super::step::DELIVERY_LIMIT;
use super::sys::PollSet;
use super::x11::JobDisplays;
use super::{cleanup, environment, notice, script};
use crate::cgroup::{Cgroup, CgroupTree, MemoryLimit};
use crate::spool::UnitFolder;

/// How long an Epilog may hold up a node that is shutting down.
const SHUTDOWN_EPILOG_LIMIT: Duration = Duration::from_secs(10);

pub fn run(
    folder: &UnitFolder,
    job: &LaunchedJob,
    mut assignment: UnitAssignment,
    control: &File,
    listener: SupervisorListener,
) -> Result<Outcome, StartFault> {
    let has_script = assignment.launch.payload.is_some();
    if !job.hooks.epilog.is_empty() {
        cleanup::save_for_epilog(folder, &mut assignment)
            .or_fault(StartFault::node, "cannot write to the spool")?;
    }
    let monitor = UnitMonitor::new(job, folder, control, job.time_limit())?;
    let awaits_prologs = !assignment.awaited_nodes().is_empty();
    let UnitAssignment { launch, cgroups, gpu_filter, .. } = assignment;
    let make_cgroup = || {
        Cgroup::for_job(&cgroups, job.attempt, &job.share, &job.site, gpu_filter.as_ref())
            .or_fault(StartFault::node, "cannot make the job's cgroup")
    };
    let mut attempt = AttemptSupervisor {
        job,
        monitor,
        listener,
        tree: CgroupTree::default(),
        steps: Vec::new(),
        logins: None,
        private_dirs: None,
        displays: JobDisplays::new(job, folder),
        container: None,
        unwritten: None,
        awaits_prologs,
        phase: AttemptPhase::Prolog,
    };
    let outcome =
        make_cgroup().and_then(|cgroup| attempt.run_in_cgroup(cgroup, launch.payload, folder));
    let mut outcome = outcome.unwrap_or_else(|StartFault(outcome)| *outcome);
    // Closing the sockets tells every caller and waiting step that the job is over.
    let AttemptSupervisor { mut monitor, listener, steps, private_dirs, mut displays, .. } =
        attempt;
    drop((listener, steps));
    displays.close();
    let mut endings = Vec::from_iter(monitor.ending());
    let run = |chore: Chore| {
        let hook =
            NodeHook::chore(job, &mut monitor.processes, "the removal of private folders", chore);
        await_closing_hook(job, &mut monitor, &mut endings, hook)
    };
    if let Some(Err(failure)) = private_dirs.map(|dirs| dirs.tear_down(run)) {
        log(folder, &io::Error::other(failure));
    }
    // Under `RunInJob` the Epilog gets a new cgroup, because the job's cgroup has been removed.
    let is_confined = job.hooks.runs_in_job && !job.hooks.epilog.is_empty();
    let cgroup = is_confined.then(make_cgroup).and_then(Result::ok).flatten();
    let within = cgroup.as_ref().map(|cgroup| cgroup.tree().clone()).unwrap_or_default();
    let mut result = Ok(());
    if !job.hooks.epilog.is_empty() {
        let script = has_script.then_some(&outcome);
        let hook = NodeHook::epilog(job, folder, &mut monitor.processes, &within, script);
        result = await_closing_hook(job, &mut monitor, &mut endings, hook);
    }
    outcome.unkillable |=
        cgroup.is_some_and(|cgroup| !cgroup.members.destroy(job.unkillable_after));
    if let Err(failure) = result {
        log(folder, &io::Error::other(failure));
        // A shutdown may have killed the Epilog, which is not the node's fault.
        monitor.reboot.await_signal(None);
        outcome.epilog_failed = !monitor.reboot.has_begun();
    }
    Ok(outcome)
}

/// Waits for a hook that runs once the job's processes are gone. `endings` gathers the orders to end,
/// since a shutdown also cuts short the hooks after this one.
fn await_closing_hook(
    job: &LaunchedJob,
    monitor: &mut UnitMonitor,
    endings: &mut Vec<EndReason>,
    started: Result<NodeHook, StartFault>,
) -> Result<(), String> {
    let mut hook = started.map_err(|it| it.0.detail)?;
    monitor.ignore_orders();
    while hook.is_running(&mut monitor.processes) {
        if endings.contains(&EndReason::Shutdown) || monitor.reboot.has_begun() {
            hook.end_within(SHUTDOWN_EPILOG_LIMIT);
        }
        let mut wait = PollSet::default();
        wait.until(hook.next_check());
        monitor.register(&mut wait);
        wait.finish();
        endings.extend(monitor.handle_events());
    }
    hook.finish(job, &mut monitor.processes)
}

#[derive(Clone, Copy, PartialEq)]
enum AttemptPhase {
    Prolog,
    Running,
    /// The script has ended, and only steps are left.
    Over,
}

struct AttemptSupervisor<'a> {
    job: &'a LaunchedJob,
    monitor: UnitMonitor<'a>,
    listener: SupervisorListener,
    tree: CgroupTree,
    /// A connection from the supervisor of each step.
    steps: Vec<SupervisorConnection>,
    logins: Option<Cgroup>,
    private_dirs: Option<JobPrivateDirs<'a>>,
    displays: JobDisplays<'a>,
    /// The script's container.
    container: Option<UnitContainer>,
    /// A line that waits for the script to open its standard error.
    unwritten: Option<String>,
    /// Whether the script has yet to hear that the job's other nodes have run their Prologs.
    awaits_prologs: bool,
    phase: AttemptPhase,
}

impl AttemptSupervisor<'_> {
    /// A Prolog that is cut short because the job is stopped has not failed.
    fn prolog(&mut self, folder: &UnitFolder) -> Result<(), StartFault> {
        if self.job.hooks.prolog.is_empty() {
            return Ok(());
        }
        let within =
            if self.job.hooks.runs_in_job { self.tree.clone() } else { CgroupTree::default() };
        let hook = NodeHook::prolog(self.job, folder, &mut self.monitor.processes, &within)?;
        let result = self.await_opening_hook(hook);
        while result.is_ok() && self.awaits_prologs && self.monitor.ending().is_none() {
            self.poll_once(None);
        }
        if (result.is_err() || self.monitor.ending().is_some())
            && let Some(lost) = self.monitor.lost_to_reboot()
        {
            return Err(StartFault(Box::new(lost)));
        }
        let Some(ending) = self.monitor.ending() else { return result.map_err(StartFault::prolog) };
        let kind = outcome::Kind::NotStarted.into();
        let timed_out = ending == EndReason::TimeLimit;
        Err(StartFault(Box::new(Outcome { kind, timed_out, ..Outcome::default() })))
    }

    /// Waits for a hook that runs before the job's processes, and answers calls meanwhile.
    fn await_opening_hook(&mut self, mut hook: NodeHook) -> Result<(), String> {
        while hook.is_running(&mut self.monitor.processes) && !self.monitor.must_kill() {
            self.poll_once(hook.next_check());
        }
        hook.finish(self.job, &mut self.monitor.processes)
    }

    /// As in Slurm, this follows the Prolog. A script that is cut short because the job is stopped
    /// has not failed, and `await_lease` then ends the job.
    fn enter_private_dirs(&mut self, folder: &UnitFolder) -> Result<(), StartFault> {
        let job = self.job;
        let Some(settings) = &job.site.private_dirs else { return Ok(()) };
        let mut dirs = JobPrivateDirs::claim(job, settings, folder)?;
        let result = dirs.set_up(|chore| {
            let name = "the making of private folders";
            let hook = NodeHook::chore(job, &mut self.monitor.processes, name, chore);
            self.await_opening_hook(hook.map_err(|it| it.0.detail)?)
        });
        self.private_dirs = Some(dirs);
        if self.monitor.ending().is_some() { Ok(()) } else { result }
    }

    /// Waits for a valid lease before the script starts, because the script's process would open
    /// its output files before it could be frozen.
    fn await_lease(&mut self) -> Result<(), StartFault> {
        self.monitor.follow_lease();
        while self.monitor.is_frozen() && self.monitor.ending().is_none() {
            self.poll_once(None);
        }
        if self.monitor.ending().is_none() {
            return Ok(());
        }
        let unstarted = Outcome { kind: outcome::Kind::NotStarted.into(), ..Outcome::default() };
        Err(StartFault(Box::new(self.monitor.lost_to_reboot().unwrap_or(unstarted))))
    }

    /// Runs the Prolog and the job, and then removes the job's cgroup.
    fn run_in_cgroup(
        &mut self,
        cgroup: Option<Cgroup>,
        payload: Option<Payload>,
        folder: &UnitFolder,
    ) -> Result<Outcome, StartFault> {
        let job = self.job;
        self.tree = cgroup.as_ref().map(|cgroup| cgroup.tree().clone()).unwrap_or_default();
        let task_epilog = payload.as_ref().and_then(|it| TaskEpilog::prepare(job, it, &[]));
        let started = self
            .prolog(folder)
            .and_then(|()| self.enter_private_dirs(folder))
            .and_then(|()| self.await_lease())
            .and_then(|()| payload.map_or(Ok(()), |payload| self.start(payload, folder)));
        let outcome = started.map(|()| self.supervise_until_over(task_epilog));
        let is_gone = cgroup.is_none_or(|cgroup| cgroup.members.destroy(job.unkillable_after));
        JobContainers::left_in(folder).iter().for_each(JobContainers::remove);
        match outcome? {
            outcome if is_gone => Ok(outcome),
            outcome => Ok(Outcome { unkillable: true, detail: UNKILLABLE.into(), ..outcome }),
        }
    }

    /// Takes the payload, so that it is freed once the script has it.
    fn start(&mut self, payload: Payload, folder: &UnitFolder) -> Result<(), StartFault> {
        LostJobNotice::prepare(self.job, folder)
            .or_fault(StartFault::node, "cannot write to the spool")?;
        let cgroup = Cgroup::for_script(&self.tree, &self.job.share)
            .or_fault(StartFault::job, "cannot make the script's cgroup")?;
        self.monitor.confine(cgroup)?;
        let mut entry;
        (self.container, entry) =
            UnitContainer::prepare(self.job, folder, &self.job.spec.container)?.unzip();
        let keep = entry.as_ref().map(ContainerEntry::descriptors).unwrap_or_default();
        let processes = &mut self.monitor.processes;
        processes.open_session(self.job)?;
        let started = processes.start(self.job, &keep, |setup| {
            script::exec_script(setup, &self.tree, &payload, &folder.script(), entry.as_mut())
        });
        started.inspect_err(|_| processes.close_session())
    }

    fn supervise_until_over(&mut self, task_epilog: Option<TaskEpilog>) -> Outcome {
        self.phase = AttemptPhase::Running;
        self.monitor.begin();
        let mut steps = std::mem::take(&mut self.steps);
        steps.iter_mut().for_each(|step| self.welcome(step));
        self.steps = steps;
        while self.is_running() {
            self.poll_once(None);
        }
        self.phase = AttemptPhase::Over;
        self.tell_steps(EndReason::Finished);
        let job = self.job;
        let tree = &self.tree;
        let (finished, oom_kills) = self.monitor.finish(task_epilog.map(|epilog| {
            move |processes: &mut ProcessTree| {
                processes.run_task_epilogs(job, |setup, _, pid| {
                    epilog.run(setup, job.work_dir(), |given, _| {
                        environment::compose(job, tree, given, pid)
                    })
                })
            }
        }));
        let limit =
            MemoryLimit::of_job(&job.site, job.share.memory_mib).map_or(0, MemoryLimit::ram_mib);
        let memory = (oom_kills > 0).then(|| notice::out_of_memory(job, oom_kills, limit));
        self.container
            .iter_mut()
            .for_each(|container| container.follow(&mut self.monitor.processes));
        let unsaved = self.container.as_mut().and_then(UnitContainer::take_save_failure);
        let is_unsaved = unsaved.is_some();
        if self.write_notice() {
            for text in
                memory.into_iter().chain(unsaved).chain(notice::closing_line(job, &self.monitor))
            {
                notice::append(&job.owner, &job.stderr(), &text);
            }
        }
        self.monitor.processes.reap();
        let mut outcome = merge_outcomes(finished, self.script_outcome(oom_kills > 0));
        outcome.container = self.container.take().and_then(|container| container.image());
        if is_unsaved && (outcome.exit_code, outcome.signal) == (0, 0) {
            outcome.exit_code = 1;
        }
        let limit = job.kill_wait + job.unkillable_after + TASK_EPILOG_LIMIT + DELIVERY_LIMIT;
        let deadline = Instant::now() + limit;
        while !self.steps.is_empty() && Instant::now() < deadline {
            self.poll_once(Some(deadline));
        }
        outcome
    }

    /// A script that was told to end counts as running while it has steps, so that its `srun` can
    /// write their last output.
    fn is_running(&self) -> bool {
        let is_ending = self.monitor.ending().is_some();
        match self.monitor.processes.tasks.first() {
            _ if self.monitor.must_kill() => false,
            _ if self.container.as_ref().is_some_and(UnitContainer::is_saving) => true,
            Some(script) => script.status.is_none() || is_ending && !self.steps.is_empty(),
            None => !is_ending,
        }
    }

    fn poll_once(&mut self, deadline: Option<Instant>) {
        let mut wait = PollSet::default();
        wait.until(deadline);
        self.monitor.register(&mut wait);
        self.listener.register(&mut wait);
        self.steps.iter().for_each(|step| step.register(&mut wait));
        self.displays.register(&mut wait);
        self.container.iter().for_each(|container| container.register(&mut wait));
        wait.finish();
        let was_frozen = self.monitor.is_frozen();
        let endings = self.monitor.handle_events();
        self.container
            .iter_mut()
            .for_each(|container| container.follow(&mut self.monitor.processes));
        for ending in endings {
            self.end(ending);
        }
        if !self.monitor.messages.is_empty() {
            self.write_notice();
        }
        if let Some(logins) =
            self.logins.as_ref().filter(|_| self.monitor.is_frozen() != was_frozen)
        {
            logins.members.set_frozen(!was_frozen);
        }
        self.answer_calls();
        self.displays.serve();
        self.steps.retain_mut(|step| {
            step.flush();
            step.fill();
            !step.is_closed()
        });
    }

    fn end(&mut self, ending: EndReason) {
        if !ending.is_immediate() {
            self.monitor.follow_lease();
        }
        self.tell_steps(ending.for_steps());
        if self.monitor.ending().is_none() && self.phase != AttemptPhase::Prolog {
            // An order that comes after the script's own end does not change how the job ended.
            if self.phase == AttemptPhase::Over || !self.is_running() {
                return;
            }
            self.unwritten = notice::cancelled(self.job, ending);
            self.write_notice();
        }
        self.monitor.end(ending);
    }

    fn tell_steps(&mut self, ending: EndReason) {
        for step in &mut self.steps {
            self.monitor
                .displaced_by
                .into_iter()
                .for_each(|by| step.answer(SupervisorReply::Displaced(by)));
            step.answer(SupervisorReply::End(ending.into()));
        }
    }

    /// Writes the pending lines if it may. Returns whether it may: the script has begun, and the job
    /// is not frozen.
    fn write_notice(&mut self) -> bool {
        let may_write = self.monitor.processes.has_begun() && !self.monitor.is_frozen();
        let messages = self.monitor.messages.extract_if(.., |_| may_write);
        for text in messages.chain(self.unwritten.take_if(|_| may_write)) {
            notice::append(&self.job.owner, &self.job.stderr(), &text);
        }
        may_write
    }

    fn script_outcome(&mut self, out_of_memory: bool) -> Outcome {
        let ending = self.monitor.ending();
        let of_kind = |kind: outcome::Kind| Outcome { kind: kind.into(), ..Outcome::default() };
        let Some(script) = self.monitor.processes.tasks.first_mut() else {
            return of_kind(outcome::Kind::Ran);
        };
        let (exit_code, signal) = script.exit();
        let unstarted = |why| *StartFault::job(format!("{why} before its script could start")).0;
        match (script.progress(), ending) {
            (Some(ran), _) if ran.kind() == outcome::Kind::Ran => {
                Outcome { exit_code, signal, ..ran.clone() }
            }
            (Some(fault), _) => fault.clone(),
            (None, Some(EndReason::TimeLimit)) => unstarted("the job ran out of time"),
            (None, Some(_)) => of_kind(outcome::Kind::NotStarted),
            (None, None) if out_of_memory => unstarted("the job ran out of memory"),
            (None, None) => Outcome { signal, ..unstarted("the job was killed") },
        }
    }
}
