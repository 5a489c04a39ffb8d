//! `sbatch`: submits a script to run later.

pub mod directives;
mod resubmit;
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
use muster_client::{ClusterConnection, console};
use muster_proto::v1::{JobSpec, Payload, Submit, command};

pub use self::resubmit::Resubmission;
use self::script::BatchScript;
pub use self::table::command;
use crate::job;
use crate::job::inherit::ExportOptions;
use crate::job::{JobRequest, OptionOrigin, path_bytes};
use crate::options::{CommandSyntax, OptionAction, ScannedWord, parts};
use crate::queries::wait;
use crate::views::target::JobSelector;

const NAME: &str = "sbatch";
const FAILURE: &str = "Batch job submission failed";

#[derive(Debug, Default)]
pub struct SbatchSettings {
    job: JobRequest,
    /// The components of a heterogeneous job before `job`.
    earlier_components: Vec<JobRequest>,
    inheritance: ExportOptions,
    flags: SbatchFlags,
    ignore_foreign_directives: bool,
}

/// The options that affect `sbatch` itself and not the job.
#[derive(Clone, Copy, Debug, Default)]
struct SbatchFlags {
    parsable: bool,
    quiet: bool,
    test_only: bool,
    verbose: bool,
    wait: bool,
}

parts!(SbatchSettings { job: JobRequest, inheritance: ExportOptions });

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, muster_client::block_on(run(&args)))
}

async fn run(args: &[OsString]) -> Result<(), Exit> {
    let command = command();
    let parts = job::split_components(&command, args.get(1..).unwrap_or_default())?;
    let script = find_script(&command, &parts)?;
    let settings = merge_option_sources(&command, &script, |name| env::var_os(name), &parts)?;
    let flags = settings.flags;
    let clusters = settings.job.clusters.clone();
    let request = request(settings, script, args)?;
    let connection = ClusterConnection::find().map_err(|error| job::failed(FAILURE, error))?;
    submit(NAME, connection, request, flags, &clusters).await
}

/// Sends the request and reports on it, under the command's `name`.
async fn submit(
    name: &'static str,
    mut connection: ClusterConnection,
    request: Submit,
    flags: SbatchFlags,
    clusters: &[String],
) -> Result<(), Exit> {
    let cluster = job::chosen_cluster(&mut connection, clusters).await?;
    if flags.test_only {
        let specs = request.spec.into_iter().chain(request.components);
        let forecasts = job::test_only(&mut connection, name, specs).await?;
        return if flags.quiet { Ok(()) } else { Err(forecasts) };
    }
    let reply = connection.execute(command::Action::Submit(request)).await;
    job::relay_filter_message(name, &reply, flags.quiet);
    job::warn_if_blocked(name, &reply, flags.parsable || flags.quiet);
    let job = job::submitted(reply, FAILURE)?;
    if !flags.quiet {
        console::print(match (flags.parsable, cluster) {
            (true, None) => format!("{job}\n"),
            (true, Some(cluster)) => format!("{job};{cluster}\n"),
            (false, None) => format!("Submitted batch job {job}\n"),
            (false, Some(cluster)) => format!("Submitted batch job {job} on cluster {cluster}\n"),
        })?;
    }
    Err(Exit::silent(match flags.wait {
        true => wait::highest_exit_status(
            &wait::until_ended(&connection, &[JobSelector::whole(job.0)], name).await?,
        ),
        false => 0,
    }))
}

/// The job that these options alone describe.
pub(crate) fn spec(
    options: &[OsString],
    default_name: &str,
    work_dir: &Path,
    warn: impl Fn(String),
) -> Result<JobSpec, Exit> {
    let mut settings = SbatchSettings::default();
    command().apply_words(&mut settings, options)?;
    settings.job.finish(default_name, work_dir, warn)
}

/// The request for a job of a crontab. It inherits nothing from the caller, and starts from its
/// owner's login environment.
pub(crate) fn recurring(
    options: &[OsString],
    default_name: &str,
    home: &Path,
    script: String,
    warn: impl Fn(String),
) -> Result<Submit, Exit> {
    let mut settings = SbatchSettings::default();
    if let Some(word) = command().apply_words(&mut settings, options)?.first() {
        return Err(Exit::error(format_args!(
            "Invalid option found in #SCRON line: {}",
            word.display()
        )));
    }
    let SbatchSettings { job, mut inheritance, flags, .. } = settings;
    if flags.wait || flags.test_only || !job.spec.array.is_empty() || job.spec.begin_ms.is_some() {
        return Err(Exit::error(
            "a job of a crontab cannot have --array, --begin, --test-only or --wait",
        ));
    }
    let mut spec = job.finish(default_name, home, warn)?;
    spec.append.get_or_insert(false);
    inheritance.login = true;
    let mut environment = inheritance.for_job(std::iter::empty())?;
    environment.limits.retain(|_| inheritance.limits.is_some());
    let payload =
        Payload { script: script.into(), environment: Some(environment), invocation: None };
    Ok(job::submission(vec![spec], payload, inheritance.limits.is_some()))
}

/// Scans the command line for the script. The options are applied later, after the script's
/// directives.
fn find_script(
    command: &CommandSyntax<SbatchSettings>,
    parts: &[&[OsString]],
) -> Result<BatchScript, Exit> {
    let mut wrapped = None;
    let mut operands = Vec::new();
    for item in parts.iter().flat_map(|words| command.scan(words)) {
        match item? {
            ScannedWord::Option(option, value) if option.long == "wrap" => wrapped = value,
            // These options end the command, so they are applied before it waits for a script on
            // standard input.
            ScannedWord::Option(option, value) => {
                if matches!(
                    option.action,
                    OptionAction::Help
                        | OptionAction::Usage
                        | OptionAction::Version
                        | OptionAction::Unsupported
                ) {
                    command.apply(&mut SbatchSettings::default(), option, value)?;
                }
            }
            ScannedWord::Operand(word) => operands.push(word),
        }
    }
    match (wrapped, &operands[..]) {
        (Some(line), []) => Ok(BatchScript::wrapping(line)),
        (Some(_), _) => Err(Exit::error("Script arguments not permitted with --wrap option")),
        (None, []) => BatchScript::from_stdin(),
        (None, [path, arguments @ ..]) => BatchScript::from_file(Path::new(path), arguments),
    }
}

/// Applies the directives, then the variables, then the command line, so that a later source
/// overrides an earlier one.
fn merge_option_sources(
    command: &CommandSyntax<SbatchSettings>,
    script: &BatchScript,
    variable: impl Fn(&str) -> Option<OsString>,
    parts: &[&[OsString]],
) -> Result<SbatchSettings, Exit> {
    let mut settings = SbatchSettings::default();
    let header = directives::read(script)?;
    let mut next_directive = Some(0);
    for index in 0.. {
        settings.job.origin = OptionOrigin::Script;
        next_directive =
            next_directive.map_or(Ok(None), |at| header.apply(command, &mut settings, at))?;
        settings.job.origin = OptionOrigin::Variable;
        command.apply_variables(&mut settings, &variable)?;
        settings.job.origin = OptionOrigin::CommandLine;
        command.apply_words(&mut settings, parts.get(index).copied().unwrap_or_default())?;
        if next_directive.is_none() && index + 1 >= parts.len() {
            break;
        }
        job::check_component_count(index + 2)?;
        let next = settings.job.next_component();
        settings.earlier_components.push(std::mem::replace(&mut settings.job, next));
    }
    header.warn(settings.ignore_foreign_directives);
    match settings.flags {
        SbatchFlags { verbose: true, quiet: true, .. } => {
            return Err(Exit::error("don't specify both --verbose (-v) and --quiet (-Q)"));
        }
        SbatchFlags { verbose: true, .. } => list_options(command, [&header.words, parts[0]]),
        _ => {}
    }
    Ok(settings)
}

fn list_options(command: &CommandSyntax<SbatchSettings>, sources: [&[OsString]; 2]) {
    let given =
        sources.into_iter().flat_map(|words| command.scan(words)).filter_map(|item| match item {
            Ok(ScannedWord::Option(option, value)) => {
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

fn request(
    settings: SbatchSettings,
    script: BatchScript,
    args: &[OsString],
) -> Result<Submit, Exit> {
    let SbatchSettings { job, earlier_components, inheritance, .. } = settings;
    let here = job::current_dir()?;
    let mut specs = Vec::new();
    for job in earlier_components.into_iter().chain([job]) {
        let mut spec = job.finish(&script.job_name(), &here, |it| console::notice(NAME, it))?;
        if let Some(path) = script.path() {
            spec.command = path_bytes("the script's path", here.join(path).as_os_str())?;
        }
        specs.push(spec);
    }
    advise_on_patterns(&specs[0]);
    let invocation = Some(job::invocation(&script.arguments, args)?);
    let environment = Some(inheritance.for_job(env::vars_os())?);
    let payload = Payload { script: script.text.into(), environment, invocation };
    Ok(job::submission(specs, payload, inheritance.limits.is_some()))
}

fn advise_on_patterns(spec: &JobSpec) {
    if [&spec.stdout, &spec.stderr].iter().any(|pattern| pattern.contains(&b'$')) {
        console::advise(
            NAME,
            "variables in a file name are not expanded; use %j for the job's id, %u for the user",
        );
    }
}
