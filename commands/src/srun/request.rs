//! Turns the command line and variables of `srun` into its requests. Nothing here calls the
//! cluster.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::path::Path;

use bytes::Bytes;
use muster_client::console;
use muster_client::console::Exit;
use muster_proto::v1::{
    GpuRequest, JobSpec, Payload, Resources, StartStep, StepResources, StepSpec, TaskOptions,
    job_spec,
};
use muster_slurm::limits::SCRIPT_BYTES;
use muster_slurm::syntax::multi_prog::MultiProgFile;
use muster_slurm::units::JobId;
use muster_slurm::variables::MPI_LAUNCHERS;

use super::launch::StepLauncher;
use super::running_step::StepPolicy;
use super::variables::{log_level, of_distribution, of_options};
use super::{NAME, SrunSettings, routes, step_size, table};
use crate::host::terminal;
use crate::job;
use crate::job::{OptionOrigin, inherit};
use crate::options::ScannedWord;

/// The job in which the step runs: an existing job, or a new one.
pub enum JobChoice {
    Join(JobId),
    Allocate(Box<JobSpec>),
    /// `--test-only`: the job is only checked.
    Try(Box<JobSpec>),
}

pub struct SrunRequest {
    pub job_choice: JobChoice,
    pub clusters: Vec<String>,
    /// The step's request, which still lacks the job's id and the routes of its streams.
    pub launch: StepLauncher,
    pub routes: routes::StdioOptions,
    pub policy: StepPolicy,
    /// The count of tasks, if one was given.
    pub tasks: Option<u32>,
}

type EnvironmentPairs<'a> = &'a [(OsString, OsString)];

fn look_up(variables: EnvironmentPairs, name: &str) -> Option<OsString> {
    variables
        .iter()
        .find(|(known, value)| known == name && !value.is_empty())
        .map(|(_, value)| value.clone())
}

impl SrunRequest {
    pub fn new(args: &[OsString], variables: EnvironmentPairs, here: &Path) -> Result<Self, Exit> {
        let (mut settings, words, inherited) =
            parse_options(args.get(1..).unwrap_or_default(), variables)?;
        job::refuse_components(&words)?;
        let program = match words.first() {
            None if settings.test_only => Path::new(NAME),
            None => return Err(Exit::silent(1).and_named("fatal: No command given to execute.")),
            Some(word) => Path::new(word),
        };
        settings.fit_terminal();
        settings.job_id.take_if(|_| settings.test_only);
        settings.policy.within_job = settings.job_id.is_some();
        let own = settings.job.resources.clone();
        step_size::fill(&mut settings.job.resources, &inherited);
        let mut script = Bytes::new();
        if settings.tasks.multi_prog {
            script = programs(program.as_os_str(), &mut settings.job.resources)?;
        }
        let SrunSettings {
            job,
            inheritance,
            waiting,
            mut step,
            tasks,
            routes,
            policy,
            job_id,
            test_only,
        } = settings;
        let clusters = job.clusters.clone();
        let name = program.file_name().unwrap_or(program.as_os_str()).to_string_lossy();
        let is_named = job.name.is_some();
        // A step declines its job's GPUs by requesting 0.
        step.gpus = job.declines_gpus.then(GpuRequest::default);
        let distribution = of_distribution(job.distribution.as_deref(), &step);
        let mut spec = job.finish(&name, here, |warning| waiting.say(NAME, warning))?;
        let asked = spec.resources.clone().unwrap_or_default();
        let level = ("SRUN_DEBUG".into(), log_level(waiting).into());
        let launchers = MPI_LAUNCHERS.into_iter().filter(|_| job_id.is_none());
        // Of two variables with one name, the later stays.
        let offered = launchers.map(|(name, value)| (name.into(), value.into()));
        let offered = offered.chain(variables.iter().cloned()).chain([level]);
        let mut environment = inheritance.for_step(offered)?;
        let mut described = of_options(&spec, &step, &tasks, job_id.is_some());
        described.extend(distribution);
        described.extend(is_named.then(|| ("SLURM_JOB_NAME", Some(spec.name.clone()))));
        inherit::set_variables(&mut environment, described);
        let invocation = Some(job::invocation(&words, args)?);
        let tasks = TaskOptions {
            work_dir: spec.work_dir.clone(),
            append: spec.append(),
            sample_interval_s: spec.sample_interval_s,
            oom_kills_step: spec.oom_kills_step,
            ..tasks
        };
        let request = StartStep {
            job: 0,
            spec: Some(StepSpec {
                name: spec.name.clone(),
                resources: None,
                time_limit_minutes: job_id.and(spec.time_limit_minutes),
                tasks: Some(tasks),
            }),
            payload: Some(Payload { script, environment: Some(environment), invocation }),
            keep_all_limits: inheritance.limits.is_some(),
        };
        let (job_choice, candidates) = match job_id {
            Some(id) => {
                if !asked.constraint.is_empty() {
                    waiting.say(NAME, "warning: --constraint has no effect on a step in Muster");
                }
                (
                    JobChoice::Join(JobId(id)),
                    step_size::candidates(&own, step_size::step(&asked, &step), &inherited),
                )
            }
            None => {
                spec.command = job::path_bytes("the program's path", program.as_os_str())?;
                let candidate = fill_own_job(&mut spec, step)?;
                let job_choice = if test_only { JobChoice::Try } else { JobChoice::Allocate };
                (job_choice(spec.into()), vec![candidate])
            }
        };
        Ok(Self {
            job_choice,
            clusters,
            launch: StepLauncher { request, candidates, waiting },
            routes,
            policy,
            tasks: asked.tasks,
        })
    }
}

/// Gives the settings, the program with its arguments, and the counts that the enclosing job's
/// variables hold.
fn parse_options(
    words: &[OsString],
    variables: EnvironmentPairs,
) -> Result<(SrunSettings, Vec<OsString>, Resources), Exit> {
    let command = table::command();
    let named = command.scan(words).flatten().filter_map(|item| match item {
        ScannedWord::Option(option, value) if option.long == "jobid" => value.map(OsStr::to_owned),
        _ => None,
    });
    let enclosing =
        look_up(variables, "SLURM_JOB_ID").or_else(|| look_up(variables, "SLURM_JOBID"));
    let job = named.last().or(enclosing.clone());
    let in_step = look_up(variables, "SLURM_STEP_ID").is_some();
    let is_a_request = |name: &str| match name {
        // Inside a step, these variables describe that step and request nothing.
        "SLURM_CPU_BIND" | "SLURM_DISTRIBUTION" => !in_step,
        // Nodes set this variable for every job, so a new job does not take it from the enclosing
        // job's environment.
        "SLURM_OOM_KILL_STEP" => job.is_some() || look_up(variables, "SLURM_TASK_PID").is_none(),
        _ => job.is_none() || !table::UNREAD_WITHIN_JOB.contains(&name),
    };
    let mut settings = SrunSettings::default();
    settings.job.origin = OptionOrigin::Variable;
    command.apply_variables(&mut settings, |name| {
        variables
            .iter()
            .find(|(known, _)| known == name && is_a_request(name))
            .map(|(_, value)| value.clone())
    })?;
    settings.job.origin = OptionOrigin::CommandLine;
    let operands = command.apply_words(&mut settings, words)?;
    let inherited =
        step_size::inherited(|name| look_up(variables, name).filter(|_| job == enclosing));
    Ok((settings, operands, inherited))
}

impl SrunSettings {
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

/// Makes `spec` a job for one step, and gives the resources of that step, which uses the whole job.
fn fill_own_job(spec: &mut JobSpec, mut step: StepResources) -> Result<StepResources, Exit> {
    if step.relative > 0 {
        return Err(Exit::silent(1)
            .and_named("fatal: --relative option invalid for job allocation request"));
    }
    spec.set_kind(job_spec::Kind::Attended);
    let resources = spec.resources.get_or_insert_default();
    step.gpus = resources.gpus.clone().or(step.gpus);
    step.cpus_per_task = resources.cpus_per_task;
    if step.overcommit {
        step.tasks = resources.tasks.take();
        step.tasks_per_node = resources.tasks_per_node.take();
    }
    Ok(step)
}
