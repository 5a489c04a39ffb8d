//! The options that only `sbatch` has, and its variables.

use bytes::Bytes;
use muster_client::console::Exit;

use super::{NAME, Settings};
use crate::job::inherit::Inheritance;
use crate::job::{self, MISUSE, Source, Variables, invalid, path_bytes};
use crate::options::{Command, Opt, Order, Value, put};

const VARIABLES: Variables = &[
    ("account", &["SBATCH_ACCOUNT"]),
    ("acctg-freq", &["SBATCH_ACCTG_FREQ"]),
    ("array", &["SBATCH_ARRAY_INX"]),
    ("batch", &["SBATCH_BATCH"]),
    ("bb", &["SBATCH_BURST_BUFFER"]),
    ("clusters", &["SBATCH_CLUSTERS", "SLURM_CLUSTERS"]),
    ("constraint", &["SBATCH_CONSTRAINT"]),
    ("container", &["SBATCH_CONTAINER"]),
    ("core-spec", &["SBATCH_CORE_SPEC"]),
    ("cpus-per-gpu", &["SBATCH_CPUS_PER_GPU"]),
    ("delay-boot", &["SBATCH_DELAY_BOOT"]),
    ("distribution", &["SBATCH_DISTRIBUTION"]),
    ("error", &["SBATCH_ERROR"]),
    ("exclusive", &["SBATCH_EXCLUSIVE"]),
    ("export", &["SBATCH_EXPORT"]),
    ("get-user-env", &["SBATCH_GET_USER_ENV"]),
    ("gpu-bind", &["SBATCH_GPU_BIND"]),
    ("gpu-freq", &["SBATCH_GPU_FREQ"]),
    ("gpus", &["SBATCH_GPUS"]),
    ("gpus-per-node", &["SBATCH_GPUS_PER_NODE"]),
    ("gpus-per-socket", &["SBATCH_GPUS_PER_SOCKET"]),
    ("gpus-per-task", &["SBATCH_GPUS_PER_TASK"]),
    ("gres", &["SBATCH_GRES"]),
    ("gres-flags", &["SBATCH_GRES_FLAGS"]),
    ("hint", &["SBATCH_HINT", "SLURM_HINT"]),
    ("ignore-pbs", &["SBATCH_IGNORE_PBS"]),
    ("input", &["SBATCH_INPUT"]),
    ("job-name", &["SBATCH_JOB_NAME"]),
    ("mem", &["SBATCH_MEM_PER_NODE"]),
    ("mem-bind", &["SBATCH_MEM_BIND"]),
    ("mem-per-cpu", &["SBATCH_MEM_PER_CPU"]),
    ("mem-per-gpu", &["SBATCH_MEM_PER_GPU"]),
    ("network", &["SBATCH_NETWORK"]),
    ("no-kill", &["SBATCH_NO_KILL"]),
    ("no-requeue", &["SBATCH_NO_REQUEUE"]),
    ("open-mode", &["SBATCH_OPEN_MODE"]),
    ("output", &["SBATCH_OUTPUT"]),
    ("overcommit", &["SBATCH_OVERCOMMIT"]),
    ("partition", &["SBATCH_PARTITION"]),
    ("power", &["SBATCH_POWER"]),
    ("profile", &["SBATCH_PROFILE"]),
    ("qos", &["SBATCH_QOS"]),
    ("requeue", &["SBATCH_REQUEUE"]),
    ("reservation", &["SBATCH_RESERVATION"]),
    ("signal", &["SBATCH_SIGNAL"]),
    ("spread-job", &["SBATCH_SPREAD_JOB"]),
    ("switches", &["SBATCH_REQ_SWITCH", "SBATCH_WAIT4SWITCH"]),
    ("thread-spec", &["SBATCH_THREAD_SPEC"]),
    ("threads-per-core", &["SBATCH_THREADS_PER_CORE"]),
    ("time", &["SBATCH_TIMELIMIT"]),
    ("use-min-nodes", &["SBATCH_USE_MIN_NODES"]),
    ("verbose", &["SBATCH_DEBUG"]),
    ("wait", &["SBATCH_WAIT"]),
    ("wait-all-nodes", &["SBATCH_WAIT_ALL_NODES"]),
    ("wckey", &["SBATCH_WCKEY"]),
];

pub fn command() -> Command<Settings> {
    Command {
        name: NAME,
        operands: "[SCRIPT [ARGUMENTS...]]",
        summary: "Submit a script, from a file or standard input, to run when there is room.\n\
                  Options may also stand on #SBATCH lines before the script's first command.",
        order: Order::StopAtOperand,
        misuse_status: MISUSE,
        options: job::options_with(Inheritance::options().into_iter().chain(OWN), VARIABLES),
    }
}

type Row = Opt<Settings>;

const OWN: [Row; 22] = [
    Row::value("wrap", "COMMAND").does("Run this command line in place of a script", wrap),
    Row::value("output", "FILE")
        .short('o')
        .does("Write output here, not to slurm-%j.out", |s, v| {
            put(&mut s.job.spec.stdout, pattern(v))
        }),
    Row::value("error", "FILE")
        .short('e')
        .does("Write errors here, not with the output", |s, v| {
            put(&mut s.job.spec.stderr, pattern(v))
        }),
    Row::value("input", "FILE")
        .short('i')
        .does("Read input from here", |s, v| put(&mut s.job.spec.stdin, pattern(v))),
    Row::value("open-mode", "append|truncate")
        .does("Say what becomes of output that exists", |s, v| job::open_mode(&mut s.job, v)),
    Row::value("export-file", "FILE|FD")
        .does("Pass on the variables in this file, between NUL bytes", |s, v| {
            put(&mut s.inheritance.file, Ok(Some(v.os().into())))
        }),
    Row::optional("get-user-env", "MODE")
        .does("Start from the login environment on the node", get_user_env),
    Row::flag("requeue").does("Run the job again if its node is lost", |s, _| {
        put(&mut s.job.spec.requeue, Ok(Some(true)))
    }),
    Row::flag("no-requeue")
        .does("Never run the job again", |s, _| put(&mut s.job.spec.requeue, Ok(Some(false)))),
    Row::flag("wait").short('W').does("Return when the job ends, with its exit code", |s, _| {
        put(&mut s.manner.wait, Ok(true))
    }),
    Row::value("array", "INDEXES").short('a').does(
        "Run once for each index of a list such as 0-9,20-40:5; %N after it runs N at a time",
        |s, v| put(&mut s.job.spec.array, job::long_list(v)),
    ),
    Row::value("kill-on-invalid-dep", "yes|no")
        .does("Cancel the job once its dependency can never be met", kill_on_invalid_dependency),
    Row::flag("test-only")
        .does("Say when and where the job would start, and submit nothing", |s, _| {
            put(&mut s.manner.test_only, Ok(true))
        }),
    Row::value("wait-all-nodes", "0|1")
        .satisfied("Accepted: a job starts only on nodes that are ready"),
    Row::flag("parsable")
        .does("Print only the job's id", |s, _| put(&mut s.manner.parsable, Ok(true))),
    Row::flag("quiet")
        .short('Q')
        .does("Print only errors", |s, _| put(&mut s.manner.quiet, Ok(true))),
    Row::flag("verbose")
        .short('v')
        .does("List the options of the script and the command line", |s, _| {
            put(&mut s.manner.verbose, Ok(true))
        }),
    Row::flag("ignore-pbs").does("Do not warn of #PBS and #BSUB lines", |s, _| {
        put(&mut s.ignore_foreign_directives, Ok(true))
    }),
    Row::help().short('h'),
    Row::usage(),
    Row::version(),
    Row::value("batch", "FEATURES"),
];

/// The script was made of it before any option was applied.
fn wrap(settings: &mut Settings, _: Value) -> Result<(), Exit> {
    if settings.job.source == Source::Script {
        muster_client::console::notice(NAME, "warning: --wrap has no effect in a script");
    }
    Ok(())
}

fn kill_on_invalid_dependency(settings: &mut Settings, value: Value) -> Result<(), Exit> {
    let kill = match value.text().to_ascii_lowercase().as_str() {
        "yes" => true,
        "no" => false,
        _ => return Err(invalid(value, "expected yes or no")),
    };
    put(&mut settings.job.spec.kill_on_invalid_dependency, Ok(Some(kill)))
}

fn pattern(value: Value) -> Result<Bytes, Exit> {
    let path =
        if value.os().eq_ignore_ascii_case("none") { "/dev/null".as_ref() } else { value.os() };
    path_bytes(format_args!("--{}", value.option), path)
}

/// Slurm's timeout and its choice between `su` and `su -` are read, and make no difference.
fn get_user_env(settings: &mut Settings, value: Value) -> Result<(), Exit> {
    match value.text().trim_start_matches(|c: char| c.is_ascii_digit()) {
        "" | "L" | "l" | "S" | "s" => put(&mut settings.inheritance.login, Ok(true)),
        _ => Err(invalid(value, "expected [SECONDS][L|S]")),
    }
}
