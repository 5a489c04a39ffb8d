//! From the command line to all that `srun` will ask for. Nothing here talks to the cluster.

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
use muster_slurm::syntax::multi_prog::Programs;
use muster_slurm::units::JobId;
use muster_slurm::variables::MPI_LAUNCHERS;

use super::launch::Launch;
use super::session::Policy;
use super::variables::{log_level, of_distribution, of_options};
use super::{NAME, Settings, routes, shape, table};
use crate::attach::terminal_size;
use crate::job::{self, Source, inherit};
use crate::options::Item;

pub enum Home {
    Join(JobId),
    Allocate(Box<JobSpec>),
    /// `--test-only`.
    Try(Box<JobSpec>),
}

pub struct Plan {
    pub home: Home,
    pub clusters: Vec<String>,
    /// Its request lacks the job and the routes.
    pub launch: Launch,
    pub routes: routes::Asked,
    pub policy: Policy,
    /// The count of tasks, if it was named.
    pub tasks: Option<u32>,
}

type Variables<'a> = &'a [(OsString, OsString)];

fn look_up(variables: Variables, name: &str) -> Option<OsString> {
    variables
        .iter()
        .find(|(known, value)| known == name && !value.is_empty())
        .map(|(_, value)| value.clone())
}

impl Plan {
    pub fn new(args: &[OsString], variables: Variables, here: &Path) -> Result<Self, Exit> {
        let (mut settings, words, inherited) =
            settle(args.get(1..).unwrap_or_default(), variables)?;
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
        shape::fill(&mut settings.job.resources, &inherited);
        let mut script = Bytes::new();
        if settings.tasks.multi_prog {
            script = programs(program.as_os_str(), &mut settings.job.resources)?;
        }
        let Settings {
            job,
            inheritance,
            manner,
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
        // A request for 0 is how a step says that it shares none of its job's.
        step.gpus = job.declines_gpus.then(GpuRequest::default);
        let distribution = of_distribution(job.distribution.as_deref(), &step);
        let mut spec = job.finish(&name, here, |warning| manner.say(NAME, warning))?;
        let asked = spec.resources.clone().unwrap_or_default();
        let level = ("SRUN_DEBUG".into(), log_level(manner).into());
        let launchers = MPI_LAUNCHERS.into_iter().filter(|_| job_id.is_none());
        // Of two variables with one name, the later stays.
        let offered = launchers.map(|(name, value)| (name.into(), value.into()));
        let offered = offered.chain(variables.iter().cloned()).chain([level]);
        let mut environment = inheritance.for_step(offered)?;
        let mut described = of_options(&spec, &step, &tasks, job_id.is_some());
        described.extend(distribution);
        described.extend(is_named.then(|| ("SLURM_JOB_NAME", Some(spec.name.clone()))));
        inherit::amend(&mut environment, described);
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
        let (home, wishes) = match job_id {
            Some(id) => {
                if !asked.constraint.is_empty() {
                    manner.say(NAME, "warning: --constraint has no effect on a step in Muster");
                }
                (Home::Join(JobId(id)), shape::wishes(&own, shape::step(&asked, &step), &inherited))
            }
            None => {
                spec.command = job::path_bytes("the program's path", program.as_os_str())?;
                let wish = fill_own_job(&mut spec, step)?;
                let home = if test_only { Home::Try } else { Home::Allocate };
                (home(spec.into()), vec![wish])
            }
        };
        Ok(Self {
            home,
            clusters,
            launch: Launch { request, wishes, manner },
            routes,
            policy,
            tasks: asked.tasks,
        })
    }
}

/// Gives the settings, the command, and the counts that the variables hold for this job.
fn settle(
    words: &[OsString],
    variables: Variables,
) -> Result<(Settings, Vec<OsString>, Resources), Exit> {
    let command = table::command();
    let named = command.scan(words).flatten().filter_map(|item| match item {
        Item::Option(option, value) if option.long == "jobid" => value.map(OsStr::to_owned),
        _ => None,
    });
    let enclosing =
        look_up(variables, "SLURM_JOB_ID").or_else(|| look_up(variables, "SLURM_JOBID"));
    let job = named.last().or(enclosing.clone());
    let in_step = look_up(variables, "SLURM_STEP_ID").is_some();
    let is_a_request = |name: &str| match name {
        // A step's tasks have these to describe it.
        "SLURM_CPU_BIND" | "SLURM_DISTRIBUTION" => !in_step,
        // Nodes set this for every job, so in a job's environment it is no request for a new one.
        "SLURM_OOM_KILL_STEP" => job.is_some() || look_up(variables, "SLURM_TASK_PID").is_none(),
        _ => job.is_none() || !table::OF_THE_JOB.contains(&name),
    };
    let mut settings = Settings::default();
    settings.job.source = Source::Variable;
    command.apply_variables(&mut settings, |name| {
        variables
            .iter()
            .find(|(known, _)| known == name && is_a_request(name))
            .map(|(_, value)| value.clone())
    })?;
    settings.job.source = Source::CommandLine;
    let operands = command.apply_words(&mut settings, words)?;
    let inherited = shape::inherited(|name| look_up(variables, name).filter(|_| job == enclosing));
    Ok((settings, operands, inherited))
}

impl Settings {
    /// A terminal takes the place of the routes. Its step overlaps, so that `srun` works inside it.
    fn fit_terminal(&mut self) {
        if !self.tasks.terminal {
            return;
        }
        self.tasks.terminal_size = terminal_size();
        if self.tasks.terminal_size.is_some() {
            (self.routes, self.tasks.label, self.step.overlap) =
                (routes::Asked::default(), false, true);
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
    let programs = Programs::parse(&text).map_err(Exit::error)?;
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

/// Makes `spec` a job for one step, and gives that step, which has all of it.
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
        (step.tasks, step.tasks_per_node) =
            (resources.tasks.take(), resources.tasks_per_node.take());
    }
    Ok(step)
}
