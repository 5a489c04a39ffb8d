//! The job that a supervisor runs, as its launch order describes it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use muster_proto::v1::{
    ArrayTask, ComponentOutline, Hooks, JobSpec, Launch, Outline, Share, Site, User,
};
use muster_slurm::outline::outline_job;
use muster_slurm::syntax::filename::{PatternValues, expand};
use muster_slurm::units::{Attempt, JobId, Minutes, StepId, Unit};

use super::fault::StartFault;
use super::protocol::orders::{OwnerGroups, UnitAssignment};
use crate::gpu::GpuTraits;
use crate::spool::{CommandSymlinks, UnitFolder};

#[derive(Clone, Debug)]
pub struct LaunchedJob {
    pub attempt: Attempt,
    /// The step, if the supervisor runs one.
    pub step: Option<StepId>,
    pub task: Option<ArrayTask>,
    pub owner: User,
    pub owner_groups: Option<OwnerGroups>,
    /// The job's specification, with a step's `--oom-kill-step` and `--acctg-freq` in place of the
    /// job's.
    pub spec: JobSpec,
    pub partition: String,
    pub outline: Outline,
    /// This node's part of the allocation.
    pub share: Share,
    pub gpus: Vec<GpuTraits>,
    /// For the script of a heterogeneous job, every component.
    pub components: Vec<ComponentOutline>,
    /// When the attempt started, and when its time limit would have ended it at this launch.
    pub start_ms: Option<i64>,
    pub end_ms: Option<i64>,
    pub spool: PathBuf,
    pub cluster: String,
    pub slurm_conf: Option<Vec<u8>>,
    pub commands: CommandSymlinks,
    pub site: Site,
    pub hooks: Hooks,
    pub kill_wait: Duration,
    /// `OverTimeLimit`.
    pub over_time: Minutes,
    pub unkillable_after: Duration,
}

impl LaunchedJob {
    pub fn restarts(&self) -> u32 {
        muster_slurm::shape::restarts(&self.spec, self.attempt.job.0, self.attempt.number)
    }

    pub fn new(assignment: &UnitAssignment, folder: &UnitFolder) -> Result<Self, StartFault> {
        let UnitAssignment { launch, node, slurm_conf, .. } = assignment;
        let Launch { unit: Some(unit), owner: Some(owner), spec: Some(spec), .. } = launch else {
            return Err(StartFault::job("the launch order is incomplete"));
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
            owner_groups: assignment.owner_groups.clone(),
            spec,
            share: share
                .ok_or_else(|| StartFault::job(format!("the job has no share of {node}")))?,
            partition: allocation.partition,
            outline,
            gpus: assignment.gpus.clone(),
            components: launch.components.clone(),
            start_ms: launch.start_ms,
            end_ms: launch.end_ms,
            spool: folder.spool().into(),
            cluster: launch.cluster_name.clone(),
            slurm_conf: slurm_conf.clone(),
            commands: CommandSymlinks::in_spool(folder.spool()),
            site: launch.site.clone().unwrap_or_default(),
            hooks: launch.site.as_ref().and_then(|site| site.hooks.clone()).unwrap_or_default(),
            over_time: Minutes(launch.over_time_minutes),
            kill_wait: Duration::from_secs(launch.kill_wait_s.into()),
            unkillable_after: Duration::from_secs(launch.unkillable_timeout_s.max(1).into()),
        })
    }

    /// The id that the job's processes know it by. The components of a heterogeneous job share one.
    pub fn shared_id(&self) -> JobId {
        self.spec.component.map_or(self.attempt.job, |component| JobId(component.first))
    }

    /// Whether this user may attach to the job or read its usage.
    pub fn admits(&self, uid: u32) -> bool {
        uid == 0 || uid == self.owner.uid
    }

    /// Whether an OOM kill of one process also kills the rest of the script or step.
    pub fn oom_kills_step(&self) -> bool {
        let by_default = self.site.enforcement.is_some_and(|rules| rules.oom_kills_step);
        self.spec.oom_kills_step.unwrap_or(by_default)
    }

    /// Returns the step's or the job's interval, or else the site's, or 0 if none is set.
    pub fn sample_interval_s(&self) -> u32 {
        match self.spec.sample_interval_s {
            0 => self.site.sample_interval_s,
            asked => asked,
        }
    }

    pub fn time_limit(&self) -> Option<Duration> {
        self.hard_limit(Minutes(self.spec.time_limit_minutes?))
    }

    /// How long the job may run with this time limit, until it is ended.
    pub fn hard_limit(&self, time_limit: Minutes) -> Option<Duration> {
        Some(time_limit.duration()? + self.over_time.duration()?)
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

    pub fn fields(&self) -> PatternValues<'_> {
        PatternValues {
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
