//! Supervises a node's part of a step, from the start of its tasks until a client has taken their
//! last output.

mod binding;
mod clients;
mod first_failure;
mod labeller;
mod local_step;
mod pmi_values;
mod pmix;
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

use self::clients::StepClients;
use self::first_failure::FirstFailure;
use self::local_step::LocalStep;
use self::pmix::{PmixFolder, PmixHandover};
use self::streams::TaskStreams;
use self::task::SharedTaskState;
use super::container::{ContainerEntry, UnitContainer};
use super::fault::{OrFault, StartFault};
use super::hooks::task::TaskEpilog;
use super::job::LaunchedJob;
use super::monitor::{UnitMonitor, merge_outcomes};
use super::process::start::umask_of;
use super::process::tree::ProcessTree;
use super::protocol::ending::EndReason;
use super::protocol::orders::UnitAssignment;
use super::protocol::socket::{
    JobSurroundings, ReplyEnvelope, RequestEnvelope, SupervisorConnection, SupervisorListener,
    SupervisorReply, SupervisorRequest,
};
use super::sys::PollSet;
use super::{error_line, namespace, notice, sys, x11};
use crate::cgroup::{Cgroup, CgroupTree, MemoryLimit};
use crate::machine;
use crate::spool::UnitFolder;

/// How long a stopped step waits for a client to take its last output. It waits only
/// `ARRIVAL_LIMIT` if no client is connected.
pub const DELIVERY_LIMIT: Duration = Duration::from_secs(10);
const ARRIVAL_LIMIT: Duration = Duration::from_secs(1);
/// How often a step without a client checks whether its node has an agent.
const AGENT_CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// A step with a terminal waits this many times `InactiveLimit`, because a person has to come back
/// to it.
const TERMINAL_PATIENCE: u32 = 10;

pub fn run(
    folder: &UnitFolder,
    job: &LaunchedJob,
    id: StepId,
    assignment: UnitAssignment,
    control: &File,
    listener: SupervisorListener,
) -> Result<Outcome, StartFault> {
    let UnitAssignment { mut launch, gpu_filter, .. } = assignment;
    let incomplete = || StartFault::job("the launch order is incomplete");
    let (view, mut payload) =
        launch.step.take().zip(launch.payload.take()).ok_or_else(incomplete)?;
    let mut monitor = UnitMonitor::new(job, folder, control, None)?;
    let (job_connection, tree, surroundings) = join(folder, job, &mut monitor)?;
    let local_step = LocalStep::new(job, id, view, &launch, tree)?;
    let entered = surroundings.namespace.iter().try_for_each(namespace::join);
    entered.or_fault(StartFault::job, "cannot enter the job's namespace")?;
    let cookie_file =
        x11::give_display(&mut payload, &surroundings.displays, local_step.options.x11_forwarder);
    let cgroup = Cgroup::for_step(
        &local_step.job_cgroups,
        id,
        &local_step.share,
        &job.site,
        gpu_filter.as_ref(),
    );
    monitor.confine(cgroup.or_fault(StartFault::job, "cannot make the step's cgroup")?)?;
    monitor.limit_time(local_step.time_limit);
    let epilog = TaskEpilog::prepare(job, &payload, &local_step.options.task_epilog);
    let mut pmix_folder = local_step.options.pmix.then(PmixFolder::name).transpose()?;
    let (mut container, mut entry) =
        UnitContainer::prepare(job, folder, &local_step.options.container)?.unzip();
    entry.iter_mut().zip(cookie_file).for_each(|(entry, file)| entry.mount(file.as_ref(), &["ro"]));
    let streams = start(&local_step, payload, pmix_folder.as_ref(), entry, &mut monitor.processes);
    let streams = streams.inspect_err(|_| {
        monitor.finish(None::<fn(&mut ProcessTree)>);
        pmix_folder.take().into_iter().for_each(|folder| folder.remove(job));
        container.take().into_iter().for_each(|container| container.remove(job));
    })?;
    monitor.begin();
    let task = |(&rank, pid)| Task { rank, pid };
    let pids = monitor.processes.tasks.iter().map(|it| it.process.pid.as_raw() as u32);
    let opened = Opened { tasks: local_step.ranks.iter().zip(pids).map(task).collect() };
    let patience = if local_step.options.terminal { TERMINAL_PATIENCE } else { 1 };
    let inactive_limit = Duration::from_secs(launch.inactive_limit_s.into()) * patience;
    let step = StepSupervisor {
        clients: StepClients::new(opened, local_step.options.terminal),
        ends: vec![None; local_step.ranks.len()],
        inactive_limit: Some(inactive_limit).filter(|limit| !limit.is_zero()),
        folder,
        agent_missed_at: None,
        job_connection: Some(job_connection),
        fault: None,
        first_failure: FirstFailure::default(),
        finished_at: None,
        stopped_at: None,
        epilog,
        pmix_folder,
        container,
        local_step,
        monitor,
        listener,
        streams,
    };
    Ok(step.run())
}

/// Waits for the job's supervisor to have run the Prolog and made the job's cgroup.
fn join(
    folder: &UnitFolder,
    job: &LaunchedJob,
    monitor: &mut UnitMonitor,
) -> Result<(SupervisorConnection, CgroupTree, JobSurroundings), StartFault> {
    let over = || {
        let detail = format!("the job is not running on {}", job.share.node);
        StartFault(Box::new(Outcome {
            kind: outcome::Kind::NotStarted.into(),
            detail,
            ..Outcome::default()
        }))
    };
    let doing = "cannot call the job's supervisor";
    let stream = UnitFolder(folder.0.with_file_name(job.attempt.to_string())).call();
    let stream = stream.or_fault(StartFault::job, doing)?.ok_or_else(over)?;
    let mut connection = SupervisorConnection::new(stream).or_fault(StartFault::job, doing)?;
    connection.send(&RequestEnvelope { ask: Some(SupervisorRequest::Join(())) });
    // The deadline is dropped once the job's supervisor has replied `Wait`.
    let mut deadline = Some(Instant::now() + job.unkillable_after);
    let mut surroundings = JobSurroundings::default();
    while deadline.is_none_or(|at| Instant::now() < at) {
        match connection.next() {
            Some(ReplyEnvelope { answer: Some(SupervisorReply::Joined(tree)) }) => {
                return Ok((connection, tree, surroundings));
            }
            Some(ReplyEnvelope { answer: Some(SupervisorReply::Surroundings(given)) }) => {
                surroundings = given;
            }
            Some(ReplyEnvelope { answer: Some(SupervisorReply::Wait(())) }) => deadline = None,
            None if !connection.is_closed() => {
                let mut wait = PollSet::default();
                wait.until(deadline);
                connection.register(&mut wait);
                if deadline.is_none() {
                    monitor.register(&mut wait);
                }
                wait.finish();
                connection.fill();
                if deadline.is_none() && !monitor.handle_events().is_empty() {
                    return Err(over());
                }
            }
            Some(_) | None => return Err(over()),
        }
    }
    Err(StartFault::job("the job's supervisor does not answer"))
}

/// Takes the payload, so that it is freed once the tasks have it.
fn start(
    local_step: &LocalStep,
    payload: Payload,
    pmix_folder: Option<&PmixFolder>,
    mut container: Option<ContainerEntry>,
    processes: &mut ProcessTree,
) -> Result<TaskStreams, StartFault> {
    let doing = "cannot connect a task's input and output";
    processes.open_session(local_step.job)?;
    let mut streams = TaskStreams::default();
    let labellers = local_step.options.label.then(|| streams.labeller_socket()).transpose();
    let mut shared =
        SharedTaskState::new(local_step, &payload, labellers.or_fault(StartFault::job, doing)?)?;
    if let Some(folder) = pmix_folder {
        let socket = streams.pmix_socket(local_step.ranks[0]).or_fault(StartFault::job, doing)?;
        shared.pmix = Some(PmixHandover::start(local_step, processes, folder, socket)?);
        container.iter_mut().for_each(|container| container.mount(folder.path(), &[]));
    }
    container.iter_mut().for_each(|it| it.shows_progress = local_step.outline.node_index == 0);
    shared.container = container;
    for index in 0..local_step.ranks.len() {
        let ends = streams.connect(local_step, index).or_fault(StartFault::job, doing)?;
        let keep = [ends.descriptors(), shared.descriptors()].concat();
        processes
            .start(local_step.job, &keep, |setup| task::run(setup, &mut shared, index, &ends))?;
    }
    Ok(streams)
}

struct StepSupervisor<'a> {
    local_step: LocalStep<'a>,
    monitor: UnitMonitor<'a>,
    listener: SupervisorListener,
    /// The connection to the job's supervisor, until that supervisor closes it.
    job_connection: Option<SupervisorConnection>,
    streams: TaskStreams,
    clients: StepClients,
    epilog: Option<TaskEpilog>,
    pmix_folder: Option<PmixFolder>,
    container: Option<UnitContainer>,
    /// How each task ended, by its index on this node.
    ends: Vec<Option<TaskEnd>>,
    /// The fault of the first task that could not be set up.
    fault: Option<Outcome>,
    first_failure: FirstFailure,
    inactive_limit: Option<Duration>,
    folder: &'a UnitFolder,
    /// When the node was last seen without an agent. No client can reach the step then, so that
    /// time does not count as inactivity.
    agent_missed_at: Option<Instant>,
    /// When the last process was gone. `stopped_at` is when the step was first told to end.
    finished_at: Option<Instant>,
    stopped_at: Option<Instant>,
}

impl StepSupervisor<'_> {
    fn run(mut self) -> Outcome {
        // An `End` may have been read together with the job's first reply.
        self.read_job_replies();
        while !self.monitor.must_kill() && self.fault.is_none() && !self.have_tasks_ended() {
            self.poll_once();
        }
        let mut outcome = self.finish();
        self.clients.send_output();
        while !self.clients.is_delivered() && self.leave_at().is_none_or(|at| Instant::now() < at) {
            self.poll_once();
        }
        self.clients.close();
        if let Some(container) = self.container {
            outcome.container = container.image();
            container.remove(self.local_step.job);
        }
        outcome
    }

    fn have_tasks_ended(&mut self) -> bool {
        self.ends.iter().all(Option::is_some) && self.streams.finish_labellers()
    }

    fn poll_once(&mut self) {
        let mut wait = PollSet::default();
        wait.until(self.abandoned_at().map(|at| at.min(Instant::now() + AGENT_CHECK_INTERVAL)));
        wait.until(self.leave_at());
        self.monitor.register(&mut wait);
        self.listener.register(&mut wait);
        self.job_connection.iter().for_each(|connection| connection.register(&mut wait));
        self.streams.register(&mut wait, &self.clients);
        self.clients.register(&mut wait);
        self.container.iter().for_each(|container| container.register(&mut wait));
        let ready = wait.finish();

        let endings = self.monitor.handle_events();
        // The job's reason to end is applied first, because it is more informative than the step's
        // own.
        self.read_job_replies();
        endings.into_iter().for_each(|ending| self.end(ending));
        self.listener
            .calls()
            .into_iter()
            .for_each(|(ask, connection)| self.answer(ask, connection));
        self.clients.receive();
        if self.abandoned_at().is_some() && !self.folder.has_agent() {
            self.agent_missed_at = Some(Instant::now());
        }
        if self.abandoned_at().is_some_and(|at| at <= Instant::now()) {
            self.end(EndReason::Abandoned);
        }
        while let Some(kind) = self.clients.take_urgent() {
            self.handle_urgent(kind);
        }
        self.streams.pass(&ready, &mut self.clients);
        self.container
            .iter_mut()
            .for_each(|container| container.follow(&mut self.monitor.processes));
        // `srun` may release its job once it has heard of the last task's end.
        let is_saving = self.container.as_ref().is_some_and(UnitContainer::is_saving);
        let now = machine::now();
        for index in (0..self.ends.len()).filter(|_| !is_saving) {
            if self.monitor.processes.tasks[index].status.is_some() && self.ends[index].is_none() {
                self.report_end(index, false);
                let task = &self.monitor.processes.tasks[index];
                self.ends[index].iter().for_each(|end| self.first_failure.note(end, task, now));
            }
        }
        self.clients.send_output();
    }

    fn abandoned_at(&self) -> Option<Instant> {
        let limit = self.inactive_limit.filter(|_| self.stopped_at.is_none())?;
        let since = self.clients.unattached_since()?.max(self.monitor.running_since()?);
        Some(self.agent_missed_at.map_or(since, |missed| missed.max(since)) + limit)
    }

    /// When a step that was stopped gives up on delivering its output.
    fn leave_at(&self) -> Option<Instant> {
        let since = self.finished_at?.max(self.stopped_at?);
        let unattached = self.clients.unattached_since().map(|at| at + ARRIVAL_LIMIT);
        unattached.into_iter().chain([since + DELIVERY_LIMIT]).min()
    }

    fn read_job_replies(&mut self) {
        let Some(mut connection) = self.job_connection.take() else { return };
        connection.fill();
        while let Some(ReplyEnvelope { answer }) = connection.next() {
            match answer {
                Some(SupervisorReply::Displaced(by)) => self.monitor.displaced_by = Some(by),
                Some(SupervisorReply::End(ending)) => {
                    self.end(ending.try_into().unwrap_or_default())
                }
                _ => {}
            }
        }
        match connection.is_closed() {
            true => self.end(EndReason::Superseded),
            false => self.job_connection = Some(connection),
        }
    }

    fn end(&mut self, ending: EndReason) {
        let is_first = self.stopped_at.is_none();
        self.stopped_at.get_or_insert_with(Instant::now);
        if self.finished_at.is_some() {
            return;
        }
        if !ending.is_immediate() {
            self.monitor.follow_lease();
        }
        if is_first
            && self.local_step.outline.node_index == 0
            && let Some(text) = notice::cancelled(self.local_step.job, ending)
        {
            self.announce(&text);
        }
        self.monitor.end(ending);
    }

    /// Adds a line to the standard error of the node's first task.
    fn announce(&mut self, text: &str) {
        if self.monitor.is_frozen() {
            return;
        }
        let local_step = &self.local_step;
        let line = error_line::line(text);
        let chunk = |line: String| Chunk { rank: local_step.ranks[0], data: line.into() };
        match local_step.file(&local_step.options.stderr, 0) {
            Some(path) => notice::append(&local_step.job.owner, &path, text),
            None if local_step.options.terminal => {
                self.clients.push(Kind::Stdout(chunk(line.replace('\n', "\r\n"))));
            }
            None => self.clients.push(Kind::Stderr(chunk(line))),
        }
    }

    fn answer(&mut self, ask: SupervisorRequest, mut connection: SupervisorConnection) {
        let job = self.local_step.job;
        match ask {
            SupervisorRequest::Frame(frame) => {
                let open = frame.open.unwrap_or_default();
                if !open.target.as_ref().is_some_and(|target| job.admits(target.uid)) {
                    connection.answer(SupervisorReply::access_denied());
                } else if self.clients.admit(&open, connection) {
                    self.streams.prompt_redraw();
                }
            }
            SupervisorRequest::Measure(uid) if !job.admits(uid) => {
                connection.answer(SupervisorReply::access_denied())
            }
            SupervisorRequest::Measure(_) if self.finished_at.is_none() => {
                let mut live = self.monitor.processes.live_usage();
                self.local_step.adapt_usage(&mut live.usage);
                connection.answer(SupervisorReply::Usage(live));
            }
            _ => connection
                .answer(SupervisorReply::refused(Code::FailedPrecondition, "its tasks have ended")),
        }
    }

    fn handle_urgent(&mut self, kind: Kind) {
        match kind {
            Kind::Signal(number) if self.finished_at.is_none() => {
                self.monitor.processes.signal_all(sys::signal_numbered(number).as_slice());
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
        self.streams.drain(index, &mut self.clients);
        let unsaved = self.container.as_mut().and_then(UnitContainer::take_save_failure);
        unsaved.iter().for_each(|text| self.announce(text));
        let processes = &mut self.monitor.processes;
        let (exit_code, signal) = match processes.tasks[index].exit() {
            (0, 0) if unsaved.is_some() => (1, 0),
            exit => exit,
        };
        let has_failed = (exit_code, signal) != (0, 0);
        // If the OOM killer took only a task's child, the last task to end reports that to `srun`.
        let is_last_chance = self.ends.iter().flatten().filter(|end| !end.out_of_memory).count()
            == self.ends.len() - 1;
        let mut end = TaskEnd {
            rank: self.local_step.ranks[index],
            exit_code,
            signal,
            core_dumped: processes.tasks[index].status.is_some_and(|it| it.core_dumped()),
            out_of_memory: (has_failed || is_last_chance)
                && (is_out_of_memory || processes.oom_kills() > 0),
            failure: String::new(),
        };
        if let Some(fault) =
            processes.tasks[index].progress().filter(|progress| !progress.detail.is_empty())
        {
            end.exit_code = fault.exit_code.max(1);
            end.signal = 0;
            end.failure = fault.detail.clone();
            if fault.kind() != outcome::Kind::Ran {
                self.fault.get_or_insert(Outcome { exit_code: end.exit_code, ..fault.clone() });
            }
        }
        self.clients.push(Kind::Ended(end.clone()));
        self.ends[index] = Some(end);
    }

    fn finish(&mut self) -> Outcome {
        let local_step = &self.local_step;
        let (mut finished, oom_kills) = self.monitor.finish(self.epilog.take().map(|epilog| {
            move |processes: &mut ProcessTree| {
                processes.run_task_epilogs(local_step.job, |setup, index, pid| {
                    epilog.run(setup, local_step.work_dir(), |given, payload| {
                        variables::compose(local_step, index, pid, given, umask_of(payload), None)
                    })
                })
            }
        }));
        self.pmix_folder.take().into_iter().for_each(|folder| folder.remove(local_step.job));
        self.container
            .iter_mut()
            .for_each(|container| container.follow(&mut self.monitor.processes));
        self.local_step.adapt_usage(&mut finished.usage);
        self.finished_at = Some(Instant::now());
        (0..self.ends.len()).for_each(|index| self.streams.drain(index, &mut self.clients));
        if oom_kills > 0 {
            let killed_all = self.local_step.job.oom_kills_step();
            self.first_failure.note_oom_kill(finished.usage, killed_all, machine::now());
            let LaunchedJob { site, share, .. } = self.local_step.job;
            let limit = MemoryLimit::of_share(site, self.local_step.share.memory_mib)
                .or_else(|| MemoryLimit::of_job(site, share.memory_mib))
                .map_or(0, MemoryLimit::ram_mib);
            self.announce(&notice::out_of_memory(self.local_step.job, oom_kills, limit));
        }
        // In a batch job, the script's supervisor writes the closing line instead.
        if self.local_step.outline.node_index == 0
            && self.local_step.job.spec.kind() != job_spec::Kind::Batch
            && self.monitor.ending() == Some(EndReason::Preempted)
            && let Some(text) = notice::closing_line(self.local_step.job, &self.monitor)
        {
            self.announce(&text);
        }
        (0..self.ends.len()).for_each(|index| self.report_end(index, oom_kills > 0));
        self.streams = TaskStreams::default();
        if self.fault.is_some() {
            // The step stops waiting for clients, because its other nodes wait in vain until the
            // controllers hear of the fault.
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
        self.clients.finish(Finished { tasks });
        finished.first_failure = self.first_failure.take();
        merge_outcomes(finished, self.fault.take().unwrap_or(ran))
    }
}
