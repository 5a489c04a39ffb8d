//! The options of `srun` that are not rows of [`muster_slurm::job_options`], and their variables.

use std::sync::LazyLock;

use bytes::Bytes;
use muster_client::console;
use muster_client::console::Exit;
use muster_slurm::job_options;
use muster_slurm::job_options::SubmitCommand::Srun;
use muster_slurm::syntax::{binding, number};

use super::pmi::MpiType;
use super::{NAME, SrunSettings, components};
use crate::allocation::WaitOptions;
use crate::job::inherit::ExportOptions;
use crate::job::{self, MISUSE, OptionVariables, invalid, path_bytes};
use crate::options::{CommandSyntax, OperandOrder, Opt, OptionValue, put};
use crate::x11::X11Nodes;

/// The variables for counts of tasks and nodes belong to no option. `srun` reads them after the
/// command line, and only for the counts that the command line leaves open.
const VARIABLES: OptionVariables = &[
    ("bcast", &["SLURM_BCAST"]),
    ("cpu-bind", &["SLURM_CPU_BIND"]),
    ("disable-status", &["SLURM_DISABLE_STATUS"]),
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
    ("overlap", &["SLURM_OVERLAP"]),
    ("prolog", &["SLURM_PROLOG"]),
    ("resv-ports", &["SLURM_RESV_PORTS"]),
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

const CPU_BIND_HELP: &str = "Bind tasks: none, threads, cores, sockets, ldoms, map_cpu:LIST, mask_cpu:LIST and more; verbose";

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
        SrunOption::flag("external-launcher")
            .does("Start an MPI launcher's daemons, which share all that the job has", |s, _| {
                as_launcher(s)
            }),
        SrunOption::flag("interactive").does(
            "Run one task that shares all that the job has there",
            |s, _| {
                s.is_interactive = true;
                as_launcher(s)
            },
        ),
        SrunOption::value("het-group", "LIST")
            .does("Run in these components of a heterogeneous job", |_, v| {
                components::groups(v).map(drop)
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
            .does("Serve MPI programs: pmix, pmi2 or none; list shows these", mpi),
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
        SrunOption::flag("preserve-env")
            .short('E')
            .does("Leave SLURM_NNODES and SLURM_NTASKS as the job has them", |s, _| {
                put(&mut s.tasks.preserves_counts, Ok(true))
            }),
        SrunOption::optional("bcast", "PATH")
            .does("Copy the program to each node, and run the copy", |s, v| {
                put(&mut s.broadcast, Ok(Some(v.os().into())))
            }),
        SrunOption::value("task-prolog", "PROGRAM")
            .does("Run this before each task, as TaskProlog is run", |s, v| {
                put(&mut s.tasks.task_prolog, task_program(v))
            }),
        SrunOption::value("task-epilog", "PROGRAM").does("Run this after each task", |s, v| {
            put(&mut s.tasks.task_epilog, task_program(v))
        }),
        SrunOption::value("msg-timeout", "SECONDS").ignored(),
        SrunOption::value("slurmd-debug", "LEVEL").ignored(),
        SrunOption::value("threads", "N").short('T').ignored(),
        SrunOption::value("treewidth", "N").ignored(),
        SrunOption::value("accel-bind", "TYPE").ignored(),
        SrunOption::optional("compress", "TYPE").ignored(),
        SrunOption::value("bcast-exclude", "PATHS"),
        SrunOption::optional("send-libs", "yes|no"),
        X11Nodes::option(),
        SrunOption::value("epilog", "PROGRAM"),
        SrunOption::flag("no-allocate").short('Z'),
        SrunOption::value("prolog", "PROGRAM"),
        SrunOption::optional("resv-ports", "N").does(
            "Reserve N of the ports in MpiParams, and not one more than the tasks on a node",
            |s, v| {
                let count = number(&v.text());
                let is_sound = count.is_some() || v.text().is_empty();
                put(
                    &mut s.step.ports,
                    is_sound.then_some(count).ok_or_else(|| invalid(v, "expected a number")),
                )
            },
        ),
    ]
}

fn bind(settings: &mut SrunSettings, value: OptionValue) -> Result<(), Exit> {
    let unrecognized = |word: &str| {
        Exit::error(format_args!("unrecognized --cpu-bind argument \"{word}\""))
            .and_named("fatal: Failed to parse --cpu-bind= values.")
    };
    let bind = binding::parse_cpus(&value.text()).map_err(unrecognized)?;
    settings.job.layout.has_binding = !bind.is_default;
    put(&mut settings.tasks.cpu_bind, Ok(Some(bind)))
}

fn as_launcher(settings: &mut SrunSettings) -> Result<(), Exit> {
    settings.step.is_launcher = true;
    settings.step.overlap = true;
    put(&mut settings.policy.mpi, Ok(Some(MpiType::None)))
}

/// `none` names no program.
fn task_program(value: OptionValue) -> Result<Bytes, Exit> {
    let path = if value.text().eq_ignore_ascii_case("none") { "".as_ref() } else { value.os() };
    path_bytes(format_args!("--{}", value.option), path)
}

fn mpi(settings: &mut SrunSettings, value: OptionValue) -> Result<(), Exit> {
    let text = value.text();
    if text == "list" {
        let names = MpiType::ALL.map(|mpi| format!("\t{}\n", mpi.name())).concat();
        return console::print(format!("MPI plugin types are...\n{names}"))
            .and(Err(Exit::silent(0)));
    }
    let mpi = MpiType::parse(&text).ok_or_else(|| {
        Exit::error(format_args!("Invalid MPI type '{text}', --mpi=list for acceptable types"))
    });
    put(&mut settings.policy.mpi, mpi.map(Some))
}
