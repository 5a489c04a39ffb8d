//! The options of `sbatch` that are not rows of [`muster_slurm::job_options`], and their variables.

use muster_client::console::Exit;
use muster_slurm::job_options::SubmitCommand::Sbatch;

use super::{NAME, SbatchSettings};
use crate::job::inherit::ExportOptions;
use crate::job::{self, MISUSE, OptionOrigin, OptionVariables, invalid};
use crate::options::{CommandSyntax, OperandOrder, Opt, OptionValue, put};

const VARIABLES: OptionVariables = &[
    ("batch", &["SBATCH_BATCH"]),
    ("export", &["SBATCH_EXPORT"]),
    ("get-user-env", &["SBATCH_GET_USER_ENV"]),
    ("ignore-pbs", &["SBATCH_IGNORE_PBS"]),
    ("verbose", &["SBATCH_DEBUG"]),
    ("wait", &["SBATCH_WAIT"]),
    ("wait-all-nodes", &["SBATCH_WAIT_ALL_NODES"]),
];

pub fn command() -> CommandSyntax<SbatchSettings> {
    CommandSyntax {
        name: NAME,
        operands: "[SCRIPT [ARGUMENTS...]]",
        summary: "Submit a script, from a file or standard input, to run when there is room.\n\
                  Options may also stand on #SBATCH lines before the script's first command.",
        order: OperandOrder::StopAtOperand,
        misuse_status: MISUSE,
        options: job::options_with(
            Sbatch,
            ExportOptions::options().into_iter().chain(own_options()),
            VARIABLES,
        ),
    }
}

type SbatchOption = Opt<SbatchSettings>;

fn own_options() -> Vec<SbatchOption> {
    let shared = |long| job::shared_option(Sbatch, long);
    vec![
        SbatchOption::value("wrap", "COMMAND")
            .does("Run this command line in place of a script", wrap),
        shared("output"),
        shared("error"),
        shared("input"),
        shared("open-mode"),
        SbatchOption::value("export-file", "FILE|FD")
            .does("Pass on the variables in this file, between NUL bytes", |s, v| {
                put(&mut s.inheritance.file, Ok(Some(v.os().into())))
            }),
        SbatchOption::optional("get-user-env", "MODE")
            .does("Start from the login environment on the node", get_user_env),
        shared("requeue"),
        shared("no-requeue"),
        SbatchOption::flag("wait")
            .short('W')
            .does("Return when the job ends, with its exit code", |s, _| {
                put(&mut s.flags.wait, Ok(true))
            }),
        shared("array"),
        shared("kill-on-invalid-dep"),
        SbatchOption::flag("test-only")
            .does("Say when and where the job would start, and submit nothing", |s, _| {
                put(&mut s.flags.test_only, Ok(true))
            }),
        SbatchOption::value("wait-all-nodes", "0|1")
            .satisfied("Accepted: a job is launched only once all its nodes are ready"),
        SbatchOption::flag("parsable")
            .does("Print only the job's id", |s, _| put(&mut s.flags.parsable, Ok(true))),
        SbatchOption::flag("quiet")
            .short('Q')
            .does("Print only errors", |s, _| put(&mut s.flags.quiet, Ok(true))),
        SbatchOption::flag("verbose")
            .short('v')
            .does("List the options of the script and the command line", |s, _| {
                put(&mut s.flags.verbose, Ok(true))
            }),
        SbatchOption::flag("ignore-pbs").does("Do not warn of #PBS and #BSUB lines", |s, _| {
            put(&mut s.ignore_foreign_directives, Ok(true))
        }),
        SbatchOption::help().short('h'),
        SbatchOption::usage(),
        SbatchOption::version(),
        SbatchOption::value("batch", "FEATURES"),
    ]
}

/// `sbatch` makes its script from `--wrap` before it applies any option, so this only warns.
fn wrap(settings: &mut SbatchSettings, _: OptionValue) -> Result<(), Exit> {
    if settings.job.origin == OptionOrigin::Script {
        muster_client::console::notice(NAME, "warning: --wrap has no effect in a script");
    }
    Ok(())
}

/// Slurm's timeout and its choice between `su` and `su -` are accepted, and have no effect.
fn get_user_env(settings: &mut SbatchSettings, value: OptionValue) -> Result<(), Exit> {
    match value.text().trim_start_matches(|c: char| c.is_ascii_digit()) {
        "" | "L" | "l" | "S" | "s" => put(&mut settings.inheritance.login, Ok(true)),
        _ => Err(invalid(value, "expected [SECONDS][L|S]")),
    }
}
