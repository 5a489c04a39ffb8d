//! The options that only `srun` has, and its variables.

use muster_client::console;
use muster_client::console::Exit;
use muster_slurm::syntax::number;

use super::{NAME, Settings, cpu_bind};
use crate::allocation::Manner;
use crate::job::inherit::Inheritance;
use crate::job::{self, MISUSE, Variables, invalid, path_bytes};
use crate::options::{Command, Opt, Order, Value, put};

/// Counts of tasks and nodes are not here, since they yield to the command line: see `shape`.
const VARIABLES: Variables = &[
    ("account", &["SLURM_ACCOUNT"]),
    ("acctg-freq", &["SLURM_ACCTG_FREQ"]),
    ("bcast", &["SLURM_BCAST"]),
    ("chdir", &["SLURM_REMOTE_CWD", "SLURM_WORKING_DIR"]),
    ("clusters", &["SLURM_CLUSTERS"]),
    ("constraint", &["SLURM_CONSTRAINT"]),
    ("container", &["SRUN_CONTAINER"]),
    ("cpu-bind", &["SLURM_CPU_BIND"]),
    ("cpu-freq", &["SLURM_CPU_FREQ_REQ"]),
    ("cpus-per-gpu", &["SLURM_CPUS_PER_GPU"]),
    ("cpus-per-task", &["SRUN_CPUS_PER_TASK"]),
    ("dependency", &["SLURM_DEPENDENCY"]),
    ("disable-status", &["SLURM_DISABLE_STATUS"]),
    ("distribution", &["SLURM_DISTRIBUTION"]),
    ("epilog", &["SLURM_EPILOG"]),
    ("error", &["SLURM_STDERRMODE"]),
    ("exact", &["SLURM_EXACT"]),
    ("exclusive", &["SLURM_EXCLUSIVE"]),
    ("export", &["SRUN_EXPORT_ENV", "SLURM_EXPORT_ENV"]),
    ("gpu-bind", &["SLURM_GPU_BIND"]),
    ("gpus", &["SLURM_GPUS"]),
    ("gpus-per-node", &["SLURM_GPUS_PER_NODE"]),
    ("gpus-per-task", &["SLURM_GPUS_PER_TASK"]),
    ("gres", &["SLURM_STEP_GRES", "SLURM_GRES"]),
    ("hint", &["SLURM_HINT"]),
    ("immediate", &["SLURM_IMMEDIATE"]),
    ("input", &["SLURM_STDINMODE"]),
    ("job-name", &["SLURM_JOB_NAME"]),
    ("jobid", &["SLURM_JOB_ID", "SLURM_JOBID"]),
    ("kill-on-bad-exit", &["SLURM_KILL_BAD_EXIT"]),
    ("label", &["SLURM_LABELIO"]),
    ("mem", &["SLURM_MEM_PER_NODE"]),
    ("mem-per-cpu", &["SLURM_MEM_PER_CPU"]),
    ("mem-per-gpu", &["SLURM_MEM_PER_GPU"]),
    ("mpi", &["SLURM_MPI_TYPE"]),
    ("oom-kill-step", &["SLURM_OOM_KILL_STEP"]),
    ("open-mode", &["SLURM_OPEN_MODE"]),
    ("output", &["SLURM_STDOUTMODE"]),
    ("overcommit", &["SLURM_OVERCOMMIT"]),
    ("overlap", &["SLURM_OVERLAP"]),
    ("partition", &["SLURM_PARTITION"]),
    ("prolog", &["SLURM_PROLOG"]),
    ("qos", &["SLURM_QOS"]),
    ("reservation", &["SLURM_RESERVATION"]),
    ("signal", &["SLURM_SIGNAL"]),
    ("task-epilog", &["SLURM_TASK_EPILOG"]),
    ("task-prolog", &["SLURM_TASK_PROLOG"]),
    ("time", &["SLURM_TIMELIMIT"]),
    ("unbuffered", &["SLURM_UNBUFFEREDIO"]),
    ("verbose", &["SLURM_DEBUG"]),
    ("wait", &["SLURM_WAIT"]),
    ("wckey", &["SLURM_WCKEY"]),
];

/// Within a job these describe the job. Read as requests, they would make each step hold all of it.
pub const OF_THE_JOB: [&str; 9] = [
    "SLURM_CPUS_PER_GPU",
    "SLURM_GPUS",
    "SLURM_GPUS_PER_NODE",
    "SLURM_GPUS_PER_TASK",
    "SLURM_GRES",
    "SLURM_JOB_NAME",
    "SLURM_MEM_PER_CPU",
    "SLURM_MEM_PER_GPU",
    "SLURM_MEM_PER_NODE",
];

pub fn command() -> Command<Settings> {
    let own = OWN.into_iter().chain(Inheritance::options()).chain(Manner::options());
    Command {
        name: NAME,
        operands: "PROGRAM [ARGUMENTS...]",
        summary: "Run a program as one or more tasks, and pass on their input and output.\n\
                  Within an allocation the tasks are a step of that job; elsewhere they get a job of their own.",
        order: Order::StopAtOperand,
        misuse_status: MISUSE,
        options: job::options_with(own, VARIABLES),
    }
}

type Row = Opt<Settings>;

const OWN: [Row; 41] = [
    Row::value("jobid", "ID").does("Run in this job's allocation", |s, v| {
        let id = number(&v.text()).filter(|&id| id > 0);
        put(&mut s.job_id, id.map(Some).ok_or_else(|| invalid(v, "expected a job's id")))
    }),
    Row::flag("exact")
        .does("Take only the CPUs that the tasks need; --cpus-per-task does too", |s, _| {
            put(&mut s.step.exact, Ok(true))
        }),
    Row::flag("whole")
        .does("Take all the job's CPUs on each node", |s, _| put(&mut s.step.exact, Ok(false))),
    Row::flag("overlap")
        .does("Share CPUs with the job's other steps", |s, _| put(&mut s.step.overlap, Ok(true))),
    Row::flag("overcommit")
        .short('O')
        .does("Run more tasks than there are CPUs", |s, _| put(&mut s.step.overcommit, Ok(true))),
    Row::value("relative", "N").short('r').does("Leave out the job's first N nodes", |s, v| {
        put(&mut s.step.relative, number(&v.text()).ok_or_else(|| invalid(v, "expected a number")))
    }),
    Row::value("distribution", "METHOD")
        .short('m')
        .does("Deal ranks to nodes by block, cyclic or plane=N", distribution),
    Row::value("cpu-bind", "TYPE").does(
        "Bind tasks: none, threads, cores, sockets, rank, map_cpu:LIST or mask_cpu:LIST; verbose",
        bind,
    ),
    Row::value("cpu_bind", "TYPE").does("", bind),
    Row::value("output", "FILE")
        .short('o')
        .does("Write output here; a rank shows only that task's, and none drops all", |s, v| {
            put(&mut s.routes.stdout, path_bytes("--output", v.os()))
        }),
    Row::value("error", "FILE").short('e').does("The same for errors", |s, v| {
        put(&mut s.routes.stderr, path_bytes("--error", v.os()))
    }),
    Row::value("input", "FILE")
        .short('i')
        .does("Read input from here, or give it to one rank, or to none", |s, v| {
            put(&mut s.routes.stdin, path_bytes("--input", v.os()))
        }),
    Row::value("open-mode", "append|truncate")
        .does("Say what becomes of output that exists", |s, v| job::open_mode(&mut s.job, v)),
    Row::flag("label")
        .short('l')
        .does("Begin each line with its task's rank", |s, _| put(&mut s.tasks.label, Ok(true))),
    Row::flag("unbuffered")
        .short('u')
        .does("Pass output on as it is written", |s, _| put(&mut s.tasks.unbuffered, Ok(true))),
    Row::flag("pty")
        .does("Give the first task a terminal", |s, _| put(&mut s.tasks.terminal, Ok(true))),
    Row::flag("multi-prog").does("PROGRAM is a file that gives each rank its command", |s, _| {
        put(&mut s.tasks.multi_prog, Ok(true))
    }),
    Row::value("mpi", "TYPE").does("Serve MPI programs: pmi2 or none; list shows these", mpi),
    Row::optional("kill-on-bad-exit", "0|1").short('K').does(
        "End all tasks when one fails",
        |s, v| {
            let flag = v.given.map_or(Some(1), |_| number::<u32>(&v.text())).map(|flag| flag > 0);
            let flag = flag.ok_or_else(|| invalid(v, "expected 0 or 1"));
            put(&mut s.policy.kill_on_bad_exit, flag.map(Some))
        },
    ),
    Row::value("wait", "SECONDS")
        .short('W')
        .does("Kill all tasks this long after the first ends; 0 is never", |s, v| {
            put(&mut s.policy.wait, job::seconds(v).map(Some))
        }),
    Row::flag("disable-status").short('X').does("Pass Ctrl-C on to the tasks at once", |s, _| {
        put(&mut s.policy.forward_interrupt, Ok(true))
    }),
    Row::flag("quit-on-interrupt").does("End the tasks at the first Ctrl-C", |s, _| {
        put(&mut s.policy.quit_on_interrupt, Ok(true))
    }),
    Row::flag("test-only")
        .does("Say when and where a new job would start, and run nothing", |s, _| {
            put(&mut s.test_only, Ok(true))
        }),
    Row::flag("preserve-env").short('E').ignored(),
    Row::value("msg-timeout", "SECONDS").ignored(),
    Row::value("slurmd-debug", "LEVEL").ignored(),
    Row::value("threads", "N").short('T').ignored(),
    Row::value("accel-bind", "TYPE").ignored(),
    Row::optional("compress", "TYPE").ignored(),
    Row::optional("bcast", "PATH"),
    Row::value("bcast-exclude", "PATHS"),
    Row::optional("send-libs", "yes|no"),
    Row::optional("x11", "NODES"),
    Row::value("epilog", "PROGRAM"),
    Row::value("het-group", "LIST"),
    Row::flag("interactive"),
    Row::flag("no-allocate").short('Z'),
    Row::value("prolog", "PROGRAM"),
    Row::optional("resv-ports", "N"),
    Row::value("task-epilog", "PROGRAM"),
    Row::value("task-prolog", "PROGRAM"),
];

fn bind(settings: &mut Settings, value: Value) -> Result<(), Exit> {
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
fn distribution(settings: &mut Settings, value: Value) -> Result<(), Exit> {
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

fn mpi(settings: &mut Settings, value: Value) -> Result<(), Exit> {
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
