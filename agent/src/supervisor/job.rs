//! The job that a supervisor is to run, and the reasons why it may not start.

use std::ffi::OsStr;
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use muster_core::attendance::outline_job;
use muster_proto::v1::{
    ArrayTask, Hooks, JobSpec, Launch, Outcome, Outline, Share, Site, User, outcome,
};
use muster_slurm::syntax::filename::{Fields, expand};
use muster_slurm::units::{Attempt, JobId, Minutes, StepId, Unit};
use tonic::Code;

use super::Assignment;
use super::environment::Variables;
use super::wire::Answer;
use crate::spool::{Commands, Folder};

#[derive(Clone, Debug)]
pub struct Job {
    pub attempt: Attempt,
    /// The step, if the supervisor runs one.
    pub step: Option<StepId>,
    pub task: Option<ArrayTask>,
    pub owner: User,
    /// With a step's `--oom-kill-step` and `--acctg-freq` in place of the job's.
    pub spec: JobSpec,
    pub partition: String,
    pub outline: Outline,
    /// This node's part of the allocation.
    pub share: Share,
    /// When the attempt started, and when its time limit would have ended it at this launch.
    pub start_ms: Option<i64>,
    pub end_ms: Option<i64>,
    pub spool: PathBuf,
    pub cluster: String,
    pub slurm_conf: Option<Vec<u8>>,
    pub commands: Commands,
    pub site: Site,
    pub hooks: Hooks,
    pub kill_wait: Duration,
    pub unkillable_after: Duration,
}

impl Job {
    pub fn new(assignment: &Assignment, folder: &Folder) -> Result<Self, Fault> {
        let Assignment { launch, node, slurm_conf, .. } = assignment;
        let Launch { unit: Some(unit), owner: Some(owner), spec: Some(spec), .. } = launch else {
            return Err(Fault::job("the launch order is incomplete"));
        };
        let mut spec = spec.clone();
        let step_spec = launch.step.as_ref().and_then(|step| step.spec.as_ref());
        if let Some(options) = step_spec.and_then(|step| step.tasks.as_ref()) {
            spec.oom_kills_step = options.oom_kills_step.or(spec.oom_kills_step);
            if options.sample_interval_s > 0 {
                spec.sample_interval_s = options.sample_interval_s;
            }
        }
        let allocation = launch.allocation.clone().unwrap_or_default();
        let outline =
            launch.job_outline.clone().unwrap_or_else(|| outline_job(&spec, &allocation.shares));
        let share = assignment.share().cloned();
        let Unit { attempt, step } = (*unit).into();
        Ok(Self {
            attempt,
            step,
            task: launch.task,
            owner: owner.clone(),
            spec,
            share: share.ok_or_else(|| Fault::job(format!("the job has no share of {node}")))?,
            partition: allocation.partition,
            outline,
            start_ms: launch.start_ms,
            end_ms: launch.end_ms,
            spool: folder.spool().into(),
            cluster: launch.cluster_name.clone(),
            slurm_conf: slurm_conf.clone(),
            commands: Commands::in_spool(folder.spool()),
            site: launch.site.clone().unwrap_or_default(),
            hooks: launch.site.as_ref().and_then(|site| site.hooks.clone()).unwrap_or_default(),
            kill_wait: Duration::from_secs(launch.kill_wait_s.into()),
            unkillable_after: Duration::from_secs(launch.unkillable_timeout_s.max(1).into()),
        })
    }

    /// Whether this user may see into the job.
    pub fn admits(&self, uid: u32) -> bool {
        uid == 0 || uid == self.owner.uid
    }

    pub fn refusal() -> Answer {
        Answer::refused(Code::PermissionDenied, "Access/permission denied")
    }

    /// Whether the rest of a script or a step dies with a process that is killed for want of memory.
    pub fn oom_kills_step(&self) -> bool {
        let by_default = self.site.enforcement.is_some_and(|rules| rules.oom_kills_step);
        self.spec.oom_kills_step.unwrap_or(by_default)
    }

    /// The step's or the job's, or else the site's. 0 if none has one.
    pub fn sample_interval_s(&self) -> u32 {
        match self.spec.sample_interval_s {
            0 => self.site.sample_interval_s,
            asked => asked,
        }
    }

    /// Puts Muster's commands at the head of `PATH`.
    pub fn find_commands_first(&self, variables: &mut Variables) {
        let path = self.commands.before(variables.get(b"PATH".as_slice()).map(Vec::as_slice));
        variables.insert("PATH".into(), path);
    }

    pub fn time_limit(&self) -> Option<Duration> {
        Minutes(self.spec.time_limit_minutes?).duration()
    }

    pub fn work_dir(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.spec.work_dir))
    }

    pub fn stdin(&self) -> Option<PathBuf> {
        self.file(&self.spec.stdin)
    }

    pub fn stdout(&self) -> PathBuf {
        let default = || self.file(self.fields().default_output());
        self.file(&self.spec.stdout).or_else(default).unwrap_or_default()
    }

    pub fn stderr(&self) -> PathBuf {
        self.file(&self.spec.stderr).unwrap_or_else(|| self.stdout())
    }

    pub fn fields(&self) -> Fields<'_> {
        Fields {
            job: self.attempt.job,
            task: self.task.map(|task| (JobId(task.array), task.index)),
            name: &self.spec.name,
            user: &self.owner.name,
            node: &self.share.node,
        }
    }

    fn file(&self, pattern: &[u8]) -> Option<PathBuf> {
        let fields = self.fields();
        let path = || self.work_dir().join(OsStr::from_bytes(&expand(pattern, &fields)));
        (!pattern.is_empty()).then(path)
    }
}

/// Why a job did not start.
#[derive(Debug)]
pub struct Fault(pub Box<Outcome>);

impl Fault {
    /// Also whatever fails within the job's limits, or is wanted once for each of its steps or tasks.
    pub fn job(detail: impl Display) -> Self {
        Self::of(outcome::Kind::JobFault, detail)
    }

    /// This drains the node, so it is only for what no job can bring about.
    pub fn node(detail: impl Display) -> Self {
        Self::of(outcome::Kind::NodeFault, detail)
    }

    pub fn prolog(detail: impl Display) -> Self {
        Self::of(outcome::Kind::PrologFailed, detail)
    }

    fn of(kind: outcome::Kind, detail: impl Display) -> Self {
        Self(Box::new(Outcome {
            kind: kind.into(),
            detail: detail.to_string(),
            ..Outcome::default()
        }))
    }
}

/// Turns an error into a fault that says what was being done.
pub trait Blame<T> {
    fn blame(self, fault: fn(String) -> Fault, doing: impl Display) -> Result<T, Fault>;
}

impl<T, E: Into<std::io::Error>> Blame<T> for Result<T, E> {
    fn blame(self, fault: fn(String) -> Fault, doing: impl Display) -> Result<T, Fault> {
        self.map_err(|error| {
            let error = error.into();
            let mut fault = fault(format!("{doing}: {}", describe(&error)));
            if fault.0.kind() == outcome::Kind::NodeFault && is_shortage(&error) {
                fault.0.set_kind(outcome::Kind::Lost);
            }
            fault
        })
    }
}

/// Whether the machine has run out of processes, descriptors or memory. Any job can bring that about,
/// and it passes when that job ends. The one that meets it is tried again.
pub fn is_shortage(error: &std::io::Error) -> bool {
    use std::io::ErrorKind::{OutOfMemory, WouldBlock};
    matches!(error.kind(), OutOfMemory | WouldBlock)
        || matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// An error as C programs print it.
pub fn describe(error: &std::io::Error) -> String {
    let errno = error.raw_os_error().map(nix::errno::Errno::from_raw);
    errno.map_or_else(|| error.to_string(), |errno| errno.desc().into())
}
