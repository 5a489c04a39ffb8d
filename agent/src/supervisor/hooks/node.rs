//! `Prolog` and `Epilog`: a site's programs, run as the agent's user.

use std::fs::File;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, io};

use muster_proto::v1::{Outcome, outcome};
use nix::sys::prctl::set_child_subreaper;

use super::{check, command};
use crate::cgroup::{Cgroup, CgroupTree};
use crate::spool::UnitFolder;
use crate::supervisor::environment::{Variables, always, list, matches, maybe, unless_empty};
use crate::supervisor::fault::{OrFault, StartFault};
use crate::supervisor::job::LaunchedJob;
use crate::supervisor::process::tree::ProcessTree;
use crate::supervisor::{environment, sys};

/// The variables of a script that these programs are given too.
const FROM_JOB: &str = "SLURMD_NODENAME SLURM_ARRAY_* SLURM_CLUSTER_NAME SLURM_JOBID \
    SLURM_JOB_ACCOUNT SLURM_JOB_CONSTRAINTS SLURM_JOB_CPUS_PER_NODE SLURM_JOB_GID SLURM_JOB_GPUS \
    SLURM_JOB_ID SLURM_JOB_LICENSES SLURM_JOB_NAME SLURM_JOB_NODELIST SLURM_JOB_NUM_NODES \
    SLURM_JOB_PARTITION SLURM_JOB_QOS SLURM_JOB_RESERVATION SLURM_JOB_UID SLURM_JOB_USER \
    SLURM_NODELIST";
/// The longest value that a hook is given, which is half of the kernel's limit.
const VALUE_BYTES: usize = 64 << 10;
/// How often the supervisor checks whether a waiting hook has got its locks.
const TURN_CHECK_PAUSE: Duration = Duration::from_secs(1);

/// One run of the Prolog's or the Epilog's programs. The process that runs them is the only task of
/// a `ProcessTree`.
pub struct NodeHook {
    name: &'static str,
    /// Holds `PrologEpilogTimeout` until the hook gets its locks, when it is turned into
    /// `deadline`.
    limit: Option<Duration>,
    deadline: Option<Instant>,
}

impl NodeHook {
    /// Starts the Prolog below the cgroups of `within`, which is empty unless `PrologFlags` has
    /// `RunInJob`.
    pub fn prolog(
        job: &LaunchedJob,
        folder: &UnitFolder,
        processes: &mut ProcessTree,
        within: &CgroupTree,
    ) -> Result<Self, StartFault> {
        let variables = variables(job, "prolog_slurmd", None);
        Self::start(job, folder, processes, within, "Prolog", || {
            run_all("Prolog", &job.hooks.prolog, &job.hooks.more_prologs, &variables)
        })
    }

    /// Starts the Epilog. `script` is the script's outcome, if the script ran on this node and the
    /// outcome is known.
    pub fn epilog(
        job: &LaunchedJob,
        folder: &UnitFolder,
        processes: &mut ProcessTree,
        within: &CgroupTree,
        script: Option<&Outcome>,
    ) -> Result<Self, StartFault> {
        let variables = variables(job, "epilog_slurmd", script);
        Self::start(job, folder, processes, within, "Epilog", || {
            if folder.epilog().exists() {
                run_all("Epilog", &job.hooks.epilog, &job.hooks.more_epilogs, &variables)?;
                // If the removal fails, the Epilog at worst runs twice.
                let _ = fs::remove_file(folder.epilog());
            }
            Ok(())
        })
    }

    /// Starts other work of root's that may take long. It takes no lock and has no time limit.
    pub fn chore(
        job: &LaunchedJob,
        processes: &mut ProcessTree,
        name: &'static str,
        run: impl FnOnce() -> Result<(), String>,
    ) -> Result<Self, StartFault> {
        set_child_subreaper(false).or_fault(StartFault::node, "cannot let go of orphans")?;
        processes.tasks.clear();
        processes.cgroup = None;
        processes.start(job, &[], |_| {
            set_child_subreaper(true).or_fault(StartFault::node, "cannot adopt orphans")?;
            run().map_err(StartFault::node).map(|()| sys::exit(0))
        })?;
        Ok(Self { name, limit: None, deadline: None })
    }

    fn start(
        job: &LaunchedJob,
        folder: &UnitFolder,
        processes: &mut ProcessTree,
        within: &CgroupTree,
        name: &'static str,
        run: impl FnOnce() -> Result<(), StartFault>,
    ) -> Result<Self, StartFault> {
        // A daemon that a hook leaves behind is not the job's, so the supervisor must not adopt it.
        set_child_subreaper(false).or_fault(StartFault::node, "cannot let go of orphans")?;
        let cgroup = Cgroup::for_hook(within, &job.share);
        processes.renew(cgroup.or_fault(StartFault::job, "cannot make the hook's cgroup")?)?;
        processes.start(job, &[], |setup| {
            let doing = "cannot wait for an earlier hook";
            let _turn = take_locks(job, folder).or_fault(StartFault::node, doing)?;
            setup.report_ready().or_fault(StartFault::node, doing)?;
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

    /// When `is_running` must next be called, unless a process ends first.
    pub fn next_check(&self) -> Option<Instant> {
        let turn_check = self.limit.map(|_| Instant::now() + TURN_CHECK_PAUSE);
        self.deadline.into_iter().chain(turn_check).min()
    }

    pub fn is_running(&mut self, processes: &mut ProcessTree) -> bool {
        if processes.has_begun() {
            self.start_clock();
        }
        processes.tasks[0].status.is_none() && self.deadline.is_none_or(|at| Instant::now() < at)
    }

    /// Kills the hook if it still runs. An error says how the hook failed.
    pub fn finish(self, job: &LaunchedJob, processes: &mut ProcessTree) -> Result<(), String> {
        set_child_subreaper(true).map_err(|errno| format!("cannot adopt orphans: {errno}"))?;
        let has_ended = processes.tasks[0].status.is_some();
        if !has_ended {
            processes.kill_all(job.unkillable_after);
        }
        // Processes that the hook leaves in the job's cgroup are killed when that cgroup is
        // removed.
        processes.cgroup = None;
        let mut task = processes.tasks.remove(0);
        let name = self.name;
        match (
            task.exit(),
            task.progress().filter(|progress| progress.kind() != outcome::Kind::Ran),
        ) {
            _ if !has_ended => Err(format!("{name} timed out")),
            ((0, 0), _) => Ok(()),
            (_, Some(fault)) => Err(fault.detail.clone()),
            (_, None) => Err(format!("{name} was killed")),
        }
    }
}

/// Takes the locks that a hook holds while it runs.
///
/// A hook keeps running if its supervisor is killed, and the lock on the `epilog` file makes the
/// Epilog that the agent then starts wait for it. The node-wide lock is for `PrologFlags=Serial`.
fn take_locks(job: &LaunchedJob, folder: &UnitFolder) -> io::Result<[Option<File>; 2]> {
    let of_node = job.hooks.is_serial.then(|| folder.hook_lock()).transpose()?;
    let locks = [File::open(folder.epilog()).ok(), of_node];
    locks.iter().flatten().try_for_each(File::lock)?;
    Ok(locks)
}

/// Finds and runs the programs. Even the search happens in the hook's process, because the programs
/// may be on a file server that hangs. As in Slurm, no program runs unless every line has a match.
fn run_all(
    name: &str,
    first: &str,
    more: &[String],
    variables: &Variables,
) -> Result<(), StartFault> {
    // This process adopts the programs' orphans, so that a kill on timeout reaches them.
    set_child_subreaper(true).or_fault(StartFault::node, "cannot adopt orphans")?;
    let mut all = Vec::new();
    for pattern in [first].into_iter().chain(more.iter().map(String::as_str)) {
        let mut found = programs(pattern);
        if found.is_empty() {
            // A path may hold characters that are special in a pattern.
            let doing = format!("{name} {pattern} cannot be run");
            fs::metadata(pattern).or_fault(StartFault::node, doing)?;
            found.push(pattern.into());
        }
        all.extend(found);
    }
    all.iter().try_for_each(|program| {
        check(name, program, command(program, variables).status()).map_err(StartFault::node)
    })
}

/// Lists the matching programs in reverse order of name, as Slurm does.
fn programs(pattern: &str) -> Vec<PathBuf> {
    let options =
        glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let mut found =
        Vec::from_iter(glob::glob_with(pattern, options).into_iter().flatten().flatten());
    found.reverse();
    found
}

/// Builds a hook's environment, which takes nothing from the job's own.
pub fn variables(job: &LaunchedJob, context: &str, script: Option<&Outcome>) -> Variables {
    let mut described = environment::describe(job, 0);
    described
        .retain(|(name, _)| FROM_JOB.split(' ').any(|pattern| matches(pattern, name.as_bytes())));
    described.extend([
        ("CUDA_VISIBLE_DEVICES", list(&job.share.gpus)),
        ("SLURM_JOB_COMMENT", unless_empty(&job.spec.comment)),
        ("SLURM_JOB_EXIT_CODE", maybe(script.map(|ended| ended.exit_code << 8 | ended.signal))),
        (
            "SLURM_JOB_EXIT_CODE2",
            script.map(|ended| format!("{}:{}", ended.exit_code, ended.signal)),
        ),
        ("SLURM_JOB_GROUP", always(&job.owner.group)),
        ("SLURM_JOB_RESTART_COUNT", always(job.restarts())),
        ("SLURM_SCRIPT_CONTEXT", always(context)),
        ("SLURM_UID", always(job.owner.uid)),
    ]);
    let set = described.into_iter().filter_map(|(name, value)| Some((name.into(), value?.into())));
    let mut variables = Variables::from_iter(set);
    variables.extend(job.commands.hook_variables());
    variables.insert("SLURM_JOB_WORK_DIR".into(), job.spec.work_dir.to_vec());
    variables.extend(job.slurm_conf.clone().map(|path| ("SLURM_CONF".into(), path)));
    // A value that `execve` refuses would let a user fail the hook, and so drain the node.
    variables.retain(|_, value| !value.contains(&0) && value.len() <= VALUE_BYTES);
    variables
}
