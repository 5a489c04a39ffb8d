//! `sbatch`: submits a script to run later.

pub mod directives;
pub mod script;
mod table;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::ExitCode;

use muster_client::console::Exit;
use muster_client::{Connection, console};
use muster_proto::v1::{JobSpec, Payload, Submit, command};

use self::script::Script;
pub use self::table::command;
use crate::job::inherit::Inheritance;
use crate::job::{self, Job, Source, path_bytes};
use crate::options::{Action, Command, Item, parts};
use crate::views::target::Target;
use crate::wait;

const NAME: &str = "sbatch";
const FAILURE: &str = "Batch job submission failed";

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
    test_only: bool,
    verbose: bool,
    wait: bool,
}

parts!(Settings { job: Job, inheritance: Inheritance });

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, muster_client::block_on(run(&args)))
}

async fn run(args: &[OsString]) -> Result<(), Exit> {
    let command = command();
    let words = args.get(1..).unwrap_or_default();
    let script = find_script(&command, words)?;
    let settings = settle(&command, &script, |name| env::var_os(name), words)?;
    let (manner, clusters) = (settings.manner, settings.job.clusters.clone());
    let request = request(settings, script, args)?;
    let mut connection = Connection::find().map_err(|error| job::failed(FAILURE, error))?;
    let cluster = job::chosen_cluster(&mut connection, &clusters).await?;
    if manner.test_only {
        let forecast = job::trial(&mut connection, NAME, request.spec.unwrap_or_default()).await?;
        return if manner.quiet { Ok(()) } else { Err(Exit::silent(0).and_named(forecast)) };
    }
    let reply = connection.execute(command::Action::Submit(request)).await;
    job::warn_if_blocked(NAME, &reply, manner.parsable || manner.quiet);
    let job = job::submitted(reply, FAILURE)?;
    if !manner.quiet {
        console::print(match (manner.parsable, cluster) {
            (true, None) => format!("{job}\n"),
            (true, Some(cluster)) => format!("{job};{cluster}\n"),
            (false, None) => format!("Submitted batch job {job}\n"),
            (false, Some(cluster)) => format!("Submitted batch job {job} on cluster {cluster}\n"),
        })?;
    }
    Err(Exit::silent(match manner.wait {
        true => wait::worst(&wait::until_ended(&connection, &[Target::whole(job.0)], NAME).await?),
        false => 0,
    }))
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
    job::refuse_components(&operands)?;
    match (wrapped, &operands[..]) {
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
    let here = job::here()?;
    let mut spec =
        job.finish(&script.job_name(), &here, |warning| console::notice(NAME, warning))?;
    if let Some(path) = script.path() {
        spec.command = path_bytes("the script's path", here.join(path).as_os_str())?;
    }
    advise_on_patterns(&spec);
    let invocation = Some(job::invocation(&script.arguments, args)?);
    let environment = Some(inheritance.for_job(env::vars_os())?);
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
