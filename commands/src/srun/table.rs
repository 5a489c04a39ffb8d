//! The options of `srun` that are not rows of [`muster_slurm::job_options`], and their variables.

use std::sync::LazyLock;

use muster_client::console;
use muster_client::console::Exit;
use muster_slurm::job_options;
use muster_slurm::job_options::SubmitCommand::Srun;
use muster_slurm::syntax::number;

use super::{NAME, SrunSettings, cpu_bind};
use crate::allocation::WaitOptions;
use crate::job::inherit::ExportOptions;
use crate::job::{self, MISUSE, OptionVariables, invalid, path_bytes};
use crate::options::{CommandSyntax, OperandOrder, Opt, OptionValue, put};

/// The variables for counts of tasks and nodes belong to no option. `srun` reads them after the
/// command line, and only for the counts that the command line leaves open.
const VARIABLES: OptionVariables = &[
    ("bcast", &["SLURM_BCAST"]),
    ("cpu-bind", &["SLURM_CPU_BIND"]),
    ("disable-status", &["SLURM_DISABLE_STATUS"]),
    ("distribution", &["SLURM_DISTRIBUTION"]),
    ("epilog", &["SLURM_EPILOG"]),
    ("error", &["SLURM_STDERRMODE"]),
    ("exact", &["SLURM_EXACT"]),
    ("export", &["SRUN_EXPORT_ENV", "SLURM_EXPORT_ENV"]),
    ("immediate", &["SLURM_IMMEDIATE"]),
    ("input", &["SLURM_STDINMODE"]),
    ("jobid", &["SLURM_JOB_ID", "SLURM_JOBID"]),
    ("kill-on-bad-exit", &["SLURM_KILL_BAD_EXIT"]),
    ("label", &["SLURM_LABELIO"]),
    ("mpi", &["SLURM_MPI_TYPE"]),
    ("output", &["SLURM_STDOUTMODE"]),
    ("overcommit", &["SLURM_OVERCOMMIT"]),
    ("overlap", &["SLURM_OVERLAP"]),
    ("prolog", &["SLURM_PROLOG"]),
    ("task-epilog", &["SLURM_TASK_EPILOG"]),
    ("task-prolog", &["SLURM_TASK_PROLOG"]),
    ("unbuffered", &["SLURM_UNBUFFEREDIO"]),
    ("verbose", &["SLURM_DEBUG"]),
    ("wait", &["SLURM_WAIT"]),
];

/// The variables that `srun` does not read within a job, where they describe that job.
pub static UNREAD_WITHIN_JOB: LazyLock<Vec<&str>> = LazyLock::new(|| {
    job_options::options().iter().filter_map(|option| option.unread_within_job).collect()
});

pub fn command() -> CommandSyntax<SrunSettings> {
    let own =
        own_options().into_iter().chain(ExportOptions::options()).chain(WaitOptions::options());
    CommandSyntax {
        name: NAME,
        operands: "PROGRAM [ARGUMENTS...]",
        summary: "Run a program as one or more tasks, and pass on their input and output.\n\
                  Within an allocation the tasks are a step of that job; elsewhere they get a job of their own.",
        order: OperandOrder::StopAtOperand,
        misuse_status: MISUSE,
        options: job::options_with(Srun, own, VARIABLES),
    }
}

type SrunOption = Opt<SrunSettings>;

const CPU_BIND_HELP: &str =
    "Bind tasks: none, threads, cores, sockets, rank, map_cpu:LIST or mask_cpu:LIST; verbose";

fn own_options() -> Vec<SrunOption> {
    vec![
        SrunOption::value("jobid", "ID").does("Run in this job's allocation", |s, v| {
            let id = number(&v.text()).filter(|&id| id > 0);
            put(&mut s.job_id, id.map(Some).ok_or_else(|| invalid(v, "expected a job's id")))
        }),
        SrunOption::flag("exact")
            .does("Take only the CPUs that the tasks need; --cpus-per-task does too", |s, _| {
                put(&mut s.step.exact, Ok(true))
            }),
        SrunOption::flag("whole")
            .does("Take all the job's CPUs on each node", |s, _| put(&mut s.step.exact, Ok(false))),
        SrunOption::flag("overlap").does("Share CPUs with the job's other steps", |s, _| {
            put(&mut s.step.overlap, Ok(true))
        }),
        SrunOption::flag("overcommit")
            .short('O')
            .does("Run more tasks than there are CPUs", |s, _| {
                put(&mut s.step.overcommit, Ok(true))
            }),
        SrunOption::value("relative", "N").short('r').does(
            "Leave out the job's first N nodes",
            |s, v| {
                put(
                    &mut s.step.relative,
                    number(&v.text()).ok_or_else(|| invalid(v, "expected a number")),
                )
            },
        ),
        SrunOption::value("distribution", "METHOD")
            .short('m')
            .does("Deal ranks to nodes by block, cyclic or plane=N", distribution),
        SrunOption::value("cpu-bind", "TYPE").does(CPU_BIND_HELP, bind),
        SrunOption::value("cpu_bind", "TYPE").does("", bind),
        SrunOption::value("output", "FILE").short('o').does(
            "Write output here; a rank shows only that task's, and none drops all",
            |s, v| put(&mut s.routes.stdout, path_bytes("--output", v.os())),
        ),
        SrunOption::value("error", "FILE").short('e').does("The same for errors", |s, v| {
            put(&mut s.routes.stderr, path_bytes("--error", v.os()))
        }),
        SrunOption::value("input", "FILE")
            .short('i')
            .does("Read input from here, or give it to one rank, or to none", |s, v| {
                put(&mut s.routes.stdin, path_bytes("--input", v.os()))
            }),
        job::shared_option(Srun, "open-mode"),
        SrunOption::flag("label")
            .short('l')
            .does("Begin each line with its task's rank", |s, _| put(&mut s.tasks.label, Ok(true))),
        SrunOption::flag("unbuffered")
            .short('u')
            .does("Pass output on as it is written", |s, _| put(&mut s.tasks.unbuffered, Ok(true))),
        SrunOption::flag("pty")
            .does("Give the first task a terminal", |s, _| put(&mut s.tasks.terminal, Ok(true))),
        SrunOption::flag("multi-prog")
            .does("PROGRAM is a file that gives each rank its command", |s, _| {
                put(&mut s.tasks.multi_prog, Ok(true))
            }),
        SrunOption::value("mpi", "TYPE")
            .does("Serve MPI programs: pmi2 or none; list shows these", mpi),
        SrunOption::optional("kill-on-bad-exit", "0|1").short('K').does(
            "End all tasks when one fails",
            |s, v| {
                let flag =
                    v.given.map_or(Some(1), |_| number::<u32>(&v.text())).map(|flag| flag > 0);
                let flag = flag.ok_or_else(|| invalid(v, "expected 0 or 1"));
                put(&mut s.policy.kill_on_bad_exit, flag.map(Some))
            },
        ),
        SrunOption::value("wait", "SECONDS")
            .short('W')
            .does("Kill all tasks this long after the first ends; 0 is never", |s, v| {
                put(&mut s.policy.wait, job::seconds(v).map(Some))
            }),
        SrunOption::flag("disable-status")
            .short('X')
            .does("Pass Ctrl-C on to the tasks at once", |s, _| {
                put(&mut s.policy.forward_interrupt, Ok(true))
            }),
        SrunOption::flag("quit-on-interrupt").does("End the tasks at the first Ctrl-C", |s, _| {
            put(&mut s.policy.quit_on_interrupt, Ok(true))
        }),
        SrunOption::flag("test-only")
            .does("Say when and where a new job would start, and run nothing", |s, _| {
                put(&mut s.test_only, Ok(true))
            }),
        SrunOption::flag("preserve-env").short('E').ignored(),
        SrunOption::value("msg-timeout", "SECONDS").ignored(),
        SrunOption::value("slurmd-debug", "LEVEL").ignored(),
        SrunOption::value("threads", "N").short('T').ignored(),
        SrunOption::value("accel-bind", "TYPE").ignored(),
        SrunOption::optional("compress", "TYPE").ignored(),
        SrunOption::optional("bcast", "PATH"),
        SrunOption::value("bcast-exclude", "PATHS"),
        SrunOption::optional("send-libs", "yes|no"),
        SrunOption::optional("x11", "NODES"),
        SrunOption::value("epilog", "PROGRAM"),
        SrunOption::value("het-group", "LIST"),
        SrunOption::flag("interactive"),
        SrunOption::flag("no-allocate").short('Z'),
        SrunOption::value("prolog", "PROGRAM"),
        SrunOption::optional("resv-ports", "N"),
        SrunOption::value("task-epilog", "PROGRAM"),
        SrunOption::value("task-prolog", "PROGRAM"),
    ]
}

fn bind(settings: &mut SrunSettings, value: OptionValue) -> Result<(), Exit> {
    let unrecognized = |word: &str| {
        Exit::error(format_args!("unrecognized --cpu-bind argument \"{word}\""))
            .and_named("fatal: Failed to parse --cpu-bind= values.")
    };
    put(
        &mut settings.tasks.cpu_bind,
        cpu_bind::parse(&value.text()).map(Some).map_err(unrecognized),
    )
}

/// Slurm's `NODES[:SOCKETS[:CORES]][,Pack|NoPack]`. Within a node, tasks always get CPUs in blocks.
fn distribution(settings: &mut SrunSettings, value: OptionValue) -> Result<(), Exit> {
    let text = value.text().to_ascii_lowercase();
    let mut levels = text.split([':', ',']);
    let unknown = || invalid(value, "expected block, cyclic or plane=N");
    let plane =
        |size: Option<&str>| size.and_then(number).filter(|&size| size > 0).ok_or_else(unknown);
    settings.step.plane = match levels.next().unwrap_or_default() {
        "block" | "*" | "pack" | "nopack" => 0,
        "cyclic" => 1,
        "arbitrary" => return Err(Exit::error("--distribution=arbitrary is not supported yet")),
        "plane" => plane(std::env::var("SLURM_DIST_PLANESIZE").ok().as_deref())?,
        other => plane(other.strip_prefix("plane="))?,
    };
    for level in levels.chain(Some(text.as_str()).filter(|text| *text == "pack")) {
        match level {
            "block" | "*" | "nopack" => {}
            "cyclic" | "fcyclic" | "pack" => {
                console::notice(
                    NAME,
                    format!(
                        "warning: {level} in this place of --distribution has no effect in Muster"
                    ),
                );
            }
            _ => return Err(unknown()),
        }
    }
    settings.job.distribution = Some(text);
    Ok(())
}

fn mpi(settings: &mut SrunSettings, value: OptionValue) -> Result<(), Exit> {
    settings.policy.pmi = match &*value.text() {
        "pmi2" => Some(true),
        "none" | "openmpi" => Some(false),
        "list" => {
            return console::print("MPI plugin types are...\n\tnone\n\tpmi2\n")
                .and(Err(Exit::silent(0)));
        }
        pmix if pmix.starts_with("pmix") => {
            return Err(Exit::error(format_args!(
                "--mpi={pmix} is not supported: use --mpi=pmi2 for MPICH, MVAPICH and Intel MPI, and mpirun within an allocation for Open MPI"
            )));
        }
        other => {
            return Err(Exit::error(format_args!(
                "Invalid MPI type '{other}', --mpi=list for acceptable types"
            )));
        }
    };
    Ok(())
}
