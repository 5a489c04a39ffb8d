//! `sbatch`: submits a script to run later.

mod directives;
mod script;
mod table;
#[cfg(test)]
mod tests;
mod wait;

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::ExitCode;

use bytes::Bytes;
use muster_core::limits::INVOCATION_BYTES;
use muster_core::refusal;
use muster_core::units::JobId;
use muster_proto::v1::{Invocation, JobSpec, Payload, Submit, command, reply};

use self::script::Script;
pub use self::table::command;
use crate::client::{self, Client};
use crate::console::{self, Exit};
use crate::job::inherit::Inheritance;
use crate::job::{Job, Source, path_bytes};
use crate::options::{Action, Command, Item};

const NAME: &str = "sbatch";

#[derive(Debug, Default)]
pub struct Settings {
    job: Job,
    inheritance: Inheritance,
    manner: Manner,
    ignore_foreign_directives: bool,
}

/// How `sbatch` itself behaves.
#[derive(Clone, Copy, Debug, Default)]
struct Manner {
    parsable: bool,
    quiet: bool,
    verbose: bool,
    wait: bool,
}

impl AsMut<Job> for Settings {
    fn as_mut(&mut self) -> &mut Job {
        &mut self.job
    }
}

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, run(&args))
}

fn run(args: &[OsString]) -> Result<(), Exit> {
    let command = command();
    let words = args.get(1..).unwrap_or_default();
    let script = find_script(&command, words)?;
    let settings = settle(&command, &script, |name| env::var_os(name), words)?;
    let manner = settings.manner;
    let request = request(settings, script, args)?;
    let mut client = Client::connect().map_err(not_submitted)?;
    let job = submit(&mut client, request).map_err(|exit| exit.with_status(failure_status()))?;
    if !manner.quiet {
        console::print(if manner.parsable {
            format!("{job}\n")
        } else {
            format!("Submitted batch job {job}\n")
        })?;
    }
    if manner.wait { wait::until_ended(&mut client, job) } else { Ok(()) }
}

/// A first look at the command line, whose options can be applied only after the script's.
fn find_script(command: &Command<Settings>, words: &[OsString]) -> Result<Script, Exit> {
    let (mut wrapped, mut operands) = (None, Vec::new());
    for item in command.scan(words) {
        match item? {
            Item::Option(option, value) if option.long == "wrap" => wrapped = value,
            // These end the command, which should not first wait for a script on standard input.
            Item::Option(option, value) => {
                if matches!(
                    option.action,
                    Action::Help | Action::Usage | Action::Version | Action::Unsupported
                ) {
                    command.apply(&mut Settings::default(), option, value)?;
                }
            }
            Item::Operand(word) => operands.push(word),
        }
    }
    match (wrapped, &operands[..]) {
        (_, [first, ..]) if *first == ":" => {
            Err(Exit::error("heterogeneous jobs are not supported yet"))
        }
        (Some(line), []) => Ok(Script::wrapping(line)),
        (Some(_), _) => Err(Exit::error("Script arguments not permitted with --wrap option")),
        (None, []) => Script::from_stdin(),
        (None, [path, arguments @ ..]) => Script::from_file(Path::new(path), arguments),
    }
}

/// Applies the directives, then the variables, then the command line, so that the last has its way.
fn settle(
    command: &Command<Settings>,
    script: &Script,
    variable: impl Fn(&str) -> Option<OsString>,
    words: &[OsString],
) -> Result<Settings, Exit> {
    let mut settings = Settings::default();
    settings.job.source = Source::Script;
    let header = directives::read(script)?;
    header.apply(command, &mut settings)?;
    settings.job.source = Source::Variable;
    command.apply_variables(&mut settings, variable)?;
    settings.job.source = Source::CommandLine;
    command.apply_words(&mut settings, words)?;
    header.warn(settings.ignore_foreign_directives);
    match settings.manner {
        Manner { verbose: true, quiet: true, .. } => {
            return Err(Exit::error("don't specify both --verbose (-v) and --quiet (-Q)"));
        }
        Manner { verbose: true, .. } => list_options(command, [&header.words, words]),
        _ => {}
    }
    Ok(settings)
}

fn list_options(command: &Command<Settings>, sources: [&[OsString]; 2]) {
    let given =
        sources.into_iter().flat_map(|words| command.scan(words)).filter_map(|item| match item {
            Ok(Item::Option(option, value)) => {
                Some((option.long, value.unwrap_or(OsStr::new("set"))))
            }
            _ => None,
        });
    console::notice(NAME, "defined options");
    for (name, value) in given.collect::<BTreeMap<_, _>>() {
        console::notice(NAME, format_args!("{name:20}: {}", value.display()));
    }
    console::notice(NAME, "end of defined options");
}

fn request(settings: Settings, script: Script, args: &[OsString]) -> Result<Submit, Exit> {
    let Settings { job, inheritance, .. } = settings;
    let here =
        env::current_dir().map_err(|error| Exit::error(format_args!("getcwd failed: {error}")))?;
    let mut spec =
        job.finish(&script.job_name(), &here, |warning| console::notice(NAME, warning))?;
    if let Some(path) = script.path() {
        spec.command = path_bytes("the script's path", here.join(path).as_os_str())?;
    }
    advise_on_patterns(&spec);
    let invocation = Some(invocation(&script.arguments, args)?);
    let environment = Some(inheritance.capture(env::vars_os())?);
    let payload = Payload { script: script.text.into(), environment, invocation };
    Ok(Submit {
        spec: Some(spec),
        payload: Some(payload),
        keep_all_limits: inheritance.limits.is_some(),
    })
}

fn advise_on_patterns(spec: &JobSpec) {
    if [&spec.stdout, &spec.stderr].iter().any(|pattern| pattern.contains(&b'$')) {
        console::advise(
            NAME,
            "variables in a file name are not expanded; use %j for the job's id, %u for the user",
        );
    }
}

fn invocation(arguments: &[OsString], command_line: &[OsString]) -> Result<Invocation, Exit> {
    if arguments.iter().chain(command_line).map(|word| word.len()).sum::<usize>() > INVOCATION_BYTES
    {
        return Err(Exit::error(format_args!(
            "the arguments are larger than {} MiB",
            INVOCATION_BYTES >> 20
        )));
    }
    let copy = |words: &[OsString]| {
        words.iter().map(|word| Bytes::copy_from_slice(word.as_bytes())).collect()
    };
    Ok(Invocation { arguments: copy(arguments), command_line: copy(command_line) })
}

fn submit(client: &mut Client, request: Submit) -> Result<JobId, Exit> {
    match client.execute(command::Action::Submit(request)).map_err(not_submitted)? {
        reply::Result::Submitted(submitted) => Ok(JobId(submitted.job)),
        reply::Result::Refused(refused) => {
            let exit = refused.detail.lines().fold(Exit::silent(1), Exit::and_error);
            Err(exit.and_error(format_args!(
                "Batch job submission failed: {}",
                refusal::message(refused.code())
            )))
        }
        _ => Err(not_submitted(client::Error::UnexpectedReply)),
    }
}

fn not_submitted(error: client::Error) -> Exit {
    Exit::error(format_args!("Batch job submission failed: {error}"))
}

/// Lets a script that uses `--wait` tell a failed submission from a failed job.
fn failure_status() -> u8 {
    let chosen = env::var("SLURM_EXIT_ERROR").ok().and_then(|text| text.parse().ok());
    chosen.filter(|&status| status != 0).unwrap_or(1)
}
