//! `Prolog` and `Epilog`: a site's programs, run as the agent's user.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use muster_proto::v1::{Outcome, outcome};
use nix::sys::prctl::set_child_subreaper;

use super::environment::{self, Variables, always, list, matches, maybe, unless_empty};
use super::family::Family;
use super::job::{Blame, Fault, Job, describe};
use super::sys;
use crate::cgroup::{Cgroup, Tree};
use crate::spool::Folder;

/// The variables of a script that these programs are given too.
const FROM_JOB: &str = "SLURMD_NODENAME SLURM_ARRAY_* SLURM_CLUSTER_NAME SLURM_JOBID \
    SLURM_JOB_ACCOUNT SLURM_JOB_CONSTRAINTS SLURM_JOB_CPUS_PER_NODE SLURM_JOB_GID SLURM_JOB_GPUS \
    SLURM_JOB_ID SLURM_JOB_LICENSES SLURM_JOB_NAME SLURM_JOB_NODELIST SLURM_JOB_NUM_NODES \
    SLURM_JOB_PARTITION SLURM_JOB_QOS SLURM_JOB_RESERVATION SLURM_JOB_UID SLURM_JOB_USER \
    SLURM_NODELIST";
/// Half of what the kernel takes.
const VALUE_BYTES: usize = 64 << 10;
/// How often a hook is looked at while it waits for its turn.
const TURN_CHECK_PAUSE: Duration = Duration::from_secs(1);

/// One run of a hook's programs. Their process is the only leader of a family.
pub struct NodeHook {
    name: &'static str,
    /// `PrologEpilogTimeout`, until the hook's turn comes and it is made the deadline.
    limit: Option<Duration>,
    deadline: Option<Instant>,
}

impl NodeHook {
    /// It runs below the cgroups of `within`, which is empty unless `PrologFlags` has `RunInJob`.
    pub fn prolog(
        job: &Job,
        folder: &Folder,
        family: &mut Family,
        within: &Tree,
    ) -> Result<Self, Fault> {
        let variables = variables(job, "prolog_slurmd", None);
        Self::start(job, folder, family, within, "Prolog", || {
            run_all("Prolog", &job.hooks.prolog, &job.hooks.more_prologs, &variables)
        })
    }

    /// `script` is how the script ended, if it was on this node and that is known.
    pub fn epilog(
        job: &Job,
        folder: &Folder,
        family: &mut Family,
        within: &Tree,
        script: Option<&Outcome>,
    ) -> Result<Self, Fault> {
        let variables = variables(job, "epilog_slurmd", script);
        Self::start(job, folder, family, within, "Epilog", || {
            if folder.epilog().exists() {
                run_all("Epilog", &job.hooks.epilog, &job.hooks.more_epilogs, &variables)?;
                // Left there, it would at worst run twice.
                let _ = fs::remove_file(folder.epilog());
            }
            Ok(())
        })
    }

    fn start(
        job: &Job,
        folder: &Folder,
        family: &mut Family,
        within: &Tree,
        name: &'static str,
        run: impl FnOnce() -> Result<(), Fault>,
    ) -> Result<Self, Fault> {
        // A daemon that a hook leaves is not the job's, so it must not fall to the supervisor.
        set_child_subreaper(false).blame(Fault::node, "cannot let go of orphans")?;
        let cgroup = Cgroup::for_hook(within, &job.share);
        *family = Family::new(cgroup.blame(Fault::job, "cannot make the hook's cgroup")?)?;
        family.start(job, &[], |start| {
            let doing = "cannot wait for an earlier hook";
            let _turn = await_turn(job, folder).blame(Fault::node, doing)?;
            start.report_ready().blame(Fault::node, doing)?;
            run().map(|()| sys::exit(0))
        })?;
        let limit =
            Some(Duration::from_secs(job.hooks.timeout_s.into())).filter(|it| !it.is_zero());
        let mut hook = Self { name, limit, deadline: None };
        if !job.hooks.is_serial {
            hook.start_clock();
        }
        Ok(hook)
    }

    fn start_clock(&mut self) {
        if let Some(limit) = self.limit.take() {
            self.end_within(limit);
        }
    }

    pub fn end_within(&mut self, limit: Duration) {
        self.deadline = self.deadline.into_iter().chain([Instant::now() + limit]).min();
    }

    /// When `goes_on` must be asked again, unless a process ends first.
    pub fn next_check(&self) -> Option<Instant> {
        let turn_check = self.limit.map(|_| Instant::now() + TURN_CHECK_PAUSE);
        self.deadline.into_iter().chain(turn_check).min()
    }

    pub fn goes_on(&mut self, family: &mut Family) -> bool {
        if family.has_begun() {
            self.start_clock();
        }
        family.leaders[0].status.is_none() && self.deadline.is_none_or(|at| Instant::now() < at)
    }

    /// Kills it if it still runs. The error says how it failed.
    pub fn finish(self, job: &Job, family: &mut Family) -> Result<(), String> {
        set_child_subreaper(true).map_err(|errno| format!("cannot adopt orphans: {errno}"))?;
        let has_ended = family.leaders[0].status.is_some();
        if !has_ended {
            family.kill_all(job.unkillable_after);
        }
        // What it leaves in the job's cgroup goes with that.
        family.cgroup = None;
        let (mut leader, name) = (family.leaders.remove(0), self.name);
        match (leader.exit(), leader.progress().filter(|it| it.kind() != outcome::Kind::Ran)) {
            _ if !has_ended => Err(format!("{name} timed out")),
            ((0, 0), _) => Ok(()),
            (_, Some(fault)) => Err(fault.detail.clone()),
            (_, None) => Err(format!("{name} was killed")),
        }
    }
}

/// Takes the locks that a hook holds while it runs.
///
/// A hook goes on when its supervisor is killed, and the first keeps the Epilog that the agent then starts
/// waiting. The second is for `PrologFlags=Serial`.
fn await_turn(job: &Job, folder: &Folder) -> io::Result<[Option<File>; 2]> {
    let of_node = job.hooks.is_serial.then(|| folder.hook_lock()).transpose()?;
    let locks = [File::open(folder.epilog()).ok(), of_node];
    locks.iter().flatten().try_for_each(File::lock)?;
    Ok(locks)
}

/// The supervisor leaves even the search to this process, since the programs may be on a file server.
/// As in Slurm, none runs unless every line has a match.
fn run_all(name: &str, first: &str, more: &[String], variables: &Variables) -> Result<(), Fault> {
    // Until it ends, it keeps all that they start within reach of a kill.
    set_child_subreaper(true).blame(Fault::node, "cannot adopt orphans")?;
    let mut all = Vec::new();
    for pattern in [first].into_iter().chain(more.iter().map(String::as_str)) {
        let mut found = programs(pattern);
        if found.is_empty() {
            // A path may hold characters that are special in a pattern.
            let doing = format!("{name} {pattern} cannot be run");
            fs::metadata(pattern).blame(Fault::node, doing)?;
            found.push(pattern.into());
        }
        all.extend(found);
    }
    all.iter().try_for_each(|program| {
        check(name, program, sys::command(program, variables).status()).map_err(Fault::node)
    })
}

/// From last to first by name, as in Slurm.
fn programs(pattern: &str) -> Vec<PathBuf> {
    let options =
        glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let mut found =
        Vec::from_iter(glob::glob_with(pattern, options).into_iter().flatten().flatten());
    found.reverse();
    found
}

pub fn check(name: &str, program: &Path, status: io::Result<ExitStatus>) -> Result<(), String> {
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
    variables.extend(job.commands.hook_variables());
    variables.insert("SLURM_JOB_WORK_DIR".into(), job.spec.work_dir.to_vec());
    variables.extend(job.slurm_conf.clone().map(|path| ("SLURM_CONF".into(), path)));
    // A value that no program can be given would let a user fail the hook, and so drain the node.
    variables.retain(|_, value| !value.contains(&0) && value.len() <= VALUE_BYTES);
    variables
}
