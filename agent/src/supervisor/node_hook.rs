//! `Prolog` and `Epilog`: a site's programs, run as the agent's user and outside the job's cgroup.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use muster_proto::v1::Outcome;
use nix::sys::prctl::set_child_subreaper;

use super::environment::{self, Variables, always, list, matches, maybe, unless_empty};
use super::family::Family;
use super::job::{Blame, Fault, Job, describe};
use super::sys;
use crate::process::DEFAULT_PATH;

/// The variables of a script that these programs are given too.
const FROM_JOB: &str = "SLURMD_NODENAME SLURM_ARRAY_* SLURM_CLUSTER_NAME SLURM_JOBID \
    SLURM_JOB_ACCOUNT SLURM_JOB_CONSTRAINTS SLURM_JOB_CPUS_PER_NODE SLURM_JOB_GID SLURM_JOB_GPUS \
    SLURM_JOB_ID SLURM_JOB_LICENSES SLURM_JOB_NAME SLURM_JOB_NODELIST SLURM_JOB_NUM_NODES \
    SLURM_JOB_PARTITION SLURM_JOB_QOS SLURM_JOB_RESERVATION SLURM_JOB_UID SLURM_JOB_USER \
    SLURM_NODELIST";
/// Half of what the kernel takes.
const VALUE_BYTES: usize = 64 << 10;

/// One run of a hook's programs. Their process is the only leader of a family.
pub struct NodeHook {
    name: &'static str,
    pub deadline: Option<Instant>,
}

impl NodeHook {
    pub fn prolog(job: &Job, family: &mut Family) -> Result<Self, Fault> {
        Self::start(job, family, "Prolog", &job.hooks.prolog, variables(job, "prolog_slurmd", None))
    }

    /// `script` is how the script ended, if it was on this node.
    pub fn epilog(job: &Job, family: &mut Family, script: Option<&Outcome>) -> Result<Self, Fault> {
        let variables = variables(job, "epilog_slurmd", script);
        Self::start(job, family, "Epilog", &job.hooks.epilog, variables)
    }

    fn start(
        job: &Job,
        family: &mut Family,
        name: &'static str,
        pattern: &str,
        variables: Variables,
    ) -> Result<Self, Fault> {
        // A daemon that a hook leaves is not the job's, so it must not fall to the supervisor.
        set_child_subreaper(false).blame(Fault::node, "cannot let go of orphans")?;
        *family = Family::new(None)?;
        family.start(job, &[], |_| run_all(name, pattern, &variables))?;
        let limit =
            Some(Duration::from_secs(job.hooks.timeout_s.into())).filter(|it| !it.is_zero());
        Ok(Self { name, deadline: limit.map(|limit| Instant::now() + limit) })
    }

    pub fn goes_on(&self, family: &Family) -> bool {
        family.leaders[0].status.is_none() && self.deadline.is_none_or(|at| Instant::now() < at)
    }

    /// Kills it if it still runs. The error says how it failed.
    pub fn finish(self, job: &Job, family: &mut Family) -> Result<(), String> {
        set_child_subreaper(true).map_err(|errno| format!("cannot adopt orphans: {errno}"))?;
        let has_ended = family.leaders[0].status.is_some();
        if !has_ended {
            family.kill_all(job.unkillable_after);
        }
        let (mut leader, name) = (family.leaders.remove(0), self.name);
        match (leader.exit(), leader.progress()) {
            _ if !has_ended => Err(format!("{name} timed out")),
            ((0, 0), _) => Ok(()),
            (_, Some(fault)) => Err(fault.detail.clone()),
            (_, None) => Err(format!("{name} was killed")),
        }
    }
}

/// The supervisor leaves even the search to this process, since the programs may be on a file server.
fn run_all(name: &str, pattern: &str, variables: &Variables) -> Result<Infallible, Fault> {
    // Until it ends, it keeps all that they start within reach of a kill.
    set_child_subreaper(true).blame(Fault::node, "cannot adopt orphans")?;
    for program in programs(pattern) {
        let status = sys::command(&program, variables).status();
        check(name, &program, status).map_err(Fault::node)?;
    }
    sys::exit(0)
}

/// From last to first by name, as in Slurm. With no match, the pattern is tried as a path.
fn programs(pattern: &str) -> Vec<PathBuf> {
    let options =
        glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let mut found =
        Vec::from_iter(glob::glob_with(pattern, options).into_iter().flatten().flatten());
    found.reverse();
    if found.is_empty() { vec![pattern.into()] } else { found }
}

pub fn check(
    name: &str,
    program: &Path,
    status: std::io::Result<ExitStatus>,
) -> Result<(), String> {
    let program = program.display();
    match status {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => Err(format!("{name} {program} failed with {status}")),
        Err(error) => Err(format!("{name} {program} cannot be run: {}", describe(&error))),
    }
}

/// Nothing comes from the job's environment.
fn variables(job: &Job, context: &str, script: Option<&Outcome>) -> Variables {
    let mut described = environment::describe(job, 0);
    described.retain(|(name, _)| FROM_JOB.split(' ').any(|it| matches(it, name.as_bytes())));
    described.extend([
        ("CUDA_VISIBLE_DEVICES", list(&job.share.gpus)),
        ("PATH", always(DEFAULT_PATH)),
        ("SLURM_JOB_COMMENT", unless_empty(&job.spec.comment)),
        ("SLURM_JOB_EXIT_CODE", maybe(script.map(|it| it.exit_code << 8 | it.signal))),
        ("SLURM_JOB_EXIT_CODE2", script.map(|it| format!("{}:{}", it.exit_code, it.signal))),
        ("SLURM_JOB_GROUP", always(&job.owner.group)),
        ("SLURM_JOB_RESTART_COUNT", always(job.attempt.number)),
        ("SLURM_SCRIPT_CONTEXT", always(context)),
        ("SLURM_UID", always(job.owner.uid)),
    ]);
    let set = described.into_iter().filter_map(|(name, value)| Some((name.into(), value?.into())));
    let mut variables = Variables::from_iter(set);
    variables.insert("SLURM_JOB_WORK_DIR".into(), job.spec.work_dir.to_vec());
    variables.extend(job.slurm_conf.clone().map(|path| ("SLURM_CONF".into(), path)));
    // A value that no program can be given would let a user fail the hook, and so drain the node.
    variables.retain(|_, value| !value.contains(&0) && value.len() <= VALUE_BYTES);
    variables
}
