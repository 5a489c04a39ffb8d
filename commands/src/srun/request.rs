//! Turns the command line and variables of `srun` into its requests. Nothing here calls the
//! cluster.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use muster_client::console;
use muster_client::console::Exit;
use muster_proto::v1::cpu_bind::Kind as BindKind;
use muster_proto::v1::{
    GpuRequest, Hint, JobSpec, Payload, Resources, StartStep, StepResources, StepSpec, TaskOptions,
    gpu_request, job_spec,
};
use muster_slurm::limits::SCRIPT_BYTES;
use muster_slurm::syntax::multi_prog::MultiProgFile;
use muster_slurm::units::JobId;
use muster_slurm::variables::{gpu_bind, mpi_launchers};

use super::components::{EnvironmentPairs, ParsedComponent, look_up};
use super::running_step::StepPolicy;
use super::variables::{log_level, of_distribution, of_options};
use super::{NAME, SrunSettings, components, routes, step_size};
use crate::allocation::WaitOptions;
use crate::host::terminal;
use crate::job;
use crate::job::inherit;
use crate::x11::X11Nodes;

/// The job in which the step runs: an existing job, or a new one with these components.
pub enum JobChoice {
    Join(JobId),
    Allocate(Vec<JobSpec>),
    /// `--test-only`: the job is only checked.
    Try(Vec<JobSpec>),
}

pub struct SrunRequest {
    pub job_choice: JobChoice,
    pub clusters: Vec<String>,
    /// There is at least one.
    pub components: Vec<StepComponent>,
    pub waiting: WaitOptions,
    pub routes: routes::StdioOptions,
    pub policy: StepPolicy,
    pub x11: Option<X11Nodes>,
}

pub struct StepComponent {
    /// The offset of its job within a heterogeneous job.
    pub group: u32,
    /// The request, which still lacks the job's id, its resources and the routes of its streams.
    pub request: StartStep,
    /// The resources to ask for. Each is tried only if those before it could never fit the job.
    pub candidates: Vec<StepResources>,
    /// The count of tasks, if one was given.
    pub tasks: Option<u32>,
    /// `--bcast`, with an empty path if it named none.
    pub broadcast: Option<PathBuf>,
}

impl SrunRequest {
    pub fn new(args: &[OsString], variables: &EnvironmentPairs, here: &Path) -> Result<Self, Exit> {
        let mut parsed = components::parse(args.get(1..).unwrap_or_default(), variables)?;
        for ParsedComponent { settings, .. } in &mut parsed {
            settings.fit_terminal();
            settings.job_id.take_if(|_| settings.test_only);
        }
        // An option for the whole step holds from the component where it stands to the last.
        let last = &parsed[parsed.len() - 1].settings;
        let SrunSettings { waiting, job_id, test_only, .. } = *last;
        let policy = StepPolicy { within_job: job_id.is_some(), ..last.policy };
        let routes = if parsed[0].settings.tasks.terminal { &parsed[0].settings } else { last };
        let (routes, clusters) = (routes.routes.clone(), last.job.clusters.clone());
        let x11 = parsed.iter().find_map(|it| it.settings.x11).filter(|_| !test_only);
        let built = parsed.into_iter().map(|component| component.into_requests(args, here));
        let (components, specs) = built.collect::<Result<(Vec<_>, Vec<_>), _>>()?;
        let job_choice = match job_id {
            Some(id) => JobChoice::Join(JobId(id)),
            None if test_only => JobChoice::Try(specs),
            None => JobChoice::Allocate(specs),
        };
        Ok(Self { job_choice, clusters, components, waiting, routes, policy, x11 })
    }
}

impl ParsedComponent {
    /// The requests for the step, and for a job that would hold it.
    fn into_requests(
        self,
        args: &[OsString],
        here: &Path,
    ) -> Result<(StepComponent, JobSpec), Exit> {
        let Self { mut settings, command, group, variables, inherits_counts } = self;
        let program = match command.first() {
            None if settings.test_only => Path::new(NAME),
            None => return Err(Exit::silent(1).and_named("fatal: No command given to execute.")),
            Some(word) => Path::new(word),
        };
        let inherited =
            step_size::inherited(|name| look_up(&variables, name).filter(|_| inherits_counts));
        let own = settings.settle_counts(&inherited)?;
        let mut script = Bytes::new();
        if settings.tasks.multi_prog {
            script = programs(program.as_os_str(), &mut settings.job.resources)?;
        }
        let implied_bind = settings.implied_bind().map(i32::from);
        let SrunSettings {
            mut job, inheritance, waiting, mut step, tasks, job_id, broadcast, ..
        } = settings;
        let name = program.file_name().unwrap_or(program.as_os_str()).to_string_lossy();
        let is_named = job.name.is_some();
        // A step declines its job's GPUs by requesting 0.
        step.gpus = job.declines_gpus.then(GpuRequest::default);
        job.is_step = job_id.is_some();
        job.layout.is_for_srun = true;
        let mut spec = job.finish(&name, here, |warning| waiting.say(NAME, warning))?;
        let asked = spec.resources.clone().unwrap_or_default();
        let level = ("SRUN_DEBUG".into(), log_level(waiting).into());
        let launchers = mpi_launchers(false, |name| {
            look_up(&variables, name).map(|it| it.into_encoded_bytes())
        });
        let launchers = launchers.into_iter().filter(|_| job_id.is_none());
        let offered = launchers.map(|(name, value)| (name.into(), value.into()));
        let mut environment = inheritance.for_step(offered.chain(variables).chain([level]))?;
        let mut described = of_options(&spec, &tasks, job_id.is_some());
        described.extend(of_distribution(&asked.distribution));
        described.extend(is_named.then(|| ("SLURM_JOB_NAME", Some(spec.name.clone()))));
        inherit::set_variables(&mut environment, described);
        let invocation = Some(job::invocation(&command, args)?);
        let tasks = TaskOptions {
            work_dir: spec.work_dir.clone(),
            append: spec.append(),
            sample_interval_s: spec.sample_interval_s,
            oom_kills_step: spec.oom_kills_step,
            implied_bind,
            distribution: asked.distribution.clone(),
            gpu_bind: gpu_bind(&spec).unwrap_or_default(),
            mem_bind: spec.mem_bind.clone(),
            container: spec.container.clone(),
            tasks_per_socket: asked.tasks_per_socket,
            ..tasks
        };
        let request = StartStep {
            spec: Some(StepSpec {
                name: spec.name.clone(),
                time_limit_minutes: job_id.and(spec.time_limit_minutes),
                tasks: Some(tasks),
                no_kill: spec.no_kill,
                ..StepSpec::default()
            }),
            payload: Some(Payload { script, environment: Some(environment), invocation }),
            keep_all_limits: inheritance.limits.is_some(),
            ..StartStep::default()
        };
        let is_exact = step.exact;
        let step = step_size::step(&asked, &step);
        let candidates = if job_id.is_some() {
            if !asked.constraint.is_empty() {
                waiting.say(NAME, "warning: --constraint has no effect on a step in Muster");
            }
            step_size::candidates(&own, step, &inherited)
        } else {
            spec.command = job::path_bytes("the program's path", program.as_os_str())?;
            spec.set_kind(job_spec::Kind::Attended);
            vec![step_size::in_own_job(StepResources { exact: is_exact, ..step })?]
        };
        Ok((StepComponent { group, request, candidates, tasks: asked.tasks, broadcast }, spec))
    }
}

impl SrunSettings {
    /// Fills in the counts that the options leave open, and returns the resources as they were before.
    fn settle_counts(&mut self, inherited: &Resources) -> Result<Resources, Exit> {
        let waiting = self.waiting;
        self.job.settle_cpus_per_task()?;
        self.job.settle_hint(|warning| waiting.say(NAME, warning))?;
        if self.is_interactive {
            let asked = &mut self.job.resources;
            (asked.min_nodes, asked.max_nodes, asked.tasks) = (Some(1), Some(1), Some(1));
        }
        if self.step.is_launcher {
            self.job.resources.distribution.clear();
        } else {
            self.job.settle_task_nodes()?;
        }
        self.job.settle_gpus()?;
        let asked = &mut self.job.resources;
        // The step of a shell or of a launcher's daemons has all the job's CPUs on its nodes.
        if !self.is_interactive && !self.step.is_launcher && asked.cpus_per_gpu.is_none() {
            asked.cpus_per_task = asked.cpus_per_task.or(inherited.cpus_per_task);
        }
        let own = asked.clone();
        step_size::fill(asked, inherited);
        if asked.gpus.as_ref().is_some_and(|gpus| gpus.per() == gpu_request::Per::Task) {
            // As in Slurm, each of the nodes then runs one task.
            asked.tasks =
                asked.tasks.or(asked.min_nodes.filter(|_| asked.tasks_per_node.is_none()));
        }
        Ok(own)
    }

    /// The binding that Slurm derives from the options for cores and sockets.
    fn implied_bind(&self) -> Option<BindKind> {
        let asked = &self.job.resources;
        let by_level = [BindKind::Sockets, BindKind::Cores, BindKind::Threads];
        match (asked.hint(), self.job.layout.extra_node_levels) {
            (Hint::ComputeBound | Hint::MemoryBound, _) => Some(BindKind::Cores),
            (Hint::Multithread | Hint::Nomultithread, _) => Some(BindKind::Threads),
            (Hint::None, levels @ 1..) => by_level.get(levels - 1).copied(),
            _ if asked.threads_per_core.is_some() || asked.tasks_per_core > Some(1) => {
                Some(BindKind::Threads)
            }
            _ if asked.tasks_per_core.is_some() => Some(BindKind::Cores),
            _ => asked.tasks_per_socket.and(Some(BindKind::Sockets)),
        }
    }

    /// Applies `--pty`. The terminal replaces the routes of the streams, and the step overlaps
    /// others so that `srun` works inside it.
    fn fit_terminal(&mut self) {
        if !self.tasks.terminal {
            return;
        }
        self.tasks.terminal_size = terminal::size();
        if self.tasks.terminal_size.is_some() {
            self.routes = routes::StdioOptions::default();
            self.tasks.label = false;
            self.step.overlap = true;
        } else {
            self.tasks.terminal = false;
            console::notice(NAME, "error: Not using a pseudo-terminal, disregarding --pty option");
        }
    }
}

/// Reads the file of `--multi-prog`, which gives the count of tasks if nothing else does.
fn programs(path: &OsStr, resources: &mut Resources) -> Result<Bytes, Exit> {
    let text =
        File::open(path).and_then(|file| job::read_file(file, SCRIPT_BYTES)).map_err(|error| {
            Exit::error(format_args!("Could not open multi_prog config file {}", path.display()))
                .and_advice(error)
        })?;
    let programs = MultiProgFile::parse(&text).map_err(Exit::error)?;
    let by_nodes = resources
        .tasks_per_node
        .zip(resources.min_nodes)
        .map(|(each, nodes)| each.saturating_mul(nodes));
    let least = programs.tasks().max(resources.min_nodes.unwrap_or(1));
    programs
        .check(*resources.tasks.get_or_insert(by_nodes.unwrap_or(least)))
        .map_err(Exit::error)?;
    Ok(text.into())
}
